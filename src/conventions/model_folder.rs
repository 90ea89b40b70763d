//! The folder that `init` writes a recipe for: which of its files are fp32 models, and how a recipe names them.

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};

use super::starter_steps::StarterSteps;
use super::usefulness::WeightCensus;
use super::variant_names::is_variant;
use crate::onnx::{Graph, ModelProto, read_outline};
use crate::paths::{is_model_name, model_stem};
use crate::source::{Hub, Location};
use crate::spelling;
use crate::targets::Target;

/// A folder with exported models or a checkpoint, on disk or on the hub.
pub struct ModelFolder<'a> {
    /// What to name its recipe after.
    pub name: String,
    /// The folder as the recipe is to spell it.
    pub source: String,
    /// Its files and those of its `onnx` folder, as paths from it.
    pub files: Vec<String>,
    /// The files of its other subfolders.
    pub deeper_files: Vec<String>,
    /// The one file that the user named, if they did not name the folder.
    pub named_file: Option<String>,
    /// Whether the user named its `onnx` folder, or a file in that.
    pub is_onnx_named: bool,
    /// A place in the folder, beside which the files are.
    pub anchor: Location,
    pub hub: &'a Hub<'a>,
}

impl ModelFolder<'_> {
    /// The lines up to and including the variable `source`.
    pub(super) fn opening(&self, about: &str, include: Option<&str>) -> String {
        let mut text = format!("# {about}\nversion = 1\n");
        if let Some(include) = include {
            text += &format!("include = [\"{include}\"]\n");
        }
        let source = spelling::literal(&self.source);
        text + &format!("\n[vars]\nsource = {source}  # `--set source=DIR` overrides this.\n")
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.files.iter().any(|file| file == name)
    }

    pub(super) fn fp32_models(&self) -> Result<Vec<&str>> {
        if let Some(file) = &self.named_file {
            return Ok(vec![file]);
        }
        let mut models: Vec<&str> = self
            .files
            .iter()
            .map(String::as_str)
            .filter(|file| is_model_name(file))
            .collect();
        if models.is_empty() {
            bail!("it has no .onnx file, at the top or in `onnx`; name the folder or file itself");
        }
        models.retain(|path| !is_variant(stem(path)));
        if models.is_empty() {
            bail!("it has only models that are converted already; name the fp32 file itself");
        }
        // Repositories often hold a model both at the top and in `onnx`, and a decoder both merged and in two parts.
        let in_onnx_folder: Vec<&str> = models
            .iter()
            .filter_map(|path| model_stem(path.strip_prefix("onnx/")?))
            .collect();
        models.retain(|path| path.starts_with("onnx/") || !in_onnx_folder.contains(&stem(path)));
        if models
            .iter()
            .any(|path| stem(path) == "decoder_model_merged")
        {
            models
                .retain(|path| !matches!(stem(path), "decoder_model" | "decoder_with_past_model"));
        }
        Ok(models)
    }

    pub(super) fn fetch(&self, name: &str) -> Result<PathBuf> {
        let path = self.anchor.sibling(name).fetch(self.hub)?;
        path.with_context(|| format!("{name} is missing"))
    }

    pub(super) fn fetch_outline(&self, name: &str) -> Result<ModelProto> {
        read_outline(&self.fetch(name)?).with_context(|| format!("cannot read {name}"))
    }

    pub(super) fn read(&self, name: &str) -> Result<Vec<u8>> {
        Ok(fs_err::read(self.fetch(name)?)?)
    }

    /// For models that are exported already.
    pub(super) fn steps_for(
        &self,
        models: &[&str],
        target: Option<Target>,
    ) -> Result<StarterSteps> {
        let censuses = models.iter().map(|model| self.census_of(model));
        Ok(StarterSteps {
            names: model_names(models),
            censuses: censuses.collect::<Result<_>>()?,
            target,
            can_generate: false,
            is_new_export: false,
        })
    }

    /// A hub model is not downloaded for a few lines of advice.
    fn census_of(&self, model: &str) -> Result<WeightCensus> {
        let Location::Local(path) = self.anchor.sibling(model) else {
            return Ok(WeightCensus::default());
        };
        let graph =
            Graph::outline_of(&path).with_context(|| format!("cannot read {}", path.display()))?;
        Ok(WeightCensus::of(&graph))
    }
}

pub(super) fn models_table(models: &[&str]) -> String {
    let mut table = "\n[models]\n".to_owned();
    for (name, path) in model_names(models).iter().zip(models) {
        table += &source_entry(name, path);
    }
    table
}

/// Empty without any.
pub(super) fn files_table(files: &[&str]) -> String {
    if files.is_empty() {
        return String::new();
    }
    let entries = files.iter().map(|file| source_entry(file, file));
    format!("\n[files]\n{}", String::from_iter(entries))
}

/// A line that names one of the folder's files.
pub(super) fn source_entry(key: &str, file: &str) -> String {
    let source = format!("{{source}}/{}", spelling::escaped(file));
    format!("{} = {}\n", spelling::key(key), spelling::quoted(&source))
}

fn model_names(models: &[&str]) -> Vec<String> {
    let mut names = Vec::new();
    let mut taken = HashSet::new();
    for path in models {
        // `*` would make the name a glob, and `:` separates it from the step in a target.
        let mut name = stem(path).replace(['*', ':'], "_");
        // The names become file names, so they must differ by more than case.
        while !taken.insert(name.to_lowercase()) {
            name.push('_');
        }
        names.push(name);
    }
    names
}

pub(super) fn stem(path: &str) -> &str {
    let name = path.rsplit('/').next().unwrap_or(path);
    model_stem(name).unwrap_or(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn models_get_distinct_names_and_literal_paths() {
        let expected = r#"
[models]
a_b = "{source}/a*b.onnx"
A_B_ = "{source}/onnx/A:B.onnx"
"{x}" = "{source}/{{x}}.onnx"
"#;
        assert_eq!(
            models_table(&["a*b.onnx", "onnx/A:B.onnx", "{x}.onnx"]),
            expected
        );
    }
}
