//! The `HF_*` variables, read as `huggingface_hub` reads them.

use std::env;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

pub const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

pub fn is_offline() -> bool {
    is_true(variable("HF_HUB_OFFLINE").or_else(|| variable("TRANSFORMERS_OFFLINE")))
}

/// Without a slash at its end.
pub fn endpoint() -> String {
    match variable("HF_ENDPOINT") {
        Some(url) => url.trim_end_matches('/').to_owned(),
        None => DEFAULT_ENDPOINT.to_owned(),
    }
}

/// How long the hub may stay silent during a download.
pub fn download_timeout() -> Duration {
    seconds("HF_HUB_DOWNLOAD_TIMEOUT").unwrap_or(DEFAULT_TIMEOUT)
}

/// How long the hub may stay silent when it is asked about a file.
pub fn lookup_timeout() -> Duration {
    seconds("HF_HUB_ETAG_TIMEOUT").unwrap_or_else(download_timeout)
}

pub fn cache_folder() -> Option<PathBuf> {
    path("HF_HUB_CACHE")
        .or_else(|| path("HUGGINGFACE_HUB_CACHE"))
        .or_else(|| Some(home()?.join("hub")))
}

pub fn token() -> Option<String> {
    if is_true(variable("HF_HUB_DISABLE_IMPLICIT_TOKEN")) {
        return None;
    }
    let given = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN"));
    given.and_then(clean_token).or_else(saved_token)
}

fn saved_token() -> Option<String> {
    let file = path("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")))?;
    clean_token(std::fs::read_to_string(file).ok()?)
}

fn clean_token(text: String) -> Option<String> {
    match text.replace(['\r', '\n'], "").trim() {
        "" => None,
        token => Some(token.to_owned()),
    }
}

fn home() -> Option<PathBuf> {
    if let Some(home) = path("HF_HOME") {
        return Some(home);
    }
    let caches = path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")))?;
    Some(caches.join("huggingface"))
}

/// Expands `~`, `~USER`, `$NAME` and `${NAME}`, which a shell does not do for a value in quotes or in
/// a container's settings. What is unknown stays as it is.
fn path(name: &str) -> Option<PathBuf> {
    let value = env::var_os(name).filter(|value| !value.is_empty())?;
    let Some(text) = value.to_str() else {
        return Some(value.into());
    };
    let with_variables = |text: &str| {
        let expanded = shellexpand::env_with_context_no_errors(text, |name| env::var(name).ok());
        PathBuf::from(expanded.as_ref())
    };
    let (first, rest) = text.split_at(text.find(std::path::is_separator).unwrap_or(text.len()));
    let Some(mut home) = first.strip_prefix('~').and_then(home_of) else {
        return Some(with_variables(text));
    };
    home.as_mut_os_string().push(with_variables(rest));
    Some(home)
}

/// An empty name stands for the present user.
fn home_of(user: &str) -> Option<PathBuf> {
    match user {
        "" => env::home_dir(),
        #[cfg(unix)]
        _ => Some(nix::unistd::User::from_name(user).ok()??.dir),
        #[cfg(not(unix))]
        _ => None,
    }
}

/// Zero counts as unset.
fn seconds(name: &str) -> Option<Duration> {
    let seconds: NonZeroU32 = variable(name)?.trim().parse().ok()?;
    Some(Duration::from_secs(seconds.get().into()))
}

/// An empty variable counts as unset.
fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_true(value: Option<String>) -> bool {
    let value = value.unwrap_or_default().to_lowercase();
    ["1", "on", "yes", "true"].contains(&value.as_str())
}
