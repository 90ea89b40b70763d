//! Threads for work that mostly waits for a model.

use std::thread::{self, ScopedJoinHandle};

use anyhow::{Result, bail};

/// Gives each job a thread of its own, since it mostly waits for a worker. The results are in the jobs' order.
pub fn side_by_side<Job: Send, Output: Send>(
    jobs: impl IntoIterator<Item = Job>,
    work: impl Fn(Job) -> Result<Output> + Sync,
) -> Vec<Result<Output>> {
    thread::scope(|scope| {
        let threads = Vec::from_iter(jobs.into_iter().map(|job| scope.spawn(|| work(job))));
        threads.into_iter().map(joined).collect()
    })
}

pub fn joined<Output>(thread: ScopedJoinHandle<Result<Output>>) -> Result<Output> {
    match thread.join() {
        Ok(result) => result,
        Err(_) => bail!("qbuild hit a bug; please report the message above"),
    }
}
