//! Gets files of the Hugging Face Hub, at the commits that the lock file pins. A pinned file that is
//! in the hub cache needs no network.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;

use super::hub_cache::RepositoryCache;
use super::hub_client::{self, HubMetadata, Lookup};
use super::hub_download::HubDownload;
use super::hub_errors::HubErrorKind;
use super::hub_events::{HubEvent, OnHubEvent};
use super::hub_retries::with_retries;
use super::hub_settings;
use super::location::HubFile;
use super::lock::Pin;
use super::revision::{Network, is_commit};
use crate::cancel::CancelToken;

#[derive(Debug, thiserror::Error)]
#[error("{0} is not in the Hugging Face cache, and downloads are turned off")]
pub struct NotDownloaded(String);

/// The hub has said neither that it has a file nor that it lacks it. That is remembered nowhere, so
/// the next build asks again.
#[derive(Debug, thiserror::Error)]
#[error("{}: {reason}", cannot_download(file))]
pub struct Unconfirmed {
    file: HubFile,
    pub reason: String,
}

pub struct Hub<'a> {
    network: Network,
    pins: &'a [Pin],
    /// Held while the hub is asked, so that all files of a revision come from one commit even if its
    /// branch moves meanwhile.
    learnt: Mutex<Learnt>,
    /// Each file that this run has asked for and got.
    fetched: Mutex<HashMap<HubFile, FetchedFile>>,
    notify: Box<OnHubEvent<'a>>,
    cancel: CancelToken,
}

/// What this run has found out by asking the hub.
#[derive(Default)]
struct Learnt {
    /// For the branches and tags that have no pin.
    commits: HashMap<HubRevision, String>,
    contact: Contact,
}

#[derive(Default, PartialEq)]
enum Contact {
    #[default]
    NotYet,
    Made,
    /// The hub has never answered, and is not asked again.
    Failed {
        reason: String,
    },
}

#[derive(PartialEq, Eq, Hash)]
struct HubRevision {
    repository: String,
    revision: String,
}

impl HubRevision {
    fn of(file: &HubFile) -> Self {
        Self {
            repository: file.repository.clone(),
            revision: file.revision.clone(),
        }
    }
}

struct FetchedFile {
    commit: String,
    path: PathBuf,
}

enum Availability {
    Absent,
    Cached(FetchedFile),
    OnHub {
        commit: String,
        metadata: HubMetadata,
    },
}

impl<'a> Hub<'a> {
    pub fn new(
        mut network: Network,
        pins: &'a [Pin],
        cancel: CancelToken,
        notify: impl Fn(HubEvent) + Sync + 'a,
    ) -> Self {
        if hub_settings::is_offline() {
            network = Network::Offline;
        }
        Self {
            network,
            pins: if network == Network::Refresh {
                &[]
            } else {
                pins
            },
            learnt: Mutex::default(),
            fetched: Mutex::default(),
            cancel,
            notify: Box::new(notify),
        }
    }

    /// The file's path in the hub cache, or `None` if there is no such file.
    pub fn fetch(&self, file: &HubFile) -> Result<Option<PathBuf>> {
        let cache = RepositoryCache::of(&file.repository)?;
        let fetched = match self.locate(file, &cache)? {
            Availability::Absent => return Ok(None),
            Availability::Cached(fetched) => fetched,
            Availability::OnHub { commit, metadata } => {
                let path = self
                    .download(file, &cache, &commit, &metadata)
                    .with_context(|| cannot_download(file))?;
                FetchedFile { commit, path }
            }
        };
        cache.unmark_absent(&fetched.commit, &file.path);
        let path = fetched.path.clone();
        self.fetched.lock().insert(file.clone(), fetched);
        Ok(Some(path))
    }

    /// One for each file that was fetched.
    pub fn pins(&self, sha256: impl Fn(&Path) -> Result<String>) -> Result<Vec<Pin>> {
        let mut pins = Vec::new();
        for (file, fetched) in self.fetched.lock().iter() {
            pins.push(Pin {
                repository: file.repository.clone(),
                revision: file.revision.clone(),
                commit: fetched.commit.clone(),
                sha256: [(file.path.clone(), sha256(&fetched.path)?)].into(),
            });
        }
        Ok(pins)
    }

    /// The paths of all files in the repository and revision of `file`.
    pub fn list(&self, file: &HubFile) -> Result<Vec<String>> {
        ensure!(
            self.network != Network::Offline,
            NotDownloaded(format!("the list of files of {}", file.repository))
        );
        with_retries(&self.notify, &self.cancel, || {
            hub_client::list(&file.repository, &file.revision)
        })
        .with_context(|| format!("cannot list hf://{}", file.repository))
    }

    /// Moves branches and tags in the hub cache to where this run found them. Until then, the earlier
    /// download still works offline.
    pub fn keep_revisions(&self) -> Result<()> {
        for (asked, commit) in &self.learnt.lock().commits {
            RepositoryCache::of(&asked.repository)?.set_commit(&asked.revision, commit);
        }
        Ok(())
    }

    /// Once the file's commit is settled, asks the hub only if the cache knows nothing of the file.
    fn locate(&self, file: &HubFile, cache: &RepositoryCache) -> Result<Availability> {
        let learnt = &mut *self.learnt.lock();
        let pin = Pin::find(self.pins, &file.repository, &file.revision);
        let settled_commit = if let Some(pin) = pin {
            Some(pin.commit.clone())
        } else if is_commit(&file.revision) || self.network == Network::Offline {
            cache.commit(&file.revision)
        } else {
            learnt.commits.get(&HubRevision::of(file)).cloned()
        };
        let Some(commit) = settled_commit else {
            return self.settle_commit(learnt, file, cache);
        };

        if let Some(path) = cache.find(&commit, &file.path) {
            return Ok(Availability::Cached(FetchedFile { commit, path }));
        }
        if cache.is_marked_absent(&commit, &file.path) {
            // Any program that shares the cache may have set a mark wrongly.
            let is_pinned = pin.is_some_and(|pin| pin.sha256.contains_key(&file.path));
            if !is_pinned && self.network != Network::Refresh {
                return Ok(Availability::Absent);
            }
            cache.unmark_absent(&commit, &file.path);
        }
        match self.look_up(learnt, file, &commit)? {
            Lookup::Found { metadata, .. } => Ok(Availability::OnHub { commit, metadata }),
            Lookup::Absent { .. } => {
                cache.mark_absent(&commit, &file.path);
                Ok(Availability::Absent)
            }
        }
    }

    /// Locates the first file of a branch or tag, which decides the commit of all others.
    fn settle_commit(
        &self,
        learnt: &mut Learnt,
        file: &HubFile,
        cache: &RepositoryCache,
    ) -> Result<Availability> {
        let lookup = match self.earlier_download(file, cache) {
            None => self.look_up(learnt, file, &file.revision)?,
            // With something to fall back on, one attempt is enough.
            Some(earlier) => match hub_client::look_up(file, &file.revision) {
                Ok(lookup) => lookup,
                Err(error) if error.kind == HubErrorKind::NoSuchRevision => {
                    return Err(error).context(cannot_download(file));
                }
                Err(error) => {
                    (self.notify)(HubEvent::Warning(&format!(
                        "cannot ask the hub where {}@{} is, so it is taken from the Hugging Face \
                         cache at {:.12}, until `--refresh`: {error}",
                        file.repository, file.revision, earlier.commit
                    )));
                    learnt
                        .commits
                        .insert(HubRevision::of(file), earlier.commit.clone());
                    return Ok(Availability::Cached(earlier));
                }
            },
        };
        learnt.contact = Contact::Made;

        let (commit, availability) = match lookup {
            Lookup::Absent { commit: None } => return Ok(Availability::Absent),
            Lookup::Absent {
                commit: Some(commit),
            } => {
                cache.mark_absent(&commit, &file.path);
                (commit, Availability::Absent)
            }
            Lookup::Found { commit, metadata } => {
                (commit.clone(), Availability::OnHub { commit, metadata })
            }
        };
        if cache.commit(&file.revision).is_none() {
            cache.set_commit(&file.revision, &commit);
        }
        learnt.commits.insert(HubRevision::of(file), commit);
        Ok(availability)
    }

    /// The file at the commit that the cache last saw, unless this run must have the newest.
    fn earlier_download(&self, file: &HubFile, cache: &RepositoryCache) -> Option<FetchedFile> {
        if self.network != Network::AsNeeded {
            return None;
        }
        let commit = cache.commit(&file.revision)?;
        let path = cache.find(&commit, &file.path)?;
        Some(FetchedFile { commit, path })
    }

    fn look_up(&self, learnt: &mut Learnt, file: &HubFile, revision: &str) -> Result<Lookup> {
        ensure!(
            self.network != Network::Offline,
            NotDownloaded(file.to_string())
        );
        let unconfirmed = |reason: String| Unconfirmed {
            file: file.clone(),
            reason,
        };
        if let Contact::Failed { reason } = &learnt.contact {
            bail!(unconfirmed(reason.clone()));
        }
        let error = match with_retries(&self.notify, &self.cancel, || {
            hub_client::look_up(file, revision)
        }) {
            Ok(lookup) => {
                learnt.contact = Contact::Made;
                return Ok(lookup);
            }
            Err(error) => error,
        };
        let reason = error.to_string();
        match error.kind {
            HubErrorKind::BareNotFound => bail!(unconfirmed(reason)),
            // A hub that is out of reach from the start is like being offline. One that fails midway
            // fails the build.
            HubErrorKind::Transient | HubErrorKind::Busy(_)
                if learnt.contact == Contact::NotYet =>
            {
                learnt.contact = Contact::Failed {
                    reason: reason.clone(),
                };
                bail!(unconfirmed(reason))
            }
            _ => Err(error).context(cannot_download(file)),
        }
    }

    fn download(
        &self,
        file: &HubFile,
        cache: &RepositoryCache,
        commit: &str,
        metadata: &HubMetadata,
    ) -> Result<PathBuf> {
        let download = HubDownload {
            file,
            commit,
            metadata,
            notify: &self.notify,
            cancel: &self.cancel,
        };
        let mut sha256 = None;
        let path = cache.add(commit, &file.path, &metadata.etag, |partial| {
            sha256 = Some(download.complete(partial)?);
            Ok(())
        })?;
        if let Some(sha256) = &sha256 {
            (self.notify)(HubEvent::Downloaded {
                path: &path,
                sha256,
            });
        }
        Ok(path)
    }
}

fn cannot_download(file: &HubFile) -> String {
    format!("cannot download {file}")
}
