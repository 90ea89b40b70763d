//! A digest of all that a step's output is made from, worked out without running any step. The output folder
//! keeps it, so that a build of other targets can tell when that output has gone out of date.

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::guarding::artifacts_read;
use crate::digest::Digest;
use crate::engine::context::ActionContext;
use crate::engine::inputs::{
    ArtifactKind, DeclaredInput, LocalFile, SourceFiles, data_file_of, used_pins,
};
use crate::ops::ConfiguredOp;
use crate::paths::with_slashes;
use crate::recipe::{CommandSetup, Producer, RecipeStep, Samples, StepOutput};
use crate::samples::SampleForm;
use crate::source::{Location, Pin};

pub struct Origins<'a> {
    action: ActionContext<'a>,
    /// Those that this run used, then the lock file's.
    pins: Vec<Pin>,
    files: HashMap<(PathBuf, ArtifactKind), Digest>,
    inputs: HashMap<DeclaredInput<'a>, Digest>,
    steps: HashMap<usize, Digest>,
}

impl<'a> Origins<'a> {
    pub fn new(action: ActionContext<'a>) -> Result<Self> {
        let mut pins = used_pins(action.session, action.recipe, &action.recipe_run.hub)?.hub;
        pins.extend_from_slice(&action.recipe.lock.pins.hub);
        let mut files = HashMap::new();
        for artifact in artifacts_read(action.siblings()) {
            files.insert(
                (artifact.paths()[0].clone(), artifact.kind),
                artifact.digest,
            );
        }
        Ok(Self {
            action,
            pins,
            files,
            inputs: HashMap::new(),
            steps: HashMap::new(),
        })
    }

    /// Fails if one of its sources cannot be read.
    pub fn of_output(&mut self, step: usize, output: &StepOutput) -> Result<Digest> {
        Ok(Digest::of_json(&(self.of_step(step)?, &output.data))?)
    }

    fn of_step(&mut self, index: usize) -> Result<Digest> {
        let steps = &self.action.recipe.steps;
        // A chain of steps may be too long for recursion, so it is followed from its start.
        let chain = self.action.recipe.chain_of(index);
        let missing = Vec::from_iter(chain.take_while(|step| !self.steps.contains_key(step)));
        for step in missing.into_iter().rev() {
            let digest = self.of_conversion(&steps[step])?;
            self.steps.insert(step, digest);
        }
        Ok(self.steps[&index])
    }

    fn of_conversion(&mut self, step: &'a RecipeStep) -> Result<Digest> {
        let model = &self.action.recipe.models[step.model].location;
        let input = match step.from {
            Some(from) => self.steps[&from],
            None => self.of_input(DeclaredInput::model(model))?,
        };
        let mut parts = vec![json!(input), self.of_op(&step.op, &step.setup)?];
        for samples in &step.calibration {
            parts.extend(self.of_samples(samples)?);
        }
        if let Some(target) = step.target_of_op() {
            parts.push(json!(target));
        }
        Ok(Digest::of_json(&parts)?)
    }

    fn of_samples(&mut self, samples: &'a Samples) -> Result<Vec<Value>> {
        let settings = match &samples.form {
            SampleForm::Stacked => json!(null),
            SampleForm::Text(rows) => json!(rows),
            form => json!([form, samples.picking]),
        };
        let mut parts = vec![json!([samples.inputs, settings])];
        if !samples.values.is_empty() {
            parts.push(json!(samples.values));
        }
        let mut inputs = DeclaredInput::of_samples(samples);
        if let Some(decoded_by) = &samples.parts {
            parts.push(json!(decoded_by.options));
            let models = &self.action.recipe.models;
            inputs.extend(
                decoded_by
                    .models()
                    .map(|model| DeclaredInput::model(&models[model].location)),
            );
        }
        for input in inputs {
            parts.push(json!(self.of_input(input)?));
        }
        Ok(parts)
    }

    fn of_op(&mut self, op: &ConfiguredOp, setup: &'a CommandSetup) -> Result<Value> {
        let mut inputs = Vec::new();
        for (source, input) in setup.inputs.iter().zip(DeclaredInput::of_command(setup)) {
            inputs.push((&source.name, self.of_input(input)?));
        }
        Ok(json!([op.kind.name, op.kind.version, op.options, inputs]))
    }

    fn of_input(&mut self, input: DeclaredInput<'a>) -> Result<Digest> {
        if let Some(digest) = self.inputs.get(&input) {
            return Ok(*digest);
        }
        let description = match input.location {
            Location::Local(_) => self.of_local_input(input)?,
            Location::Hub(file) => {
                let pin = Pin::find(&self.pins, &file.repository, &file.revision);
                json!([file.repository, file.path, pin.map(|pin| &pin.commit)])
            }
            Location::Made { path, .. } => json!([path, self.of_producer(input.location)?]),
        };
        let digest = Digest::of_json(&description)?;
        self.inputs.insert(input, digest);
        Ok(digest)
    }

    fn of_producer(&mut self, location: &Location) -> Result<Value> {
        let recipe = self.action.recipe;
        let steps = match recipe.producer_of(location).context("no step makes it")? {
            Producer::Export(index) => {
                let export = &recipe.exports[index];
                return self.of_op(&export.op, &export.setup);
            }
            Producer::Step(step) => vec![step],
            Producer::Steps(steps) => steps,
        };
        let digests = steps.into_iter().map(|step| Ok(json!(self.of_step(step)?)));
        digests.collect()
    }

    fn of_local_input(&self, input: DeclaredInput) -> Result<Value> {
        let request = self.action.recipe_run.request;
        let files = input.local_files(request, self.action.session.options)?;
        let entries = files
            .iter()
            .map(|file| Ok(json!([with_slashes(&file.name), self.of_file(file)?])));
        entries.collect()
    }

    /// A file that this run had no use for is hashed only if it has changed since a build read it.
    fn of_file(&self, file: &LocalFile) -> Result<Digest> {
        if let Some(digest) = self.files.get(&(file.path.clone(), file.kind)) {
            return Ok(*digest);
        }
        let hub = &self.action.recipe_run.hub;
        let location = Location::Local(file.path.clone());
        let path = location.fetch(hub)?.context("it does not exist")?;
        let find_data_file = |name: &str| data_file_of(hub, &location, name);
        let session = self.action.session;
        Ok(SourceFiles::open(session, &path, file.kind, &find_data_file, false)?.digest())
    }
}
