//! What a build tells a program while it runs.

use indexmap::IndexSet;
use parking_lot::Mutex;

use super::results::Step;
use crate::engine::{Event, Observer};
use crate::reports::Status;

/// Tasks run side by side. Their names are for people, and may change.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Progress<'a> {
    /// A download, a step or the writing of outputs has started, or got further.
    #[non_exhaustive]
    Working {
        /// Such as `encoder:q4`.
        task: &'a str,
        /// In units of the task's own.
        done: u64,
        /// Zero while it is not known.
        total: u64,
    },
    /// That task is over.
    #[non_exhaustive]
    Ended {
        /// As in [`Working`](Self::Working).
        task: &'a str,
    },
    /// A step has been built, or found in a cache. Its gate is still to come.
    Step(&'a Step),
    /// A warning, the first time that it comes.
    Warning(&'a str),
}

pub struct ProgressObserver<'a> {
    on_progress: &'a (dyn Fn(Progress) + Sync),
    running_tasks: Mutex<IndexSet<String>>,
    warnings: Mutex<IndexSet<String>>,
}

impl<'a> ProgressObserver<'a> {
    pub fn new(on_progress: &'a (dyn Fn(Progress) + Sync)) -> Self {
        Self {
            on_progress,
            running_tasks: Mutex::default(),
            warnings: Mutex::default(),
        }
    }

    /// Ends what a failure has left running. Returns the warnings.
    pub fn finish(self) -> Vec<String> {
        for task in &self.running_tasks.into_inner() {
            (self.on_progress)(Progress::Ended { task });
        }
        self.warnings.into_inner().into_iter().collect()
    }

    fn end(&self, task: &str) {
        let was_running = self.running_tasks.lock().shift_remove(task);
        if was_running {
            (self.on_progress)(Progress::Ended { task });
        }
    }
}

impl Observer for ProgressObserver<'_> {
    fn notify(&self, event: Event) {
        let tell = self.on_progress;
        match event {
            Event::Download { file, done, total } if done == total => self.end(file),
            Event::Download {
                file: task,
                done,
                total,
            }
            | Event::Progress { task, done, total } => {
                self.running_tasks.lock().insert(task.to_owned());
                tell(Progress::Working { task, done, total });
            }
            Event::Ended { task } => self.end(task),
            Event::Step(step) if matches!(step.status, Status::Built | Status::Cached) => {
                tell(Progress::Step(&Step::of(step)));
            }
            Event::Warning(text) => {
                let is_new = self.warnings.lock().insert(text.to_owned());
                if is_new {
                    tell(Progress::Warning(text));
                }
            }
            _ => {}
        }
    }
}
