//! Runs a graph of tasks on a few threads.
//!
//! Tasks get threads of their own, not the rayon pool's, because they may wait for a lock or a download.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;
use std::thread;

use anyhow::{Error, Result, anyhow};
use petgraph::Direction::Incoming;
use petgraph::graph::{DiGraph, NodeIndex};

/// Starts each task once those before it have succeeded: highest `urgency` first, then lowest index.
/// Returns the errors in the order of the tasks.
/// Unless `keep_going`, a failure lets running tasks end and starts no more.
pub fn run<T: Sync>(
    tasks: &DiGraph<T, ()>,
    jobs: usize,
    keep_going: bool,
    urgency: impl Fn(&T) -> u64,
    work: impl Fn(&T) -> Result<()> + Sync,
) -> Vec<Error> {
    let mut waiting: Vec<usize> =
        tasks.node_indices().map(|task| tasks.neighbors_directed(task, Incoming).count()).collect();
    let ranked = |task: NodeIndex| (urgency(&tasks[task]), Reverse(task));
    let mut ready: BinaryHeap<_> = tasks.externals(Incoming).map(ranked).collect();
    let (mut errors, mut running) = (Vec::new(), 0);
    let (sender, receiver) = mpsc::channel();
    thread::scope(|scope| {
        loop {
            while running < jobs && (keep_going || errors.is_empty()) {
                let Some((_, Reverse(task))) = ready.pop() else { break };
                let (sender, work) = (sender.clone(), &work);
                scope.spawn(move || {
                    let result = catch_unwind(AssertUnwindSafe(|| work(&tasks[task])));
                    sender.send((
                        task,
                        result.unwrap_or_else(|_| Err(anyhow!("qbuild hit a bug; please report the message above"))),
                    ))
                });
                running += 1;
            }
            let Some((task, result)) = (running > 0).then(|| receiver.recv().ok()).flatten() else { break };
            running -= 1;
            match result {
                Err(error) => errors.push((task, error)),
                Ok(()) => ready.extend(
                    tasks
                        .neighbors(task)
                        .filter(|next| {
                            waiting[next.index()] -= 1;
                            waiting[next.index()] == 0
                        })
                        .map(ranked),
                ),
            }
        }
    });
    errors.sort_by_key(|(task, _)| *task);
    errors.into_iter().map(|(_, error)| error).collect()
}
