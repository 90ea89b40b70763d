//! The address of a git repository: where it leads, and which part of it is secret.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use percent_encoding::percent_decode_str;

/// A URL, `HOST:PATH`, or a path. It is shown without its credentials.
#[derive(Clone)]
pub struct GitAddress(String);

impl GitAddress {
    pub fn new(text: &str) -> Self {
        Self(text.to_owned())
    }

    /// With its credentials, for git alone.
    pub fn as_argument(&self) -> &str {
        &self.0
    }

    /// Whether git takes it for a place on this machine's disks.
    pub fn is_local(&self) -> bool {
        let has_host = match self.0.split_once(':') {
            Some((before, _)) => !before.contains('/'),
            None => false,
        };
        !has_host || self.0.starts_with("file://") || Path::new(&self.0).is_absolute()
    }

    /// `None` unless it is an absolute path, or a `file://` URL of one, that exists.
    pub fn real_folder(&self) -> Option<PathBuf> {
        let path = match self.0.strip_prefix("file://") {
            Some(rest) => PathBuf::from(percent_decode_str(rest).decode_utf8().ok()?.as_ref()),
            None => PathBuf::from(&self.0),
        };
        if !path.is_absolute() {
            return None;
        }
        path.canonicalize().ok()
    }

    /// The address of a submodule. One that starts with `./` or `../` starts at this one.
    pub fn of_submodule(&self, url: &str) -> Result<Self> {
        if !url.starts_with("./") && !url.starts_with("../") {
            return Ok(Self::new(url));
        }
        let (host, path) = self.split_host();
        let mut parts = Vec::new();
        for part in path.split(std::path::is_separator).chain(url.split('/')) {
            match part {
                "" | "." => {}
                ".." => {
                    parts
                        .pop()
                        .with_context(|| format!("its address {url} leads above {self}"))?;
                }
                _ => parts.push(part),
            }
        }
        Ok(Self(format!("{host}{}", parts.join("/"))))
    }

    /// All that comes before the repository's path, and that path.
    fn split_host(&self) -> (&str, &str) {
        let path = if let Some((_, rest)) = self.0.split_once("://") {
            rest.split_once('/').map_or("", |(_, path)| path)
        } else if self.is_local() {
            self.0.trim_start_matches('/')
        } else {
            let path = self.0.split_once(':').map_or("", |(_, path)| path);
            path.trim_start_matches('/')
        };
        self.0.split_at(self.0.len() - path.len())
    }

    /// Up to and with the `@`. The user name of an SSH address is no secret, and is needed.
    fn credentials(&self) -> &str {
        let Some((scheme, rest)) = self.0.split_once("://") else {
            return "";
        };
        let authority = rest.split('/').next().unwrap_or_default();
        let Some(at) = authority.rfind('@') else {
            return "";
        };
        let login = &authority[..=at];
        if scheme.starts_with("http") || login.contains(':') {
            login
        } else {
            ""
        }
    }

    pub fn without_secrets(&self, message: &str) -> String {
        let mut message = message.replace(&self.0, &self.to_string());
        for secret in self.credentials().split([':', '@']) {
            if !secret.is_empty() {
                message = message.replace(secret, "***");
            }
        }
        message
    }
}

impl fmt::Display for GitAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.replacen(self.credentials(), "", 1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_keeps_an_ssh_user_and_no_secret() {
        for (url, name) in [
            ("https://token@host.test/a.git", "https://host.test/a.git"),
            ("ssh://me:word@host.test/a.git", "ssh://host.test/a.git"),
            ("ssh://git@host.test/a.git", "ssh://git@host.test/a.git"),
            ("https://host.test/a@b.git", "https://host.test/a@b.git"),
            ("git@host.test:a.git", "git@host.test:a.git"),
        ] {
            assert_eq!(GitAddress::new(url).to_string(), name);
        }
    }

    #[test]
    fn secrets_are_hidden_wherever_git_repeats_them() {
        let url = "https://alice:hunter2@host.test/a.git";
        assert_eq!(
            GitAddress::new(url).without_secrets(&format!("cannot read {url} with hunter2")),
            "cannot read https://host.test/a.git with ***"
        );
    }

    #[test]
    fn paths_and_file_urls_are_local() {
        for url in ["a", "../a", "/a", "~/a", "./a:b", "file:///a"] {
            assert!(GitAddress::new(url).is_local(), "{url}");
        }
        for url in ["https://host.test/a", "git@host.test:a/b", "host.test:/a"] {
            assert!(!GitAddress::new(url).is_local(), "{url}");
        }
    }

    #[test]
    fn a_relative_submodule_stays_on_its_host() {
        for (parent, url, expected) in [
            ("https://h.test/a/b/", "../c", "https://h.test/a/c"),
            ("https://h.test/a/b", "./c", "https://h.test/a/b/c"),
            ("git@h.test:a/b.git", "../../c/d", "git@h.test:c/d"),
            ("h.test:/a/b", "../c", "h.test:/a/c"),
            ("/a/b/x/..", "../../c", "/c"),
            ("/a/b", "git@h.test:c", "git@h.test:c"),
        ] {
            let address = GitAddress::new(parent).of_submodule(url).unwrap();
            assert_eq!(address.as_argument(), expected);
        }
        let parent = GitAddress::new("https://token@h.test/a");
        assert!(parent.of_submodule("../../other.test/a").is_err());
    }
}
