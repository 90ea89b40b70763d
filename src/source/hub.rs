//! Gets files of the Hugging Face Hub, at the commits that the lock file pins. A file that is in the
//! hub cache needs no network.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;

use super::hub_cache::RepositoryCache;
use super::hub_client::{self, HubMetadata, with_retries};
use super::hub_settings;
use super::location::HubFile;
use super::lock::Pin;
use super::revision::Network;

#[derive(Debug, thiserror::Error)]
#[error("{0} is not in the Hugging Face cache, and downloads are turned off")]
pub struct NotDownloaded(String);

/// Takes a file's name, the bytes so far and their total.
type OnProgress<'a> = Box<dyn Fn(&str, u64, u64) + Sync + 'a>;

pub struct Hub<'a> {
    network: Network,
    pins: &'a [Pin],
    /// The commit of each revision that this run has asked the hub about.
    commits: Mutex<HashMap<HubRevision, String>>,
    /// Each file that this run has asked for and got.
    fetched: Mutex<HashMap<HubFile, FetchedFile>>,
    on_progress: OnProgress<'a>,
}

#[derive(PartialEq, Eq, Hash)]
struct HubRevision {
    repository: String,
    revision: String,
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
        on_progress: impl Fn(&str, u64, u64) + Sync + 'a,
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
            commits: Mutex::default(),
            fetched: Mutex::default(),
            on_progress: Box::new(on_progress),
        }
    }

    /// The file's path in the hub cache, or `None` if there is no such file.
    pub fn fetch(&self, file: &HubFile) -> Result<Option<PathBuf>> {
        let cache = RepositoryCache::of(&file.repository)?;
        let fetched = match self.locate(file, &cache)? {
            Availability::Absent => return Ok(None),
            Availability::Cached(fetched) => fetched,
            Availability::OnHub { commit, metadata } => {
                let path = with_retries(|| self.download(file, &cache, &commit, &metadata))
                    .with_context(|| cannot_download(file))?;
                FetchedFile { commit, path }
            }
        };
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
        with_retries(|| hub_client::list(&file.repository, &file.revision))
            .with_context(|| format!("cannot list hf://{}", file.repository))
    }

    /// Moves refreshed branches and tags in the hub cache. Until then, the earlier download still
    /// works offline.
    pub fn keep_revisions(&self) -> Result<()> {
        for (asked, commit) in self.commits.lock().iter() {
            RepositoryCache::of(&asked.repository)?.set_commit(&asked.revision, commit)?;
        }
        Ok(())
    }

    /// Settles the file's commit, and asks the hub only if the cache knows nothing of the file.
    fn locate(&self, file: &HubFile, cache: &RepositoryCache) -> Result<Availability> {
        // Held while the hub is asked, so that all files of a revision come from one commit even if
        // its branch moves meanwhile.
        let mut commits = self.commits.lock();
        let revision = HubRevision {
            repository: file.repository.clone(),
            revision: file.revision.clone(),
        };
        let pin = Pin::find(self.pins, &file.repository, &file.revision);
        let known_commit = if let Some(pin) = pin {
            Some(pin.commit.clone())
        } else if let Some(commit) = commits.get(&revision) {
            Some(commit.clone())
        } else if self.network == Network::Refresh {
            None
        } else {
            cache.commit(&file.revision)
        };

        if let Some(commit) = &known_commit {
            let path = cache.snapshot(commit, &file.path);
            if path.is_file() {
                let commit = commit.clone();
                return Ok(Availability::Cached(FetchedFile { commit, path }));
            }
            if cache.is_marked_absent(commit, &file.path) {
                return Ok(Availability::Absent);
            }
        }

        ensure!(
            self.network != Network::Offline,
            NotDownloaded(file.to_string())
        );
        let wanted = known_commit.as_deref().unwrap_or(&file.revision);
        let answer = with_retries(|| hub_client::look_up(file, wanted))
            .with_context(|| cannot_download(file))?;
        let Some(metadata) = answer else {
            if let Some(commit) = &known_commit {
                cache.mark_absent(commit, &file.path)?;
            }
            return Ok(Availability::Absent);
        };

        let commit = known_commit.unwrap_or_else(|| metadata.commit.clone());
        // Other programs share the cache, and a pin says nothing of where the branch is.
        if pin.is_none() {
            if cache.commit(&file.revision).is_none() {
                cache.set_commit(&file.revision, &commit)?;
            }
            commits.insert(revision, commit.clone());
        }
        Ok(Availability::OnHub { commit, metadata })
    }

    fn download(
        &self,
        file: &HubFile,
        cache: &RepositoryCache,
        commit: &str,
        metadata: &HubMetadata,
    ) -> Result<PathBuf> {
        let name = file.to_string();
        let on_progress = |received, total| (self.on_progress)(&name, received, total);
        cache.add(commit, &file.path, &metadata.etag, |target| {
            hub_client::download(file, commit, metadata, target, on_progress)
        })
    }
}

fn cannot_download(file: &HubFile) -> String {
    format!("cannot download {file}")
}
