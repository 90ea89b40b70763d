//! Works through a graph of actions on a few threads.
//!
//! Actions get threads of their own, not the rayon pool's, because they may wait for a lock or a download.

use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, VecDeque};
use std::sync::mpsc::{self, Sender};
use std::thread;

use super::graph::{ActionGraph, ActionId};

/// Each started action holds a thread and an open lock file.
const MAX_STARTED: usize = 256;

/// An action's place among the `jobs` that may work on this machine at a time.
pub struct JobSlot {
    messages: Sender<Message>,
    is_held: Cell<bool>,
}

enum Message {
    SlotIsFree,
    /// The answer says that the action has a slot again.
    WantsSlot(Sender<()>),
    Ended(ActionId),
}

impl JobSlot {
    /// For an action that now only waits for another machine.
    pub fn release(&self) {
        if self.is_held.replace(false) {
            let _ = self.messages.send(Message::SlotIsFree);
        }
    }

    /// Waits for a slot, if this one was released. The caller must hold no lock for which an action
    /// with a slot may wait.
    pub fn acquire(&self) {
        if !self.is_held.replace(true) {
            let (sender, granted) = mpsc::channel();
            let _ = self.messages.send(Message::WantsSlot(sender));
            let _ = granted.recv();
        }
    }
}

/// Calls `work` for each of `actions`, once it has returned for those of their inputs that are among
/// them. Of the actions that are ready, the one with the highest `priority` starts first, then the oldest.
pub fn run<P: Ord>(
    graph: &ActionGraph,
    actions: &[ActionId],
    jobs: usize,
    priority: impl Fn(ActionId) -> P,
    work: impl Fn(ActionId, &JobSlot) + Sync,
) {
    let mut unfinished_inputs: HashMap<ActionId, usize> =
        actions.iter().map(|id| (*id, 0)).collect();
    for dependent in actions.iter().flat_map(|id| graph.dependents(*id)) {
        if let Some(count) = unfinished_inputs.get_mut(&dependent) {
            *count += 1;
        }
    }
    let mut ready = BinaryHeap::new();
    for id in actions.iter().filter(|id| unfinished_inputs[id] == 0) {
        ready.push((priority(*id), Reverse(*id)));
    }
    let (sender, receiver) = mpsc::channel();
    let mut started = 0;
    let mut busy_slots = 0;
    let mut wanting_slots: VecDeque<Sender<()>> = VecDeque::new();
    thread::scope(|scope| {
        loop {
            while busy_slots < jobs
                && let Some(action) = wanting_slots.pop_front()
            {
                let _ = action.send(());
                busy_slots += 1;
            }
            while busy_slots < jobs
                && started < MAX_STARTED.max(jobs)
                && let Some((_, Reverse(id))) = ready.pop()
            {
                let slot = JobSlot {
                    messages: sender.clone(),
                    is_held: Cell::new(true),
                };
                let work = &work;
                scope.spawn(move || {
                    work(id, &slot);
                    // The end comes first, so that the free slot can go to an action that it unblocks.
                    let _ = slot.messages.send(Message::Ended(id));
                    slot.release();
                });
                started += 1;
                busy_slots += 1;
            }
            if started == 0 && busy_slots == 0 {
                break;
            }
            match receiver.recv() {
                Ok(Message::SlotIsFree) => busy_slots -= 1,
                Ok(Message::WantsSlot(action)) => wanting_slots.push_back(action),
                Ok(Message::Ended(id)) => {
                    started -= 1;
                    for dependent in graph.dependents(id) {
                        let Some(count) = unfinished_inputs.get_mut(&dependent) else {
                            continue;
                        };
                        *count -= 1;
                        if *count == 0 {
                            ready.push((priority(dependent), Reverse(dependent)));
                        }
                    }
                }
                Err(_) => break,
            }
        }
    });
}
