//! Decides which files on disk a git include may have the build read without the user's consent: those of its own
//! repository, the user's models with their companions, and the samples in a folder that the user names.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::companions::companion_locations;
use super::description::Recipe;
use super::error::{Result, Span};
use super::git_include::{GitInclude, needs_consent};
use super::includes::LoadOptions;
use super::item::{Item, TomlEntry, TomlTable};
use super::models::{ModelGlob, read_models};
use super::named_source::NamedSource;
use super::samples::Samples;
use super::variables::Variables;
use crate::onnx::data_locations;
use crate::paths::{PathResolver, has_extension, is_model_name, real_folder};
use crate::source::Location;

/// What is read of a folder.
const NO_FILES: &[&str] = &[];
const ALL_FILES: &[&str] = &["**", "*"];

pub struct FileAccess<'a> {
    includes: &'a [GitInclude],
    options: &'a LoadOptions,
    /// The user's models on disk.
    own_models: Vec<PathBuf>,
    /// The real folders in which their companions lie.
    companion_folders: HashSet<PathBuf>,
    /// The real folders that the user's variables name.
    named_folders: HashSet<PathBuf>,
    /// Whether the user states no model, and so leaves it to includes to name those in `named_folders`.
    includes_name_models: bool,
    /// What would be among `own_models` if it existed.
    absent_models: Vec<NamedSource>,
}

impl<'a> FileAccess<'a> {
    pub fn new(includes: &'a [GitInclude], options: &'a LoadOptions) -> Self {
        Self {
            includes,
            options,
            own_models: Vec::new(),
            companion_folders: HashSet::new(),
            named_folders: HashSet::new(),
            includes_name_models: false,
            absent_models: Vec::new(),
        }
    }

    /// Learns the user's models from the `[models]` table, and makes sure that no glob searches where it may not.
    pub fn check_before_search(&mut self, models: &TomlTable, variables: &Variables) -> Result<()> {
        if self.includes.is_empty() {
            return Ok(());
        }
        let mut own = TomlTable::default();
        let mut globs = Vec::new();
        for TomlEntry { key, value } in models.entries() {
            let source = variables.expand(value)?;
            if source.span.authors.is_empty() {
                own.insert(key.clone(), value.clone())?;
            } else if key.text()?.contains('*') {
                globs.push(source);
            }
        }
        let own = read_models(&own, variables, &self.options.lookups)?;
        self.named_folders = folders_named_by_user(variables);
        self.includes_name_models = own.is_empty();
        for model in &own {
            self.add_own_model(model);
        }
        for glob in &globs {
            self.check_glob(glob)?;
        }
        Ok(())
    }

    pub fn check(mut self, recipe: &Recipe) -> Result<()> {
        if self.includes.is_empty() {
            return Ok(());
        }
        for model in &recipe.models {
            if let Location::Local(path) = &model.location
                && self.is_in_model_folder(path)
            {
                self.add_own_model(model);
            }
        }
        for model in &recipe.models {
            self.check_model(model)?;
        }
        for file in &recipe.files {
            self.check_source(&file.location, NO_FILES, &file.span)?;
        }
        for input in recipe.command_inputs() {
            self.check_source(&input.location, ALL_FILES, &input.span)?;
            if input.location.local().is_some_and(is_model_name) {
                self.check_data_files(input)?;
            }
        }
        for samples in recipe.steps.iter().flat_map(|step| step.samples()) {
            self.check_samples(samples)?;
        }
        if let Some(model) = recipe.models.first() {
            let publish = &recipe.publish;
            for (name, span) in publish.companions.iter().zip(&publish.companion_spans) {
                if !recipe.files.iter().any(|file| file.name == *name) {
                    self.check_companion(model, name, span)?;
                }
            }
        }
        Ok(())
    }

    fn check_samples(&self, samples: &Samples) -> Result<()> {
        let Some(span) = &samples.span else {
            return Ok(());
        };
        if let Some(location) = &samples.location
            && !self.is_in_sample_folder(location)
        {
            let glob = samples.form.file_kind().glob().into_iter();
            let below = Vec::from_iter(glob.flat_map(|glob| glob.split('/')));
            self.check_source(location, &below, span)?;
        }
        for file in &samples.side_files {
            self.check_source(&file.location, NO_FILES, &file.span)?;
        }
        // These have fixed names, beside a file that was checked. A link among them must not lead out of a repository.
        for path in samples.searched_locations().filter_map(Location::local) {
            for include in self.includes {
                include.provide(path, NO_FILES, span)?;
            }
        }
        Ok(())
    }

    fn add_own_model(&mut self, model: &NamedSource) {
        let Location::Local(path) = &model.location else {
            return;
        };
        // Otherwise an include could call any path of the user's a model, to get at the files beside it.
        let is_model_file = is_model_name(path) && path.is_file();
        let is_stated_by_user =
            model.span.document.include.is_none() && model.span.authors.is_empty();
        if !is_model_file && !is_stated_by_user {
            if !path.exists() {
                self.absent_models.push(model.clone());
            }
            return;
        }
        self.own_models.push(path.clone());
        self.companion_folders.extend(companion_folders_of(path));
    }

    fn check_glob(&self, source: &Item) -> Result<()> {
        let glob = ModelGlob::parse(source)?;
        // After a wildcard, `..` could lead anywhere.
        let goes_down = !glob.parts.contains(&"..");
        if goes_down && self.is_in_own_repository(&glob.root, &glob.parts, &source.span)? {
            return Ok(());
        }
        if goes_down && self.is_in_model_folder(&glob.full_path) {
            return Ok(());
        }
        self.check_outside(&glob.full_path, &source.span)
    }

    fn check_model(&self, model: &NamedSource) -> Result<()> {
        if let Location::Local(path) = &model.location
            && !self.is_in_own_repository(path, NO_FILES, &model.span)?
            && !self.is_in_model_folder(path)
        {
            self.check_outside(path, &model.span)?;
        }
        self.check_data_files(model)
    }

    fn check_data_files(&self, model: &NamedSource) -> Result<()> {
        if let Location::Local(path) = &model.location
            && !model.span.authors.is_empty()
            && !self.own_models.contains(path)
        {
            for name in data_locations(path) {
                self.check_source(&model.location.sibling(&name), NO_FILES, &model.span)?;
            }
        }
        Ok(())
    }

    /// A companion's path is made of its model's folder and its name. Only the first that exists is read.
    fn check_companion(&self, model: &NamedSource, name: &str, name_span: &Span) -> Result<()> {
        let mut span = name_span.clone();
        span.is_begun_by_user = model.span.is_begun_by_user;
        let is_own = |path: &Path| self.own_models.iter().any(|own| own == path);
        if !model.location.local().is_some_and(is_own) {
            span.add_authors_of_entry(&model.span);
        }
        for location in companion_locations(&model.location, name) {
            let Location::Local(path) = &location else {
                continue;
            };
            let is_in_repository = self.is_in_own_repository(path, NO_FILES, &span)?;
            if !path.exists() {
                continue;
            }
            if !is_in_repository {
                self.check_outside(path, &span)?;
            }
            break;
        }
        Ok(())
    }

    fn check_source(&self, location: &Location, below: &[&str], span: &Span) -> Result<()> {
        if let Location::Local(path) = location
            && !self.is_in_own_repository(path, below, span)?
        {
            self.check_outside(path, span)?;
        }
        Ok(())
    }

    /// Whether the path is in the repository of those who wrote it. If so, it is made ready to be read.
    fn is_in_own_repository(&self, path: &Path, below: &[&str], span: &Span) -> Result<bool> {
        for owner in self.includes {
            if span.authors.contains(&owner.name) && owner.provide(path, below, span)? {
                // An include may hand a folder of its own to one that it includes.
                let is_trusted = |author: &String| {
                    self.includes.iter().any(|include| {
                        include.name == *author
                            && (include.checkout.commit == owner.checkout.commit
                                || include.included_by.contains(&owner.name))
                    })
                };
                return Ok(span.authors.iter().all(is_trusted));
            }
        }
        Ok(false)
    }

    fn check_outside(&self, path: &Path, span: &Span) -> Result<()> {
        let Some(author) = span.authors.first() else {
            return Ok(());
        };
        if self.options.allows_commands
            || self.is_companion(path, span)
            || self.is_of_own_model(path)
        {
            return Ok(());
        }
        // The answer depends on what exists, which a watch must know.
        self.options.lookups.note(path);
        if let Some((model, model_path)) = self.absent_model_beside(path) {
            self.options.lookups.note(model_path);
            // Before the models are exported, `qbuild lock` still works, and a build says what is missing.
            if !path.exists() {
                return Ok(());
            }
            let message = format!("{} does not exist", model.location);
            return Err(model.span.error(message));
        }
        let shown = match path.file_name() {
            Some(_) => PathResolver::default().file(path),
            None => real_folder(path),
        };
        Err(needs_consent(author, shown.display(), span))
    }

    /// A shared recipe cannot know where the user's models lie, so a path that it begins itself means another file.
    fn is_companion(&self, path: &Path, span: &Span) -> bool {
        span.is_begun_by_user
            && is_visible(path)
            && !path.is_dir()
            && self.companion_folders.contains(&real_folder_of(path))
    }

    /// The model for want of which `path` is no companion, and that model's path.
    fn absent_model_beside(&self, path: &Path) -> Option<(&NamedSource, &Path)> {
        let folder = real_folder_of(path);
        for model in &self.absent_models {
            if let Some(model_path) = model.location.local()
                && is_visible(path)
                && companion_folders_of(model_path).contains(&folder)
            {
                return Some((model, model_path));
            }
        }
        None
    }

    /// Whether it is `NAME.npz` or `NAME.npy` in a folder that the user names. An include could have all of those read anyway.
    fn is_in_sample_folder(&self, location: &Location) -> bool {
        location.local().is_some_and(|path| {
            is_visible(path)
                && (has_extension(path, ".npz") || has_extension(path, ".npy"))
                && !path.is_dir()
                && self.named_folders.contains(&real_folder_of(path))
        })
    }

    /// Whether it is one of the user's models or of their data files, which may be hidden or lie in a subfolder.
    fn is_of_own_model(&self, path: &Path) -> bool {
        let mut resolver = PathResolver::default();
        let wanted = resolver.file(path);
        self.own_models.iter().any(|model| {
            resolver.file(model) == wanted
                || data_locations(model)
                    .iter()
                    .any(|name| resolver.file(&model.with_file_name(name)) == wanted)
        })
    }

    /// Whether it is `NAME.onnx` or `onnx/NAME.onnx` in a folder that the user gives for the models.
    fn is_in_model_folder(&self, path: &Path) -> bool {
        self.includes_name_models
            && is_visible(path)
            && is_model_name(path)
            && !self.named_folders.is_disjoint(&companion_folders_of(path))
    }
}

/// The real folders in which a model's companions are looked for.
fn companion_folders_of(model: &Path) -> HashSet<PathBuf> {
    companion_locations(&Location::Local(model.to_owned()), "any")
        .iter()
        .filter_map(Location::local)
        .map(real_folder_of)
        .collect()
}

fn folders_named_by_user(variables: &Variables) -> HashSet<PathBuf> {
    let mut folders = HashSet::new();
    for value in variables.values() {
        if value.span.authors.is_empty()
            && let Ok(Location::Local(path)) = value.location()
        {
            folders.insert(real_folder(&path));
        }
    }
    folders
}

fn real_folder_of(file: &Path) -> PathBuf {
    real_folder(file.parent().unwrap_or(file))
}

fn is_visible(path: &Path) -> bool {
    path.file_name()
        .is_some_and(|name| !name.as_encoded_bytes().starts_with(b"."))
}
