//! Feeds for a language model, made from text and a `tokenizer.json`.

mod excerpts;
mod file;
mod lines;
mod records;
mod roles;
mod table;
mod tokenizer;

pub use excerpts::{TextRows, for_each_excerpt};
pub use lines::{LineOptions, for_each_line};
pub use roles::{empty_past, is_past};
pub use tokenizer::read_tokenizer;
