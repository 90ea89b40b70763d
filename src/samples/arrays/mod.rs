//! Samples in numpy's formats.

mod feeds;
mod file;
mod npy;
mod write;

pub use feeds::{for_each, unknown_rename};
pub use file::fingerprint;
#[cfg(feature = "fuzzing")]
pub use npy::Header;
pub use write::{is_written_by_qbuild, write_npz};
