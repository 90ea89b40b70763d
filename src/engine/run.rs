//! Runs every action of a graph, and runs again those that a damaged cache concerns.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::anyhow;

use super::actions;
use super::context::{ActionContext, Run};
use super::graph::{ActionId, ActionKind, Role};
use super::schedule::{self, JobSlot};
use super::state::Progress;
use crate::digest::Digest;
use crate::store::Damaged;

pub fn run_all(run: &Run) {
    let runner = Runner { run };
    // The first round has all actions. Only a repair makes any of them wait for another.
    loop {
        let waiting = runner.actions_where(|progress| matches!(progress, Progress::Waiting));
        if waiting.is_empty() {
            return;
        }
        schedule::run(
            run.graph,
            &waiting,
            run.session.options.jobs,
            |id| priority(run.at(id)),
            |id, slot| runner.attempt(run.at(id), slot),
        );
        runner.plan_repairs();
    }
}

/// From the least urgent to the most. Among equals the larger goes first, so that small ones fill the gaps.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Priority {
    Publish {
        bytes: u64,
    },
    Convert {
        bytes: u64,
    },
    /// Reading and checking, which all else waits for.
    Prepare,
}

fn priority(action: ActionContext) -> Priority {
    let bytes_of = |role| {
        action
            .inputs(role)
            .filter_map(ActionContext::model)
            .map(|model| model.bytes)
            .sum()
    };
    match action.kind {
        ActionKind::Convert(_) => Priority::Convert {
            bytes: bytes_of(Role::Model),
        },
        ActionKind::Gate(_) => Priority::Convert {
            bytes: bytes_of(Role::Result),
        },
        ActionKind::PublishModels | ActionKind::PublishFiles => Priority::Publish {
            bytes: bytes_of(Role::Result),
        },
        _ => Priority::Prepare,
    }
}

struct Runner<'a> {
    run: &'a Run<'a>,
}

impl Runner<'_> {
    /// Runs an action whose inputs have all ended, if it can run.
    fn attempt(&self, action: ActionContext, slot: &JobSlot) {
        let progress = match self.obstacle(action) {
            Some(Progress::Unavailable) => {
                actions::report_missing_input(action);
                Progress::Unavailable
            }
            Some(progress) => progress,
            None => self.perform(action, slot),
        };
        self.run.session.pass_on_warnings();
        let mut state = self.run.state(action.id);
        if let Progress::Done(produced) = &progress {
            state.last_produced = Some(produced.clone());
        }
        state.progress = progress;
    }

    /// What becomes of an action that cannot run. A step that lacks a source says so in its report,
    /// while one behind a failed step or check has nothing to add to that error.
    fn obstacle(&self, action: ActionContext) -> Option<Progress> {
        let mut is_stopped = self.run.session.is_stopping();
        let mut lacks_input = false;
        for input in self.run.graph.inputs(action.id) {
            let other = self.run.at(input.action);
            match other.progress() {
                Progress::NeedsRepair(_) | Progress::Postponed => return Some(Progress::Postponed),
                Progress::Done(_) => {}
                _ if !input.is_required => {}
                Progress::Unavailable => lacks_input = true,
                _ if other.kind.is_read() => lacks_input = true,
                _ => is_stopped = true,
            }
        }
        // Whatever was published before a failure must still be described truly.
        if is_stopped && !matches!(action.kind, ActionKind::Describe) {
            Some(Progress::Stopped)
        } else if lacks_input {
            Some(Progress::Unavailable)
        } else {
            None
        }
    }

    fn perform(&self, action: ActionContext, slot: &JobSlot) -> Progress {
        self.run.state(action.id).errors.clear();
        let outcome = catch_unwind(AssertUnwindSafe(|| actions::perform(action, slot)))
            .unwrap_or_else(|_| Err(anyhow!("qbuild hit a bug; please report the message above")));
        let error = match outcome {
            Ok(progress) => return progress,
            Err(error) => error,
        };
        let damaged_blob = error.downcast_ref::<Damaged>().map(|damage| damage.digest);
        action.add_error(error);
        match damaged_blob {
            Some(blob) => Progress::NeedsRepair(blob),
            None => self.fail(),
        }
    }

    fn fail(&self) -> Progress {
        if !self.run.session.options.keep_going {
            self.run.session.stop();
        }
        Progress::Failed
    }

    /// Sets the producers of damaged blobs back to waiting, with all that depends on them. What depends
    /// on a producer is mostly a hit again, but a command may have given other bytes.
    fn plan_repairs(&self) {
        let mut suspects = Vec::new();
        for id in self.run.graph.ids() {
            let Progress::NeedsRepair(blob) = self.run.at(id).progress() else {
                continue;
            };
            let producers = self.unchecked_producers(id, blob);
            if producers.is_empty() || self.run.session.is_stopping() {
                self.give_up_repair(id);
            } else {
                self.warn_of_damage(id);
                suspects.extend(producers);
            }
        }
        for suspect in suspects {
            self.run.state(suspect).is_suspect = true;
            for id in self.run.graph.with_descendants(suspect) {
                self.reset(id);
            }
        }
        for id in self.actions_where(|progress| matches!(progress, Progress::Postponed)) {
            self.reset(id);
        }
    }

    /// The actions before `id` whose results have this blob. Each is checked only once, so repairs end.
    fn unchecked_producers(&self, id: ActionId, blob: Digest) -> Vec<ActionId> {
        let is_producer = |ancestor: &ActionId| {
            let ancestor = self.run.at(*ancestor);
            !ancestor.is_suspect()
                && ancestor
                    .produced()
                    .is_some_and(|made| made.blobs.contains(&blob))
        };
        self.run
            .graph
            .with_ancestors(id)
            .filter(is_producer)
            .collect()
    }

    fn warn_of_damage(&self, id: ActionId) {
        let errors = std::mem::take(&mut self.run.state(id).errors);
        // A remote that has gone is the cause, and has had its warning.
        if self.run.session.store.has_lost_remote() {
            return;
        }
        for damage in errors
            .iter()
            .filter_map(|error| error.downcast_ref::<Damaged>())
        {
            self.run
                .session
                .warn(&format!("{damage}; building it again"));
        }
    }

    fn give_up_repair(&self, id: ActionId) {
        let mut state = self.run.state(id);
        let state = &mut *state;
        state.progress = self.fail();
        if let (Some(report), Some(error)) = (&mut state.report, state.errors.last()) {
            report.fail(error);
        }
    }

    /// What has failed stays so, except for a gate: it judges whatever its step now gives.
    fn reset(&self, id: ActionId) {
        let is_gate = matches!(self.run.at(id).kind, ActionKind::Gate(_));
        let mut state = self.run.state(id);
        if is_gate || !matches!(state.progress, Progress::Failed) {
            state.progress = Progress::Waiting;
        }
    }

    fn actions_where(&self, is_wanted: impl Fn(&Progress) -> bool) -> Vec<ActionId> {
        self.run
            .graph
            .ids()
            .filter(|id| is_wanted(&self.run.state(*id).progress))
            .collect()
    }
}
