//! Turns what a build looked at into paths whose modification times show any change of it.
//!
//! Make and Ninja know only those times. A name that comes, goes or is linked anew shows in the time of its folder.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use crate::lookups::ConsultedPaths;
use crate::paths::{PathResolver, real_folder};

pub struct Prerequisites {
    /// As the recipe spells them, so that they meet the rules that make them.
    pub files: BTreeSet<PathBuf>,
    /// With their links resolved.
    pub folders: BTreeSet<PathBuf>,
}

impl Prerequisites {
    pub fn of(consulted: ConsultedPaths) -> Self {
        let mut folders = deciding_folders(consulted.files.iter().chain(&consulted.tried));
        folders.extend(consulted.listed.iter().map(|folder| real_folder(folder)));
        Self {
            files: consulted.files,
            folders,
        }
    }

    /// Drops a file, or a folder with all that is in it.
    pub fn leave_out(&mut self, path: &Path) {
        let real_path = real_folder(path);
        let mut resolver = PathResolver::default();
        self.files
            .retain(|file| !resolver.file(file).starts_with(&real_path));
        self.folders
            .retain(|folder| !folder.starts_with(&real_path));
    }
}

/// The folders that decide where these paths lead: each that holds a link on the way, or lacks the next name.
fn deciding_folders<'a>(paths: impl Iterator<Item = &'a PathBuf>) -> BTreeSet<PathBuf> {
    let mut folders = BTreeSet::new();
    let mut seen = HashSet::new();
    // The dot gives a bare name a folder.
    let mut pending: Vec<PathBuf> = paths.map(|path| Path::new(".").join(path)).collect();
    while let Some(path) = pending.pop() {
        let Some(parent) = path.parent() else {
            continue;
        };
        if !seen.insert(path.clone()) {
            continue;
        }
        if let Ok(target) = path.read_link() {
            let folder = real_folder(parent);
            pending.push(folder.join(target));
            folders.insert(folder);
        } else if !path.exists() && parent.exists() {
            folders.insert(real_folder(parent));
        }
        pending.push(parent.to_owned());
    }
    folders
}
