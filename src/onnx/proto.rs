//! The types that `build.rs` generates from ONNX's schema and from `storage.proto`.

#![allow(clippy::all, dead_code)]

include!(concat!(env!("OUT_DIR"), "/onnx.rs"));

pub use tensor_proto::DataType;
