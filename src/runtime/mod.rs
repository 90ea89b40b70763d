//! Running models: ONNX Runtime, loaded only when a step needs it, and measures of their outputs.

mod compare;
mod feed;
mod install;
mod library;
mod output;
mod search;
mod session;
mod spill;

pub use compare::{Comparison, Measurement, OutputError};
pub use install::NotInstalled;
pub use library::{Runtime, RuntimeLoader};
pub use output::OutputTensor;
pub use session::{LoadedModel, Purpose};
pub use spill::{SpilledOutput, SpilledValue};
