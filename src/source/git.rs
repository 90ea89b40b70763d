//! Checkouts of recipe repositories, made by the user's own git, and so with their credentials and
//! settings.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::revision::{Network, is_commit, is_hexadecimal};
use crate::digest::Digest;
use crate::paths::with_slashes;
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

/// The same bytes on every system, and no link that leads out of the folder.
const CHECKOUT_SETTINGS: [&str; 4] = [
    "core.autocrlf=false",
    "core.eol=lf",
    "core.attributesFile=",
    "core.symlinks=false",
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
        match folder.and_then(|folder| self.relative_path_from(folder)) {
            Some(path) => with_slashes(&path),
            None => self.url_without_credentials(),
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

    fn url_without_credentials(&self) -> String {
        self.url.replacen(self.credentials(), "", 1)
    }

    /// Up to and with the `@`. The user name of an SSH address is no secret, and is needed.
    fn credentials(&self) -> &str {
        let Some((scheme, rest)) = self.url.split_once("://") else {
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

    /// Returns the commit, and the folder with its files. `checkouts` keeps one folder for each
    /// commit.
    pub fn check_out(
        &self,
        checkouts: &Path,
        pinned: Option<&str>,
        network: Network,
    ) -> Result<(String, PathBuf)> {
        for argument in [self.url, self.revision] {
            // git would take a leading dash for an option.
            ensure!(
                !argument.is_empty() && !argument.starts_with('-'),
                "it is not a valid address or revision"
            );
        }
        let address = self.address();
        // This file holds the commit that the revision meant when it was last fetched.
        let key = Digest::of_json(&(address.to_string_lossy(), self.revision))?;
        let last_seen = checkouts.join(key.to_string());

        let known_commit = self.known_commit(pinned, network, &last_seen);
        if let Some(commit) = &known_commit
            && checkouts.join(commit).is_dir()
        {
            return Ok((commit.clone(), checkouts.join(commit)));
        }
        ensure!(
            network != Network::Offline,
            "it is not in the cache, and downloads are turned off"
        );

        fs_err::create_dir_all(checkouts)?;
        let work = scratch::folder_in(checkouts)?;
        let wanted = known_commit.as_deref().unwrap_or(self.revision);
        let commit = self.fetch(work.path(), &address, wanted)?;
        self.write_files(work.path(), &commit)?;

        let folder = checkouts.join(&commit);
        // Another build may have been faster, which is no failure.
        if let Err(error) = fs_err::rename(work.path(), &folder)
            && !folder.is_dir()
        {
            return Err(error.into());
        }
        fs_err::write(last_seen, &commit)?;
        Ok((commit, folder))
    }

    /// A local repository's path is made absolute, since git runs in another folder.
    fn address(&self) -> PathBuf {
        match std::path::absolute(self.base.join(self.url)) {
            Ok(path) if path.exists() => path,
            _ => self.url.into(),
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
        } else if is_commit(self.revision) {
            self.revision.to_owned()
        } else if network == Network::Offline {
            std::fs::read_to_string(last_seen).ok()?
        } else {
            return None;
        };
        is_commit(&commit).then_some(commit)
    }

    /// Fetches a revision into a new repository in `folder`, and returns its commit.
    fn fetch(&self, folder: &Path, address: &Path, wanted: &str) -> Result<String> {
        let git = |arguments: &[&str]| self.git(folder, arguments);
        let commit_of = |name: &str| git(&["rev-parse", "--verify", &format!("{name}^{{commit}}")]);

        let address = address.to_str().context("its path is not UTF-8")?;
        git(&["init", "--quiet", "--template="])?;
        git(&["remote", "add", "origin", address])?;
        let commit = match git(&[
            "fetch",
            "--quiet",
            "--depth=1",
            "--no-tags",
            "origin",
            wanted,
        ]) {
            Ok(_) => commit_of("FETCH_HEAD")?,
            // A server need not hand out a commit by its name, and knows none by a short one.
            Err(_) if is_hexadecimal(wanted) => {
                git(&["fetch", "--quiet", "--tags", "origin"])?;
                commit_of(wanted).map_err(|_| {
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
        Ok(commit)
    }

    /// Leaves only the commit's files in `folder`.
    fn write_files(&self, folder: &Path, commit: &str) -> Result<()> {
        let mut arguments = Vec::new();
        for setting in CHECKOUT_SETTINGS {
            arguments.extend(["-c", setting]);
        }
        arguments.extend(["checkout", "--quiet", "--detach", commit]);
        self.git(folder, &arguments)?;
        Ok(fs_err::remove_dir_all(folder.join(".git"))?)
    }

    /// Returns what git printed.
    fn git(&self, folder: &Path, arguments: &[&str]) -> Result<String> {
        let mut command = Command::new("git");
        for name in REPOSITORY_VARIABLES {
            command.env_remove(name);
        }
        let output = command
            .env("GIT_ATTR_NOSYSTEM", "1")
            .args(arguments)
            .current_dir(folder)
            .stdin(Stdio::null())
            .output()
            .context("cannot run `git`; install it, or put it on the PATH")?;
        if !output.status.success() {
            let complaint = self.without_secrets(&String::from_utf8_lossy(&output.stderr));
            bail!("git says: {}", complaint.trim());
        }
        Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }

    fn without_secrets(&self, message: &str) -> String {
        let mut message = message.replace(self.url, &self.url_without_credentials());
        for secret in self.credentials().split([':', '@']) {
            if !secret.is_empty() {
                message = message.replace(secret, "***");
            }
        }
        message
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn source(url: &str) -> GitSource<'_> {
        GitSource {
            url,
            revision: "main",
            base: Path::new("."),
        }
    }

    #[test]
    fn a_name_keeps_an_ssh_user_and_no_secret() {
        for (url, name) in [
            ("https://token@host.test/a.git", "https://host.test/a.git"),
            ("ssh://me:word@host.test/a.git", "ssh://host.test/a.git"),
            ("ssh://git@host.test/a.git", "ssh://git@host.test/a.git"),
            ("https://host.test/a@b.git", "https://host.test/a@b.git"),
            ("git@host.test:a.git", "git@host.test:a.git"),
        ] {
            assert_eq!(source(url).name_from(None), name);
        }
    }

    #[test]
    fn secrets_are_hidden_wherever_git_repeats_them() {
        let url = "https://alice:hunter2@host.test/a.git";
        assert_eq!(
            source(url).without_secrets(&format!("cannot read {url} with hunter2")),
            "cannot read https://host.test/a.git with ***"
        );
    }
}
