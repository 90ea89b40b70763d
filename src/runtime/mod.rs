//! Running models: ONNX Runtime, loaded only when a step needs it, and measures of their outputs.
//!
//! Each model has a worker process of its own. `model` and `worker` are the build's side, `serve` and `session` the
//! worker's, and `protocol` lies between them.

mod compare;
mod decoding;
mod feed;
mod half;
mod install;
mod library;
mod model;
mod noise;
mod protocol;
mod search;
mod serve;
mod session;
mod spill;
mod tensor;
mod threads;
mod timing;
mod worker;

pub use compare::{Comparison, Measurement, OutputError, Padding, Spectrogram};
pub use decoding::{Decoder, is_present, present_names};
pub use feed::Feed;
pub use half::with_rounded_halves;
pub use install::NotInstalled;
pub use library::{Runtime, RuntimeLoader};
pub use model::{LoadedModel, Reference, WorkerSettings};
pub use noise::{with_noise_by_name, with_seeded_noise};
pub use protocol::{Carried, Purpose, Reading, Summary};
pub use serve::serve_parent;
pub use spill::SpilledValue;
pub use tensor::{Tensor, named};
pub use threads::{joined, side_by_side};
pub use timing::Latency;
pub use worker::{ModelFailed, ModelRefused, WORKER_COMMAND};
