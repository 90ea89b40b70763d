//! Starts other programs so that none of them outlives this process.

mod run;
mod watchdog;

pub use run::{Listener, Stream, output, run};
