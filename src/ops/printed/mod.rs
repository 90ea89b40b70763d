//! From the bytes that a program prints to lines that can be shown, in bounded memory.

mod lines;
mod secrets;
mod transcript;

pub use lines::end_of_log;
pub use secrets::Secrets;
pub use transcript::{ShowLines, Transcript};
