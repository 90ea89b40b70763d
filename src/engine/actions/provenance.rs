//! How an output came about, read from the graph of actions for the manifest. It holds no folder, no
//! time and no value from the environment.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use crate::engine::context::ActionContext;
use crate::engine::graph::{ActionKind, Role};
use crate::engine::inputs::{Artifact, SampleGroup, file_sha256, used_pins};
use crate::ops::ConfiguredOp;
use crate::publish::Provenance;
use crate::recipe::Producer;
use crate::samples::Picking;
use crate::source::{Location, Pin, Pins};

pub struct ProvenanceWriter<'a> {
    action: ActionContext<'a>,
    pins: Pins,
    /// By the name of their output.
    published_steps: HashMap<&'a str, usize>,
    copied_files: HashMap<String, Artifact>,
    /// By their index in the recipe.
    conversions: HashMap<usize, ActionContext<'a>>,
    exports: HashMap<usize, ActionContext<'a>>,
}

impl<'a> ProvenanceWriter<'a> {
    pub fn new(action: ActionContext<'a>) -> Result<Self> {
        let mut pins = used_pins(action.session, action.recipe, &action.recipe_run.hub)?;
        for pin in &mut pins.git {
            let repository = Path::new(&pin.repository);
            if pin.repository.starts_with("file:") || repository.is_absolute() {
                pin.repository = repository
                    .file_name()
                    .unwrap_or_default()
                    .display()
                    .to_string();
            }
        }
        let copied_files = action.all_published_sources().into_iter();
        let mut writer = Self {
            action,
            pins,
            published_steps: HashMap::new(),
            copied_files: copied_files
                .map(|file| (file.source.name, file.artifact))
                .collect(),
            conversions: HashMap::new(),
            exports: HashMap::new(),
        };
        for other in action.siblings() {
            if let ActionKind::Export(index) = other.kind {
                writer.exports.insert(*index, other);
            } else if let ActionKind::Convert(index) = other.kind {
                writer.conversions.insert(*index, other);
                if let Some(output) = &action.recipe.steps[*index].output {
                    writer.published_steps.insert(&output.name, *index);
                }
            }
        }
        Ok(writer)
    }

    pub fn of_output(&self, name: &str) -> Result<Provenance> {
        let mut provenance = Provenance::new();
        provenance.insert("qbuild".to_owned(), env!("CARGO_PKG_VERSION").into());
        if let Some(step) = self.published_steps.get(name) {
            provenance.extend(self.of_result(*step)?);
        } else if let Some(file) = self.copied_files.get(name) {
            provenance.insert("source".to_owned(), self.of_source(file)?);
        }
        if !self.pins.git.is_empty() {
            provenance.insert("includes".to_owned(), json!(self.pins.git));
        }
        Ok(provenance)
    }

    /// A result's fp32 model, and its steps from the first to its own.
    fn of_result(&self, step: usize) -> Result<Provenance> {
        let last = self.conversions[&step];
        let mut steps: Vec<Value> = last
            .chain()
            .map(|conversion| self.of_conversion(conversion))
            .collect::<Result<_>>()?;
        steps.reverse();
        let source = self.of_source(&last.input_model(Role::Model)?)?;
        Ok(Provenance::from_iter([
            ("source".to_owned(), source),
            ("steps".to_owned(), steps.into()),
        ]))
    }

    fn of_conversion(&self, conversion: ActionContext) -> Result<Value> {
        let step = conversion.step().context("the action is no step")?;
        let mut entry = self.of_step(conversion, &step.name, &step.op)?;
        if let Some(target) = step.target {
            entry["target"] = json!(target);
        }
        if let Some(samples) = conversion.calibration() {
            entry["calibration"] = match samples.groups() {
                [only] => self.of_samples(only)?,
                several => {
                    let entries = several.iter().map(|group| self.of_samples(group));
                    entries.collect::<Result<Value>>()?
                }
            };
        }
        Ok(entry)
    }

    fn of_samples(&self, samples: &SampleGroup) -> Result<Value> {
        let files = samples.all_files().map(|file| self.of_source(file));
        let mut entry = json!({
            "files": files.collect::<Result<Value>>()?,
            "form": samples.form,
            "inputs": samples.renames,
            "onnxruntime": self.action.session.runtime()?.version,
        });
        if !samples.values.is_empty() {
            entry["values"] = json!(samples.values);
        }
        if samples.picking != Picking::default() {
            entry["picking"] = json!(samples.picking);
        }
        if let Some(decoding) = &samples.decoding {
            let models = samples.models().map(|model| self.of_source(model));
            entry["decoding"] = json!({
                "models": models.collect::<Result<Value>>()?,
                "options": decoding.options,
            });
        }
        Ok(entry)
    }

    fn of_step(&self, action: ActionContext, name: &str, op: &ConfiguredOp) -> Result<Value> {
        let mut options = op.options.clone();
        // People do put tokens there.
        if let Some(Value::Object(variables)) = options.get_mut("env") {
            for value in variables.values_mut() {
                *value = "***".into();
            }
        }
        let mut entry = json!({ "step": name, "op": op.kind.name, "version": op.kind.version, "options": options });
        for (name, file) in action.command_files() {
            entry["inputs"][name] = self.of_source(&file)?;
        }
        Ok(entry)
    }

    fn of_source(&self, source: &Artifact) -> Result<Value> {
        let location = source
            .location
            .as_ref()
            .context("a source has no location")?;
        let mut entry = match location {
            Location::Local(path) => {
                json!({ "file": path.file_name().unwrap_or_default().to_string_lossy() })
            }
            Location::Hub(file) => {
                let pin = Pin::find(&self.pins.hub, &file.repository, &file.revision);
                json!({ "file": file.path, "repository": file.repository, "commit": pin.map(|pin| &pin.commit) })
            }
            Location::Made { path, .. } => self.of_made_file(location, path)?,
        };
        if let Some(files) = source.own_files() {
            entry["sha256"] = file_sha256(self.action.session, &files.paths[0])?.into();
            for (name, path) in files.data_files() {
                entry["data"][name] = file_sha256(self.action.session, path)?.into();
            }
        }
        Ok(entry)
    }

    fn of_made_file(&self, location: &Location, path: &str) -> Result<Value> {
        let recipe = self.action.recipe;
        match recipe.producer_of(location) {
            Some(Producer::Export(index)) => {
                let export = &recipe.exports[index];
                let made_by = self.of_step(self.exports[&index], &export.name, &export.op)?;
                Ok(json!({ "file": path, "made_by": made_by }))
            }
            Some(Producer::Step(step)) => {
                let mut entry = Provenance::from_iter([("file".to_owned(), path.into())]);
                entry.extend(self.of_result(step)?);
                Ok(entry.into())
            }
            _ => bail!("no one step makes {location}"),
        }
    }
}
