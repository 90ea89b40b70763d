//! A recipe that has been read and checked, and what the rest of qbuild asks of it.

use std::path::PathBuf;

use super::commands::Export;
use super::error::Span;
use super::named_source::NamedSource;
use super::publish::Publish;
use super::step::RecipeStep;
use crate::paths::model_stem;
use crate::source::{Location, LockFile, Pin};

#[derive(Default)]
pub struct Recipe {
    /// What labels start with, when several recipes are built together.
    pub prefix: String,
    /// The recipe's own file, then those that it includes.
    pub paths: Vec<PathBuf>,
    pub is_from_stdin: bool,
    pub models: Vec<NamedSource>,
    pub files: Vec<NamedSource>,
    /// One entry for each step and model. A step comes after the one that it starts from, but it may come before one
    /// that it reads through `step://`.
    pub steps: Vec<RecipeStep>,
    pub exports: Vec<Export>,
    pub publish: Publish,
    pub lock: LockFile,
    /// The git includes that were read.
    pub git: Vec<Pin>,
    /// The folder with the files of each of those.
    pub checkouts: Vec<PathBuf>,
    /// Files whose content a command supplies, by name.
    pub generated: Vec<(String, Vec<u8>)>,
}

/// What makes the file or folder that a `step://` location names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Producer {
    /// An index into the exports, for any path under the export's name.
    Export(usize),
    /// An index into the steps, for `step://STEP/MODEL.onnx`.
    Step(usize),
    /// Indices into the steps, for `step://STEP/`: a folder with each result as `MODEL.onnx`. There is at least one.
    Steps(Vec<usize>),
}

impl Recipe {
    /// The stem of its file.
    pub fn name(&self) -> String {
        let stem = self.paths.first().and_then(|path| path.file_stem());
        stem.unwrap_or_default().display().to_string()
    }

    pub fn model_names(&self) -> Vec<&str> {
        self.models
            .iter()
            .map(|model| model.name.as_str())
            .collect()
    }

    /// A step, then each that it starts from.
    pub fn chain_of(&self, step: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(step), |step| self.steps[*step].from)
    }

    /// `MODEL:STEP`
    pub fn target(&self, step: &RecipeStep) -> String {
        format!("{}:{}", self.models[step.model].name, step.name)
    }

    pub fn label(&self, step: &RecipeStep) -> String {
        format!("{}{}", self.prefix, self.target(step))
    }

    /// Every source that the recipe names, with its place there.
    pub fn locations(&self) -> Vec<(Location, Option<&Span>)> {
        let sources = self.models.iter().chain(&self.files);
        let mut locations = Vec::new();
        for source in sources.chain(self.command_inputs()) {
            locations.push((source.location.clone(), Some(&source.span)));
        }
        for samples in self.steps.iter().flat_map(RecipeStep::samples) {
            for file in samples.files() {
                locations.push((file, samples.span.as_ref()));
            }
        }
        locations
    }

    /// The `inputs` of the exports, then those of the commands and gates that run for each model.
    pub(super) fn command_inputs(&self) -> impl Iterator<Item = &NamedSource> {
        let of_exports = self.exports.iter().flat_map(|export| &export.setup.inputs);
        let of_steps = self
            .steps
            .iter()
            .flat_map(RecipeStep::setups)
            .flat_map(|setup| &setup.inputs);
        of_exports.chain(of_steps)
    }

    /// The recipe's files, its lock file, and the sources that it names on disk.
    pub fn local_paths(&self) -> Vec<PathBuf> {
        let mut paths = self.paths.clone();
        if let Some(lock_file) = &self.lock.path {
            paths.push(lock_file.clone());
        }
        for (location, _) in self.locations() {
            if let Location::Local(path) = location {
                paths.push(path);
            }
        }
        paths
    }

    /// `None` unless the location is a `step://` one. Each of those that the recipe states has a producer.
    pub fn producer_of(&self, location: &Location) -> Option<Producer> {
        let Location::Made { step: name, path } = location else {
            return None;
        };
        if let Some(export) = self.exports.iter().position(|export| export.name == *name) {
            return Some(Producer::Export(export));
        }
        let steps = self.steps_named(name);
        if steps.is_empty() {
            return None;
        }
        if path.is_empty() {
            return Some(Producer::Steps(steps));
        }
        let model = model_stem(path)?;
        steps
            .into_iter()
            .find(|step| self.model_name(*step) == model)
            .map(Producer::Step)
    }

    /// The same step for the other parts of its model, whose results its gate transcribes with.
    pub fn steps_judged_with(&self, step: &RecipeStep) -> Vec<usize> {
        let gate = step.verify.as_ref().filter(|gate| gate.max_wer.is_some());
        let Some(parts) = gate.and_then(|gate| gate.data.first()?.parts.as_ref()) else {
            return Vec::new();
        };
        let mut steps = self.steps_named(&step.name);
        steps.retain(|other| {
            let model = self.steps[*other].model;
            model != step.model && parts.models().any(|part| part == model)
        });
        steps
    }

    /// The indices of one step of the `[steps]` table: one for each model that it runs for.
    pub(super) fn steps_named(&self, name: &str) -> Vec<usize> {
        (0..self.steps.len())
            .filter(|index| self.steps[*index].name == name)
            .collect()
    }

    /// The name of the model that a step runs for.
    pub(super) fn model_name(&self, step: usize) -> &str {
        &self.models[self.steps[step].model].name
    }
}
