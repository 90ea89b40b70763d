//! The one way to list files: a glob, matched from a folder.
//!
//! The `glob` crate only matches single names here. Its own walk panics at a name that is not UTF-8, follows links
//! in circles, and does not tell where it has looked.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::Result;
use glob::{Pattern, PatternError};

use super::names::{KNOWN_EXTENSIONS, has_extension};
use super::resolve::{PathResolver, real_folder};

/// Python writes this folder beside any module that it imports.
const PYTHON_CACHE: &str = "__pycache__";

/// The paths, from `folder` and in order, of the regular files that match a glob.
pub fn files_matching(folder: &Path, pattern: &str) -> Result<BTreeSet<PathBuf>> {
    Ok(FileSearch::new(folder, pattern)?.run()?.files)
}

/// Wildcards match no hidden name, and match the extensions that qbuild knows in any letter case. Links are followed.
pub struct FileSearch {
    pub folder: PathBuf,
    parts: Vec<GlobPart>,
    /// Each with the links of its folder resolved.
    left_out: Vec<PathBuf>,
}

/// What a search found, and where it looked.
#[derive(Clone, Default)]
pub struct SearchResult {
    /// The regular files that match, as paths from the search's folder.
    pub files: BTreeSet<PathBuf>,
    /// Likewise the pipes, devices and broken links. Opening one might never end.
    pub special_files: BTreeSet<PathBuf>,
    /// The folders whose entries were read.
    pub listed: BTreeSet<PathBuf>,
    /// The paths that were tried by name, and the links that were met. Some may lead nowhere.
    pub tried: BTreeSet<PathBuf>,
}

/// What stands between two slashes of a glob.
enum GlobPart {
    Literal(String),
    Wildcard(Pattern),
    /// `**`
    AnyDepth,
}

impl GlobPart {
    fn parse(text: &str) -> Result<Self, PatternError> {
        if text == "**" {
            return Ok(Self::AnyDepth);
        }
        if !has_wildcard(text) {
            return Ok(Self::Literal(text.to_owned()));
        }
        // The brackets that are added below could close one that the glob has left open.
        Pattern::new(text)?;
        let mut pattern = text.to_owned();
        for extension in KNOWN_EXTENSIONS {
            if has_extension(text, extension) {
                pattern.truncate(text.len() - extension.len());
                for letter in extension.chars() {
                    pattern += &format!("[{letter}{}]", letter.to_ascii_uppercase());
                }
            }
        }
        Ok(Self::Wildcard(Pattern::new(&pattern)?))
    }
}

pub fn has_wildcard(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

impl FileSearch {
    /// Only `pattern` is a glob, with `/` between its parts. A folder that does not exist holds nothing.
    pub fn new(folder: &Path, pattern: &str) -> Result<Self, PatternError> {
        let mut parts = Vec::new();
        for part in pattern.split('/') {
            if !matches!(part, "" | ".") {
                parts.push(GlobPart::parse(part)?);
            }
        }
        Ok(Self {
            folder: folder.to_owned(),
            parts,
            left_out: Vec::new(),
        })
    }

    /// Keeps wildcards from matching this file or folder, which need not exist yet.
    pub fn leave_out(&mut self, path: &Path) {
        self.left_out.push(real_folder(path));
        if path.is_symlink() {
            self.left_out.push(PathResolver::default().file(path));
        }
    }

    pub fn run(&self) -> io::Result<SearchResult> {
        let mut walk = FolderWalk {
            search: self,
            result: SearchResult::default(),
        };
        let mut matches = BTreeMap::from([(PathBuf::new(), walk.try_name(Path::new("")))]);
        for part in &self.parts {
            let mut deeper = BTreeMap::new();
            for (name, kind) in matches {
                if kind == EntryKind::Folder {
                    for entry in walk.matches_in(&name, part)? {
                        deeper.insert(entry.name, entry.kind);
                    }
                }
            }
            matches = deeper;
        }

        let mut result = walk.result;
        for (name, kind) in matches {
            if kind == EntryKind::File {
                result.files.insert(name);
            } else if kind == EntryKind::Special {
                result.special_files.insert(name);
            }
        }
        Ok(result)
    }
}

/// What a name leads to, after any links.
#[derive(Clone, Copy, PartialEq)]
enum EntryKind {
    File,
    Folder,
    Special,
    Absent,
}

impl From<std::fs::FileType> for EntryKind {
    fn from(file_type: std::fs::FileType) -> Self {
        if file_type.is_file() {
            Self::File
        } else if file_type.is_dir() {
            Self::Folder
        } else {
            Self::Special
        }
    }
}

struct FolderEntry {
    /// From the search's folder.
    name: PathBuf,
    kind: EntryKind,
}

/// A folder in a folder.
struct Subfolder {
    /// From the search's folder.
    name: PathBuf,
    real_path: PathBuf,
    is_link: bool,
}

/// One run of a search.
struct FolderWalk<'a> {
    search: &'a FileSearch,
    result: SearchResult,
}

impl FolderWalk<'_> {
    fn matches_in(&mut self, folder: &Path, part: &GlobPart) -> io::Result<Vec<FolderEntry>> {
        match part {
            GlobPart::Literal(literal) => {
                let name = folder.join(literal);
                let kind = self.try_name(&name);
                Ok(vec![FolderEntry { name, kind }])
            }
            GlobPart::Wildcard(pattern) => self.list(folder, Some(pattern)),
            GlobPart::AnyDepth => self.folders_from(folder),
        }
    }

    fn path_of(&self, name: &Path) -> PathBuf {
        // The dot stands in for an empty path, and collecting drops the slash that an empty name leaves.
        let path = Path::new(".").join(&self.search.folder).join(name);
        path.components().collect()
    }

    fn try_name(&mut self, name: &Path) -> EntryKind {
        let path = self.path_of(name);
        let kind = match path.metadata() {
            Ok(metadata) => metadata.file_type().into(),
            Err(_) if path.is_symlink() => EntryKind::Special,
            Err(_) => EntryKind::Absent,
        };
        self.result.tried.insert(path);
        kind
    }

    /// The entries of a folder that a wildcard matches. Without a pattern, those that `*` does.
    fn list(&mut self, folder: &Path, pattern: Option<&Pattern>) -> io::Result<Vec<FolderEntry>> {
        let path = self.path_of(folder);
        let real_path = real_folder(&path);
        let listing = match fs_err::read_dir(&path) {
            // It has been removed since it was found.
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            listing => listing?,
        };
        self.result.listed.insert(path);

        let mut entries = Vec::new();
        for entry in listing {
            let entry = entry?;
            let file_name = entry.file_name();
            // Only a wildcard can match the stand-in for a byte that is not UTF-8.
            let text = file_name.to_string_lossy();
            if text.starts_with('.')
                || text == PYTHON_CACHE
                || pattern.is_some_and(|pattern| !pattern.matches(&text))
                || self.search.left_out.contains(&real_path.join(&file_name))
            {
                continue;
            }
            let name = folder.join(&file_name);
            let kind = match entry.file_type() {
                Ok(file_type) if !file_type.is_symlink() => file_type.into(),
                _ => self.try_name(&name),
            };
            entries.push(FolderEntry { name, kind });
        }
        Ok(entries)
    }

    /// A folder and all below it. A link gives a folder a second name, unless the link is part of a loop.
    fn folders_from(&mut self, top: &Path) -> io::Result<Vec<FolderEntry>> {
        let real_top = real_folder(&self.path_of(top));
        let mut folders = Vec::new();
        let mut entered = HashSet::new();
        let mut pending = vec![Subfolder {
            name: top.to_owned(),
            real_path: real_top.clone(),
            is_link: false,
        }];
        // These wait for all the rest, and are followed only to folders that nothing else has led to.
        let mut looping_links = BTreeMap::new();
        loop {
            while let Some(folder) = pending.pop() {
                for subfolder in self.subfolders(&folder.name, &real_top)? {
                    if subfolder.is_link
                        && self.leads_to(&subfolder, &folder.real_path, &real_top)?
                    {
                        looping_links.insert(subfolder.name.clone(), subfolder);
                    } else {
                        pending.push(subfolder);
                    }
                }
                entered.insert(folder.real_path);
                folders.push(FolderEntry {
                    name: folder.name,
                    kind: EntryKind::Folder,
                });
            }
            let Some((_, link)) = looping_links.pop_first() else {
                return Ok(folders);
            };
            if !entered.contains(&link.real_path) {
                pending.push(link);
            }
        }
    }

    /// Leaves out each link to a folder that holds the link or `real_top`, such as `..` or `/`.
    fn subfolders(&mut self, folder: &Path, real_top: &Path) -> io::Result<Vec<Subfolder>> {
        let real_parent = real_folder(&self.path_of(folder));
        let mut subfolders = Vec::new();
        for FolderEntry { name, kind } in self.list(folder, None)? {
            if kind != EntryKind::Folder {
                continue;
            }
            let path = self.path_of(&name);
            let real_path = real_folder(&path);
            if !real_parent.starts_with(&real_path) && !real_top.starts_with(&real_path) {
                subfolders.push(Subfolder {
                    name,
                    real_path,
                    is_link: path.is_symlink(),
                });
            }
        }
        Ok(subfolders)
    }

    /// Whether some way down from `link` arrives at the folder `goal`.
    fn leads_to(&mut self, link: &Subfolder, goal: &Path, real_top: &Path) -> io::Result<bool> {
        let mut seen = HashSet::from([link.real_path.clone()]);
        let mut pending = vec![link.name.clone()];
        while let Some(folder) = pending.pop() {
            for subfolder in self.subfolders(&folder, real_top)? {
                if subfolder.real_path == goal {
                    return Ok(true);
                }
                if seen.insert(subfolder.real_path) {
                    pending.push(subfolder.name);
                }
            }
        }
        Ok(false)
    }
}

#[cfg(test)]
#[cfg(unix)]
mod tests {
    use std::os::unix::fs::symlink;

    use tempfile::TempDir;

    use super::*;
    use crate::paths::with_slashes;

    /// Each entry is a file, or a link as in `NAME -> TARGET`.
    fn tree(entries: &[impl AsRef<str>]) -> TempDir {
        let root = tempfile::tempdir().unwrap();
        for entry in entries {
            let link = entry.as_ref().split_once(" -> ");
            let path = root.path().join(link.map_or(entry.as_ref(), |link| link.0));
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            match link {
                Some((_, target)) => symlink(target, path).unwrap(),
                None => std::fs::write(path, "").unwrap(),
            }
        }
        root
    }

    fn found(folder: &Path, pattern: &str) -> Vec<String> {
        let files = files_matching(folder, pattern).unwrap();
        files.iter().map(|name| with_slashes(name)).collect()
    }

    #[test]
    fn globs_match_visible_files_in_order() {
        let root = tree(&[
            "b.onnx",
            "UP.ONNX",
            ".onnx",
            "a/m.onnx",
            "a/x/m.onnx",
            ".hidden/m.onnx",
            "__pycache__/m.pyc",
            "broken.onnx -> nowhere",
        ]);
        let cases: [(&str, &[&str]); 7] = [
            ("*.onnx", &["UP.ONNX", "b.onnx"]),
            ("u*.onnx", &[]),
            ("*/m.onnx", &["a/m.onnx"]),
            ("./**/m.onnx", &["a/m.onnx", "a/x/m.onnx"]),
            ("**/*", &["UP.ONNX", "a/m.onnx", "a/x/m.onnx", "b.onnx"]),
            (".hidden/*", &[".hidden/m.onnx"]),
            ("absent/*", &[]),
        ];
        for (pattern, expected) in cases {
            assert_eq!(found(root.path(), pattern), expected, "{pattern}");
        }
    }

    #[test]
    fn a_loop_of_links_gives_each_file_once() {
        let cases: [(&[&str], &[&str]); 5] = [
            (&["in/f", "in/a -> .", "in/b -> .", "in/c -> c"], &["f"]),
            (&["f", "in/a/g", "in/a/up -> ../..", "in/r -> /"], &["a/g"]),
            (
                &["in/a/f", "in/b/g", "in/a/b -> ../b", "in/b/a -> ../a"],
                &["a/f", "b/g"],
            ),
            (
                &["in/a/f", "b/g", "in/a/b -> ../../b", "b/a -> ../in/a"],
                &["a/b/g", "a/f"],
            ),
            // No loop passes through `latest`.
            (
                &["in/v1/f", "in/v1/self -> .", "in/latest -> v1"],
                &["latest/f", "v1/f"],
            ),
        ];
        for (entries, expected) in cases {
            assert_eq!(found(&tree(entries).path().join("in"), "**/*"), expected);
        }
    }

    #[test]
    fn folders_that_all_link_to_each_other_are_listed_once() {
        let mut entries = Vec::new();
        for from in 0..12 {
            entries.push(format!("{from}/file"));
            for to in 0..12 {
                entries.push(format!("{from}/{to} -> ../{to}"));
            }
        }
        assert_eq!(found(tree(&entries).path(), "**/*").len(), 12);
    }

    #[test]
    fn what_is_left_out_is_not_entered() {
        let root = tree(&["in/f", "in/out/g", "far/h", "in/cache -> ../far"]);
        let mut search = FileSearch::new(&root.path().join("in"), "**/*").unwrap();
        search.leave_out(&root.path().join("in/out"));
        search.leave_out(&root.path().join("in/cache"));
        let result = search.run().unwrap();
        assert_eq!(result.files, BTreeSet::from(["f".into()]));
        assert_eq!(result.listed, BTreeSet::from([root.path().join("in")]));
    }
}
