//! What the attributes and the small constants of a node say of its operands.

use crate::onnx::{Graph, Node};
use crate::tensors::ValueRange;

/// The axis along which a layer's weight has its output channels, if one axis has them all.
pub fn channel_axis(layer: &Node, weight_rank: usize) -> Option<usize> {
    match layer.standard_op() {
        "Conv" => Some(0),
        "ConvTranspose" if layer.int("group").unwrap_or(1) == 1 => Some(1),
        "Gemm" if layer.is_set("transB") => Some(0),
        "Gemm" => Some(1),
        "MatMul" if weight_rank == 2 => Some(1),
        _ => None,
    }
}

/// The bounds of a Relu or Clip, unless one of them is computed.
pub fn clamp_bounds(graph: &Graph, clamp: &Node) -> Option<ValueRange> {
    let mut bounds = ValueRange {
        low: f32::MIN,
        high: f32::MAX,
    };
    if clamp.standard_op() == "Relu" {
        bounds.low = 0.0;
        return Some(bounds);
    }
    if let Some(low) = clamp.input(1) {
        bounds.low = *graph.small_weight(low)?.first()?;
    }
    if let Some(high) = clamp.input(2) {
        bounds.high = *graph.small_weight(high)?.first()?;
    }
    Some(bounds)
}
