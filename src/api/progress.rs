//! What a build tells a program while it runs.

use indexmap::IndexSet;
use parking_lot::Mutex;

use super::results::Step;
use crate::engine::{Event, Observer};
use crate::reports::Status;

/// Tasks run side by side, and are told apart by their names. The names are for people, and may change.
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
    warnings: Mutex<IndexSet<String>>,
}

impl<'a> ProgressObserver<'a> {
    pub fn new(on_progress: &'a (dyn Fn(Progress) + Sync)) -> Self {
        Self {
            on_progress,
            warnings: Mutex::default(),
        }
    }

    pub fn into_warnings(self) -> Vec<String> {
        self.warnings.into_inner().into_iter().collect()
    }
}

impl Observer for ProgressObserver<'_> {
    fn notify(&self, event: Event) {
        let tell = self.on_progress;
        match event {
            Event::Download { file, done, total } if done == total => {
                tell(Progress::Ended { task: file })
            }
            Event::Download {
                file: task,
                done,
                total,
            }
            | Event::Progress { task, done, total } => {
                tell(Progress::Working { task, done, total });
            }
            Event::Ended { task } => tell(Progress::Ended { task }),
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
