//! The `[models]` table. A name with `*` in it stands for every file that a glob matches.

use std::path::{Path, PathBuf};

use super::error::Result;
use super::file_names;
use super::item::{Item, TomlEntry, TomlTable};
use super::named_source::NamedSource;
use super::variables::Variables;
use crate::lookups::Lookups;
use crate::paths::{FileSearch, as_text, has_wildcard, model_stem};
use crate::source::Location;

/// The models that the recipe names one by one, then those that globs find.
pub fn read_models(
    table: &TomlTable,
    variables: &Variables,
    lookups: &Lookups,
) -> Result<Vec<NamedSource>> {
    let mut models = Vec::new();
    let mut matched = Vec::new();
    for TomlEntry { key, value } in table.entries() {
        let name = key.text()?;
        let source = variables.expand(value)?;
        if name.contains('*') {
            matched.extend(ModelGlob::parse(&source)?.find_models(name, lookups)?);
        } else {
            models.push(NamedSource::read(name.to_owned(), &source)?);
        }
    }
    for model in matched {
        if let Some(other) = models.iter().find(|other| other.name == model.name) {
            let error = model.span.error(format!(
                "{} and {} would both be the model `{}`",
                other.location, model.location, model.name
            ));
            return Err(error.help("tell them apart by the key, as in `\"asr-*\"`"));
        }
        models.push(model);
    }
    Ok(models)
}

pub struct ModelGlob<'a> {
    source: &'a Item,
    pub full_path: PathBuf,
    /// The folder before the first wildcard.
    pub root: PathBuf,
    /// The parts of the path after `root`.
    pub parts: Vec<&'a str>,
}

impl<'a> ModelGlob<'a> {
    pub fn parse(source: &'a Item) -> Result<Self> {
        let Location::Local(full_path) = source.location()? else {
            let error = source.error("a glob can search only folders on disk");
            return Err(error.help("name each model"));
        };
        // Only what the recipe states is a pattern. Its own folder may have brackets in its name.
        let parts: Vec<&str> = file_names::path_parts(source.text()?)
            .into_iter()
            .skip_while(|part| !has_wildcard(part))
            .collect();
        if parts.is_empty() {
            let message = "a model whose name has `*` needs a glob, such as `exports/*.onnx`";
            return Err(source.error(message));
        }
        let root = full_path.ancestors().nth(parts.len());
        Ok(Self {
            source,
            root: root.unwrap_or(Path::new("")).to_owned(),
            full_path,
            parts,
        })
    }

    /// `key` is the models' name, with `*` in place of what tells them apart.
    fn find_models(&self, key: &str, lookups: &Lookups) -> Result<Vec<NamedSource>> {
        let search = FileSearch::new(&self.root, &self.parts.join("/"))
            .map_err(|error| self.source.error(format!("bad glob: {}", error.msg)))?;
        let found = lookups
            .search(search)
            .map_err(|error| self.source.error(error.to_string()))?;

        let mut models = Vec::new();
        // A pipe or a broken link is refused once it is read, as it is when the recipe names it.
        for path in found.files.union(&found.special_files) {
            let text = as_text(path).map_err(|error| self.source.error(error.to_string()))?;
            models.push(NamedSource {
                name: key.replace('*', &self.name_of(&text)),
                location: Location::Local(self.root.join(path)),
                span: self.source.span.clone(),
            });
        }
        if models.is_empty() {
            let message = format!("no file matches {}", self.full_path.display());
            return Err(self.source.error(message));
        }
        Ok(models)
    }

    /// The parts that wildcards matched of a path from the root, joined by `-` and without `.onnx`.
    fn name_of(&self, path: &str) -> String {
        let below_root = file_names::path_parts(path);
        let mut matched = Vec::new();
        for (index, part) in below_root.iter().enumerate() {
            if !self.is_literal(index, below_root.len()) {
                matched.push(*part);
            }
        }
        let name = matched.join("-");
        model_stem(&name).unwrap_or(&name).to_owned()
    }

    /// Whether the glob spells out the part at `index` of a path that has `depth` parts below the root.
    fn is_literal(&self, index: usize, depth: usize) -> bool {
        let follows_any_depth = self.parts.iter().take(index + 1).any(|part| *part == "**");
        if !follows_any_depth {
            return self
                .parts
                .get(index)
                .is_some_and(|part| !has_wildcard(part));
        }
        // `**` matches any number of parts, so those after it are counted from the end. The first part always goes
        // into the name, which would be empty if `**` matched nothing.
        let literal_tail = self
            .parts
            .iter()
            .rev()
            .take_while(|part| !has_wildcard(part));
        index > 0 && index + literal_tail.count() >= depth
    }
}
