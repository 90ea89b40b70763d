//! The three requests that qbuild makes of the Hugging Face Hub: list, look up and get.

use std::io::BufReader;
use std::sync::LazyLock;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use ureq::http::{Method, Request, Response, StatusCode};
use ureq::{Agent, Body};

use super::hub_errors::{HubError, header};
use super::hub_settings::{self, endpoint};
use super::location::{HubFile, with_repository_type};
use super::revision::is_commit;
use crate::http::{Client, ProxyRules, Redirect, Trust};

/// What is escaped in one segment of a URL's path, and in several.
const SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const SEGMENTS: &AsciiSet = &SEGMENT.remove(b'/');

/// A mirror may pass a request on to the hub itself, which then gets the token too.
const HUB_ORIGINS: &[&str] = &[hub_settings::DEFAULT_ENDPOINT];

static LOOKUPS: LazyLock<Client> = LazyLock::new(|| client(hub_settings::lookup_timeout()));
static DOWNLOADS: LazyLock<Client> = LazyLock::new(|| client(hub_settings::download_timeout()));

fn client(timeout: Duration) -> Client {
    let config = Agent::config_builder()
        .timeout_connect(Some(timeout))
        .timeout_recv_response(Some(timeout))
        .timeout_per_read(Some(timeout))
        // Sizes and ranges must count the file's own bytes.
        .accept_encoding("identity");
    Client::new(
        config,
        Trust::from_variables(&[]),
        ProxyRules::from_environment(),
    )
}

/// What the hub says of a path in a revision.
pub enum Lookup {
    Found {
        commit: String,
        metadata: HubMetadata,
    },
    Absent {
        commit: Option<String>,
    },
}

/// What the hub says of a file before it is downloaded.
pub struct HubMetadata {
    /// Holds nothing that would be unsafe in a file's name.
    pub etag: String,
    pub size: Option<u64>,
}

/// The paths of all files in a revision of a repository.
pub fn list(repository: &str, revision: &str) -> Result<Vec<String>, HubError> {
    #[derive(Deserialize)]
    struct RepositoryInfo {
        siblings: Vec<serde_json::Map<String, serde_json::Value>>,
    }

    let url = format!(
        "{}/api/{}/revision/{}",
        endpoint(),
        utf8_percent_encode(&with_repository_type(repository), SEGMENTS),
        utf8_percent_encode(revision, SEGMENT)
    );
    let response = LOOKUPS.follow(request(Method::GET, &url, 0)?, HUB_ORIGINS, |_| true)?;
    if !response.status().is_success() {
        return Err(HubError::of_response(&response));
    }
    let body = BufReader::new(response.into_body().into_reader());
    let info: RepositoryInfo = match serde_json::from_reader(body) {
        Ok(info) => info,
        Err(error) if error.is_io() => return Err(HubError::transient(error.to_string())),
        Err(_) => return Err(not_a_hub()),
    };
    Ok(info
        .siblings
        .iter()
        .filter_map(|file| file.get("rfilename")?.as_str())
        .map(str::to_owned)
        .collect())
}

pub fn look_up(file: &HubFile, revision: &str) -> Result<Lookup, HubError> {
    // A server further along may know the file, but not the commit.
    let mut earlier_commit = None;
    let should_follow = |redirect: Redirect| {
        if let Some(commit) = commit_in(redirect.response) {
            earlier_commit = Some(commit);
        }
        earlier_commit.is_none() || !describes_file(&redirect)
    };
    let request = request(Method::HEAD, &file_url(file, revision), 0)?;
    let response = LOOKUPS.follow(request, HUB_ORIGINS, should_follow)?;

    let commit = commit_in(&response).or(earlier_commit);
    if response.status().as_u16() >= 400 {
        if header(&response, "x-error-code") == Some("EntryNotFound") {
            return Ok(Lookup::Absent { commit });
        }
        return Err(HubError::of_response(&response));
    }
    match (commit, metadata_in(&response)) {
        (Some(commit), Some(metadata)) => Ok(Lookup::Found { commit, metadata }),
        _ => Err(not_a_hub()),
    }
}

/// Asks for a file from byte `start` on. The server may send all of it, or answer that it is shorter.
pub fn get(file: &HubFile, commit: &str, start: u64) -> Result<Response<Body>, HubError> {
    // Starting at the hub each time gives a fresh link to its CDN, since those expire.
    let request = request(Method::GET, &file_url(file, commit), start)?;
    let response = DOWNLOADS.follow(request, HUB_ORIGINS, |_| true)?;
    let is_past_end = start > 0 && response.status() == StatusCode::RANGE_NOT_SATISFIABLE;
    if response.status().is_success() || is_past_end {
        return Ok(response);
    }
    Err(HubError::of_response(&response))
}

/// The `x-linked` headers describe the file that a redirect leads to. A plain ETag does so only on the
/// way to a CDN, whose own would be another; within the hub it is that of the redirect's text.
fn describes_file(redirect: &Redirect) -> bool {
    let has = |name| redirect.response.headers().contains_key(name);
    has("x-linked-etag") || (has("etag") && !redirect.stays_home)
}

fn commit_in(response: &Response<Body>) -> Option<String> {
    let commit = header(response, "x-repo-commit")?;
    is_commit(commit).then(|| commit.to_owned())
}

fn metadata_in(response: &Response<Body>) -> Option<HubMetadata> {
    let etag = header(response, "x-linked-etag").or(header(response, "etag"))?;
    let etag = etag.trim_start_matches("W/").trim_matches('"');
    // It becomes a name in the cache.
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_+=".contains(&byte);
    if etag.is_empty() || !etag.bytes().all(is_plain) {
        return None;
    }
    let mut size = header(response, "x-linked-size");
    if size.is_none() && response.status().is_success() {
        size = header(response, "content-length");
    }
    Some(HubMetadata {
        etag: etag.to_owned(),
        size: size.and_then(|size| size.parse().ok()),
    })
}

/// The endpoint is not quoted, since it may hold a password.
fn not_a_hub() -> HubError {
    HubError::refused("the server does not answer as the hub does; check HF_ENDPOINT and any proxy")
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

fn request(method: Method, url: &str, first_byte: u64) -> Result<Request<()>, ureq::Error> {
    let mut request = Request::builder().method(method).uri(url);
    if let Some(token) = hub_settings::token() {
        request = request.header("authorization", format!("Bearer {token}"));
    }
    if first_byte > 0 {
        request = request.header("range", format!("bytes={first_byte}-"));
    }
    Ok(request.body(())?)
}
