//! The `[models]` table. A name with `*` in it stands for every file that a glob matches.

use std::path::{Path, PathBuf};

use glob::Pattern;

use super::error::Result;
use super::file_names;
use super::item::{Item, TomlEntry, TomlTable};
use super::named_source::NamedSource;
use super::variables::Variables;
use crate::paths::visible_files;
use crate::source::Location;

pub struct ModelList {
    /// Those that the recipe names one by one, then those that globs found.
    pub models: Vec<NamedSource>,
    /// The folders in which globs looked.
    pub searched: Vec<PathBuf>,
}

pub fn read_models(table: &TomlTable, variables: &Variables) -> Result<ModelList> {
    let mut models = Vec::new();
    let mut matched = Vec::new();
    let mut searched = Vec::new();
    for TomlEntry { key, value } in table.entries() {
        let name = key.text()?;
        let source = variables.expand(value)?;
        if name.contains('*') {
            let glob = ModelGlob::parse(&source)?;
            matched.extend(glob.find_models(name)?);
            searched.push(Path::new(".").join(glob.root));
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
    Ok(ModelList { models, searched })
}

struct ModelGlob<'a> {
    source: &'a Item,
    full_path: PathBuf,
    /// The folder before the first wildcard.
    root: PathBuf,
    /// The parts of the path after `root`.
    parts: Vec<&'a str>,
}

impl<'a> ModelGlob<'a> {
    fn parse(source: &'a Item) -> Result<Self> {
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
    fn find_models(&self, key: &str) -> Result<Vec<NamedSource>> {
        let root = PathBuf::from(Pattern::escape(&self.root.to_string_lossy()));
        let pattern = root.join(self.parts.join("/"));

        let paths = glob::glob_with(&pattern.to_string_lossy(), visible_files())
            .map_err(|error| self.source.error(format!("bad glob: {}", error.msg)))?;

        let mut models = Vec::new();
        for path in paths {
            let path = path.map_err(|error| self.source.error(error.to_string()))?;
            if path.is_dir() {
                continue;
            }
            models.push(NamedSource {
                name: key.replace('*', &self.name_of(&path)),
                location: Location::Local(path),
                span: self.source.span.clone(),
            });
        }
        if models.is_empty() {
            let message = format!("no file matches {}", self.full_path.display());
            return Err(self.source.error(message));
        }
        Ok(models)
    }

    /// The parts of a path that wildcards matched, joined by `-` and without `.onnx`.
    fn name_of(&self, path: &Path) -> String {
        let root_depth = self.root.iter().filter(|part| *part != ".").count();
        let below_root: Vec<_> = path
            .iter()
            .filter(|part| *part != ".")
            .skip(root_depth)
            .collect();
        let mut matched = Vec::new();
        for (index, part) in below_root.iter().enumerate() {
            if !self.is_literal(index, below_root.len()) {
                matched.push(part.to_string_lossy());
            }
        }
        let name = matched.join("-");
        name.strip_suffix(".onnx").unwrap_or(&name).to_owned()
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

fn has_wildcard(part: &str) -> bool {
    part.contains(['*', '?', '['])
}
