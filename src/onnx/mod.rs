//! ONNX models: reading, writing and editing them, with weights left where they are.

#[cfg(test)]
pub mod builder;
mod chains;
mod constant;
mod diagnose;
mod encoded;
mod flow;
mod functions;
mod graph;
mod ids;
mod interface;
mod lists;
mod locate;
mod lower;
mod names;
mod node;
mod opset;
mod order;
mod origins;
mod part;
mod pieces;
pub mod proto;
mod prune;
mod raise;
mod read;
mod schema;
mod shape;
mod signature;
mod tensor;
#[cfg(test)]
mod tests;
mod type_inference;
mod types;
mod upgrade;
mod uses;
mod visit;
mod weight;
mod wire;
mod write;

#[cfg(test)]
pub use chains::STEPS_WALKED;
pub use encoded::{node_count, read_encoded_outline, with_metadata};
pub use flow::{Flow, FlowNode};
pub use graph::Graph;
pub use ids::{NodeId, ScopeId, Slot, ValueId};
pub use interface::{Interface, Port, fixed_size};
pub use locate::Extent;
pub use node::{MICROSOFT, Node, STANDARD};
pub use opset::Opset;
pub use origins::Through;
pub use pieces::{INLINE_BYTES, PIECE_BYTES};
pub use proto::tensor_proto::DataType;
pub use proto::{Expression, ModelProto, Piece, TensorProto};
pub use read::{SourceModel, data_locations, read_outline};
pub use shape::{Dim, OLDEST_OPSET, Shapes, distinct_positions, permutation, position};
pub use signature::{Rule, Signature};
pub use types::Type;
pub use uses::Uses;
pub use visit::{map_tensors, stored_pieces};
pub use weight::Weight;
pub use write::{DataFiles, FilePlan, Segment, lay_out};
