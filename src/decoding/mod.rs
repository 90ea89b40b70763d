//! Greedy decoding, from what an encoder made to tokens and words. It gives a decoder its samples, and a gate its
//! transcripts.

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

pub use greedy::GreedyDecoder;
pub use options::DecodingOptions;
pub use parts::{PartCandidate, PartRole, choose_parts};
pub use steps::{Encoded, PartRunner};
pub use words::WordErrors;
