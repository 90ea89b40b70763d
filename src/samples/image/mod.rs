//! Feeds for a vision model, made from JPEG, PNG and WebP files.

mod decode;
mod feeder;
mod geometry;
mod preprocessor;
mod settings;
mod timm;

pub use feeder::ImageFeeder;
pub use settings::ImageOptions;
