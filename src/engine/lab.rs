//! Runs models that exist only in the cache, and remembers what was measured.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use prost::Message;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::content::Content;
use super::dataset::Feed;
use super::{Event, Session, assemble};
use crate::digest::Digest;
use crate::onnx::{DataFiles, ModelProto, lay_out};
use crate::ops::Lab;
use crate::runtime::{Model, NotInstalled, Output, Purpose, Runtime, Sample};
use crate::scratch;
use crate::store::Shelf;

/// Each copy of a model that runs beside another holds all of a sample's activations.
const MAX_PARALLEL_SAMPLES: usize = 4;
const MAX_PARALLEL_MODEL_BYTES: u64 = 512 << 20;

#[derive(Serialize, Deserialize)]
struct Answer {
    blobs: [Digest; 1],
}

impl Session<'_> {
    pub fn runtime(&self) -> Result<Runtime> {
        Runtime::load(&self.store.runtimes(), |version| {
            ensure!(!self.options.dry_run, NotInstalled::in_dry_run());
            self.observer.notify(Event::Installing { version, folder: &self.store.runtimes() });
            self.store.scratch()
        })
    }

    /// The cached answer under `key`, or else that of `measure`, which only one build at a time runs.
    pub fn remember(&self, key: Digest, task: &str, measure: &mut dyn FnMut() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        let recall = || {
            let answer: Answer = self.record(Shelf::Measurements, key).filter(|_| !self.options.force)?;
            self.store.read(answer.blobs[0]).inspect_err(|error| self.warn(format!("{error}; measuring again"))).ok()
        };
        if let Some(answer) = recall() {
            return Ok(answer);
        }
        let _lock = self.store.lock(key, || self.observer.notify(Event::Waiting { task }))?;
        recall().map(Ok).unwrap_or_else(|| {
            self.observer.notify(Event::Measuring { task });
            let answer = measure()?;
            self.store.put_record(Shelf::Measurements, key, &Answer { blobs: [self.store.put(&answer)?] })?;
            Ok(answer)
        })
    }

    pub fn remember_json<T: Serialize + DeserializeOwned>(
        &self,
        key: Digest,
        task: &str,
        mut measure: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        Ok(serde_json::from_slice(&self.remember(key, task, &mut || Ok(serde_json::to_vec(&measure()?)?))?)?)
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
    runtime: Runtime,
}

impl Staged {
    pub fn new(content: Content, graph: &[u8]) -> Result<Self> {
        let folder = scratch::folder_in(&content.session.store.scratch()?)?;
        let (model, data) =
            lay_out(graph, &DataFiles { wanted: Some(true), name: "data".to_owned(), chunk_bytes: None })?;
        let write = |(name, plan): (String, _)| {
            assemble::write(&plan, Some(content), fs_err::File::create(folder.path().join(name))?.file_mut(), |_| ())
        };
        content.source.while_unchanged(content.session, || {
            data.into_iter().chain([("model.onnx".to_owned(), model)]).try_for_each(write)
        })?;
        Ok(Self { path: folder.path().join("model.onnx"), _folder: folder, runtime: content.session.runtime()? })
    }

    pub fn of_result(content: Content, graph: Digest) -> Result<Self> {
        Self::new(content, &content.session.store.read(graph)?)
    }

    pub fn open(&self, purpose: Purpose) -> Result<Model> {
        self.runtime.open_model(&self.path, purpose)
    }
}

/// The lab of one step: its input model and its calibration data.
pub struct Calibrator<'a> {
    pub content: Content<'a>,
    pub feed: Feed<'a>,
    /// The digest of the model, the data and the runtime.
    pub subject: Digest,
    pub label: &'a str,
}

impl Lab for Calibrator<'_> {
    fn remember(&self, question: &str, measure: &mut dyn FnMut() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        let task = format!("the activations for {}", self.label);
        self.content.session.remember(Digest::of_json(&(self.subject, question))?, &task, measure)
    }

    fn run(&self, model: ModelProto, visit: &mut dyn FnMut(&[Output])) -> Result<()> {
        let session = self.content.session;
        let staged = Staged::new(self.content, &model.encode_to_vec())?;
        let copies = if self.content.source.bytes() > MAX_PARALLEL_MODEL_BYTES {
            1
        } else {
            session.options.jobs.min(MAX_PARALLEL_SAMPLES)
        };
        let mut models = (0..copies)
            .map(|_| staged.open(Purpose::Observe))
            .collect::<Result<Vec<Model>>>()
            .context("cannot calibrate the model")?;
        let inputs = models[0].inputs.clone();
        let mut run_all = |batch: &mut Vec<Sample>| {
            let results: Vec<Result<Vec<Output>>> = std::thread::scope(|scope| {
                let runs: Vec<_> = models
                    .iter_mut()
                    .zip(batch.drain(..))
                    .map(|(model, sample)| scope.spawn(move || model.run(&sample)))
                    .collect();
                runs.into_iter()
                    .map(|run| run.join().unwrap_or_else(|_| Err(anyhow!("ONNX Runtime crashed"))))
                    .collect()
            });
            results.into_iter().try_for_each(|outputs| outputs.map(|outputs| visit(&outputs)))
        };
        self.feed.read(session, |files| {
            let mut batch = Vec::new();
            files.for_each(&inputs, |sample| {
                batch.push(sample);
                if batch.len() == copies { run_all(&mut batch) } else { Ok(()) }
            })?;
            run_all(&mut batch)
        })
    }
}
