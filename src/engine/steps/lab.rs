//! Runs models that exist only in the cache, and remembers what was measured.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use prost::Message;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::{commands, gate};
use crate::digest::Digest;
use crate::engine::inputs::content::Content;
use crate::engine::inputs::dataset::Feed;
use crate::engine::outputs::assemble;
use crate::engine::{Event, Session};
use crate::onnx::{DataFiles, ModelProto, lay_out};
use crate::ops::{Measure, ModelRunner};
use crate::recipe::Gate;
use crate::runtime::{
    LoadedModel, NotInstalled, OutputTensor, Purpose, Runtime, Sample, SpilledValue,
};
use crate::scratch;
use crate::source::Network;
use crate::store::RecordKind;

/// Each copy of a model that runs beside another holds all of a sample's activations.
const MAX_PARALLEL_SAMPLES: usize = 4;
const MAX_PARALLEL_MODEL_BYTES: u64 = 1 << 30;

#[derive(Serialize, Deserialize)]
struct Answer {
    blobs: [Digest; 1],
}

impl Session<'_> {
    pub fn runtime(&self) -> Result<Runtime> {
        Runtime::load(&self.store.runtimes(), |version| {
            ensure!(
                !self.options.dry_run,
                NotInstalled("a dry run does not install it".to_owned())
            );
            ensure!(
                self.options.network != Network::Offline,
                NotInstalled("`--offline` does not install it".to_owned())
            );
            self.observer.notify(Event::Installing {
                version,
                folder: &self.store.runtimes(),
            });
            self.store.scratch()
        })
    }

    /// The cached answers under `keys`. `measure` gives those that are missing, in only one build at a time.
    /// Statistics of activations are large and only feed a step, so they are not worth sharing.
    fn remember(
        &self,
        keys: &[Digest],
        task: &str,
        is_shared: bool,
        measure: Measure,
    ) -> Result<Vec<Vec<u8>>> {
        let recall = |key: &Digest| {
            let answer: Answer = match is_shared {
                _ if self.is_forced(*key) => None,
                true => self
                    .shared_record(RecordKind::Measurements, *key, task)
                    .map(|(answer, _)| answer),
                false => self.record(RecordKind::Measurements, *key),
            }?;
            self.store
                .read(answer.blobs[0])
                .inspect_err(|error| self.warn(format!("{error}; measuring again")))
                .ok()
        };
        let mut answers: Vec<Option<Vec<u8>>> = keys.iter().map(recall).collect();
        let mut missing: Vec<usize> = (0..keys.len())
            .filter(|index| answers[*index].is_none())
            .collect();
        if !missing.is_empty() {
            let _lock = self
                .store
                .lock(keys[0], || self.observer.notify(Event::Waiting { task }))?;
            missing
                .iter()
                .for_each(|index| answers[*index] = recall(&keys[*index]));
            missing.retain(|index| answers[*index].is_none());
            if !missing.is_empty() {
                self.observer.notify(Event::Measuring { task });
                for (index, answer) in missing.iter().zip(measure(&missing)?) {
                    let record = Answer {
                        blobs: [self.store.put(&answer)?],
                    };
                    self.keep(RecordKind::Measurements, keys[*index], &record)?;
                    if is_shared {
                        self.offer(RecordKind::Measurements, keys[*index], task);
                    }
                    answers[*index] = Some(answer);
                }
            }
        }
        answers
            .into_iter()
            .collect::<Option<_>>()
            .context("a measurement gave no answer")
    }

    pub fn remember_json<T: Serialize + DeserializeOwned>(
        &self,
        key: Digest,
        task: &str,
        mut measure: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        let answers = self.remember(&[key], task, true, &mut |_| {
            Ok(vec![serde_json::to_vec(&measure()?)?])
        })?;
        Ok(serde_json::from_slice(&answers[0])?)
    }
}

impl Runtime {
    /// What tells one runtime's results from another's.
    pub fn digest(&self) -> Digest {
        Digest::of(format!("{} {}", self.version, self.build).as_bytes())
    }
}

/// A model written out where the runtime can open it. The files go when this does.
pub struct Staged {
    _folder: TempDir,
    path: PathBuf,
    bytes: u64,
    runtime: Runtime,
}

impl Staged {
    pub fn new(content: Content, graph: &[u8]) -> Result<Self> {
        let folder = scratch::folder_in(&content.session.store.scratch()?)?;
        let layout = DataFiles {
            wanted: Some(true),
            name: "data".to_owned(),
            chunk_bytes: None,
        };
        let path = folder.path().join("model.onnx");
        let bytes = assemble::write_model(content, graph, &layout, &path)?;
        Ok(Self {
            path,
            _folder: folder,
            bytes,
            runtime: content.session.runtime()?,
        })
    }

    pub fn of_result(content: Content, graph: Digest) -> Result<Self> {
        Self::new(content, &content.session.store.read(graph)?)
    }

    pub fn open(&self, purpose: Purpose) -> Result<LoadedModel> {
        self.runtime.open_model(&self.path, purpose)
    }
}

/// One step with all that it reads. It is the lab of the step's op.
pub struct Bench<'a> {
    pub content: Content<'a>,
    /// The graph that the step starts from.
    pub input: Digest,
    pub label: String,
    pub calibration: Option<Feed<'a>>,
    /// The step's gate, if the op aims to meet it.
    pub gate: Option<(&'a Gate, Feed<'a>)>,
    /// How the result will be published.
    pub layout: DataFiles,
    pub files: commands::Files<'a>,
}

impl<'a> Bench<'a> {
    fn calibration(&self) -> Result<Feed<'a>> {
        self.calibration.context("the step has no `calibration`")
    }
}

impl ModelRunner for Bench<'_> {
    fn question_key(&self, question: &str) -> Result<Digest> {
        Ok(Digest::of_json(&(
            (
                self.input,
                self.calibration()?.digest()?,
                self.content.session.runtime()?.digest(),
            ),
            question,
        ))?)
    }
    fn remember(&self, questions: &[String], measure: Measure) -> Result<Vec<Vec<u8>>> {
        let session = self.content.session;
        let subject = (
            self.input,
            self.calibration()?.digest()?,
            session.runtime()?.digest(),
        );
        let keys = questions
            .iter()
            .map(|question| Digest::of_json(&(subject, question)));
        let task = format!("the activations for {}", self.label);
        session.remember(&keys.collect::<Result<Vec<_>, _>>()?, &task, false, measure)
    }

    fn run(
        &self,
        model: &[u8],
        limit: usize,
        relays: &[&SpilledValue],
        visit: &mut dyn FnMut(usize, Vec<OutputTensor>) -> Result<()>,
    ) -> Result<()> {
        let session = self.content.session;
        let staged = Staged::new(self.content, model)?;
        let at_once = if staged.bytes > MAX_PARALLEL_MODEL_BYTES {
            1
        } else {
            MAX_PARALLEL_SAMPLES
        };
        let copies = at_once.min(session.options.jobs).min(limit);
        let mut models = (0..copies)
            .map(|_| staged.open(Purpose::Observe))
            .collect::<Result<Vec<LoadedModel>>>()
            .context("cannot calibrate the model")?;
        let inputs = models[0].inputs[..models[0].inputs.len() - relays.len()].to_vec();
        let mut run_all = |batch: &mut Vec<(usize, Sample)>| {
            let results: Vec<Result<(usize, Vec<OutputTensor>)>> = std::thread::scope(|scope| {
                let runs: Vec<_> = models
                    .iter_mut()
                    .zip(batch.drain(..))
                    .map(|(model, (index, sample))| {
                        scope.spawn(move || Ok((index, model.resume(&sample, index, relays)?)))
                    })
                    .collect();
                runs.into_iter()
                    .map(|run| {
                        run.join()
                            .unwrap_or_else(|_| Err(anyhow!("ONNX Runtime crashed")))
                    })
                    .collect()
            });
            results
                .into_iter()
                .try_for_each(|result| result.and_then(|(index, outputs)| visit(index, outputs)))
        };
        Feed {
            limit,
            ..self.calibration()?
        }
        .read(session, |files| {
            let (mut batch, mut indices) = (Vec::new(), 0..);
            files.for_each(&inputs, |sample| {
                batch.extend(indices.next().map(|index| (index, sample)));
                if batch.len() == copies {
                    run_all(&mut batch)
                } else {
                    Ok(())
                }
            })?;
            run_all(&mut batch)
        })
    }

    fn new_spilled_value(&self) -> Result<SpilledValue> {
        Ok(SpilledValue(scratch::folder_in(
            &self.content.session.store.scratch()?,
        )?))
    }

    fn published_bytes(&self, model: &[u8]) -> Result<u64> {
        // A candidate too large for the one file that the recipe demands is merely over its budget.
        let layout = DataFiles {
            wanted: self.layout.wanted.filter(|wanted| *wanted),
            ..self.layout.clone()
        };
        let (file, data) = lay_out(model, &layout)?;
        Ok(data
            .iter()
            .fold(file.length, |bytes, (_, plan)| bytes + plan.length))
    }

    fn passes_gate(&self, model: &[u8]) -> Result<bool> {
        let (gate, feed) = self.gate.context("the step has no `verify`")?;
        let graph = self.content.session.store.put(model)?;
        Ok(gate::judge(self.content, graph, gate, Some(feed), &self.label)?.passed)
    }
}
