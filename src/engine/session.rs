//! What the parts of a build have in common: the cache, the threads, and the record of this run.

use std::collections::HashSet;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use indexmap::IndexMap;
use parking_lot::Mutex;
use rayon::{ThreadPool, ThreadPoolBuilder};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::report::Activity;
use super::{BuildRequest, Event, Observer, Options};
use crate::digest::Digest;
use crate::recipe::Recipe;
use crate::source::{Hub, Network};
use crate::store::{Damaged, RecordKind, Store};

/// One for a run, however many recipes it builds.
pub struct Shared<'a> {
    pub options: &'a Options,
    observer: &'a dyn Observer,
    store: Store,
    pool: ThreadPool,
    /// Set once the cache proved damaged: from then on, a hit counts only if all its blobs are sound.
    is_wary: AtomicBool,
    /// The keys that this run has worked out, which `--force` need not work out again.
    fresh: Mutex<HashSet<Digest>>,
    /// The records that the remote should have, with the name of their task.
    offers: Mutex<IndexMap<Digest, (RecordKind, String)>>,
}

/// The build of one recipe.
pub struct Session<'a> {
    pub order: &'a BuildRequest,
    pub recipe: &'a Recipe,
    pub out: &'a Path,
    pub options: &'a Options,
    pub observer: &'a dyn Observer,
    pub store: &'a Store,
    pub pool: &'a ThreadPool,
    pub hub: Hub<'a>,
    shared: &'a Shared<'a>,
}

impl<'a> Shared<'a> {
    pub fn new(options: &'a Options, observer: &'a dyn Observer) -> Result<Self> {
        let remote = options
            .remote
            .clone()
            .filter(|remote| options.network != Network::Offline || remote.folder().is_some());
        Ok(Self {
            options,
            observer,
            store: Store::open(&options.cache, options.dry_run).with_remote(remote),
            pool: ThreadPoolBuilder::new().num_threads(options.jobs).build()?,
            is_wary: AtomicBool::new(false),
            fresh: Mutex::default(),
            offers: Mutex::default(),
        })
    }

    pub fn session(&'a self, order: &'a BuildRequest) -> Session<'a> {
        let Self {
            options,
            observer,
            store,
            pool,
            ..
        } = self;
        let network = if options.dry_run {
            Network::Offline
        } else {
            options.network
        };
        let on_progress =
            |file: &str, done, total| observer.notify(Event::Download { file, done, total });
        let hub = Hub::new(network, &order.recipe.lock.pins.hub, on_progress);
        Session {
            order,
            recipe: &order.recipe,
            out: &order.out,
            options,
            observer: *observer,
            store,
            pool,
            hub,
            shared: self,
        }
    }

    pub fn become_wary(&self, damage: &Damaged) {
        // A remote that has gone is the cause, and has had its warning.
        if !self.store.remote().is_some_and(|remote| remote.is_down()) {
            self.warn(format!("{damage}; building it again"));
        }
        self.is_wary.store(true, Ordering::Relaxed);
    }

    /// Gives the remote what it lacks. This comes last, so that a slow upload holds up no step.
    pub fn share(&self) {
        for (key, (shelf, task)) in std::mem::take(&mut *self.offers.lock()) {
            let activity = Activity::start(self.observer, format!("sharing {task}"));
            self.store.share(
                shelf,
                key,
                self.fresh.lock().contains(&key),
                &|done, total| activity.progress(done, total),
            );
        }
        self.pass_on_warnings();
    }

    /// The remote's troubles come first, as they are often the cause.
    pub fn warn(&self, message: String) {
        self.pass_on_warnings();
        self.observer.notify(Event::Warning(&message));
    }

    fn pass_on_warnings(&self) {
        let warnings = self
            .store
            .remote()
            .map(|remote| remote.take_warnings())
            .unwrap_or_default();
        warnings
            .iter()
            .for_each(|warning| self.observer.notify(Event::Warning(warning)));
    }
}

impl Session<'_> {
    pub fn is_wary(&self) -> bool {
        self.shared.is_wary.load(Ordering::Relaxed)
    }

    pub fn warn(&self, message: String) {
        self.shared.warn(message);
    }

    /// A damaged record is a warning and a miss.
    pub fn record<T: DeserializeOwned>(&self, shelf: RecordKind, key: Digest) -> Option<T> {
        let record = self.store.record(shelf, key).unwrap_or_else(|error| {
            self.warn(format!("{error}; doing that work again"));
            None
        });
        record.inspect(|_| self.store.touch(shelf, key))
    }

    /// A record that is worth sharing, from the cache or else from the remote, with whether it came from there.
    pub fn shared_record<T: DeserializeOwned>(
        &self,
        shelf: RecordKind,
        key: Digest,
        task: &str,
    ) -> Option<(T, bool)> {
        let own = self
            .record(shelf, key)
            .inspect(|_| self.offer(shelf, key, task))
            .map(|record| (record, false));
        let found = own.or_else(|| Some((self.store.borrow(shelf, key)?, true)));
        self.shared.pass_on_warnings();
        found
    }

    /// Stores the result of work that this run did.
    pub fn keep(&self, shelf: RecordKind, key: Digest, record: &impl Serialize) -> Result<()> {
        self.store
            .put_record(shelf, key, record)
            .map(|()| self.count_as_fresh(key))
    }

    pub fn count_as_fresh(&self, key: Digest) {
        self.shared.fresh.lock().insert(key);
    }

    pub fn offer(&self, shelf: RecordKind, key: Digest, task: &str) {
        if self.store.can_share() {
            self.shared
                .offers
                .lock()
                .insert(key, (shelf, task.to_owned()));
        }
    }

    pub fn is_forced(&self, key: Digest) -> bool {
        self.options.force && !self.shared.fresh.lock().contains(&key)
    }
}
