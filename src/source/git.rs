//! A repository and revision that a recipe includes: its name, its commit, and its checkout in the cache.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::git_address::GitAddress;
use super::git_checkout::Checkout;
use super::git_fetch::GitFetch;
use super::revision::{Network, is_git_commit};
use crate::digest::Digest;
use crate::paths::with_slashes;

/// Follows the commit in a checkout's name. Checkouts in the first layout have the bare commit.
const LAYOUT_SUFFIX: &str = "-2";

pub struct GitSource<'a> {
    pub url: &'a str,
    pub revision: &'a str,
    /// Where `url` starts if it is a relative path.
    pub base: &'a Path,
}

impl GitSource<'_> {
    /// What a lock file in `folder` calls the repository.
    pub fn name_from(&self, folder: Option<&Path>) -> String {
        match folder.and_then(|folder| self.relative_path_from(folder)) {
            Some(path) => with_slashes(&path),
            None => GitAddress::new(self.url).to_string(),
        }
    }

    /// `None` unless `url` is a relative path to another folder that exists.
    fn relative_path_from(&self, folder: &Path) -> Option<PathBuf> {
        if Path::new(self.url).is_absolute() {
            return None;
        }
        // The dot makes an empty path mean the working directory.
        let real = |path: &Path| Path::new(".").join(path).canonicalize().ok();
        let repository = real(&self.base.join(self.url))?;
        pathdiff::diff_paths(repository, real(folder)?).filter(|path| path != "")
    }

    /// Whether this is a repository on disk, other than the one that `checkout` came from.
    pub fn is_local_and_not(&self, checkout: &Checkout) -> bool {
        let Ok(address) = self.address() else {
            return true;
        };
        let folder = address.real_folder();
        let is_same = folder.is_some() && folder == checkout.address.real_folder();
        address.is_local() && !is_same
    }

    /// `checkouts` keeps one folder for each commit.
    pub fn check_out(
        &self,
        checkouts: &Path,
        pinned: Option<&str>,
        network: Network,
    ) -> Result<Checkout> {
        let address = self.address()?;
        let checkout_of = |commit: &str| Checkout {
            commit: commit.to_owned(),
            folder: checkouts.join(format!("{commit}{LAYOUT_SUFFIX}")),
            address: address.clone(),
            network,
            outdated: None,
        };
        // This file holds the commit that the revision meant when it was last fetched.
        let key = Digest::of_json(&(address.as_argument(), self.revision))?;
        let last_seen = checkouts.join(key.to_string());

        let known_commit = self.known_commit(pinned, network, &last_seen);
        if let Some(checkout) = known_commit.as_deref().map(checkout_of)
            && checkout.folder.is_dir()
        {
            return Ok(checkout);
        }
        let fetch = GitFetch {
            address: &address,
            revision: known_commit.as_deref().unwrap_or(self.revision),
            is_submodule: false,
        };
        match (fetch.run(checkouts, network), &known_commit) {
            (Ok(fetched), _) => {
                let checkout = checkout_of(&fetched.commit);
                fetched.move_to(&checkout.folder)?;
                fs_err::write(last_seen, &fetched.commit)?;
                Ok(checkout)
            }
            // A checkout in the first layout still has the plain files right.
            (Err(cause), Some(commit)) if checkouts.join(commit).is_dir() => Ok(Checkout {
                folder: checkouts.join(commit),
                outdated: Some(format!("{cause:#}")),
                ..checkout_of(commit)
            }),
            (Err(cause), _) => Err(cause),
        }
    }

    /// A local repository's path is made absolute, since git runs in another folder.
    fn address(&self) -> Result<GitAddress> {
        match std::path::absolute(self.base.join(self.url)) {
            Ok(path) if path.exists() && !self.url.is_empty() => {
                let text = path.to_str().context("its path is not UTF-8")?;
                Ok(GitAddress::new(text))
            }
            _ => Ok(GitAddress::new(self.url)),
        }
    }

    /// The commit to use, if that can be told without asking the repository.
    fn known_commit(
        &self,
        pinned: Option<&str>,
        network: Network,
        last_seen: &Path,
    ) -> Option<String> {
        let commit = if let Some(pinned) = pinned {
            pinned.to_owned()
        } else if is_git_commit(self.revision) {
            self.revision.to_owned()
        } else if network == Network::Offline {
            std::fs::read_to_string(last_seen).ok()?
        } else {
            return None;
        };
        is_git_commit(&commit).then_some(commit)
    }
}
