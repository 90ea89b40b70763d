//! Where a conversion runs: in this process, or as a job on a Slurm cluster.

mod executor;
mod job;
mod sbatch;
mod slurm;
mod slurm_queue;
mod slurm_state;
mod stop_signals;

pub use executor::{Executor, LocalExecutor};
pub use job::{Unreachable, run_job};
pub use slurm::{JobCancelled, RemoteLost, SlurmExecutor};
