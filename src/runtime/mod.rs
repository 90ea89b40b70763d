//! Running models: ONNX Runtime, loaded only when a step needs it, and the sample data that feeds it.

mod compare;
mod library;
mod npy;
mod samples;
mod session;
mod spill;
mod text;

pub use compare::{Comparison, Measurement, OutputError};
pub use library::{NotInstalled, Runtime};
#[cfg(feature = "fuzzing")]
pub use npy::Header;
pub use samples::{Sample, SampleFiles, SampleForm};
pub use session::{LoadedModel, OutputTensor, Purpose};
pub use spill::SpilledValue;
pub use text::TextRows;
