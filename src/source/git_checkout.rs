//! The files of a commit in the cache. Before a path among them is read, this makes sure that it gives the content that
//! the commit means.

use std::collections::HashSet;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use glob::{MatchOptions, Pattern};

use super::git_address::GitAddress;
use super::git_fetch::GitFetch;
use super::git_gaps::{Gap, Gaps};
use super::revision::Network;
use crate::paths::with_slashes;

/// As many as every system follows in one path.
const MAX_LINKS: usize = 32;
/// No link's target is longer, and no Git LFS pointer.
const MAX_STAND_IN_BYTES: u64 = 4096;
const LFS_POINTER_START: &[u8] = b"version https://git-lfs.github.com/spec/";

pub struct Checkout {
    pub commit: String,
    pub folder: PathBuf,
    pub(super) address: GitAddress,
    pub(super) network: Network,
    /// For a folder in the first layout, which has links as text and no submodules: why it was not fetched again.
    pub(super) outdated: Option<String>,
}

impl Checkout {
    /// Whether `path` stays in the repository. If so, it is ready to be read, or absent. It is an error if it meets a
    /// broken link, a submodule that cannot be fetched, or a Git LFS pointer.
    ///
    /// `below` is a glob for what else will be read, should the path be a folder.
    pub fn provide(&self, path: &Path, below: &[&str]) -> Result<bool> {
        let Some(stated) = self.name_of(path) else {
            return Ok(false);
        };
        let Some(real) = self.follow(Path::new(""), &stated, &mut 0)? else {
            return Ok(false);
        };
        self.provide_matches(&real, below, &mut HashSet::new())?;
        Ok(true)
    }

    /// The rest of a path that starts at the checkout's folder.
    fn name_of(&self, path: &Path) -> Option<PathBuf> {
        let folder = std::path::absolute(&self.folder).ok()?;
        let path = std::path::absolute(path).ok()?;
        Some(path.strip_prefix(folder).ok()?.to_owned())
    }

    /// Walks `path` from `start` as the system will, and returns the place without links, or `None` if the path itself
    /// leads out. Places are relative to the checkout.
    fn follow(&self, start: &Path, path: &Path, links: &mut usize) -> Result<Option<PathBuf>> {
        let mut place = start.to_owned();
        for part in path.components() {
            match part {
                Component::CurDir => {}
                Component::ParentDir if place.pop() => {}
                Component::Normal(name) => place = self.enter(place.join(name), links)?,
                _ => return Ok(None),
            }
        }
        Ok(Some(place))
    }

    /// Only the last part of `place` can be a link. Returns where it leads.
    fn enter(&self, place: PathBuf, links: &mut usize) -> Result<PathBuf> {
        let path = self.folder.join(&place);
        if path.is_symlink() {
            return self.follow_link(&place, links);
        }
        if path.is_file() {
            self.refuse_stand_in(&place)?;
        } else if path.is_dir() && fs_err::read_dir(&path)?.next().is_none() {
            // git has no empty folders of its own.
            self.fill_gap(&place)?;
        }
        Ok(place)
    }

    fn follow_link(&self, link: &Path, links: &mut usize) -> Result<PathBuf> {
        let name = with_slashes(link);
        *links += 1;
        ensure!(*links <= MAX_LINKS, "the link {name} leads in a loop");

        let path = self.folder.join(link);
        let target = fs_err::read_link(&path)?;
        let shown = target.display();
        let Some(place) = self.follow(link.parent().unwrap_or(link), &target, links)? else {
            bail!("{name} is a link to {shown}, outside the repository");
        };
        ensure!(
            path.exists(),
            "{name} is a link to {shown}, which does not exist"
        );
        Ok(place)
    }

    /// Refuses a file that only names the content that it stands for.
    fn refuse_stand_in(&self, file: &Path) -> Result<()> {
        let path = self.folder.join(file);
        if fs_err::metadata(&path)?.len() > MAX_STAND_IN_BYTES {
            return Ok(());
        }
        let bytes = fs_err::read(&path)?;
        ensure!(
            !bytes.starts_with(LFS_POINTER_START),
            "{} is only a Git LFS pointer; set Git LFS up with `git lfs install`, and delete {}",
            with_slashes(file),
            self.folder.display()
        );
        if self.outdated.is_some() && may_be_a_link(&path, &bytes) {
            self.require_current(file, "link")?;
        }
        Ok(())
    }

    fn require_current(&self, place: &Path, kind: &str) -> Result<()> {
        if let Some(cause) = &self.outdated {
            bail!(
                "{} may be a {kind}, which an earlier qbuild did not keep, and the commit cannot be fetched again: {cause}",
                with_slashes(place)
            );
        }
        Ok(())
    }

    /// Goes down through the submodules that hold `place`, since each address may start at the one before.
    fn fill_gap(&self, place: &Path) -> Result<()> {
        self.require_current(place, "submodule")?;
        let name = with_slashes(place);
        let mut repository = PathBuf::new();
        let mut address = self.address.clone();
        loop {
            let Gaps(gaps) = Gaps::read(&self.folder.join(&repository))?;
            let (path, gap) = gaps
                .into_iter()
                .find(|(path, _)| place.starts_with(repository.join(path)))
                .with_context(|| format!("{name} is empty; delete {}", self.folder.display()))?;
            let Gap::Submodule { url, commit } = gap else {
                bail!("{name} is a link, and git makes none here; see its setting `core.symlinks`");
            };
            let failure = || format!("cannot fetch the submodule {name}");
            address = url
                .context(".gitmodules has no address for it")
                .and_then(|url| address.of_submodule(&url))
                .with_context(failure)?;
            repository.push(path);
            if repository == place {
                return self
                    .fetch_submodule(place, &address, &commit)
                    .with_context(|| format!("{} from {address}", failure()));
            }
        }
    }

    fn fetch_submodule(&self, place: &Path, address: &GitAddress, commit: &str) -> Result<()> {
        let fetch = GitFetch {
            address,
            revision: commit,
            is_submodule: true,
        };
        let checkouts = self.folder.parent().unwrap_or(&self.folder);
        fetch
            .run(checkouts, self.network)?
            .move_to(&self.folder.join(place))
    }

    /// `glob` is a pattern for each level below `folder`. `seen` ends the walk where links lead back up.
    fn provide_matches(
        &self,
        folder: &Path,
        glob: &[&str],
        seen: &mut HashSet<(PathBuf, usize)>,
    ) -> Result<()> {
        let Some((&first, rest)) = glob.split_first() else {
            return Ok(());
        };
        if !self.folder.join(folder).is_dir() || !seen.insert((folder.to_owned(), glob.len())) {
            return Ok(());
        }
        let mut below = rest;
        if first == "**" {
            self.provide_matches(folder, rest, seen)?;
            below = glob;
        }
        for place in self.entries_matching(folder, first)? {
            let is_read = below.is_empty() || self.folder.join(&place).is_dir();
            match self.enter(place, &mut 0) {
                Ok(real) => self.provide_matches(&real, below, seen)?,
                Err(error) if is_read => return Err(error),
                // The glob looks only for folders here.
                Err(_) => {}
            }
        }
        Ok(())
    }

    /// A bad pattern matches nothing. It is refused where the glob is searched.
    fn entries_matching(&self, folder: &Path, pattern: &str) -> Result<Vec<PathBuf>> {
        let Ok(pattern) = Pattern::new(pattern) else {
            return Ok(Vec::new());
        };
        let options = MatchOptions {
            case_sensitive: false,
            require_literal_leading_dot: true,
            ..MatchOptions::new()
        };
        let mut places = Vec::new();
        for entry in fs_err::read_dir(self.folder.join(folder))? {
            let name = entry?.file_name();
            if pattern.matches_with(&name.to_string_lossy(), options) {
                places.push(folder.join(name));
            }
        }
        places.sort();
        Ok(places)
    }
}

/// Whether a file's whole content could be the target of a link in its place.
fn may_be_a_link(file: &Path, content: &[u8]) -> bool {
    let Ok(text) = str::from_utf8(content) else {
        return false;
    };
    if text.is_empty() || text.contains(['\n', '\0', '"', '{', '=']) {
        return false;
    }
    text.contains('/') || file.with_file_name(text).exists()
}
