//! Gets the files of one commit by running the user's own git, and so with their credentials and
//! settings.

use std::collections::HashMap;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tempfile::TempDir;

use super::git_address::GitAddress;
use super::git_gaps::{Gap, Gaps};
use super::revision::{Network, is_git_commit, is_hexadecimal, is_sha256_commit};
use crate::{children, scratch};

/// Inside a git hook, these would point every command at the user's own repository.
const REPOSITORY_VARIABLES: [&str; 15] = [
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_ATTR_SOURCE",
    "GIT_COMMON_DIR",
    "GIT_CONFIG",
    "GIT_DIR",
    "GIT_GRAFT_FILE",
    "GIT_IMPLICIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_NAMESPACE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_PREFIX",
    "GIT_QUARANTINE_PATH",
    "GIT_REPLACE_REF_BASE",
    "GIT_SHALLOW_FILE",
    "GIT_WORK_TREE",
];

const SETTINGS: &[&str] = &[
    // The same files on every system. Windows lets only some users make links.
    "core.autocrlf=false",
    "core.eol=lf",
    "core.attributesFile=",
    #[cfg(unix)]
    "core.symlinks=true",
    // A user's relative path here would name programs among the fetched files.
    "core.hooksPath=.git/hooks",
    "core.fsmonitor=",
    // Nothing but the one commit, and no work in the background while `.git` is removed.
    "submodule.recurse=false",
    "fetch.recurseSubmodules=false",
    "maintenance.auto=false",
];

/// git's exit status is the same for every failure, so only its words tell them apart.
const OTHER_HASH_FUNCTION: &[&str] = &["mismatched algorithms", "repository's object format"];
const NO_ACCESS: &[&str] = &[
    "Authentication failed",
    "Could not read from remote repository",
    "could not read Password",
    "could not read Username",
    "unable to access",
    "' not found",
];

const LINK_MODE: &str = "120000";
const SUBMODULE_MODE: &str = "160000";

pub struct GitFetch<'a> {
    pub address: &'a GitAddress,
    /// A branch, a tag or a commit.
    pub revision: &'a str,
    /// git allows fewer protocols for an address that `.gitmodules` states.
    pub is_submodule: bool,
}

/// A commit's files, in a folder that is removed unless it is moved.
pub struct FetchedCommit {
    pub commit: String,
    folder: TempDir,
}

impl FetchedCommit {
    /// `destination` is absent or an empty folder.
    pub fn move_to(&self, destination: &Path) -> Result<()> {
        // Another build may have been faster, which is no failure.
        if let Err(error) = fs_err::rename(self.folder.path(), destination)
            && Gaps::read(destination).is_err()
        {
            return Err(error.into());
        }
        Ok(())
    }
}

impl GitFetch<'_> {
    /// Works in a new folder inside `checkouts`.
    pub fn run(&self, checkouts: &Path, network: Network) -> Result<FetchedCommit> {
        for argument in [self.address.as_argument(), self.revision] {
            // git would take a leading dash for an option.
            ensure!(
                !argument.is_empty() && !argument.starts_with('-'),
                "it is not a valid address or revision"
            );
        }
        ensure!(
            network != Network::Offline,
            "it is not in the cache, and downloads are turned off"
        );
        fs_err::create_dir_all(checkouts)?;
        let work = scratch::folder_in(checkouts)?;
        let folder = work.path();

        let commit = self.fetch_in_either_format(folder)?;
        ensure!(
            is_git_commit(&commit),
            "git calls its commit `{commit}`, which is neither SHA-1 nor SHA-256"
        );
        self.git(folder, &["checkout", "--quiet", "--detach", &commit])?;
        let gaps = self.find_gaps(folder)?;
        fs_err::remove_dir_all(folder.join(".git"))?;
        gaps.write(folder)?;
        Ok(FetchedCommit {
            commit,
            folder: work,
        })
    }

    /// A repository fetches only from one with the same hash function. Asking first would cost every user a second
    /// login, so the rare one is tried only once git has complained.
    fn fetch_in_either_format(&self, folder: &Path) -> Result<String> {
        if is_sha256_commit(self.revision) {
            return self.fetch(folder, "sha256");
        }
        match self.fetch(folder, "sha1") {
            Err(error) if says_any(&error, OTHER_HASH_FUNCTION) => {
                fs_err::remove_dir_all(folder.join(".git"))?;
                self.fetch(folder, "sha256")
            }
            outcome => outcome,
        }
    }

    /// Fetches the revision into a new repository in `folder`, and returns its commit.
    fn fetch(&self, folder: &Path, hash_function: &str) -> Result<String> {
        let git = |arguments: &[&str]| self.git(folder, arguments);
        let commit_of = |name: &str| git(&["rev-parse", "--verify", &format!("{name}^{{commit}}")]);
        let wanted = self.revision;

        // The variable wins over the user's settings, and unlike the option it is no error to an old git.
        self.output_of(
            self.command(folder)
                .env("GIT_DEFAULT_HASH", hash_function)
                .args(["init", "--quiet", "--template="]),
        )?;
        git(&["remote", "add", "origin", self.address.as_argument()])?;
        match git(&[
            "fetch",
            "--quiet",
            "--depth=1",
            "--no-tags",
            "origin",
            wanted,
        ]) {
            Ok(_) => commit_of("FETCH_HEAD"),
            // Another try would only ask for the password again.
            Err(error) if says_any(&error, NO_ACCESS) => Err(error),
            Err(error) if says_any(&error, OTHER_HASH_FUNCTION) => Err(error),
            // A server need not hand out a commit by its name, and knows none by a short one.
            Err(_) if is_hexadecimal(wanted) => {
                git(&["fetch", "--quiet", "--tags", "origin"])?;
                commit_of(wanted).map_err(|_| self.no_such_commit())
            }
            Err(error) => Err(error),
        }
    }

    fn no_such_commit(&self) -> anyhow::Error {
        let commit = self.revision;
        if self.is_submodule {
            return anyhow!("it has no commit {commit}");
        }
        anyhow!("it has no commit {commit}; if that was pinned, run `qbuild lock --update`")
    }

    /// Also empties the links that git wrote as text, so that nothing takes the text for content.
    fn find_gaps(&self, folder: &Path) -> Result<Gaps> {
        let mut gaps = Gaps::default();
        let mut urls = None;
        let entries = self.git(folder, &["ls-tree", "-r", "-z", "HEAD"])?;
        for (description, path) in entries
            .split('\0')
            .filter_map(|entry| entry.split_once('\t'))
        {
            let file = folder.join(path);
            let fields: Vec<&str> = description.split(' ').collect();
            let gap = match fields[..] {
                [SUBMODULE_MODE, _, commit] => Gap::Submodule {
                    url: urls
                        .get_or_insert_with(|| self.submodule_urls(folder))
                        .remove(path),
                    commit: commit.to_owned(),
                },
                [LINK_MODE, ..] if !cfg!(unix) && !file.is_symlink() => {
                    fs_err::remove_file(&file)?;
                    fs_err::create_dir(&file)?;
                    Gap::Link
                }
                _ => continue,
            };
            gaps.0.insert(path.to_owned(), gap);
        }
        Ok(gaps)
    }

    /// By path. A missing or broken `.gitmodules` gives none, which matters only once a submodule is used.
    fn submodule_urls(&self, folder: &Path) -> HashMap<String, String> {
        let arguments = ["config", "--blob=HEAD:.gitmodules", "--null", "--list"];
        let listing = self.git(folder, &arguments).unwrap_or_default();
        let settings: HashMap<&str, &str> = listing
            .split('\0')
            .filter_map(|setting| setting.split_once('\n'))
            .collect();
        let mut urls = HashMap::new();
        for (key, path) in &settings {
            if let Some(section) = key.strip_suffix(".path")
                && let Some(url) = settings.get(format!("{section}.url").as_str())
            {
                urls.insert(path.to_string(), url.to_string());
            }
        }
        urls
    }

    /// Returns what git printed.
    fn git(&self, folder: &Path, arguments: &[&str]) -> Result<String> {
        self.output_of(self.command(folder).args(arguments))
    }

    fn command(&self, folder: &Path) -> Command {
        let mut command = Command::new("git");
        for name in REPOSITORY_VARIABLES {
            command.env_remove(name);
        }
        for setting in SETTINGS {
            command.args(["-c", setting]);
        }
        if self.is_submodule {
            command.env("GIT_PROTOCOL_FROM_USER", "0");
        }
        // For `says_any`. Unlike `LC_ALL`, this leaves the encoding of a password alone.
        command.env("LANGUAGE", "en");
        command.env("GIT_ATTR_NOSYSTEM", "1").current_dir(folder);
        command
    }

    fn output_of(&self, command: &mut Command) -> Result<String> {
        let output = children::output(command)
            .context("cannot run `git`; install it, or put it on the PATH")?;
        if !output.status.success() {
            let complaint = String::from_utf8_lossy(&output.stderr);
            bail!(
                "git says: {}",
                self.address.without_secrets(complaint.trim())
            );
        }
        Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }
}

fn says_any(error: &anyhow::Error, phrases: &[&str]) -> bool {
    let message = error.to_string();
    phrases.iter().any(|phrase| message.contains(phrase))
}
