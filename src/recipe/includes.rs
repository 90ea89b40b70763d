//! Reads a recipe and the files that it includes into one table.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::built_in::{BUILT_IN_PREFIX, built_in_text};
use super::error::{Document, RecipeError, Result};
use super::file_names;
use super::git_include::{GitInclude, needs_consent};
use super::item::{Item, TomlTable, TomlValue};
use super::public_copy::StatedFile;
use crate::lookups::Lookups;
use crate::source::{GitSource, LockFile, Network, Pin};

const FORMAT_VERSION: i64 = 1;
const MAX_FILE_BYTES: u64 = 16 << 20;
const MAX_INCLUDES: usize = 256;
const TOP_LEVEL_KEYS: &[&str] = &[
    "version", "include", "vars", "models", "files", "steps", "publish", "when",
];

/// What decides how a recipe is read.
#[derive(Clone, Default)]
pub struct LoadOptions {
    /// The `--set` options, as names and values.
    pub overrides: Vec<(String, String)>,
    /// Where recipe repositories are kept.
    pub checkouts: PathBuf,
    /// Gets all that is looked for on disk.
    pub lookups: Arc<Lookups>,
    pub network: Network,
    /// Refuses what the lock file does not pin.
    pub is_locked: bool,
    /// Lets git includes name files outside their repositories.
    pub allows_commands: bool,
    /// As if the recipe had `model_card = true`.
    pub wants_model_card: bool,
}

/// One file's own tables, and the files that it includes.
pub struct IncludeTree {
    includes: Vec<IncludeTree>,
    own: TomlTable,
}

impl IncludeTree {
    /// A later include wins over an earlier one, and the file itself wins over all. `prepare` edits each file's own
    /// tables first.
    pub fn merged(&self, prepare: &impl Fn(&mut TomlTable) -> Result<()>) -> Result<TomlTable> {
        let mut merged = TomlTable::default();
        for include in &self.includes {
            merged.merge(include.merged(prepare)?);
        }
        let mut own = self.own.clone();
        prepare(&mut own)?;
        merged.merge(own);
        Ok(merged)
    }
}

/// A recipe with its includes merged in.
pub struct MergedRecipe {
    /// Without the tables that wait for a variable.
    pub root: TomlTable,
    pub tree: IncludeTree,
    /// The recipe's own file, then those that it includes.
    pub paths: Vec<PathBuf>,
    pub lock: LockFile,
    /// The git includes that were read.
    pub git: Vec<Pin>,
    pub git_includes: Vec<GitInclude>,
    /// Without built-in recipes and git includes.
    pub stated_files: Vec<StatedFile>,
}

impl MergedRecipe {
    pub fn from_file(path: &Path, options: &LoadOptions) -> Result<Self> {
        options.lookups.note(path);
        options.lookups.note_lock_file(&LockFile::path_beside(path));
        let lock =
            LockFile::beside(path).map_err(|error| RecipeError::plain(format!("{error:#}")))?;
        let mut reader = IncludeReader::new(options, lock);
        let tree = reader.read_file(path, None)?;
        reader.finish(tree)
    }

    pub fn from_text(name: &str, text: String, options: &LoadOptions) -> Result<Self> {
        let mut reader = IncludeReader::new(options, LockFile::default());
        let tree = reader.read_text(name, text, Path::new(""))?;
        reader.finish(tree)
    }
}

struct IncludeReader<'a> {
    options: &'a LoadOptions,
    lock: LockFile,
    paths: Vec<PathBuf>,
    git: Vec<Pin>,
    git_includes: Vec<GitInclude>,
    stated_files: Vec<StatedFile>,
    /// The files that are being read, the outermost first.
    open_files: Vec<OpenRecipeFile>,
    /// The git includes that are being read, the outermost first, as indices into `git_includes`.
    open_includes: Vec<usize>,
}

struct OpenRecipeFile {
    real_path: PathBuf,
    name: String,
}

impl<'a> IncludeReader<'a> {
    fn new(options: &'a LoadOptions, lock: LockFile) -> Self {
        Self {
            options,
            lock,
            paths: Vec::new(),
            git: Vec::new(),
            open_files: Vec::new(),
            git_includes: Vec::new(),
            stated_files: Vec::new(),
            open_includes: Vec::new(),
        }
    }

    fn finish(self, tree: IncludeTree) -> Result<MergedRecipe> {
        Ok(MergedRecipe {
            root: tree.merged(&|_| Ok(()))?,
            tree,
            paths: self.paths,
            lock: self.lock,
            git: self.git,
            git_includes: self.git_includes,
            stated_files: self.stated_files,
        })
    }

    /// The git include that the file which is being read is, or came through.
    fn current_include(&self) -> Option<&GitInclude> {
        Some(&self.git_includes[*self.open_includes.last()?])
    }

    /// Errors about the file as a whole point at `included_by`, the entry of an `include` list.
    fn read_file(&mut self, path: &Path, included_by: Option<&Item>) -> Result<IncludeTree> {
        let name = path.display().to_string();
        let unreadable = |cause| unreadable_error(path, &cause, included_by);
        if std::fs::metadata(path).map_err(unreadable)?.len() > MAX_FILE_BYTES {
            let error = file_error(format!("{name} is too large for a recipe"), included_by);
            return Err(error.help("a recipe is a TOML file that names the models"));
        }
        let file = OpenRecipeFile {
            real_path: path.canonicalize().unwrap_or_else(|_| path.to_owned()),
            name: name.clone(),
        };
        // A named pipe or a device could hold the build up for ever. A shell's `<(...)` has no real path, and a writer.
        if !path.is_file() && path.canonicalize().is_ok() {
            return Err(file_error(
                format!("{name} is not a regular file"),
                included_by,
            ));
        }
        self.refuse_cycle(&file, included_by)?;
        if self.paths.len() > MAX_INCLUDES {
            let message = format!("a recipe can include at most {MAX_INCLUDES} files");
            return Err(file_error(message, included_by));
        }
        let text = std::fs::read_to_string(path).map_err(unreadable)?;

        self.paths.push(path.to_owned());
        self.open_files.push(file);
        let tree = self.read_text(&name, text, path.parent().unwrap_or(path));
        self.open_files.pop();
        tree
    }

    fn refuse_cycle(&self, file: &OpenRecipeFile, included_by: Option<&Item>) -> Result<()> {
        let cycle: Vec<&str> = self
            .open_files
            .iter()
            .skip_while(|open| open.real_path != file.real_path)
            .map(|open| open.name.as_str())
            .collect();
        if cycle.is_empty() {
            return Ok(());
        }
        let message = format!(
            "includes form a cycle: {} -> {}",
            cycle.join(" -> "),
            file.name
        );
        Err(file_error(message, included_by))
    }

    fn read_text(&mut self, name: &str, text: String, folder: &Path) -> Result<IncludeTree> {
        let document = Arc::new(Document {
            name: name.to_owned(),
            // Line ends must not reach multi-line strings, and through them keys and metadata.
            text: text.replace("\r\n", "\n"),
            folder: folder.to_owned(),
            include: self.current_include().map(|git| git.name.clone()),
        });
        let mut own = TomlTable::parse(&document)?;
        if let Some(version) = own.get("version") {
            check_version(version)?;
        }
        own.reject_unknown(TOP_LEVEL_KEYS, "a recipe")?;
        if document.include.is_none() && !name.starts_with(BUILT_IN_PREFIX) {
            let file_name = Path::new(name).file_name().unwrap_or_default();
            self.stated_files.push(StatedFile {
                name: file_name.display().to_string(),
                tables: own.to_json(),
            });
        }

        let mut includes = Vec::new();
        if let Some(list) = own.remove("include") {
            for include in list.array()? {
                includes.push(self.read_include(include, folder)?);
            }
        }
        Ok(IncludeTree { includes, own })
    }

    fn read_include(&mut self, include: &Item, folder: &Path) -> Result<IncludeTree> {
        if let TomlValue::Table(_) = include.value {
            return self.read_from_git(include, folder);
        }
        let name = include.text()?;
        if let Some(short_name) = name.strip_prefix(BUILT_IN_PREFIX) {
            let text = built_in_text(short_name, include)?;
            // A built-in recipe has no folder, so its paths start at the file that includes it.
            return self.read_text(name, text.to_owned(), folder);
        }
        let path = folder.join(name);
        if let Some(git) = self.current_include()
            && !git.provide(&path, &[], &include.span)?
            && !self.options.allows_commands
        {
            return Err(needs_consent(&git.name, name, &include.span));
        }
        self.options.lookups.note(&path);
        // A device or a pipe could hold the build up for ever.
        if path.exists() && !path.is_file() {
            return Err(include.error(format!("`{name}` is not a regular file")));
        }
        self.read_file(&path, Some(include))
    }

    fn read_from_git(&mut self, include: &Item, base: &Path) -> Result<IncludeTree> {
        let table = include.table()?;
        table.reject_unknown(&["git", "rev", "path"], "an include")?;
        let required = |key| {
            let message = format!("an include from git needs `{key}`");
            table.get(key).ok_or_else(|| include.error(message))
        };
        let revision = match table.get("rev") {
            Some(revision) => revision.text()?,
            None => "HEAD",
        };
        let source = GitSource {
            url: required("git")?.text()?,
            revision,
            base,
        };
        let help = "give a name such as `recipes/base.toml`";
        let name = file_names::inside(required("path")?, "repository", help)?;
        let recipe_folder = self.paths.first().and_then(|path| path.parent());
        let repository = source.name_from(recipe_folder);
        let failure = format!("cannot include {name} from {repository} at {revision}");

        // Even a repository among the include's own files can point git at any other on disk.
        if let Some(outer) = self.current_include()
            && source.is_local_and_not(&outer.checkout)
            && !self.options.allows_commands
        {
            return Err(needs_consent(&outer.name, repository, &include.span));
        }
        let pinned = self.pinned_commit(&repository, revision, include)?;
        let checkout = source
            .check_out(&self.options.checkouts, pinned, self.options.network)
            .map_err(|cause| include.error(format!("{failure}: {cause:#}")))?;
        let path = checkout.folder.join(&name);
        let commit = checkout.commit.clone();
        let outer_includes = self.open_includes.iter();
        let git = GitInclude {
            name: format!("{repository}@{revision}"),
            checkout,
            included_by: outer_includes
                .map(|index| self.git_includes[*index].name.clone())
                .collect(),
        };
        if !git.provide(&path, &[], &include.span)? || !path.is_file() {
            let message = format!("{failure}: its commit {commit:.12} has no such file");
            return Err(include.error(message));
        }
        self.git.push(Pin {
            repository,
            revision: revision.to_owned(),
            commit,
            sha256: Default::default(),
        });
        self.open_includes.push(self.git_includes.len());
        self.git_includes.push(git);
        let tree = self.read_file(&path, Some(include));
        self.open_includes.pop();
        tree
    }

    fn pinned_commit(
        &self,
        repository: &str,
        revision: &str,
        include: &Item,
    ) -> Result<Option<&str>> {
        let in_lock_file = if self.options.network == Network::Refresh {
            None
        } else {
            Pin::find(&self.lock.pins.git, repository, revision)
        };
        if self.options.is_locked && in_lock_file.is_none() {
            let message = format!("the lock file does not pin {repository}@{revision}");
            return Err(include
                .error(message)
                .help("run `qbuild lock`, and commit its file"));
        }
        // Two includes of one revision must see the same commit, even if the branch moves between them.
        let pin = Pin::find(&self.git, repository, revision).or(in_lock_file);
        Ok(pin.map(|pin| pin.commit.as_str()))
    }
}

fn check_version(version: &Item) -> Result<()> {
    let help = match version.to_json().as_i64() {
        Some(FORMAT_VERSION) => return Ok(()),
        Some(number) if number > FORMAT_VERSION => {
            "a recipe of a later version needs a newer qbuild"
        }
        _ => "write `version = 1`",
    };
    Err(version.expected("version 1").help(help))
}

fn file_error(message: String, included_by: Option<&Item>) -> RecipeError {
    match included_by {
        Some(include) => include.error(message),
        None => RecipeError::plain(message),
    }
}

fn unreadable_error(
    path: &Path,
    cause: &std::io::Error,
    included_by: Option<&Item>,
) -> RecipeError {
    let name = path.display();
    if cause.kind() == ErrorKind::InvalidData {
        return file_error(format!("{name} is not UTF-8 text"), included_by)
            .help("a recipe is a TOML file, saved as UTF-8");
    }
    file_error(
        format!("cannot read the recipe {name}: {cause}"),
        included_by,
    )
}
