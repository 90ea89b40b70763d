//! What a build tells its caller while it runs.

use std::path::Path;

use crate::reports::StepReport;

pub trait Observer: Sync {
    fn notify(&self, event: Event);
}

pub enum Event<'a> {
    Download {
        file: &'a str,
        done: u64,
        total: u64,
    },
    /// Reading a source, building a step or writing outputs has got this far.
    Progress {
        task: &'a str,
        done: u64,
        total: u64,
    },
    /// A command that runs long has printed these lines. Its secrets are masked.
    Printed {
        task: &'a str,
        lines: &'a [String],
    },
    Ended {
        task: &'a str,
    },
    /// Another build is doing the same work.
    Waiting {
        task: &'a str,
    },
    /// A model is being run, because the cache does not have the answer.
    Measuring {
        task: &'a str,
    },
    Installing {
        name: &'a str,
        version: &'a str,
        folder: &'a Path,
    },
    Submitted {
        task: &'a str,
        job: &'a str,
    },
    /// The lock file has changed in this way.
    Locked(&'a str),
    Step(&'a StepReport),
    Warning(&'a str),
}

/// Reports progress under one name, until it is dropped.
pub struct Activity<'a> {
    observer: &'a dyn Observer,
    task: String,
}

impl<'a> Activity<'a> {
    pub fn start(observer: &'a dyn Observer, task: String) -> Self {
        let activity = Self { observer, task };
        activity.progress(0, 0);
        activity
    }

    pub fn progress(&self, done: u64, total: u64) {
        self.observer.notify(Event::Progress {
            task: &self.task,
            done,
            total,
        });
    }
}

impl Drop for Activity<'_> {
    fn drop(&mut self) {
        self.observer.notify(Event::Ended { task: &self.task });
    }
}
