//! Paths as the file system resolves them.

use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};

/// A folder with its links resolved, whether or not it exists yet.
pub fn real_folder(path: &Path) -> PathBuf {
    if let Ok(real) = path.canonicalize() {
        return real;
    }
    let absolute = std::path::absolute(Path::new(".").join(path)).unwrap_or_default();
    let mut real = PathBuf::new();
    for part in absolute.components() {
        if part == Component::ParentDir {
            real.pop();
        } else {
            real.push(part);
        }
        real = real.canonicalize().unwrap_or(real);
    }
    real
}

/// Resolves the paths of many files, and each of their folders once.
#[derive(Default)]
pub struct PathResolver {
    folders: HashMap<PathBuf, PathBuf>,
}

impl PathResolver {
    /// The last part is not followed, because a rename replaces a link and not its target.
    pub fn file(&mut self, path: &Path) -> PathBuf {
        let folder = path.parent().unwrap_or(path);
        let real = self
            .folders
            .entry(folder.to_owned())
            .or_insert_with(|| real_folder(folder));
        real.join(path.file_name().unwrap_or_default())
    }
}
