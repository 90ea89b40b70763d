//! What all actions of a run share: the options, the cache, the threads and the observer.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};
use indexmap::IndexMap;
use parking_lot::Mutex;
use rayon::{ThreadPool, ThreadPoolBuilder};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::TempDir;

use super::events::{Activity, Event, Observer};
use super::options::Options;
use crate::digest::Digest;
use crate::runtime::{NotInstalled, Runtime, RuntimeLoader};
use crate::scratch;
use crate::source::Network;
use crate::store::{CacheLock, RecordKind, Store};

pub struct Session<'a> {
    pub options: &'a Options,
    pub observer: &'a dyn Observer,
    pub store: Store,
    /// Only arithmetic and copying run here. A pool thread that waited for a lock could be the one that
    /// the lock's holder is waiting for.
    pub pool: ThreadPool,
    /// Very large graphs are converted in turn, so that only one is in memory. They share this one
    /// thread, because the allocator keeps what a thread frees for that thread.
    pub large_graph_thread: Mutex<ThreadPool>,
    runtime_loader: RuntimeLoader,
    /// Unless the build keeps going, a failure starts no more actions and cancels the Slurm jobs.
    is_stopping: AtomicBool,
    /// The keys that this run has worked out, which `--force` need not work out again.
    fresh: Mutex<HashSet<Digest>>,
    uploads: Mutex<IndexMap<Digest, Upload>>,
}

/// A record that the remote should have.
struct Upload {
    kind: RecordKind,
    task: String,
}

/// A record, and where it was found.
pub struct Found<T> {
    pub record: T,
    pub is_from_remote: bool,
}

impl<'a> Session<'a> {
    pub fn new(options: &'a Options, observer: &'a dyn Observer) -> Result<Self> {
        let is_offline = options.network == Network::Offline;
        let remote = options
            .remote
            .clone()
            .filter(|remote| !is_offline || remote.folder().is_some());
        Ok(Self {
            options,
            observer,
            store: Store::open(&options.cache, options.dry_run).with_remote(remote),
            pool: ThreadPoolBuilder::new().num_threads(options.jobs).build()?,
            large_graph_thread: Mutex::new(ThreadPoolBuilder::new().num_threads(1).build()?),
            runtime_loader: RuntimeLoader::default(),
            is_stopping: AtomicBool::new(false),
            fresh: Mutex::default(),
            uploads: Mutex::default(),
        })
    }

    pub fn stop(&self) {
        self.is_stopping.store(true, Ordering::Relaxed);
    }

    pub fn is_stopping(&self) -> bool {
        self.is_stopping.load(Ordering::Relaxed)
    }

    pub fn warn(&self, message: &str) {
        self.pass_on_warnings();
        self.observer.notify(Event::Warning(message));
    }

    /// Tells the observer of the cache's and the remote's troubles.
    pub fn pass_on_warnings(&self) {
        for warning in self.store.take_warnings() {
            self.observer.notify(Event::Warning(&warning));
        }
    }

    pub fn activity(&self, task: String) -> Activity<'a> {
        Activity::start(self.observer, task)
    }

    /// A folder in the cache that is removed on drop, or by the next build if this one dies.
    pub fn scratch_folder(&self) -> Result<TempDir> {
        Ok(scratch::folder_in(&self.store.scratch()?)?)
    }

    /// Waits until no other build or action does the work with this key, and says so if that takes time.
    pub fn lock(&self, key: Digest, task: &str) -> Result<CacheLock> {
        let on_wait = || self.observer.notify(Event::Waiting { task });
        self.store.lock(key, on_wait)
    }

    /// Loads ONNX Runtime, installing it first if need be.
    pub fn runtime(&self) -> Result<Runtime> {
        let folder = self.store.runtimes();
        self.runtime_loader.load(&folder, |version| {
            let refusal = |cause: &str| NotInstalled(format!("{cause} does not install it"));
            ensure!(!self.options.dry_run, refusal("a dry run"));
            ensure!(
                self.options.network != Network::Offline,
                refusal("`--offline`")
            );
            self.observer.notify(Event::Installing {
                name: "ONNX Runtime",
                version,
                folder: &folder,
            });
            self.store.scratch()
        })
    }

    /// A result from the local cache, unless `--force` rules it out.
    pub fn find_local<T: DeserializeOwned>(&self, kind: RecordKind, key: Digest) -> Option<T> {
        if self.is_forced(key) {
            return None;
        }
        self.store.record(kind, key)
    }

    /// A result that is worth sharing: from the local cache, or else from the remote.
    pub fn find_shared<T: DeserializeOwned>(
        &self,
        kind: RecordKind,
        key: Digest,
        task: &str,
    ) -> Option<Found<T>> {
        if self.is_forced(key) {
            return None;
        }
        if let Some(record) = self.store.record(kind, key) {
            self.upload_later(kind, key, task);
            return Some(Found {
                record,
                is_from_remote: false,
            });
        }
        let borrowed = self.store.borrow(kind, key);
        self.pass_on_warnings();
        Some(Found {
            record: borrowed?,
            is_from_remote: true,
        })
    }

    /// Stores the result of work that this run did.
    pub fn keep(&self, kind: RecordKind, key: Digest, record: &impl Serialize) -> Result<()> {
        // Cancelling cuts runs of models short, and a search could have taken that for an answer.
        self.options.cancel.check()?;
        self.store.put_record(kind, key, record)?;
        self.count_as_fresh(key);
        Ok(())
    }

    pub fn count_as_fresh(&self, key: Digest) {
        self.fresh.lock().insert(key);
    }

    pub fn upload_later(&self, kind: RecordKind, key: Digest, task: &str) {
        if self.store.can_share() {
            self.uploads.lock().insert(
                key,
                Upload {
                    kind,
                    task: task.to_owned(),
                },
            );
        }
    }

    /// Gives the remote what it lacks. This comes last, so that a slow upload holds up no action.
    pub fn finish(&self) {
        let uploads = std::mem::take(&mut *self.uploads.lock());
        for (key, upload) in uploads {
            if self.options.cancel.is_cancelled() {
                break;
            }
            let activity = self.activity(format!("sharing {}", upload.task));
            let is_new = self.fresh.lock().contains(&key);
            self.store.share(upload.kind, key, is_new, &|done, total| {
                activity.progress(done, total)
            });
        }
        self.pass_on_warnings();
    }

    fn is_forced(&self, key: Digest) -> bool {
        self.options.force && !self.fresh.lock().contains(&key)
    }
}
