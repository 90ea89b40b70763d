//! The weights that a calibrated method has quantized, and how the cache keeps them.

use std::collections::BTreeMap;

use anyhow::Result;

use super::block_weight::BlockWeight;
use super::layers::InputLayer;
use crate::digest::Digest;
use crate::onnx::TensorProto;
use crate::ops::shared::pass::Pass;

/// What the samples showed of a weight's input. The cache holds these numbers.
#[derive(Clone, Copy, PartialEq)]
pub enum InputSeen {
    Enough = 0,
    /// Fewer rows than channels, which tell little of how the channels go together.
    FewRows = 1,
    /// Nothing that can be used.
    Nothing = 2,
}

impl InputSeen {
    /// Of moments that can be used.
    pub fn of(layer: &InputLayer, rows: u64) -> Self {
        if layer.has_full_moments && rows < layer.input_channels as u64 {
            return Self::FewRows;
        }
        Self::Enough
    }

    fn from_number(number: u8) -> Option<Self> {
        let all = [Self::Enough, Self::FewRows, Self::Nothing];
        all.into_iter().find(|seen| *seen as u8 == number)
    }
}

pub struct CalibratedWeight {
    pub seen: InputSeen,
    /// Empty if nothing was seen.
    pub tensors: Vec<TensorProto>,
}

impl CalibratedWeight {
    pub const UNSEEN: Self = Self {
        seen: InputSeen::Nothing,
        tensors: Vec::new(),
    };
}

pub type CalibratedWeights = BTreeMap<BlockWeight, CalibratedWeight>;

/// A weight that the samples did not reach is rounded to nearest.
pub fn calibrated_or_rounded(
    pass: &Pass,
    calibrated: &CalibratedWeights,
    blocks: BlockWeight,
) -> Result<Vec<TensorProto>> {
    match calibrated.get(&blocks) {
        Some(weight) if weight.seen != InputSeen::Nothing => Ok(weight.tensors.clone()),
        _ => blocks.round_to_nearest(pass),
    }
}

/// What each weight's result is cached under.
pub struct WeightKeys(pub BTreeMap<BlockWeight, Digest>);

impl WeightKeys {
    pub fn recall_all(&self, pass: &Pass) -> CalibratedWeights {
        let mut weights = BTreeMap::new();
        for (blocks, key) in &self.0 {
            if let Some((tensors, note)) = pass.tensors.recall_tensors(*key)
                && let Some(seen) = InputSeen::from_number(note)
            {
                weights.insert(*blocks, CalibratedWeight { seen, tensors });
            }
        }
        weights
    }

    /// A result without tensors is cached too, since only a run of the model tells that the samples are of no use.
    pub fn remember(
        &self,
        pass: &Pass,
        blocks: BlockWeight,
        weight: &CalibratedWeight,
    ) -> Result<()> {
        pass.tensors
            .remember_tensors(self.0[&blocks], &weight.tensors, weight.seen as u8)
    }
}

pub fn warn_of_poor_samples(pass: &mut Pass, layers: &[InputLayer], weights: &CalibratedWeights) {
    const TROUBLES: [(InputSeen, &str); 2] = [
        (
            InputSeen::Nothing,
            "calibration saw no finite input but zeros, or cannot look into a loop; codes are rounded to nearest",
        ),
        (
            InputSeen::FewRows,
            "calibration saw fewer rows than there are input channels; more samples would do better",
        ),
    ];
    for (seen, trouble) in TROUBLES {
        let all = layers.iter().flat_map(|layer| &layer.weights);
        let mut affected = all.filter(|blocks| weights[blocks].seen == seen);
        let Some(first) = affected.next() else {
            continue;
        };
        let name = pass.weight_name(first.weight.source);
        let warning = match affected.count() {
            0 => format!("for `{name}`, {trouble}"),
            others => format!("for `{name}` and {others} more, {trouble}"),
        };
        pass.warn(warning);
    }
}
