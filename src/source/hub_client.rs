//! The three requests that qbuild makes of the Hugging Face Hub: list, look up and download.

use std::io::{self, Read, Write};
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use sha1::Sha1;
use sha2::{Digest as _, Sha256};
use ureq::http::Response;
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::hub_settings::{self, endpoint};
use super::location::HubFile;
use super::revision::is_commit;

/// What is escaped in one segment of a URL's path, and in several.
const SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const SEGMENTS: &AsciiSet = &SEGMENT.remove(b'/');

const ATTEMPTS: u32 = 3;
const MAX_REDIRECTS: usize = 5;

static AGENT: LazyLock<Agent> = LazyLock::new(|| {
    let timeout = Some(hub_settings::timeout());
    crate::http::client_config()
        .timeout_connect(timeout)
        .timeout_recv_response(timeout)
        .timeout_per_read(timeout)
        .build()
        .into()
});

/// What the hub says of a file before it is downloaded.
pub struct HubMetadata {
    pub commit: String,
    /// Holds nothing that would be unsafe in a file's name.
    pub etag: String,
    pub size: Option<u64>,
}

/// An answer that asking again would not change.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct HubRefusal(String);

pub fn with_retries<T>(attempt: impl Fn() -> Result<T>) -> Result<T> {
    for attempts_so_far in 1..ATTEMPTS {
        match attempt() {
            Err(error) if !error.is::<HubRefusal>() => {
                std::thread::sleep(Duration::from_millis(250) * attempts_so_far);
            }
            outcome => return outcome,
        }
    }
    attempt()
}

/// The paths of all files in a revision of a repository.
pub fn list(repository: &str, revision: &str) -> Result<Vec<String>> {
    #[derive(Deserialize)]
    struct RepositoryInfo {
        siblings: Vec<serde_json::Map<String, serde_json::Value>>,
    }

    let url = format!(
        "{}/api/models/{}/revision/{}",
        endpoint(),
        utf8_percent_encode(repository, SEGMENTS),
        utf8_percent_encode(revision, SEGMENT)
    );
    let response = with_token(AGENT.get(url)).call()?;
    require_success(&response)?;
    let info: RepositoryInfo = serde_json::from_str(&response.into_body().read_to_string()?)?;
    Ok(info
        .siblings
        .iter()
        .filter_map(|file| file.get("rfilename")?.as_str())
        .map(str::to_owned)
        .collect())
}

/// `None` if the revision has no such file.
///
/// Only the hub's own answer has the commit, so this follows redirects within the hub and none to a
/// CDN.
pub fn look_up(file: &HubFile, revision: &str) -> Result<Option<HubMetadata>> {
    let mut url = file_url(file, revision);
    for _ in 0..MAX_REDIRECTS {
        let response = with_token(AGENT.head(&url))
            .config()
            .max_redirects(0)
            .build()
            .call()?;
        if response.status().is_redirection()
            && let Some(location) = header(&response, "location")
            && location.starts_with('/')
        {
            url = format!("{}{location}", endpoint());
            continue;
        }
        // With another code, it is the repository or the revision that is missing.
        let error_code = header(&response, "x-error-code");
        if response.status() == 404 && matches!(error_code, None | Some("EntryNotFound")) {
            return Ok(None);
        }
        require_success(&response)?;
        let Some(metadata) = metadata_in(&response) else {
            let complaint = format!("{} does not answer as the hub does", endpoint());
            bail!(HubRefusal(complaint));
        };
        return Ok(Some(metadata));
    }
    bail!("the hub redirects in a circle")
}

/// The `x-linked` headers describe a large file, whose own response is a redirect.
fn metadata_in(response: &Response<Body>) -> Option<HubMetadata> {
    let commit = header(response, "x-repo-commit")?;
    let etag = header(response, "x-linked-etag").or(header(response, "etag"))?;
    let etag = etag.trim_start_matches("W/").trim_matches('"');
    // Both become names in the cache.
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-';
    if !is_commit(commit) || etag.is_empty() || !etag.bytes().all(is_plain) {
        return None;
    }
    let mut size = header(response, "x-linked-size");
    if size.is_none() && response.status().is_success() {
        size = header(response, "content-length");
    }
    Some(HubMetadata {
        commit: commit.to_owned(),
        etag: etag.to_owned(),
        size: size.and_then(|size| size.parse().ok()),
    })
}

/// Fails unless what came has the size and checksum in `metadata`. `on_progress` gets the bytes so
/// far and their total.
pub fn download(
    file: &HubFile,
    commit: &str,
    metadata: &HubMetadata,
    target: &mut impl Write,
    on_progress: impl Fn(u64, u64),
) -> Result<()> {
    let response = with_token(AGENT.get(file_url(file, commit))).call()?;
    require_success(&response)?;

    let mut body = response.into_body().into_reader();
    let mut checksum = EtagChecksum::new(metadata);
    let mut buffer = vec![0; 1 << 18];
    let mut received = 0;
    loop {
        let count = body.read(&mut buffer).map_err(explain_stall)?;
        if count == 0 {
            break;
        }
        target.write_all(&buffer[..count])?;
        checksum.update(&buffer[..count]);
        received += count as u64;
        on_progress(received, metadata.size.unwrap_or(0));
    }
    on_progress(received, received);

    ensure!(
        metadata.size.is_none_or(|size| size == received),
        "the download ended after {received} bytes"
    );
    checksum.verify(&metadata.etag)
}

fn explain_stall(error: io::Error) -> anyhow::Error {
    match ureq::Error::from(error) {
        ureq::Error::Timeout(_) => {
            anyhow!("the download stalled; HF_HUB_DOWNLOAD_TIMEOUT sets how many seconds to wait")
        }
        other => other.into_io().into(),
    }
}

/// The ETag of a large file is its SHA-256, and that of a small one its name in git.
enum EtagChecksum {
    Sha256(Sha256),
    GitBlob(Sha1),
    /// A mirror may give ETags of its own.
    Unknown,
}

impl EtagChecksum {
    fn new(metadata: &HubMetadata) -> Self {
        if metadata.etag.len() == 64 {
            return Self::Sha256(Sha256::new());
        }
        match metadata.size {
            Some(size) if is_commit(&metadata.etag) => {
                Self::GitBlob(Sha1::new_with_prefix(format!("blob {size}\0")))
            }
            _ => Self::Unknown,
        }
    }

    fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Sha256(hasher) => hasher.update(bytes),
            Self::GitBlob(hasher) => hasher.update(bytes),
            Self::Unknown => {}
        }
    }

    fn verify(self, etag: &str) -> Result<()> {
        let (algorithm, sum) = match self {
            Self::Sha256(hasher) => ("SHA-256", hex::encode(hasher.finalize())),
            Self::GitBlob(hasher) => ("SHA-1", hex::encode(hasher.finalize())),
            Self::Unknown => return Ok(()),
        };
        ensure!(sum == etag, "the download has the wrong {algorithm}");
        Ok(())
    }
}

fn file_url(file: &HubFile, revision: &str) -> String {
    format!(
        "{}/{}/resolve/{}/{}",
        endpoint(),
        utf8_percent_encode(&file.repository, SEGMENTS),
        utf8_percent_encode(revision, SEGMENT),
        utf8_percent_encode(&file.path, SEGMENTS)
    )
}

fn with_token(request: RequestBuilder<WithoutBody>) -> RequestBuilder<WithoutBody> {
    match hub_settings::token() {
        Some(token) => request.header("authorization", format!("Bearer {token}")),
        None => request,
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn require_success(response: &Response<Body>) -> Result<()> {
    let status = response.status();
    let advice = match status.as_u16() {
        200..=399 => return Ok(()),
        401 | 403 => "check the repository's name, and set HF_TOKEN if it is private or gated",
        404 => "check the repository's name and the revision",
        _ => bail!("the hub answered {status}"),
    };
    bail!(HubRefusal(format!("the hub answered {status}; {advice}")))
}
