//! Feeds for a language model, made from text and a `tokenizer.json`.

mod chat;
mod excerpts;
mod file;
mod generated;
mod lines;
mod options;
mod past;
mod records;
mod roles;
mod table;
mod tokenizer;

pub use excerpts::for_each_excerpt;
pub use generated::{RowDraft, RowPrompts, for_each_generated_row};
pub use lines::for_each_line;
pub use options::{GeneratedRows, LineOptions, TextRows};
pub use past::{empty_past, fill_in_head_sizes, is_past};
pub use roles::{TokenStep, fixed_length};
pub use tokenizer::read_tokenizer;
