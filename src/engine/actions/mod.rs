//! What each kind of action does with the products of its inputs.

mod checks;
mod describe;
mod dispatch;
mod genai_config;
mod guarding;
mod measure;
mod model_card;
mod origins;
mod provenance;
mod publish;
mod rank;
mod read;
mod review;
mod sample_export;
mod steps;

pub use dispatch::perform;
pub use guarding::{guard_named_files, guard_of_run};
pub use steps::report_missing_input;
