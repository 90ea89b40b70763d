//! qbuild builds quantized variants of ONNX models from a TOML recipe.
//!
//! Each module below imports only from those after it.

#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;

mod cli;

mod engine;

mod conventions;

mod recipe;

mod ops;

mod runtime;
mod source;
mod store;

mod onnx;

mod kernels;

mod digest;
mod scratch;
mod suggest;

/// Runs the `qbuild` command with this process's arguments.
pub fn main() -> std::process::ExitCode {
    cli::main()
}
