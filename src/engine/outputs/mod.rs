//! Everything that a recipe publishes: models, files as they are, and the files that describe those.

pub mod assemble;
pub mod guard;
pub mod manifest;
pub mod publish;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use parking_lot::Mutex;

use super::inputs::content::Content;
use super::inputs::source::Source;
use super::report::Origin;
use super::{Inputs, OutputReport, Session, Steps};
use crate::conventions::{sherpa, transformers_js};
use crate::digest::{Digest, sha256};
use crate::onnx::{FilePlan, ModelProto, data_locations, lay_out};
use crate::recipe::{Consumer, StepOutput};
use crate::store::RecordKind;
use manifest::Describer;
use publish::{Publisher, Receipt};

/// Raise this when the same result and options would be laid out as other bytes.
const WRITER_VERSION: u32 = 1;

/// Spares the next run from reading the models for their check.
#[derive(serde::Serialize, serde::Deserialize)]
struct Passed {
    warnings: Vec<String>,
}

pub struct Outputs<'a> {
    session: &'a Session<'a>,
    inputs: &'a Inputs,
    steps: &'a Steps<'a>,
    publisher: Publisher<'a>,
    /// What this run has published, by name, with the step that made it.
    receipts: Mutex<BTreeMap<String, (Receipt, Option<usize>)>>,
}

impl<'a> Outputs<'a> {
    pub fn new(session: &'a Session, inputs: &'a Inputs, steps: &'a Steps) -> Self {
        let outputs = session
            .recipe
            .steps
            .iter()
            .filter_map(|step| step.output.as_ref());
        let names =
            outputs.flat_map(|output| [output.name.clone(), output.beside(&output.data.name)]);
        let publisher = Publisher::new(
            session,
            inputs,
            names.chain(inputs.files.iter().map(|(file, _)| file.name.clone())),
        );
        Self {
            session,
            inputs,
            steps,
            publisher,
            receipts: Mutex::default(),
        }
    }

    /// Checks for sherpa-onnx what these encoder steps will publish. Their metadata is known before they run.
    pub fn check(&self, encoders: &BTreeSet<usize>) -> Result<()> {
        let (session, recipe) = (self.session, self.session.recipe);
        let model = |name| {
            self.inputs
                .model(recipe.models.iter().position(|model| model.name == name)?)
        };
        let (Some(encoder), Some(joiner)) = (model(sherpa::ENCODER), model(sherpa::JOINER)) else {
            return Ok(());
        };
        if encoders.is_empty() || session.options.dry_run {
            return Ok(());
        }
        let tokens = self.inputs.file(sherpa::TOKENS);
        let tokens = tokens.context(
            "sherpa-onnx would not load the models: there is no tokens.txt beside the encoder or in [files]",
        )?;
        let options: Vec<Vec<_>> = encoders
            .iter()
            .map(|step| recipe.chain(*step).map(|step| &step.op.options).collect())
            .collect();
        let key = Digest::of_json(&(
            env!("CARGO_PKG_VERSION"),
            encoder.digest(),
            joiner.digest(),
            tokens.digest(),
            options,
        ))?;
        let check = || {
            let content = Content {
                session,
                source: encoder,
            };
            let (metadata, joiner) = (
                content.model(encoder.digest())?.metadata_props,
                content.model(joiner.digest())?,
            );
            let (tokens, mut warnings) = (self.read(tokens)?, Vec::new());
            for step in encoders {
                let mut model = ModelProto {
                    metadata_props: metadata.clone(),
                    ..ModelProto::default()
                };
                Vec::from_iter(recipe.chain(*step))
                    .into_iter()
                    .rev()
                    .filter(|step| step.op.kind.name == "metadata")
                    .try_for_each(|step| {
                        model = prost::Message::decode(
                            &step
                                .op
                                .op
                                .apply(
                                    &prost::Message::encode_to_vec(&model),
                                    &crate::ops::Context::plain(content.evaluator()),
                                )?
                                .model[..],
                        )?;
                        anyhow::Ok(())
                    })?;
                let label = recipe.label(&recipe.steps[*step]);
                warnings.extend(
                    sherpa::check(&model, &joiner, &tokens)
                        .with_context(|| format!("sherpa-onnx would not load {label}"))?,
                );
            }
            let _ = session.store.put_record(
                RecordKind::History,
                key,
                &Passed {
                    warnings: warnings.clone(),
                },
            );
            anyhow::Ok(warnings)
        };
        let warnings = session
            .record(RecordKind::History, key)
            .map_or_else(check, |Passed { warnings }| Ok(warnings))?;
        warnings
            .into_iter()
            .for_each(|warning| session.warn(warning));
        Ok(())
    }

    pub fn publish_model(&self, index: usize) -> Result<()> {
        let (session, step) = (self.session, &self.session.recipe.steps[index]);
        let (Some((_, graph)), Some(output), Some(source)) = (
            self.steps.result(index),
            &step.output,
            self.inputs.model(step.model),
        ) else {
            return Ok(());
        };
        let plan = || {
            let (model, data) = lay_out(&session.store.read(graph)?, &output.data)?;
            let data: Vec<(String, FilePlan)> = data
                .into_iter()
                .map(|(name, plan)| (output.beside(&name), plan))
                .collect();
            if session.recipe.publish.consumer == Some(Consumer::TransformersJs) {
                transformers_js::check_data_files(
                    &output.name,
                    &data
                        .iter()
                        .map(|(name, _)| name.as_str())
                        .collect::<Vec<_>>(),
                )?;
            }
            Ok([(output.name.clone(), model)]
                .into_iter()
                .chain(data)
                .collect())
        };
        let subject = Digest::of_json(&(WRITER_VERSION, graph, &output.data))?;
        let receipt = self.publisher.publish(
            &output.name,
            subject,
            Some(Content { session, source }),
            plan,
        )?;
        self.keep(receipt, Some(index));
        Ok(())
    }

    pub fn publish_files(&self) -> Result<()> {
        let session = self.session;
        for (file, source) in self
            .inputs
            .files
            .iter()
            .filter(|(file, _)| !self.is_edited_config(&file.name))
        {
            if source
                .paths
                .iter()
                .any(|path| guard::is_same_place(path, &session.out.join(&file.name)))
            {
                continue;
            }
            let mut plan = FilePlan::default();
            plan.push_piece(source.as_piece());
            let content = Some(Content { session, source });
            self.keep(
                self.publisher
                    .publish(&file.name, source.digest(), content, || {
                        Ok(vec![(file.name.clone(), plan)])
                    })?,
                None,
            );
        }
        session
            .recipe
            .generated
            .iter()
            .try_for_each(|(name, bytes)| self.publish_bytes(name, bytes))
    }

    /// Describes all of the recipe's outputs that are in the folder, also those that this run's targets left out.
    /// It runs after a failure too, if anything was published.
    pub fn finish(&self) -> Result<()> {
        let recipe = self.session.recipe;
        let wants_config = self.is_edited_config(transformers_js::CONFIG);
        let has_work = wants_config || recipe.publish.needs_sums();
        if self.session.options.dry_run || !has_work || self.receipts().is_empty() {
            return Ok(());
        }
        let outputs = recipe.steps.iter().filter_map(|step| step.output.as_ref());
        let models: Vec<Vec<(String, Option<String>)>> = outputs
            .map(|output| self.files_of(output))
            .filter(|files| !files.is_empty())
            .collect();
        if wants_config {
            let counts: Vec<(&str, usize)> = models
                .iter()
                .map(|files| (files[0].0.as_str(), files.len() - 1))
                .collect();
            let config = self
                .inputs
                .file(transformers_js::CONFIG)
                .map(|source| self.read(source))
                .transpose()?;
            let declared =
                transformers_js::declare_data_files(config.as_deref().unwrap_or(b"{}"), &counts)?;
            if config.is_some() || declared != b"{}" {
                self.publish_bytes(transformers_js::CONFIG, &declared)?;
            }
        }
        if let Some(list) = &recipe.publish.checksums {
            let mut sums: BTreeMap<String, Option<String>> = models.into_iter().flatten().collect();
            sums.extend(
                self.receipts()
                    .values()
                    .flat_map(|(receipt, _)| receipt.sums()),
            );
            let line = |(name, sum): (String, Option<String>)| {
                Ok(format!(
                    "{}  {name}\n",
                    sum.map_or_else(|| sha256(&self.session.out.join(&name)), Ok)?
                ))
            };
            self.publish_bytes(
                list,
                sums.into_iter()
                    .map(line)
                    .collect::<Result<String>>()?
                    .as_bytes(),
            )?;
        }
        if recipe.publish.manifest {
            let published: Vec<_> = self.receipts().values().cloned().collect();
            let describer = Describer::new(self.session, self.inputs)?;
            self.publish_bytes(
                manifest::NAME,
                &describer.manifest(&published, |name| self.publisher.intact(name))?,
            )?;
        }
        Ok(())
    }

    /// The files that an output has in the folder now, each with its SHA-256 if that is known.
    fn files_of(&self, output: &StepOutput) -> Vec<(String, Option<String>)> {
        let (out, name) = (&self.session.out, &output.name);
        match self.publisher.intact(name) {
            Some(receipt) => receipt.sums().collect(),
            None => {
                let data = data_locations(&out.join(name))
                    .into_iter()
                    .map(|data| output.beside(&data));
                [name.clone()]
                    .into_iter()
                    .chain(data)
                    .filter(|name| out.join(name).is_file())
                    .map(|name| (name, None))
                    .collect()
            }
        }
    }

    /// Models in the order of their steps, then the other files.
    pub fn reports(&self) -> Vec<OutputReport> {
        let recipe = self.session.recipe;
        let mut receipts: Vec<(Receipt, Option<usize>)> =
            self.receipts().values().cloned().collect();
        receipts.sort_by_key(|(_, step)| {
            step.map_or((usize::MAX, 0), |step| (recipe.steps[step].model, step))
        });
        let origin = |index: usize, is_data_file| {
            let (step, (status, _)) = (&recipe.steps[index], self.steps.result(index)?);
            Some(Origin {
                model: recipe.models[step.model].name.clone(),
                step: step.name.clone(),
                status,
                is_data_file,
            })
        };
        let files = receipts.into_iter().flat_map(|(receipt, step)| {
            receipt
                .files
                .into_iter()
                .enumerate()
                .map(move |file| (file, step))
        });
        let report = |((position, file), step): ((usize, publish::Delivered), Option<usize>)| {
            let path = self.session.out.join(&file.name);
            OutputReport {
                path,
                bytes: file.bytes,
                written: file.is_new,
                sha256: file.sha256,
                origin: step.and_then(|step| origin(step, position > 0)),
            }
        };
        files.map(report).collect()
    }

    fn is_edited_config(&self, name: &str) -> bool {
        self.session.recipe.publish.consumer == Some(Consumer::TransformersJs)
            && name == transformers_js::CONFIG
    }

    fn publish_bytes(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let mut plan = FilePlan::default();
        plan.push_bytes(bytes);
        self.keep(
            self.publisher.publish(name, Digest::of(bytes), None, || {
                Ok(vec![(name.to_owned(), plan)])
            })?,
            None,
        );
        Ok(())
    }

    fn read(&self, file: &Source) -> Result<Vec<u8>> {
        file.while_unchanged(self.session, || Ok(fs_err::read(file.path(self.session)?)?))
    }

    fn keep(&self, receipt: Receipt, step: Option<usize>) {
        self.receipts()
            .insert(receipt.files[0].name.clone(), (receipt, step));
    }

    fn receipts(&self) -> parking_lot::MutexGuard<'_, BTreeMap<String, (Receipt, Option<usize>)>> {
        self.receipts.lock()
    }
}
