//! What each kind of action does with the products of its inputs.

mod checks;
mod describe;
mod dispatch;
mod measure;
mod provenance;
mod publish;
mod read;
mod steps;

pub use checks::{guard_declared_files, guard_reports};
pub use dispatch::perform;
pub use steps::report_missing_input;
