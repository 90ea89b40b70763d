//! Finds the values that a narrow type would ruin. Start reading at `find.rs`.
//!
//! Each list of booleans here has one entry for each value of the graph, unless it says that it is of units.

mod batch_norm;
mod discrete;
mod find;
mod guarded;
mod known;
mod limits;
mod range;
mod ranges;

pub use find::Hazards;
pub use limits::{OVERFLOWING, is_out_of_range};
