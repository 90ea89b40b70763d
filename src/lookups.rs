//! The record of all that a build asked of the file system, with the answers that it got.
//!
//! The code that looks for files writes it, and `--depfile` and `--watch` read it. While every answer stays the same,
//! another build would do the same.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use crate::paths::{FileSearch, PathResolver, SearchResult};
use crate::store::Stamp;

#[derive(Default)]
pub struct Lookups {
    /// Each as it was when the build first asked for it.
    paths: Mutex<BTreeMap<PathBuf, PathState>>,
    lock_files: Mutex<BTreeSet<PathBuf>>,
    searches: Mutex<Vec<PastSearch>>,
    /// What the build has written, by resolved path, and how it left each.
    own_writes: Mutex<HashMap<PathBuf, PathState>>,
}

/// What a path leads to.
#[derive(Clone, Copy, PartialEq)]
pub enum PathState {
    File(Stamp),
    /// A folder, a pipe or a device. Their times move without any bearing on the build.
    Other,
    Absent,
}

impl PathState {
    fn of(path: &Path) -> Self {
        match path.metadata() {
            Ok(metadata) if metadata.is_file() => Self::File(Stamp::from(&metadata)),
            Ok(_) => Self::Other,
            Err(_) => Self::Absent,
        }
    }
}

struct PastSearch {
    search: FileSearch,
    /// `None` if a folder could not be read.
    result: Option<SearchResult>,
}

impl PastSearch {
    /// The matches that have come or gone since.
    fn changed_paths(&self) -> Vec<PathBuf> {
        let folder = &self.search.folder;
        match (&self.result, &self.search.run()) {
            (Some(then), Ok(now)) => {
                let files = then.files.symmetric_difference(&now.files);
                let special = then.special_files.symmetric_difference(&now.special_files);
                files.chain(special).map(|name| folder.join(name)).collect()
            }
            (None, Err(_)) => Vec::new(),
            _ => vec![folder.clone()],
        }
    }
}

/// Where a build has looked.
#[derive(Default)]
pub struct ConsultedPaths {
    /// The files that it read.
    pub files: BTreeSet<PathBuf>,
    /// The folders whose entries it read.
    pub listed: BTreeSet<PathBuf>,
    /// The paths of which it only asked what they lead to, if anything.
    pub tried: BTreeSet<PathBuf>,
}

/// Writing the record.
impl Lookups {
    /// Call this before the path is read, so that a change during the build shows as one.
    pub fn note(&self, path: &Path) {
        let state = PathState::of(path);
        self.paths.lock().entry(path.to_owned()).or_insert(state);
    }

    pub fn note_lock_file(&self, path: &Path) {
        self.note(path);
        self.lock_files.lock().insert(path.to_owned());
    }

    /// Call this after the build has written or removed a file, which then counts as no change.
    pub fn note_own_write(&self, path: &Path) {
        let real_path = PathResolver::default().file(path);
        self.own_writes
            .lock()
            .insert(real_path, PathState::of(path));
    }

    /// Runs a search, and notes what it found.
    pub fn search(&self, search: FileSearch) -> io::Result<SearchResult> {
        let found = search.run();
        let result = found.as_ref().ok().cloned();
        self.searches.lock().push(PastSearch { search, result });
        found
    }
}

/// Reading the record.
impl Lookups {
    pub fn consulted(&self) -> ConsultedPaths {
        let mut consulted = ConsultedPaths::default();
        let lock_files = self.lock_files.lock();
        for path in self.paths.lock().keys() {
            if path.is_file() {
                consulted.files.insert(path.clone());
            } else if !lock_files.contains(path) {
                // A build that succeeds writes its lock file if it has any use for one.
                consulted.tried.insert(path.clone());
            }
        }
        for past in self.searches.lock().iter() {
            if let Some(result) = &past.result {
                consulted.listed.extend(result.listed.iter().cloned());
                consulted.tried.extend(result.tried.iter().cloned());
            }
        }
        consulted
    }

    /// Asks everything again. Returns the paths for which the answer differs, each as it is now.
    pub fn changes(&self) -> BTreeMap<PathBuf, PathState> {
        let mut changes = BTreeMap::new();
        for (path, then) in self.paths.lock().iter() {
            let now = PathState::of(path);
            if now != *then {
                changes.insert(path.clone(), now);
            }
        }
        for past in self.searches.lock().iter() {
            for path in past.changed_paths() {
                let now = PathState::of(&path);
                changes.insert(path, now);
            }
        }
        let own_writes = self.own_writes.lock();
        let mut resolver = PathResolver::default();
        changes.retain(|path, now| own_writes.get(&resolver.file(path)) != Some(now));
        changes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_was_asked_for_and_is_not_the_builds_own_is_a_change() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name: &str| folder.path().join(name);
        let write = |name: &str, text: &str| {
            crate::scratch::write_whole(&at(name), text.as_bytes()).unwrap();
        };
        let lookups = Lookups::default();
        let changed = || Vec::from_iter(lookups.changes().into_keys());
        lookups.note(&at("vocab.txt"));
        lookups.note_lock_file(&at("recipe.lock"));
        let search = FileSearch::new(&at("models"), "**/*.onnx").unwrap();
        lookups.search(search).unwrap();

        write("models/a/notes.txt", "");
        write("recipe.lock", "");
        lookups.note_own_write(&at("./recipe.lock"));
        assert!(changed().is_empty());

        let names = ["models/a/new.onnx", "recipe.lock", "vocab.txt"];
        for name in names {
            write(name, "another's");
        }
        assert_eq!(changed(), names.map(at));
    }
}
