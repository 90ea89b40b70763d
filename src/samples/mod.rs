//! Sample data: from `.npz` files or text to the feeds of a model.

mod array;
mod files;
mod input;
mod npy;
mod npz;
mod text;
mod text_file;

pub use array::{Array, Number};
pub use files::{Sample, SampleFiles, SampleForm};
pub use input::InputSpec;
#[cfg(feature = "fuzzing")]
pub use npy::Header;
pub use text::TextRows;
