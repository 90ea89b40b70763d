//! What the graph of a NeMo encoder tells of the features that it takes.

use crate::onnx::{ModelProto, fixed_size};

pub fn feature_count(encoder: &ModelProto) -> Option<i64> {
    fixed_size(encoder.graph.as_ref()?.input.first()?, 1)
}

/// The product of all convolutions' strides along time.
pub fn subsampling_factor(encoder: &ModelProto) -> i64 {
    let nodes = encoder.graph.iter().flat_map(|graph| &graph.node);
    nodes
        .filter(|node| matches!(node.op_type(), "Conv" | "ConvInteger"))
        .flat_map(|node| &node.attribute)
        .filter(|attribute| attribute.name() == "strides")
        .filter_map(|strides| strides.ints.first())
        .fold(1, |factor, stride| factor.saturating_mul(*stride))
}
