//! Feeds for a speech model, made from WAV, FLAC and MP3 files.

mod decode;
mod features;
mod feeder;
mod settings;

pub use feeder::AudioFeeder;
pub use settings::AudioOptions;
