//! `qbuild-manifest.json`: what each output was made from and how, and its SHA-256. It holds no path and no time.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::publish::{Delivered, Receipt};
use crate::digest::sha256;
use crate::engine::inputs::source::Source;
use crate::engine::steps::commands::{Files, files_in};
use crate::engine::{Inputs, Session};
use crate::ops::ConfiguredOp;
use crate::source::{Location, Pin, Pins};

pub const NAME: &str = "qbuild-manifest.json";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Manifest {
    version: u32,
    outputs: BTreeMap<String, Entry>,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    /// The output itself, and its data files.
    files: BTreeMap<String, Sum>,
    #[serde(flatten)]
    history: serde_json::Map<String, Value>,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct Sum {
    bytes: u64,
    sha256: String,
}

#[derive(Serialize)]
pub struct Fault {
    pub file: String,
    /// `missing`, `changed`, or `unlisted` for a file that the manifest does not know.
    pub fault: &'static str,
}

pub struct Describer<'a> {
    session: &'a Session<'a>,
    inputs: &'a Inputs,
    pins: Pins,
}

impl<'a> Describer<'a> {
    pub fn new(session: &'a Session, inputs: &'a Inputs) -> Result<Self> {
        let mut pins = Pins::default();
        pins.absorb(&session.used_pins()?)?;
        for pin in pins.git.iter_mut().filter(|pin| {
            pin.repository.starts_with("file:") || Path::new(&pin.repository).is_absolute()
        }) {
            pin.repository = Path::new(&pin.repository)
                .file_name()
                .unwrap_or_default()
                .display()
                .to_string();
        }
        Ok(Self {
            session,
            inputs,
            pins,
        })
    }

    /// Describes what this run published, each with its step. An output that its targets left out keeps its entry,
    /// if `intact` finds its files as they were.
    pub fn manifest(
        &self,
        published: &[(Receipt, Option<usize>)],
        intact: impl Fn(&str) -> Option<Receipt>,
    ) -> Result<Vec<u8>> {
        let recipe = self.session.recipe;
        let mut outputs = read(self.session.out)
            .map(|manifest| manifest.outputs)
            .unwrap_or_default();
        let names: BTreeSet<&String> = recipe
            .steps
            .iter()
            .filter_map(|step| Some(&step.output.as_ref()?.name))
            .collect();
        outputs.retain(|name, entry| {
            names.contains(name)
                && intact(name).is_some_and(|receipt| sums(&receipt) == entry.files)
        });
        for (receipt, step) in published
            .iter()
            .filter(|(receipt, _)| receipt.files[0].name != NAME)
        {
            let name = &receipt.files[0].name;
            let source = step.map_or(self.inputs.file(name), |step| {
                self.inputs.model(recipe.steps[step].model)
            });
            let mut history = serde_json::Map::from_iter([(
                "qbuild".to_owned(),
                env!("CARGO_PKG_VERSION").into(),
            )]);
            let facts = [
                (
                    "source",
                    source.map(|source| self.source(source)).transpose()?,
                ),
                ("steps", step.map(|step| self.steps(step)).transpose()?),
                (
                    "includes",
                    (!self.pins.git.is_empty()).then(|| json!(self.pins.git)),
                ),
            ];
            history.extend(
                facts
                    .into_iter()
                    .filter_map(|(key, value)| Some((key.to_owned(), value?))),
            );
            outputs.insert(
                name.clone(),
                Entry {
                    files: sums(receipt),
                    history,
                },
            );
        }
        Ok((serde_json::to_string_pretty(&Manifest {
            version: VERSION,
            outputs,
        })? + "\n")
            .into_bytes())
    }

    /// From the first to the one that is published.
    fn steps(&self, last: usize) -> Result<Value> {
        let mut steps = Vec::new();
        for step in self.session.recipe.chain(last) {
            let mut entry =
                self.step(&step.name, &step.op, self.inputs.command_files(&step.setup))?;
            if let Some(feed) = self.inputs.calibration(step) {
                let files = feed
                    .sources
                    .iter()
                    .map(|source| self.source(source))
                    .collect::<Result<Value>>()?;
                let runtime = self.session.runtime()?.version;
                entry["calibration"] = json!({ "files": files, "form": feed.form, "inputs": feed.renames, "onnxruntime": runtime });
            }
            steps.insert(0, entry);
        }
        Ok(steps.into())
    }

    fn step(&self, name: &str, op: &ConfiguredOp, files: Option<Files>) -> Result<Value> {
        let mut entry = json!({ "step": name, "op": op.kind.name, "version": op.kind.version, "options": op.options });
        // People do put tokens there.
        if let Some(variables) = entry["options"]
            .get_mut("env")
            .and_then(Value::as_object_mut)
        {
            variables
                .values_mut()
                .for_each(|value| *value = "***".into());
        }
        for (name, source) in files.unwrap_or_default() {
            entry["inputs"][name] = self.source(source)?;
        }
        Ok(entry)
    }

    fn source(&self, source: &Source) -> Result<Value> {
        let recipe = self.session.recipe;
        let mut entry = match &source.location {
            Location::Local(path) => {
                json!({ "file": path.file_name().unwrap_or_default().to_string_lossy() })
            }
            Location::Hub(file) => {
                let commit = Pin::find(&self.pins.hub, &file.repository, &file.revision)
                    .map(|pin| &pin.commit);
                json!({ "file": file.path, "repository": file.repository, "commit": commit })
            }
            Location::Made { path, .. } => {
                let export = &recipe.exports[recipe
                    .export_of(&source.location)
                    .context("its step is unknown")?];
                json!({ "file": path, "made_by": self.step(&export.name, &export.op, self.inputs.command_files(&export.setup))? })
            }
        };
        for (name, path) in source.file_names().zip(&source.paths) {
            let place = if name.is_empty() {
                &mut entry["sha256"]
            } else {
                &mut entry["data"][name]
            };
            *place = self.session.sha256(path)?.into();
        }
        Ok(entry)
    }
}

fn sums(receipt: &Receipt) -> BTreeMap<String, Sum> {
    let sum = |file: &Delivered| Sum {
        bytes: file.bytes,
        sha256: file.sha256.clone().unwrap_or_default(),
    };
    receipt
        .files
        .iter()
        .map(|file| (file.name.clone(), sum(file)))
        .collect()
}

fn read(folder: &Path) -> Result<Manifest> {
    let path = folder.join(NAME);
    ensure!(
        path.is_file(),
        "{} has no {NAME}; build with `--manifest` to get one",
        folder.display()
    );
    let damaged = || format!("{} is damaged", path.display());
    let json: Value =
        serde_json::from_str(fs_err::read_to_string(&path)?.trim_start_matches('\u{feff}'))
            .with_context(damaged)?;
    ensure!(
        json["version"]
            .as_u64()
            .is_none_or(|version| version <= VERSION.into()),
        "{} needs a newer qbuild",
        path.display()
    );
    serde_json::from_value(json).with_context(damaged)
}

/// Compares a folder with its manifest. Returns the number of files listed, and what differs.
pub fn check_folder(folder: &Path) -> Result<(usize, Vec<Fault>)> {
    let listed: BTreeMap<String, Sum> = read(folder)?
        .outputs
        .into_values()
        .flat_map(|entry| entry.files)
        .collect();
    let check = |(name, sum): (&String, &Sum)| {
        let is_inside = Path::new(name)
            .components()
            .all(|part| matches!(part, Component::Normal(_)));
        ensure!(
            is_inside,
            "the manifest lists `{name}`, which is outside the folder"
        );
        let path = folder.join(name);
        let fault = match path.metadata().ok().filter(|metadata| metadata.is_file()) {
            None => Some("missing"),
            Some(metadata) => {
                (metadata.len() != sum.bytes || sha256(&path)? != sum.sha256).then_some("changed")
            }
        };
        Ok(fault.map(|fault| Fault {
            file: name.clone(),
            fault,
        }))
    };
    let mut faults: Vec<Fault> = listed
        .par_iter()
        .map(check)
        .filter_map(Result::transpose)
        .collect::<Result<_>>()?;
    let options = glob::MatchOptions {
        require_literal_leading_dot: true,
        ..glob::MatchOptions::new()
    };
    let others = files_in(folder, "**/*", options)?
        .into_iter()
        .filter(|name| name != NAME && !listed.contains_key(name));
    faults.extend(others.map(|file| Fault {
        file,
        fault: "unlisted",
    }));
    Ok((listed.len(), faults))
}
