//! What the code that walks encoded models needs to know of ONNX's schema.

#[derive(Clone, Copy)]
pub enum FieldKind {
    /// A number, a string, bytes, or a list of those.
    Plain,
    Message(MessageKind),
}

// `MessageKind`, with `MessageKind::field`, which knows only ONNX's own fields and not those of `storage.proto`.
include!(concat!(env!("OUT_DIR"), "/fields.rs"));

/// Field numbers, each named after its message and its field.
pub mod number {
    pub const MODEL_GRAPH: u32 = 7;
    pub const MODEL_METADATA: u32 = 14;
    pub const MODEL_TRAINING_INFO: u32 = 20;
    pub const MODEL_FUNCTION: u32 = 25;

    pub const GRAPH_NODE: u32 = 1;
    pub const GRAPH_INITIALIZER: u32 = 5;
    pub const GRAPH_INPUT: u32 = 11;
    pub const GRAPH_OUTPUT: u32 = 12;
    pub const GRAPH_VALUE_INFO: u32 = 13;
    pub const GRAPH_SPARSE_INITIALIZER: u32 = 15;

    pub const NODE_OUTPUT: u32 = 2;
    pub const NODE_NAME: u32 = 3;
    pub const NODE_ATTRIBUTE: u32 = 5;

    pub const ATTRIBUTE_GRAPH: u32 = 6;
    pub const ATTRIBUTE_GRAPHS: u32 = 11;

    pub const VALUE_INFO_NAME: u32 = 1;

    pub const SPARSE_TENSOR_VALUES: u32 = 1;

    pub const TENSOR_FLOAT_DATA: u32 = 4;
    pub const TENSOR_NAME: u32 = 8;
    pub const TENSOR_RAW_DATA: u32 = 9;
    pub const TENSOR_DOUBLE_DATA: u32 = 10;
    pub const TENSOR_PIECE: u32 = 2000;
    pub const TENSOR_EMBEDDED: u32 = 2001;
    pub const TENSOR_EXPRESSION: u32 = 2002;
}
