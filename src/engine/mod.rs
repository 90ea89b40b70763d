//! Runs recipes. All recipes of a run become one graph of actions, which `build` then works through.
//!
//! | To see | Read |
//! |---|---|
//! | which actions there are, and what each waits for | `graph`, `plan` |
//! | how they are run, and how a damaged cache is repaired | `build`, `run`, `schedule` |
//! | what each kind of action does | `actions` |
//! | how files become digests, and digests bytes again | `inputs` |
//! | conversions, commands and gates themselves, and their cache keys | `work` |
//! | where a conversion runs | `executors` |
//! | what a caller learns, during the run and after it | `events`, `reporting`, `outline` |

mod actions;
mod build;
mod context;
mod events;
mod executors;
mod graph;
mod inputs;
mod inspect;
mod options;
mod outline;
mod plan;
mod reporting;
mod run;
mod schedule;
mod session;
mod state;
#[cfg(test)]
mod tests;
mod work;

pub use build::{build, lock, outline, rank, write_samples};
pub use events::{Event, Observer};
pub use executors::{Unreachable, run_job};
pub use inspect::{Facts, Inspected, Tally};
pub use options::{BuildRequest, Options, SampleExport, SlurmOptions};
pub use outline::OutlineNode;
