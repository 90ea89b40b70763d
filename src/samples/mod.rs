//! Sample data: from arrays, text, images or audio to the feeds of a model.
//!
//! `files` is the place to start. It hands each form to the folder of its name, whose rows `batch` then groups.

mod array;
mod arrays;
mod audio;
mod batch;
mod classes;
mod constants;
mod files;
mod form;
mod image;
mod input;
mod json;
mod sample;
mod source;
mod text;

pub use array::{Array, Dtype, Number};
#[cfg(feature = "fuzzing")]
pub use arrays::Header;
pub use arrays::{fingerprint, is_written_by_qbuild, write_npz};
pub use audio::AudioOptions;
pub use classes::{FOLDER_LABELS, subfolder_of};
pub use constants::ConstantValue;
pub use files::for_each_sample;
pub use form::{FileKind, Picking, SampleForm, Split};
pub use image::ImageOptions;
pub use input::InputSpec;
pub use json::read_json;
pub use sample::{Enough, Labels};
pub use source::{SampleFile, SampleFiles, SideFile};
pub use text::{
    GeneratedRows, LineOptions, RowDraft, RowPrompts, TextRows, TokenStep, empty_past,
    fill_in_head_sizes, fixed_length, read_tokenizer,
};
