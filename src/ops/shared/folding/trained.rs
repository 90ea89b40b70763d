//! Finds the scales that quantization-aware training gave a weight, so that no op trades them for
//! coarser ones.

use std::collections::HashSet;

use super::translate::Translation;
use crate::onnx::{Graph, Node, ValueId, permutation, position};
use crate::ops::shared::ways::Ways;

#[derive(Clone, Copy, PartialEq)]
pub enum TrainedScales {
    /// The weight has one scale, or was not trained with any.
    Uniform,
    /// One for each position along this axis of the weight.
    PerAxis(usize),
    /// Several, which later nodes may have spread over any axes.
    Scattered,
}

/// The values that are computed from a DequantizeLinear with several scales.
pub struct TrainedWeights(HashSet<ValueId>);

impl TrainedWeights {
    pub fn find(graph: &Graph, translation: &Translation, ways: &Ways) -> Self {
        Self(ways.passing(|value| {
            let producer = graph.producer(value);
            producer.is_some_and(|node| dequantizes_per_axis(translation, node))
        }))
    }

    pub fn scales_of(
        &self,
        graph: &Graph,
        translation: &Translation,
        weight: ValueId,
    ) -> TrainedScales {
        if !self.0.contains(&weight) {
            return TrainedScales::Uniform;
        }
        scaled_axis(graph, translation, weight)
            .map_or(TrainedScales::Scattered, TrainedScales::PerAxis)
    }
}

impl TrainedScales {
    /// Whether new scales along `axis`, or one for the whole weight, are at least as fine.
    pub fn are_kept_by(self, axis: Option<usize>) -> bool {
        match self {
            Self::Uniform => true,
            Self::PerAxis(trained) => axis == Some(trained),
            Self::Scattered => false,
        }
    }
}

fn dequantizes_per_axis(translation: &Translation, node: &Node) -> bool {
    if node.standard_op() != "DequantizeLinear" {
        return false;
    }
    let sizes = node
        .input(1)
        .and_then(|scale| translation.shapes.fixed(scale));
    sizes.is_none_or(|sizes| sizes.iter().any(|size| *size != 1))
}

/// Follows the axis of a DequantizeLinear through the Casts and Transposes between it and `weight`.
fn scaled_axis(graph: &Graph, translation: &Translation, weight: ValueId) -> Option<usize> {
    let rank = translation.shapes.fixed(weight)?.len();
    // For each axis of the weight, which axis of the node's result it is.
    let mut axes: Vec<usize> = (0..rank).collect();
    let mut node = graph.producer(weight)?;
    while !dequantizes_per_axis(translation, node) {
        match node.standard_op() {
            "Identity" | "Cast" | "CastLike" => {}
            "Transpose" => {
                let order = permutation(node, rank)?;
                for axis in &mut axes {
                    *axis = *order.get(*axis)?;
                }
            }
            _ => return None,
        }
        node = graph.producer(node.input(0)?)?;
    }
    let scaled = position(node.int("axis").unwrap_or(1), rank)?;
    axes.iter().position(|axis| *axis == scaled)
}
