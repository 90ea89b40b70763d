//! From recipes and targets to the graph of actions. Only what the targets need becomes a part of it.

mod build;
mod planner;
mod ranking;
mod sample_export;
mod targets;

pub use build::plan_build;
pub use ranking::plan_ranking;
pub use sample_export::plan_sample_export;
pub use targets::select_requests;
