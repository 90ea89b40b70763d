//! ONNX models: reading, writing and editing them, with weights left where they are.

mod diagnose;
mod flow;
mod graph;
mod interface;
mod lower;
mod node;
mod opset;
mod order;
mod part;
mod pieces;
mod raise;
mod read;
mod signature;
mod tensor;
mod types;
mod visit;
mod weight;
mod wire;
mod write;

#[allow(clippy::all, dead_code)]
pub mod proto {
    include!(concat!(env!("OUT_DIR"), "/onnx.rs"));
}

pub use flow::{Flow, FlowNode, Slot};
pub use graph::{Graph, NodeId, ScopeId, ValueId};
pub use interface::{Interface, Port, fixed_size};
pub use node::Node;
pub use opset::Opset;
pub use pieces::{INLINE_BYTES, PIECE_BYTES};
pub use proto::tensor_proto::DataType;
pub use proto::{Expression, ModelProto, Piece, TensorProto};
pub use read::{Extent, SourceModel, data_locations, read_outline};
pub use signature::{Rule, Signature};
pub use types::Type;
pub use visit::{map_tensors, pieces_of, stored_pieces};
pub use weight::Weight;
pub use write::{DataFiles, FilePlan, Segment, lay_out};
