//! Greedy decoding, from what an encoder made to tokens and words. It gives a decoder its samples, and a gate its
//! transcripts. `writer` samples text from a decoder that has no encoder.

mod ctc;
mod generation;
mod greedy;
mod options;
mod parts;
mod seq2seq;
mod steps;
mod transducer;
mod vocabulary;
mod words;
mod writer;

pub use greedy::GreedyDecoder;
pub use options::DecodingOptions;
pub use parts::{PartCandidate, PartRole, choose_parts};
pub use steps::{Encoded, PartRunner};
pub use words::WordErrors;
pub use writer::TextWriter;
