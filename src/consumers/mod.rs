//! One module for each program that loads qbuild's files. Each sees finished results, and knows nothing
//! of how they were made.

mod check;
mod consumer;
pub mod diffusers;
pub mod genai;
mod nemo;
pub mod onnx_asr;
pub mod piper;
mod registry;
pub mod sherpa;
pub mod transformers_js;

pub use check::{CheckedFiles, CheckedModel, CheckedResult};
pub use consumer::PublishedModel;
pub use registry::consumer_of;
