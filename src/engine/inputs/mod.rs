//! Finds and hashes everything that a build reads, before any step runs. That includes running the exports.

pub mod content;
pub mod dataset;
mod exports;
pub mod pins;
pub mod source;

use std::collections::HashMap;
use std::path::Path;
use std::sync::OnceLock;

use anyhow::{Error, Result, ensure};
use glob::{MatchOptions, Pattern};
use parking_lot::Mutex;
use petgraph::graph::DiGraph;

use super::steps::commands::{self, Made};
use super::{Plan, Session, StepReport, real_folder, schedule};
use crate::recipe::{NamedSource, RecipeStep};
use crate::source::{Location, NotDownloaded};
use dataset::{Dataset, Feed};
use source::{Kind, Source};

/// An output of a command that has not run: because this is a dry run, or because it failed.
#[derive(Debug, thiserror::Error)]
#[error("{0} has not been made")]
struct NotMade(String);

/// What cannot be read, or is still awaited in a dry run, stays absent.
#[derive(Default)]
pub struct Inputs {
    models: Vec<OnceLock<Source>>,
    /// What is published as it is, by name.
    pub files: Vec<(NamedSource, Source)>,
    datasets: HashMap<Vec<Location>, Option<Dataset>>,
    /// What commands read: a file with an empty name, or the files of a folder.
    command_inputs: HashMap<Location, OnceLock<Vec<(String, Source)>>>,
    exports: HashMap<String, OnceLock<Made>>,
    export_reports: Vec<Mutex<StepReport>>,
}

impl Inputs {
    pub fn read(session: &Session, plan: &Plan) -> (Self, Vec<Error>) {
        let (recipe, options) = (session.recipe, session.options);
        let steps = || plan.steps.iter().map(|step| &recipe.steps[*step]);
        let exports = || plan.exports.iter().map(|export| &recipe.exports[*export]);
        let setups = exports()
            .map(|export| &export.setup)
            .chain(steps().map(|step| &step.setup));
        let mut inputs = Self {
            models: recipe.models.iter().map(|_| OnceLock::new()).collect(),
            command_inputs: setups
                .flat_map(|setup| &setup.inputs)
                .map(|input| (input.location.clone(), OnceLock::new()))
                .collect(),
            exports: exports()
                .map(|export| (export.name.clone(), OnceLock::new()))
                .collect(),
            export_reports: exports()
                .map(|export| StepReport::new(recipe, "", &export.name, export.op.kind.name).into())
                .collect(),
            ..Self::default()
        };
        let mut errors = inputs.run_exports(session, plan);
        let goes_on = |errors: &[Error]| errors.is_empty() || options.keep_going;
        if goes_on(&errors) {
            let mut tasks = DiGraph::new();
            plan.models
                .iter()
                .for_each(|model| _ = tasks.add_node(*model));
            let failures = schedule::run(
                &tasks,
                options.jobs,
                options.keep_going,
                |_| 0,
                |model, _| {
                    let source = unless_awaited(
                        session,
                        inputs.required(session, &recipe.models[*model], Kind::Model),
                    )?;
                    source
                        .into_iter()
                        .for_each(|source| _ = inputs.models[*model].set(source));
                    Ok(())
                },
            );
            errors.extend(failures.into_iter().map(|(_, error)| error));
        }
        if goes_on(&errors) {
            for file in &recipe.files {
                match unless_awaited(session, inputs.required(session, file, Kind::Plain)) {
                    Ok(source) => inputs
                        .files
                        .extend(source.map(|source| (file.clone(), source))),
                    Err(error) => errors.push(error),
                }
            }
            errors.extend(inputs.add_companions(session).err());
            errors.extend(
                steps()
                    .try_for_each(|step| inputs.read_command_inputs(session, &step.setup))
                    .err(),
            );
            for samples in steps().flat_map(RecipeStep::samples) {
                if !inputs.datasets.contains_key(&samples.files()) {
                    let dataset = unless_awaited(session, Dataset::open(session, &inputs, samples));
                    inputs.datasets.insert(
                        samples.files(),
                        dataset.map_err(|error| errors.push(error)).ok().flatten(),
                    );
                }
            }
        }
        if errors.is_empty() {
            errors.extend(session.hub.keep_revisions().err());
        }
        (inputs, errors)
    }

    /// Fetches every file that the recipe takes from the hub, and reads no other.
    pub fn download_all(session: &Session) -> Result<()> {
        let (recipe, mut inputs) = (session.recipe, Self::default());
        let is_on_hub = |location: &Location| matches!(location, Location::Hub(_));
        for model in recipe
            .models
            .iter()
            .filter(|model| is_on_hub(&model.location))
        {
            inputs.required(session, model, Kind::Model)?;
        }
        for (location, _) in recipe
            .locations()
            .iter()
            .filter(|(location, _)| is_on_hub(location))
        {
            ensure!(
                location.fetch(&session.hub)?.is_some(),
                "{location} does not exist"
            );
        }
        if recipe
            .models
            .first()
            .is_some_and(|model| is_on_hub(&model.location))
        {
            inputs.add_companions(session)?;
        }
        session.hub.keep_revisions()
    }

    pub fn model(&self, index: usize) -> Option<&Source> {
        self.models[index].get()
    }

    pub fn file(&self, name: &str) -> Option<&Source> {
        self.files
            .iter()
            .find(|(input, _)| input.name == name)
            .map(|(_, source)| source)
    }

    pub fn sources(&self) -> impl Iterator<Item = &Source> {
        let samples = self
            .datasets
            .values()
            .flatten()
            .flat_map(|dataset| &dataset.sources);
        let for_commands = self
            .command_inputs
            .values()
            .filter_map(OnceLock::get)
            .flatten()
            .map(|(_, source)| source);
        let files = self
            .files
            .iter()
            .map(|(_, source)| source)
            .chain(samples)
            .chain(for_commands);
        self.models.iter().filter_map(OnceLock::get).chain(files)
    }

    pub fn calibration<'a>(&'a self, step: &'a RecipeStep) -> Option<Feed<'a>> {
        let samples = step.calibration.as_ref()?;
        Some(
            self.datasets
                .get(&samples.files())?
                .as_ref()?
                .feed(samples, None),
        )
    }

    pub fn held_out<'a>(&'a self, step: &'a RecipeStep) -> Option<Feed<'a>> {
        let (gate, samples) = step
            .verify
            .as_ref()
            .and_then(|gate| Some((gate, gate.data.as_ref()?)))?;
        Some(
            self.datasets
                .get(&samples.files())?
                .as_ref()?
                .feed(samples, gate.labels.as_deref()),
        )
    }

    pub fn any_feed<'a>(&'a self, step: &'a RecipeStep) -> Option<Feed<'a>> {
        self.held_out(step).or_else(|| self.calibration(step))
    }

    /// `None` if there is no such file.
    pub fn find(
        &self,
        session: &Session,
        location: &Location,
        kind: Kind,
    ) -> Result<Option<Source>> {
        let Location::Made { step, path } = location else {
            return location
                .fetch(&session.hub)?
                .map(|path| Source::open(session, location, path, kind))
                .transpose();
        };
        let Some(stored) = self.made(step, location)?.files.get(path) else {
            return Ok(None);
        };
        ensure!(
            kind == stored.kind || kind == Kind::Model,
            "{location} is a model; name it in [models], and publish it with a `copy` step"
        );
        ensure!(
            kind == stored.kind,
            "{location} is no model: its name must end in .onnx"
        );
        Ok(Some(Source::stored(location, *stored)))
    }

    /// The files that match a glob, by name, or `None` if this is not a folder. Hidden ones are left out,
    /// and so are the build's own outputs and cache.
    pub fn list(
        &self,
        session: &Session,
        location: &Location,
        pattern: &str,
    ) -> Result<Option<Vec<(String, Location)>>> {
        let options = MatchOptions {
            case_sensitive: false,
            require_literal_separator: true,
            require_literal_leading_dot: true,
        };
        let mut files = match location {
            Location::Local(folder) if folder.is_dir() => {
                let (real, own) = (
                    real_folder(folder),
                    [session.out, &session.options.cache].map(real_folder),
                );
                let is_own = |name: &String| {
                    own.iter()
                        .any(|own| !real.starts_with(own) && real.join(name).starts_with(own))
                };
                let names = commands::files_in(folder, pattern, options)?
                    .into_iter()
                    .filter(|name| !is_own(name));
                names
                    .map(|name| (name.clone(), Location::Local(folder.join(name))))
                    .collect()
            }
            Location::Made { step, path }
                if !self.made(step, location)?.files.contains_key(path) =>
            {
                let (pattern, names) = (
                    Pattern::new(pattern)?,
                    self.made(step, location)?.files.keys(),
                );
                let inner = |name: &String| {
                    Some(
                        Path::new(name)
                            .strip_prefix(path)
                            .ok()?
                            .to_str()?
                            .to_owned(),
                    )
                };
                let inside: Vec<_> = names
                    .filter_map(|name| {
                        Some((
                            inner(name)?,
                            Location::Made {
                                step: step.clone(),
                                path: name.clone(),
                            },
                        ))
                    })
                    .collect();
                if inside.is_empty() {
                    return Ok(None);
                }
                inside
                    .into_iter()
                    .filter(|(name, _)| pattern.matches_with(name, options))
                    .collect::<Vec<_>>()
            }
            _ => return Ok(None),
        };
        files.sort_by(|(one, _), (other, _)| one.cmp(other));
        Ok(Some(files))
    }

    fn add_companions(&mut self, session: &Session) -> Result<()> {
        let recipe = session.recipe;
        let Some(model) = recipe.models.first() else {
            return Ok(());
        };
        let places: Vec<Location> = [model.location.clone()]
            .into_iter()
            .chain(model.location.folder_named("onnx"))
            .collect();
        for name in recipe
            .publish
            .companions
            .iter()
            .filter(|name| !recipe.files.iter().any(|file| file.name == **name))
        {
            for location in places.iter().map(|place| place.sibling(name)) {
                // Offline, a companion that was never downloaded counts as absent, unless the lock file has it.
                let found = match self.find(session, &location, Kind::Plain) {
                    Err(error) if error.is::<NotDownloaded>() && !recipe.lock.has(&location) => {
                        None
                    }
                    found => unless_awaited(session, found)?.flatten(),
                };
                if let Some(source) = found {
                    let span = recipe
                        .publish
                        .span
                        .clone()
                        .unwrap_or_else(|| model.span.clone());
                    self.files.push((
                        NamedSource {
                            name: name.clone(),
                            location,
                            span,
                        },
                        source,
                    ));
                    break;
                }
            }
        }
        Ok(())
    }

    fn required(&self, session: &Session, input: &NamedSource, kind: Kind) -> Result<Source> {
        let help = match &input.location {
            Location::Local(_) => {
                input
                    .location
                    .fetch(&session.hub)
                    .map_err(|error| input.span.error(error.to_string()))?;
                "a relative path starts at the recipe's folder or, after `--set`, at the working directory"
            }
            Location::Hub(_) => {
                "check the repository and the path; if the file is new, pass `--refresh`"
            }
            Location::Made { .. } => "add it to that step's `outputs`",
        };
        let missing = || {
            input
                .span
                .error(format!("{} does not exist", input.location))
                .help(help)
        };
        Ok(self
            .find(session, &input.location, kind)?
            .ok_or_else(missing)?)
    }
}

fn unless_awaited<T>(session: &Session, read: Result<T>) -> Result<Option<T>> {
    match read {
        Err(error)
            if error.is::<NotMade>() || session.options.dry_run && error.is::<NotDownloaded>() =>
        {
            Ok(None)
        }
        result => result.map(Some),
    }
}
