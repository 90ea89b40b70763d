//! Finds and hashes everything that a build reads, before any step runs.

use std::collections::HashMap;
use std::sync::OnceLock;

use anyhow::Result;
use petgraph::graph::DiGraph;

use super::dataset::{Dataset, Feed};
use super::source::{Kind, Source};
use super::{Plan, Session, schedule};
use crate::recipe::{Input, Samples, Step};
use crate::source::{Location, NotDownloaded};

pub struct Inputs {
    /// Empty where a model is not needed, could not be read, or awaits a download in a dry run.
    models: Vec<OnceLock<Source>>,
    /// What is published as it is, by name.
    pub files: Vec<(Input, Source)>,
    datasets: HashMap<Vec<Location>, Option<Dataset>>,
}

impl Inputs {
    pub fn read(session: &Session, plan: &Plan) -> (Self, Vec<anyhow::Error>) {
        let recipe = session.recipe;
        let mut inputs = Self {
            models: recipe.models.iter().map(|_| OnceLock::new()).collect(),
            files: Vec::new(),
            datasets: HashMap::new(),
        };
        let mut tasks = DiGraph::new();
        plan.models.iter().for_each(|model| _ = tasks.add_node(*model));
        let mut errors = schedule::run(
            &tasks,
            session.options.jobs,
            session.options.keep_going,
            |_| 0,
            |model| {
                let source = required(session, &recipe.models[*model], Kind::Model)?;
                source.into_iter().for_each(|source| _ = inputs.models[*model].set(source));
                Ok(())
            },
        );
        if errors.is_empty() || session.options.keep_going {
            for file in &recipe.files {
                match required(session, file, Kind::Plain) {
                    Ok(source) => inputs.files.extend(source.map(|source| (file.clone(), source))),
                    Err(error) => errors.push(error),
                }
            }
            errors.extend(inputs.add_companions(session).err());
            for step in plan.steps.iter().map(|step| &recipe.steps[*step]) {
                for samples in step.calibration.iter().chain(step.verify.iter().flat_map(|gate| &gate.data)) {
                    inputs.datasets.entry(samples.files()).or_insert_with(|| {
                        let dataset = unless_awaited(session, Dataset::open(session, samples));
                        dataset.map_err(|error| errors.push(error)).ok().flatten()
                    });
                }
            }
        }
        if errors.is_empty() {
            errors.extend(session.hub.keep_revisions().err());
        }
        (inputs, errors)
    }

    pub fn model(&self, index: usize) -> Option<&Source> {
        self.models[index].get()
    }

    pub fn file(&self, name: &str) -> Option<&Source> {
        self.files.iter().find(|(input, _)| input.name == name).map(|(_, source)| source)
    }

    pub fn sources(&self) -> impl Iterator<Item = &Source> {
        let samples = self.datasets.values().flatten().flat_map(|dataset| &dataset.sources);
        self.models.iter().filter_map(OnceLock::get).chain(self.files.iter().map(|(_, source)| source)).chain(samples)
    }

    pub fn calibration<'a>(&'a self, step: &'a Step) -> Option<Feed<'a>> {
        self.feed(step.calibration.as_ref()?, None)
    }

    pub fn held_out<'a>(&'a self, step: &'a Step) -> Option<Feed<'a>> {
        let gate = step.verify.as_ref()?;
        self.feed(gate.data.as_ref()?, gate.labels.as_deref())
    }

    pub fn any_feed<'a>(&'a self, step: &'a Step) -> Option<Feed<'a>> {
        self.held_out(step).or_else(|| self.calibration(step))
    }

    fn feed<'a>(&'a self, samples: &'a Samples, labels: Option<&'a str>) -> Option<Feed<'a>> {
        Some(Feed { dataset: self.datasets.get(&samples.files())?.as_ref()?, samples, labels, limit: usize::MAX })
    }

    fn add_companions(&mut self, session: &Session) -> Result<()> {
        let recipe = session.recipe;
        let Some(model) = recipe.models.first() else { return Ok(()) };
        let places: Vec<Location> =
            [model.location.clone()].into_iter().chain(model.location.folder_named("onnx")).collect();
        for name in recipe.publish.companions.iter().filter(|name| !recipe.files.iter().any(|file| file.name == **name))
        {
            for location in places.iter().map(|place| place.sibling(name)) {
                // Offline, a companion that was never downloaded counts as absent.
                let path = location
                    .fetch(&session.hub)
                    .or_else(|error| if error.is::<NotDownloaded>() { Ok(None) } else { Err(error) })?;
                if let Some(path) = path {
                    let source = Source::open(session, &location, path, Kind::Plain)?;
                    let span = recipe.publish.span.clone().unwrap_or_else(|| model.span.clone());
                    self.files.push((Input { name: name.clone(), location, span }, source));
                    break;
                }
            }
        }
        Ok(())
    }
}

/// `None` only in a dry run, for what would have to be downloaded.
fn required(session: &Session, input: &Input, kind: Kind) -> Result<Option<Source>> {
    let read = || match input.location.fetch(&session.hub) {
        Ok(Some(path)) => Source::open(session, &input.location, path, kind),
        Ok(None) => {
            let help = match input.location {
                Location::Local(_) => {
                    "a relative path starts at the recipe's folder or, after `--set`, at the working directory"
                }
                Location::Hub(_) => "check the repository and the path; if the file is new, pass `--refresh`",
            };
            Err(input.span.error(format!("{} does not exist", input.location)).help(help).into())
        }
        Err(error) if matches!(input.location, Location::Local(_)) => Err(input.span.error(error.to_string()).into()),
        Err(error) => Err(error),
    };
    unless_awaited(session, read())
}

fn unless_awaited<T>(session: &Session, read: Result<T>) -> Result<Option<T>> {
    match read {
        Err(error) if session.options.dry_run && error.is::<NotDownloaded>() => Ok(None),
        result => result.map(Some),
    }
}
