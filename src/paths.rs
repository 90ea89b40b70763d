//! Paths as the file system resolves them, and the files in a folder.

use std::collections::HashMap;
use std::path::{Component, MAIN_SEPARATOR, Path, PathBuf};

use anyhow::Result;
use glob::{MatchOptions, Pattern};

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

/// A relative path with `/` between its parts, as recipes, lock files and manifests write it.
pub fn with_slashes(path: &Path) -> String {
    path.to_string_lossy().replace(MAIN_SEPARATOR, "/")
}

/// Glob options under which wildcards match no hidden file.
pub fn visible_files() -> MatchOptions {
    MatchOptions {
        require_literal_leading_dot: true,
        ..MatchOptions::new()
    }
}

/// The names, from `folder`, of the files that match a glob.
pub fn files_matching(folder: &Path, pattern: &str, options: MatchOptions) -> Result<Vec<String>> {
    let folder = fs_err::canonicalize(folder)?;
    let pattern = format!("{}/{pattern}", Pattern::escape(&folder.to_string_lossy()));
    let mut names = Vec::new();
    for path in glob::glob_with(&pattern, options)? {
        let path = path?;
        let name = with_slashes(path.strip_prefix(&folder)?);
        // Python writes these beside any module that it imports.
        if path.is_file() && !name.contains("__pycache__/") {
            names.push(name);
        }
    }
    Ok(names)
}
