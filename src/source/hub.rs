//! Downloads from the Hugging Face Hub. A file that is in the hub cache needs no network.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use parking_lot::Mutex;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use sha1::Sha1;
use sha2::{Digest as _, Sha256};
use ureq::http::Response;
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::hub_cache::{self, RepositoryCache, is_commit};
use super::location::HubFile;
use super::{Network, Pin};

const SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const PATH: &AsciiSet = &SEGMENT.remove(b'/');
const ATTEMPTS: u32 = 3;

static AGENT: LazyLock<Agent> = LazyLock::new(|| {
    let config = crate::http::client_config()
        .timeout_connect(Some(patience()))
        .timeout_recv_response(Some(patience()));
    config.build().into()
});

#[derive(Debug, thiserror::Error)]
#[error("{0} is not in the Hugging Face cache, and downloads are turned off")]
pub struct NotDownloaded(String);

/// Takes a file's name, the bytes so far and their total.
type OnProgress<'a> = Box<dyn Fn(&str, u64, u64) + Sync + 'a>;

pub struct Hub<'a> {
    mode: Network,
    /// The commit of each revision that this run has asked about. The lock keeps all its files at that one commit.
    resolved: Mutex<HashMap<(String, String), String>>,
    pins: &'a [Pin],
    /// Each file that this run has asked for and got, with its commit and path.
    fetched: Mutex<HashMap<HubFile, (String, PathBuf)>>,
    on_progress: OnProgress<'a>,
}

struct Remote {
    commit: String,
    etag: String,
    size: Option<u64>,
}

impl<'a> Hub<'a> {
    pub fn new(
        mode: Network,
        pins: &'a [Pin],
        on_progress: impl Fn(&str, u64, u64) + Sync + 'a,
    ) -> Self {
        let mode = if hub_cache::flag("HF_HUB_OFFLINE") {
            Network::Offline
        } else {
            mode
        };
        let pins = if mode == Network::Refresh { &[] } else { pins };
        Self {
            mode,
            resolved: Mutex::default(),
            pins,
            fetched: Mutex::default(),
            on_progress: Box::new(on_progress),
        }
    }

    pub fn fetch(&self, file: &HubFile) -> Result<Option<PathBuf>> {
        let found = self.find(file)?;
        let mut fetched = self.fetched.lock();
        fetched.extend(found.clone().map(|found| (file.clone(), found)));
        Ok(found.map(|(_, path)| path))
    }

    /// One for each file that was fetched.
    pub fn pins(&self, sha256: impl Fn(&Path) -> Result<String>) -> Result<Vec<Pin>> {
        let pin = |(file, (commit, path)): (&HubFile, &(String, PathBuf))| {
            let HubFile {
                repository,
                revision,
                path: name,
            } = file.clone();
            Ok(Pin {
                repository,
                revision,
                commit: commit.clone(),
                sha256: [(name, sha256(path)?)].into(),
            })
        };
        self.fetched.lock().iter().map(pin).collect()
    }

    /// The paths of all files in the repository and revision of `file`.
    pub fn list(&self, file: &HubFile) -> Result<Vec<String>> {
        #[derive(serde::Deserialize)]
        struct Listing {
            siblings: Vec<HashMap<String, serde_json::Value>>,
        }
        ensure!(
            self.mode != Network::Offline,
            NotDownloaded(format!("the list of files of {}", file.repository))
        );
        let (repository, revision) = (
            utf8_percent_encode(&file.repository, PATH),
            utf8_percent_encode(&file.revision, SEGMENT),
        );
        let ask = || {
            let response = authorised(AGENT.get(format!(
                "{}/api/models/{repository}/revision/{revision}",
                endpoint()
            )))
            .call()?;
            require_success(&response)?;
            Ok(serde_json::from_str::<Listing>(&response.into_body().read_to_string()?)?.siblings)
        };
        let files =
            with_retries(ask).with_context(|| format!("cannot list hf://{}", file.repository))?;
        Ok(files
            .iter()
            .filter_map(|file| Some(file.get("rfilename")?.as_str()?.to_owned()))
            .collect())
    }

    fn find(&self, file: &HubFile) -> Result<Option<(String, PathBuf)>> {
        let cache = RepositoryCache::of(&file.repository)?;
        let revision = (file.repository.clone(), file.revision.clone());
        let pinned =
            Pin::find(self.pins, &file.repository, &file.revision).map(|pin| pin.commit.clone());
        let mut resolved = self.resolved.lock();
        let known = pinned
            .clone()
            .or_else(|| resolved.get(&revision).cloned())
            .or_else(|| {
                cache
                    .commit(&file.revision)
                    .filter(|_| self.mode != Network::Refresh)
            });
        if let Some(commit) = &known {
            let path = cache.snapshot(commit, &file.path);
            if path.is_file() || cache.absence(commit, &file.path).exists() {
                return Ok(path.is_file().then(|| (commit.clone(), path)));
            }
        }
        ensure!(
            self.mode != Network::Offline,
            NotDownloaded(file.to_string())
        );
        let failed = || format!("cannot download {file}");
        let Some(remote) =
            with_retries(|| look_up(file, known.as_deref().unwrap_or(&file.revision)))
                .with_context(failed)?
        else {
            return known
                .map_or(Ok(()), |commit| cache.mark_absent(&commit, &file.path))
                .map(|()| None);
        };
        let commit = known.unwrap_or_else(|| remote.commit.clone());
        // Other programs share the cache, and a pin says nothing of where the branch is.
        if pinned.is_none() {
            if cache.commit(&file.revision).is_none() {
                cache.set_commit(&file.revision, &commit)?;
            }
            resolved.insert(revision, commit.clone());
        }
        drop(resolved);
        let download = || {
            cache.add(&commit, &file.path, &remote.etag, |target| {
                self.download(file, &commit, &remote, target)
            })
        };
        with_retries(download)
            .map(|path| Some((commit.clone(), path)))
            .with_context(failed)
    }

    /// Moves refreshed branches and tags. Until then, the earlier download still works offline.
    pub fn keep_revisions(&self) -> Result<()> {
        let resolved = self.resolved.lock();
        resolved
            .iter()
            .try_for_each(|((repository, revision), commit)| {
                RepositoryCache::of(repository)?.set_commit(revision, commit)
            })
    }

    fn download(
        &self,
        file: &HubFile,
        commit: &str,
        remote: &Remote,
        target: &mut impl Write,
    ) -> Result<()> {
        let response = authorised(AGENT.get(url(file, commit))).call()?;
        require_success(&response)?;
        // The ETag of a large file is its SHA-256, and that of a small one its name in git.
        let (mut sha256, mut git) = (
            Sha256::new(),
            Sha1::new_with_prefix(format!("blob {}\0", remote.size.unwrap_or(0))),
        );
        let (mut received, name) = (0, file.to_string());
        for chunk in chunks(response.into_body().into_reader()) {
            let chunk = chunk?;
            target.write_all(&chunk)?;
            if remote.etag.len() == 64 {
                sha256.update(&chunk)
            } else {
                git.update(&chunk)
            }
            received += chunk.len() as u64;
            (self.on_progress)(&name, received, remote.size.unwrap_or(0));
        }
        (self.on_progress)(&name, received, received);
        ensure!(
            remote.size.is_none_or(|size| size == received),
            "the download ended after {received} bytes"
        );
        ensure!(
            remote.etag.len() != 64 || remote.etag == hex::encode(sha256.finalize()),
            "the download has the wrong SHA-256"
        );
        let has_git_name = is_commit(&remote.etag) && remote.size.is_some();
        ensure!(
            !has_git_name || remote.etag == hex::encode(git.finalize()),
            "the download has the wrong SHA-1"
        );
        Ok(())
    }
}

/// An answer that asking again would not change.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Refusal(String);

fn with_retries<T>(attempt: impl Fn() -> Result<T>) -> Result<T> {
    for pause in 1..ATTEMPTS {
        match attempt() {
            Err(error) if !error.is::<Refusal>() => {
                std::thread::sleep(Duration::from_millis(250) * pause)
            }
            done => return done,
        }
    }
    attempt()
}

/// How long the hub may stay silent.
fn patience() -> Duration {
    let seconds =
        hub_cache::variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse().ok());
    Duration::from_secs(seconds.unwrap_or(30u32).into())
}

/// Reads on another thread, because the client can limit only the whole transfer's time, and not a pause's.
fn chunks(mut body: impl Read + Send + 'static) -> impl Iterator<Item = Result<Vec<u8>>> {
    let (sender, receiver) = mpsc::sync_channel(16);
    std::thread::spawn(move || {
        let mut buffer = vec![0; 1 << 18];
        let reads =
            std::iter::repeat_with(|| body.read(&mut buffer).map(|count| buffer[..count].to_vec()));
        reads
            .take_while(|read| !read.as_ref().is_ok_and(Vec::is_empty))
            .try_for_each(|read| sender.send(read))
    });
    std::iter::from_fn(move || match receiver.recv_timeout(patience()) {
        Ok(read) => Some(read.map_err(Into::into)),
        Err(RecvTimeoutError::Timeout) => Some(Err(anyhow!(
            "the download stalled; HF_HUB_DOWNLOAD_TIMEOUT sets how many seconds to wait"
        ))),
        Err(RecvTimeoutError::Disconnected) => None,
    })
}

fn endpoint() -> String {
    hub_cache::variable("HF_ENDPOINT").map_or("https://huggingface.co".to_owned(), |url| {
        url.trim_end_matches('/').to_owned()
    })
}

fn url(file: &HubFile, revision: &str) -> String {
    let (repository, path) = (
        utf8_percent_encode(&file.repository, PATH),
        utf8_percent_encode(&file.path, PATH),
    );
    format!(
        "{}/{repository}/resolve/{}/{path}",
        endpoint(),
        utf8_percent_encode(revision, SEGMENT)
    )
}

fn authorised(request: RequestBuilder<WithoutBody>) -> RequestBuilder<WithoutBody> {
    match hub_cache::token() {
        Some(token) => request.header("authorization", format!("Bearer {token}")),
        None => request,
    }
}

/// Only the hub's own answer has the commit, so this follows redirects within the hub and none to a CDN.
fn look_up(file: &HubFile, revision: &str) -> Result<Option<Remote>> {
    let mut address = url(file, revision);
    for _ in 0..5 {
        let response = authorised(AGENT.head(&address))
            .config()
            .max_redirects(0)
            .build()
            .call()?;
        let header = |name| {
            response
                .headers()
                .get(name)
                .and_then(|value| value.to_str().ok())
        };
        let status = response.status();
        match header("location")
            .filter(|location| status.is_redirection() && location.starts_with('/'))
        {
            Some(location) => address = format!("{}{location}", endpoint()),
            None if status == 404
                && header("x-error-code").is_none_or(|code| code == "EntryNotFound") =>
            {
                return Ok(None);
            }
            None => {
                require_success(&response)?;
                let etag = header("x-linked-etag")
                    .or(header("etag"))
                    .map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
                let etag = etag.filter(|etag| {
                    !etag.is_empty()
                        && etag
                            .bytes()
                            .all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
                });
                let found = header("x-repo-commit")
                    .filter(|commit| is_commit(commit))
                    .zip(etag);
                let (commit, etag) = found.ok_or_else(|| {
                    Refusal(format!("{} does not answer as the hub does", endpoint()))
                })?;
                let size = header("x-linked-size")
                    .or(header("content-length").filter(|_| status.is_success()));
                return Ok(Some(Remote {
                    commit: commit.into(),
                    etag: etag.into(),
                    size: size.and_then(|size| size.parse().ok()),
                }));
            }
        }
    }
    bail!("the hub redirects in a circle")
}

fn require_success(response: &Response<Body>) -> Result<()> {
    let status = response.status();
    let advice = match status.as_u16() {
        200..=399 => return Ok(()),
        401 | 403 => "check the repository's name, and set HF_TOKEN if it is private or gated",
        404 => "check the repository's name and the revision",
        _ => bail!("the hub answered {status}"),
    };
    bail!(Refusal(format!("the hub answered {status}; {advice}")))
}
