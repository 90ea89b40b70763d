//! Feeds for a language model, made from text and a `tokenizer.json`.

mod excerpts;
mod file;
mod lines;
mod options;
mod records;
mod roles;
mod table;
mod tokenizer;

pub use excerpts::for_each_excerpt;
pub use lines::for_each_line;
pub use options::{LineOptions, TextRows};
pub use roles::{empty_past, is_past};
pub use tokenizer::read_tokenizer;
