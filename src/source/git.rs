//! Checkouts of recipe repositories, made by the user's own git, and so with their credentials and settings.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};

use super::Network;
use super::hub_cache::is_commit;
use crate::digest::Digest;
use crate::scratch;

/// Inside a git hook, these would point every command at the user's own repository.
const REPOSITORY_VARIABLES: [&str; 6] = [
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_COMMON_DIR",
    "GIT_OBJECT_DIRECTORY",
    "GIT_NAMESPACE",
];

pub struct GitSource<'a> {
    pub url: &'a str,
    pub revision: &'a str,
    /// Where `url` starts if it is a relative path.
    pub base: &'a Path,
}

impl GitSource<'_> {
    /// What a lock file in `folder` calls the repository.
    pub fn name_from(&self, folder: Option<&Path>) -> String {
        let real = |path: &Path| Path::new(".").join(path).canonicalize().ok();
        let relative = || pathdiff::diff_paths(real(&self.base.join(self.url))?, real(folder?)?);
        let relative = relative()
            .filter(|_| Path::new(self.url).is_relative())
            .filter(|path| path != "");
        relative.map_or_else(
            || self.repository(),
            |path| {
                path.to_string_lossy()
                    .replace(std::path::MAIN_SEPARATOR, "/")
            },
        )
    }

    /// The address without any password or token.
    fn repository(&self) -> String {
        self.url.replacen(self.credentials(), "", 1)
    }

    /// Up to and with the `@`. The user name of an SSH address is no secret, and is needed.
    fn credentials(&self) -> &str {
        let (scheme, rest) = self.url.split_once("://").unwrap_or_default();
        let end = rest
            .split('/')
            .next()
            .and_then(|host| host.rfind('@'))
            .map_or(0, |at| at + 1);
        if scheme.starts_with("http") || rest[..end].contains(':') {
            &rest[..end]
        } else {
            ""
        }
    }

    /// Returns the commit, and the folder with its files. `checkouts` keeps one folder for each commit.
    pub fn check_out(
        &self,
        checkouts: &Path,
        pinned: Option<&str>,
        network: Network,
    ) -> Result<(String, PathBuf)> {
        ensure!(
            ![self.url, self.revision]
                .iter()
                .any(|text| text.is_empty() || text.starts_with('-')),
            "it is not a valid address or revision"
        );
        let local = std::path::absolute(self.base.join(self.url))
            .ok()
            .filter(|path| path.exists());
        let address = local.unwrap_or_else(|| self.url.into());
        let memo = checkouts
            .join(Digest::of_json(&(address.to_string_lossy(), self.revision))?.to_string());
        let last_seen = || {
            std::fs::read_to_string(&memo)
                .ok()
                .filter(|_| network == Network::Offline)
        };
        let stated = Some(self.revision).filter(|revision| is_commit(revision));
        let known = pinned
            .or(stated)
            .map(str::to_owned)
            .or_else(last_seen)
            .filter(|commit| is_commit(commit));
        if let Some(commit) = known
            .clone()
            .filter(|commit| checkouts.join(commit).is_dir())
        {
            return Ok((commit.clone(), checkouts.join(commit)));
        }
        ensure!(
            network != Network::Offline,
            "it is not in the cache, and downloads are turned off"
        );

        fs_err::create_dir_all(checkouts)?;
        let work = scratch::folder_in(checkouts)?;
        let git = |arguments: &[&str]| self.git(work.path(), arguments);
        let wanted = known.as_deref().unwrap_or(self.revision);
        git(&["init", "--quiet", "--template="])?;
        git(&[
            "remote",
            "add",
            "origin",
            address.to_str().context("its path is not UTF-8")?,
        ])?;
        let find = |name: &str| git(&["rev-parse", "--verify", &format!("{name}^{{commit}}")]);
        let commit = match git(&[
            "fetch",
            "--quiet",
            "--depth=1",
            "--no-tags",
            "origin",
            wanted,
        ]) {
            Ok(_) => find("FETCH_HEAD")?,
            // A server need not hand out a commit by its name, and knows none by a short one.
            Err(_) if wanted.bytes().all(|byte| byte.is_ascii_hexdigit()) => {
                git(&["fetch", "--quiet", "--tags", "origin"])?;
                find(wanted).map_err(|_| {
                    anyhow!(
                        "it has no commit {wanted}; if that was pinned, run `qbuild lock --update`"
                    )
                })?
            }
            Err(error) => return Err(error),
        };
        ensure!(
            is_commit(&commit),
            "git calls its commit `{commit}`, and only SHA-1 repositories are supported"
        );
        // The same bytes on every system, and no link that leads out of the folder.
        let settings = [
            "-c",
            "core.autocrlf=false",
            "-c",
            "core.eol=lf",
            "-c",
            "core.attributesFile=",
            "-c",
            "core.symlinks=false",
        ];
        git(&[&settings[..], &["checkout", "--quiet", "--detach", &commit]].concat())?;
        fs_err::remove_dir_all(work.path().join(".git"))?;
        let folder = checkouts.join(&commit);
        // Another build may have been faster.
        fs_err::rename(work.path(), &folder)
            .or_else(|error| if folder.is_dir() { Ok(()) } else { Err(error) })?;
        fs_err::write(memo, &commit)?;
        Ok((commit, folder))
    }

    fn git(&self, folder: &Path, arguments: &[&str]) -> Result<String> {
        let mut command = Command::new("git");
        REPOSITORY_VARIABLES
            .iter()
            .for_each(|name| _ = command.env_remove(name));
        let done = command
            .env("GIT_ATTR_NOSYSTEM", "1")
            .args(arguments)
            .current_dir(folder)
            .stdin(Stdio::null())
            .output();
        let done = done.context("cannot run `git`; install it, or put it on the PATH")?;
        let secrets = self
            .credentials()
            .split([':', '@'])
            .filter(|secret| !secret.is_empty());
        let complaint = String::from_utf8_lossy(&done.stderr).replace(self.url, &self.repository());
        ensure!(
            done.status.success(),
            "git says: {}",
            secrets
                .fold(complaint, |text, secret| text.replace(secret, "***"))
                .trim()
        );
        Ok(String::from_utf8_lossy(&done.stdout).trim().to_owned())
    }
}
