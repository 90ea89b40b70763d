//! Running models: ONNX Runtime, loaded only when a step needs it, and the sample data that feeds it.

mod compare;
mod library;
mod npy;
mod relay;
mod samples;
mod session;
mod text;

pub use compare::{Comparison, Measurement, OutputError};
pub use library::{NotInstalled, Runtime};
#[cfg(feature = "fuzzing")]
pub use npy::Header;
pub use relay::Relay;
pub use samples::{Form, Sample, SampleFiles};
pub use session::{Model, Output, Purpose};
pub use text::Rows;
