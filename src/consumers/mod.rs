//! One module for each program that loads qbuild's files. Each sees finished results, and knows nothing
//! of how they were made.

mod consumer;
pub mod genai;
mod registry;
pub mod sherpa;
pub mod transformers_js;

pub use consumer::{CheckedFiles, CheckedModel, CheckedResult, PublishedModel};
pub use registry::consumer_of;
