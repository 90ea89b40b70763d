//! Finds the values that a narrow type would ruin. Start reading at `find.rs`.
//!
//! Each list of booleans here has one entry for each value of the graph, unless it says that it is of units.

mod discrete;
mod find;
mod guarded;
mod huge;
mod known;
mod limits;
mod magnitudes;

pub use find::Hazards;
pub use limits::{OVERFLOWING, is_out_of_range};
