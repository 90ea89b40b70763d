//! The `HF_*` variables, read as `huggingface_hub` reads them.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

pub fn is_offline() -> bool {
    is_on("HF_HUB_OFFLINE")
}

/// Without a slash at its end.
pub fn endpoint() -> String {
    match variable("HF_ENDPOINT") {
        Some(url) => url.trim_end_matches('/').to_owned(),
        None => "https://huggingface.co".to_owned(),
    }
}

/// How long the hub may stay silent.
pub fn timeout() -> Duration {
    let seconds: Option<u32> =
        variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse().ok());
    Duration::from_secs(seconds.unwrap_or(30).into())
}

pub fn cache_folder() -> Option<PathBuf> {
    match variable("HF_HUB_CACHE").or_else(|| variable("HUGGINGFACE_HUB_CACHE")) {
        Some(folder) => Some(folder.into()),
        None => Some(home()?.join("hub")),
    }
}

pub fn token() -> Option<String> {
    if is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return None;
    }
    let token = variable("HF_TOKEN")
        .or_else(|| variable("HUGGING_FACE_HUB_TOKEN"))
        .or_else(saved_token)?;
    match token.trim() {
        "" => None,
        token => Some(token.to_owned()),
    }
}

fn saved_token() -> Option<String> {
    let path = match variable("HF_TOKEN_PATH") {
        Some(path) => path.into(),
        None => home()?.join("token"),
    };
    std::fs::read_to_string(path).ok()
}

fn home() -> Option<PathBuf> {
    if let Some(home) = variable("HF_HOME") {
        return Some(home.into());
    }
    let caches = match variable("XDG_CACHE_HOME") {
        Some(folder) => folder.into(),
        None => env::home_dir()?.join(".cache"),
    };
    Some(caches.join("huggingface"))
}

/// An empty variable counts as unset.
fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_on(name: &str) -> bool {
    let value = variable(name).unwrap_or_default().to_lowercase();
    ["1", "on", "yes", "true"].contains(&value.as_str())
}
