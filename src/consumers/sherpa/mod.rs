//! What sherpa-onnx would abort on. `layouts` has what each family needs, as data.

mod family;
mod keys;
mod layouts;
pub mod nemo_transducer;
mod rules;
mod tokens;

pub use family::is_detector;
pub use layouts::{LAYOUTS, Layout};
pub use tokens::TOKENS;
