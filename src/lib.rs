//! qbuild builds quantized variants of ONNX models from a TOML recipe.
//!
//! ```no_run
//! let built = qbuild::Build::new("recipes/minilm.toml").target("q4").run()?;
//! for output in built.outputs {
//!     println!("{} has {} bytes", output.path.display(), output.bytes);
//! }
//! # Ok::<(), qbuild::Error>(())
//! ```

#![warn(missing_docs)]

// Each group of modules imports only from the groups after it.
mod api;
mod cli;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;

mod engine;

mod reports;

mod conventions;
mod publish;

mod consumers;

mod recipe;

mod ops;

mod decoding;

mod analysis;
mod runtime;
mod targets;

mod lookups;

mod samples;
mod source;
mod store;

mod tensors;
mod wheels;

mod onnx;

mod kernels;

mod children;

mod cancel;
mod digest;
mod http;
mod paths;
mod scratch;
mod spelling;
mod suggest;

pub use api::{Build, Built, Check, Error, Gate, Output, OutputFigures, Progress, Step};
pub use cancel::CancelToken;

/// Runs the `qbuild` command with this process's arguments. It is for qbuild's own binary, and no part of the API.
#[doc(hidden)]
pub fn main() -> std::process::ExitCode {
    cli::main()
}
