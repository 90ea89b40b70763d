//! Which positions of a sample's outputs are padding. Nobody reads those, so they must neither hide an error
//! nor make one.

use crate::onnx::Port;
use crate::runtime::tensor::Tensor;

#[derive(Default)]
pub struct Padding<'a> {
    /// What the fp32 model declares, which tells an axis of positions from one that happens to be as long.
    outputs: &'a [Port],
    masks: Vec<PositionMask>,
    /// How many positions of each row count, if the model returns that.
    lengths: Option<Vec<f64>>,
}

struct PositionMask {
    length: usize,
    /// For each row and position.
    is_padding: Vec<bool>,
    /// Whether the model takes only this length.
    is_fixed: bool,
}

impl<'a> Padding<'a> {
    /// `inputs` and `outputs` are what the fp32 model declares. `results` are what it made of `feeds`.
    pub fn of(inputs: &[Port], outputs: &'a [Port], feeds: &[Tensor], results: &[Tensor]) -> Self {
        let mut masks = Vec::new();
        for feed in feeds {
            if let Some(is_padding) = padded_positions(feed) {
                let input = inputs.iter().find(|input| input.name == feed.name);
                masks.push(PositionMask {
                    length: feed.shape[1],
                    is_padding,
                    is_fixed: input.is_some_and(|input| input.has_fixed_size(1)),
                });
            }
        }
        let is_lengths = |result: &&Tensor| {
            result.element.is_integer() && result.shape.len() == 1 && result.name.contains("len")
        };
        Self {
            outputs,
            masks,
            lengths: results.iter().find(is_lengths).map(Tensor::numbers),
        }
    }

    /// Sets the padding of `output` to minus infinity in each of `copies`, which have its shape. No figure counts
    /// what is infinite on both sides.
    pub(super) fn blank(&self, output: &Tensor, copies: &mut [&mut Vec<f64>]) {
        let Some((axis, is_padding)) = self.find_in(output) else {
            return;
        };
        let length = output.shape[axis];
        let entry_size: usize = output.shape[axis + 1..].iter().product();
        let entries_per_row: usize = output.shape[1..=axis].iter().product();
        for values in copies {
            for (index, entry) in values.chunks_mut(entry_size).enumerate() {
                if is_padding[index / entries_per_row * length + index % length] {
                    entry.fill(f64::NEG_INFINITY);
                }
            }
        }
    }

    /// The output's axis of positions, and for each row and position whether it is padding.
    fn find_in(&self, output: &Tensor) -> Option<(usize, Vec<bool>)> {
        if output.element_count() == 0 {
            return None;
        }
        let declared = self.outputs.iter().find(|port| port.name == output.name)?;
        let shape = &output.shape;
        let free_axes: Vec<usize> = (1..shape.len())
            .filter(|axis| !declared.has_fixed_size(*axis))
            .collect();
        for mask in &self.masks {
            let mut axes = free_axes.clone();
            // With two axes, the second may as well hold the features of an embedding.
            if mask.is_fixed && shape.len() > 2 {
                axes.push(1);
            }
            if let Some(axis) = axes.into_iter().find(|axis| shape[*axis] == mask.length)
                && shape[0] * mask.length == mask.is_padding.len()
            {
                return Some((axis, mask.is_padding.clone()));
            }
        }
        let (Some(lengths), [axis]) = (&self.lengths, &free_axes[..]) else {
            return None;
        };
        if lengths.len() != shape[0] {
            return None;
        }
        let mut is_padding = Vec::new();
        for length in lengths {
            is_padding.extend((0..shape[*axis]).map(|position| position as f64 >= *length));
        }
        Some((*axis, is_padding))
    }
}

/// `None` unless a feed is a mask of ones for tokens and zeros for padding, and has both.
fn padded_positions(feed: &Tensor) -> Option<Vec<bool>> {
    let name = feed.name.to_lowercase();
    if feed.shape.len() != 2 || !name.contains("mask") || name.starts_with("encoder") {
        return None;
    }
    let values = feed.numbers();
    let is_binary = values.iter().all(|value| *value == 0.0 || *value == 1.0);
    if !is_binary || !values.contains(&0.0) || !values.contains(&1.0) {
        return None;
    }
    // Other masks may have ones for the padding, or mean something else. Ones and then zeros leave no doubt.
    let ends_in_padding = |row: &[f64]| row.is_sorted_by(|earlier, later| earlier >= later);
    if !name.ends_with("attention_mask") && !values.chunks(feed.shape[1]).all(ends_in_padding) {
        return None;
    }
    Some(values.iter().map(|value| *value == 0.0).collect())
}
