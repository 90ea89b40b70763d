//! The library's public face: build a recipe, follow it, and learn what came of it.

mod build;
mod error;
mod progress;
mod results;

pub use build::Build;
pub use error::Error;
pub use progress::Progress;
pub use results::{Built, Check, Gate, Output, OutputFigures, Step};
