//! Runs a graph of tasks on a few threads.
//!
//! Tasks get threads of their own, not the rayon pool's, because they may wait for a lock or a download.

use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Sender};
use std::thread;

use anyhow::{Error, Result, anyhow};
use petgraph::Direction::Incoming;
use petgraph::graph::{DiGraph, NodeIndex};

/// Each holds a thread and an open lock file.
const MAX_STARTED: usize = 256;

/// A task's place among those that work on this machine.
pub struct Slot {
    news: Sender<News>,
    is_held: Cell<bool>,
}

enum News {
    SlotIsFree,
    Ended {
        task: NodeIndex,
        result: Result<()>,
        had_slot: bool,
    },
}

impl Slot {
    /// For a task that now only waits for another machine.
    pub fn give_up(&self) {
        if self.is_held.replace(false) {
            let _ = self.news.send(News::SlotIsFree);
        }
    }
}

/// Starts each task once those before it have succeeded: highest `urgency` first, then lowest index.
/// Returns the errors in the order of the tasks.
/// Unless `keep_going`, a failure lets running tasks end and starts no more.
pub fn run<T: Sync>(
    tasks: &DiGraph<T, ()>,
    jobs: usize,
    keep_going: bool,
    urgency: impl Fn(&T) -> u64,
    work: impl Fn(&T, &Slot) -> Result<()> + Sync,
) -> Vec<(&T, Error)> {
    let mut waiting: Vec<usize> = tasks
        .node_indices()
        .map(|task| tasks.neighbors_directed(task, Incoming).count())
        .collect();
    let ranked = |task: NodeIndex| (urgency(&tasks[task]), Reverse(task));
    let mut ready: BinaryHeap<_> = tasks.externals(Incoming).map(ranked).collect();
    let (mut errors, mut started, mut slots) = (Vec::new(), 0, 0);
    let (sender, receiver) = mpsc::channel();
    thread::scope(|scope| {
        loop {
            while slots < jobs
                && started < MAX_STARTED.max(jobs)
                && (keep_going || errors.is_empty())
            {
                let Some((_, Reverse(task))) = ready.pop() else {
                    break;
                };
                let (slot, work) = (
                    Slot {
                        news: sender.clone(),
                        is_held: Cell::new(true),
                    },
                    &work,
                );
                scope.spawn(move || {
                    let result = catch_unwind(AssertUnwindSafe(|| work(&tasks[task], &slot)));
                    let result = result.unwrap_or_else(|_| {
                        Err(anyhow!("qbuild hit a bug; please report the message above"))
                    });
                    let _ = slot.news.send(News::Ended {
                        task,
                        result,
                        had_slot: slot.is_held.get(),
                    });
                });
                (started, slots) = (started + 1, slots + 1);
            }
            let Some(news) = (started > 0).then(|| receiver.recv().ok()).flatten() else {
                break;
            };
            let News::Ended {
                task,
                result,
                had_slot,
            } = news
            else {
                slots -= 1;
                continue;
            };
            (started, slots) = (started - 1, slots - usize::from(had_slot));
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
    errors
        .into_iter()
        .map(|(task, error)| (&tasks[task], error))
        .collect()
}
