//! What every kind of decoding starts from, and how it runs a model.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

use super::parts::PartRole;
use crate::runtime::{LoadedModel, Tensor};
use crate::samples::InputSpec;

/// One run of an encoder.
pub struct Encoded {
    pub feeds: Vec<Tensor>,
    pub outputs: Vec<Tensor>,
}

/// Sees the feeds of each step before it runs.
pub type ObserveStep<'a> = &'a mut dyn FnMut(PartRole, &[Tensor]) -> Result<()>;

/// The loaded models that come after the encoder.
pub struct PartRunner<'a> {
    pub models: BTreeMap<PartRole, &'a mut LoadedModel>,
    pub observe: ObserveStep<'a>,
}

impl Encoded {
    /// The first output of real numbers that has a batch axis, a time axis and one more.
    pub(super) fn states(&self) -> Result<&Tensor> {
        let mut outputs = self.outputs.iter();
        let states = outputs.find(|output| output.is_real() && output.shape.len() == 3);
        states.context("the encoder has no output with three axes to decode")
    }

    /// How many of `available` frames are no padding.
    pub(super) fn frame_count(&self, available: usize) -> usize {
        let is_length = |output: &&Tensor| output.element.is_integer() && output.shape == [1];
        match self.outputs.iter().find(is_length) {
            Some(length) => available.min(length.numbers()[0] as usize),
            None => available,
        }
    }

    /// Each row of the batch by itself.
    pub(super) fn rows(&self) -> Result<Vec<Self>> {
        let batch = self.states()?.shape[0];
        let row_of = |tensors: &[Tensor], row: usize| {
            let one = |tensor: &Tensor| match tensor.shape.first() {
                Some(size) if *size == batch && batch > 1 => tensor.row(row),
                _ => tensor.clone(),
            };
            tensors.iter().map(one).collect()
        };
        let rows = (0..batch).map(|row| Self {
            feeds: row_of(&self.feeds, row),
            outputs: row_of(&self.outputs, row),
        });
        Ok(rows.collect())
    }
}

impl PartRunner<'_> {
    pub(super) fn has(&self, role: PartRole) -> bool {
        self.models.contains_key(&role)
    }

    /// The part must be there.
    pub(super) fn inputs(&self, role: PartRole) -> &[InputSpec] {
        &self.models[&role].inputs
    }

    pub(super) fn run(&mut self, role: PartRole, feeds: &[Tensor]) -> Result<Vec<Tensor>> {
        (self.observe)(role, feeds)?;
        self.run_unobserved(role, feeds)
    }

    pub(super) fn run_unobserved(
        &mut self,
        role: PartRole,
        feeds: &[Tensor],
    ) -> Result<Vec<Tensor>> {
        let model = self
            .models
            .get_mut(&role)
            .context("a part of the model is missing")?;
        model.run(feeds).context("while decoding")
    }
}

/// The scores of the last position.
pub(super) fn last_scores(logits: &Tensor) -> Result<Vec<f64>> {
    let width = logits.shape.last().copied().unwrap_or(0);
    ensure!(
        logits.is_real() && width > 0 && logits.element_count() > 0,
        "the output `{}` has no scores of tokens",
        logits.name
    );
    let mut scores = logits.numbers();
    let scores = scores.split_off(scores.len() - width);
    require_sound(&logits.name, &scores)?;
    Ok(scores)
}

/// Runtimes differ on which token such scores pick. Minus infinity only rules a token out.
pub(super) fn require_sound(output: &str, scores: &[f64]) -> Result<()> {
    ensure!(
        scores.iter().all(|score| *score < f64::INFINITY),
        "the output `{output}` has NaN or infinite values"
    );
    Ok(())
}
