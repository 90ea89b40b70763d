//! How far one model's outputs are from another's, summed over samples.

mod comparison;
mod labels;
mod measurement;
mod padding;
mod parts;
mod predictions;
mod spectrogram;
mod sums;

pub use comparison::Comparison;
pub use measurement::{Measurement, OutputError};
pub use padding::Padding;
pub use spectrogram::Spectrogram;
