//! Reads a recipe and the files that it includes into one table.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::error::Document;
use super::item::{Item, Table, Value};
use super::{KEYS, LoadOptions, RecipeError, Result, output};
use crate::source::{GitSource, LockFile, Network, Pin};
use crate::suggest;

const VERSION: i64 = 1;
const MAX_BYTES: u64 = 16 << 20;
const MAX_INCLUDES: usize = 256;

pub const STANDARD: &[(&str, &str)] = &[
    (
        "std:onnx-community",
        include_str!("../../recipes/std/onnx-community.toml"),
    ),
    (
        "std:optimix",
        include_str!("../../recipes/std/optimix.toml"),
    ),
    ("std:sherpa", include_str!("../../recipes/std/sherpa.toml")),
    (
        "std:transformers-files",
        include_str!("../../recipes/std/transformers-files.toml"),
    ),
];

/// A recipe with its includes merged in.
#[derive(Default)]
pub struct Loaded {
    pub root: Table,
    pub paths: Vec<PathBuf>,
    pub lock: LockFile,
    pub git: Vec<Pin>,
}

struct Loader<'a> {
    loading: &'a LoadOptions,
    loaded: Loaded,
    /// The files that are being read, each as its real path and its name.
    open: Vec<(PathBuf, String)>,
    /// The git include that is being read.
    include: Option<String>,
}

pub fn from_file(path: &Path, loading: &LoadOptions) -> Result<Loaded> {
    let lock = LockFile::beside(path).map_err(|error| RecipeError::plain(format!("{error:#}")))?;
    let mut loader = Loader::new(loading, lock);
    Ok(Loaded {
        root: loader.file(path, &RecipeError::plain)?,
        ..loader.loaded
    })
}

pub fn from_text(name: &str, text: String, loading: &LoadOptions) -> Result<Loaded> {
    let mut loader = Loader::new(loading, LockFile::default());
    Ok(Loaded {
        root: loader.document(name, text, Path::new(""))?,
        ..loader.loaded
    })
}

impl<'a> Loader<'a> {
    fn new(loading: &'a LoadOptions, lock: LockFile) -> Self {
        Self {
            loading,
            loaded: Loaded {
                lock,
                ..Loaded::default()
            },
            open: Vec::new(),
            include: None,
        }
    }

    /// `blame` places errors about the file as a whole.
    fn file(&mut self, path: &Path, blame: &dyn Fn(String) -> RecipeError) -> Result<Table> {
        let name = path.display().to_string();
        let unreadable = |error: std::io::Error| match error.kind() {
            ErrorKind::InvalidData => blame(format!("{name} is not UTF-8 text"))
                .help("a recipe is a TOML file, saved as UTF-8"),
            _ => blame(format!("cannot read the recipe {name}: {error}")).for_lack_of(path),
        };
        if std::fs::metadata(path).map_err(unreadable)?.len() > MAX_BYTES {
            return Err(blame(format!("{name} is too large for a recipe"))
                .help("a recipe is a TOML file that names the models"));
        }
        let real_path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        if let Some(first) = self.open.iter().position(|(open, _)| *open == real_path) {
            let names: Vec<&str> = self.open[first..]
                .iter()
                .map(|(_, name)| name.as_str())
                .collect();
            return Err(blame(format!(
                "includes form a cycle: {} -> {name}",
                names.join(" -> ")
            )));
        }
        if self.loaded.paths.len() > MAX_INCLUDES {
            return Err(blame(format!(
                "a recipe can include at most {MAX_INCLUDES} files"
            )));
        }
        // Line ends must not reach multi-line strings, and through them keys and metadata.
        let text = std::fs::read_to_string(path)
            .map_err(unreadable)?
            .replace("\r\n", "\n");
        self.loaded.paths.push(path.to_owned());
        self.open.push((real_path, name.clone()));
        let table = self.document(&name, text, path.parent().unwrap_or(path));
        self.open.pop();
        table
    }

    fn document(&mut self, name: &str, text: String, folder: &Path) -> Result<Table> {
        let document = Arc::new(Document {
            name: name.to_owned(),
            text,
            folder: folder.to_owned(),
            include: self.include.clone(),
        });
        let mut own = Table::parse(&document)?;
        if let Some(version) = own
            .get("version")
            .filter(|version| version.to_json() != VERSION)
        {
            let is_later = version
                .to_json()
                .as_i64()
                .is_some_and(|number| number > VERSION);
            let help = if is_later {
                "a recipe of a later version needs a newer qbuild"
            } else {
                "write `version = 1`"
            };
            return Err(version.expected("version 1").help(help));
        }
        own.reject_unknown(KEYS, "a recipe")?;
        let mut merged = Table::default();
        if let Some(includes) = own.remove("include") {
            for include in includes.array()? {
                merged.merge(self.include(include, &document.folder)?);
            }
        }
        merged.merge(own);
        Ok(merged)
    }

    fn include(&mut self, item: &Item, folder: &Path) -> Result<Table> {
        if let Value::Table(table) = &item.value {
            return self.include_from_git(item, table, folder);
        }
        let name = item.text()?;
        if !name.starts_with("std:") {
            // A device or a pipe could hold the build up for ever.
            if folder
                .join(name)
                .metadata()
                .is_ok_and(|metadata| !metadata.is_file())
            {
                return Err(item.span.error(format!("`{name}` is not a regular file")));
            }
            return self.file(&folder.join(name), &|message| item.span.error(message));
        }
        let (_, text) = STANDARD
            .iter()
            .find(|(known, _)| *known == name)
            .ok_or_else(|| {
                let known = STANDARD
                    .iter()
                    .map(|(known, _)| *known)
                    .collect::<Vec<_>>()
                    .join("`, `");
                let nearest =
                    suggest::nearest(&name[4..], STANDARD.iter().map(|(known, _)| &known[4..]));
                let help = nearest.map_or(format!("expected one of `{known}`"), |name| {
                    format!("did you mean `std:{name}`?")
                });
                item.span
                    .error(format!("there is no built-in recipe `{name}`"))
                    .help(help)
            })?;
        // A built-in recipe has no folder, so its paths start at the file that includes it.
        self.document(name, (*text).to_owned(), folder)
    }

    fn include_from_git(&mut self, item: &Item, table: &Table, base: &Path) -> Result<Table> {
        table.reject_unknown(&["git", "rev", "path"], "an include")?;
        let required = |key| {
            table.get(key).ok_or_else(|| {
                item.span
                    .error(format!("an include from git needs `{key}`"))
            })
        };
        let revision = table.get("rev").map_or(Ok("HEAD"), Item::text)?;
        let (source, name) = (
            GitSource {
                url: required("git")?.text()?,
                revision,
                base,
            },
            required("path")?,
        );
        let (
            repository,
            LoadOptions {
                checkouts,
                network,
                is_locked,
                ..
            },
        ) = (
            source.name_from(self.loaded.paths.first().and_then(|path| path.parent())),
            self.loading,
        );
        let name = output::inner_name(
            name,
            "repository",
            "give a name such as `recipes/base.toml`",
        )?;
        let blame = |message: String| item.span.error(message);
        let failed = |error: anyhow::Error| {
            blame(format!(
                "cannot include {name} from {repository} at {revision}: {error:#}"
            ))
        };

        let locked = Pin::find(&self.loaded.lock.pins.git, &repository, revision)
            .filter(|_| *network != Network::Refresh);
        if *is_locked && locked.is_none() {
            return Err(blame(format!(
                "the lock file does not pin {repository}@{revision}"
            ))
            .help("run `qbuild lock`, and commit its file"));
        }
        let pinned = Pin::find(&self.loaded.git, &repository, revision)
            .or(locked)
            .map(|pin| pin.commit.clone());
        let (commit, folder) = source
            .check_out(checkouts, pinned.as_deref(), *network)
            .map_err(failed)?;
        let path = Some(folder.join(&name)).filter(|path| path.is_file());
        let path = path
            .ok_or_else(|| failed(anyhow::anyhow!("its commit {commit:.12} has no such file")))?;
        self.loaded.git.push(Pin {
            repository: repository.clone(),
            revision: revision.to_owned(),
            commit,
            sha256: Default::default(),
        });

        let outer = self.include.replace(format!("{repository}@{revision}"));
        let table = self.file(&path, &blame);
        self.include = outer;
        table
    }
}
