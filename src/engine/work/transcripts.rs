//! Compares the words of a variant, with all its parts together, with those of the fp32 model.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use super::comparing::IN_TRUE_HALF;
use super::feeds::for_each_feed;
use super::measurements::{Sharing, measure_json_quietly};
use super::pair::ModelPair;
use super::staged::OpenModel;
use crate::decoding::{Encoded, GreedyDecoder, PartRole, PartRunner, WordErrors};
use crate::digest::Digest;
use crate::engine::events::Event;
use crate::engine::inputs::{ArtifactStorage, Decoding, SampleSet};
use crate::runtime::{Purpose, with_rounded_halves};
use crate::samples::SideFile;

/// Raise this when the same models and data would give other words.
const METHOD_VERSION: u32 = 1;

/// The graph of each part of a model.
pub type PartGraphs = BTreeMap<PartRole, Digest>;

pub struct Transcriber<'a> {
    pair: ModelPair<'a>,
    /// As the encoder gets them.
    samples: SampleSet,
    decoding: &'a Decoding,
    pub has_run_models: bool,
}

impl<'a> Transcriber<'a> {
    pub fn new(pair: ModelPair<'a>, samples: &'a SampleSet) -> Result<Self> {
        let has = |kind| samples.leading_group().side_files.contains_key(&kind);
        if !has(SideFile::Vocabulary) && !has(SideFile::Tokenizer) {
            pair.source.session.warn(&format!(
                "{}: `max_wer` counts each token as a word, since no vocabulary lies beside the model; \
                 name one as the data's `tokenizer`",
                pair.label
            ));
        }
        Ok(Self {
            pair,
            samples: samples.for_encoder(),
            decoding: samples.decoding().context("the samples are not decoded")?,
            has_run_models: false,
        })
    }

    /// A part that has no result among `others` takes part in fp32. Like a gate's other figures, this is the worse
    /// of the variant as a CPU runs it and in true half precision.
    pub fn word_errors(&mut self, others: &PartGraphs) -> Result<WordErrors> {
        let parts = self.decoding.parts.iter();
        let fp32: PartGraphs = parts
            .map(|(role, part)| (*role, part.model.digest))
            .collect();
        let mut variant = fp32.clone();
        variant.extend(others);
        variant.insert(self.decoding.own, self.pair.result);

        let references = self
            .transcripts(&fp32, false)
            .context("cannot transcribe with the fp32 model")?;
        let references = references.unwrap_or_default();
        let on_cpu = self.transcripts(&variant, false)?.unwrap_or_default();
        let mut errors = WordErrors::between(&references, &on_cpu)?;
        if let Some(in_half) = self.transcripts(&variant, true).context(IN_TRUE_HALF)? {
            let in_half = WordErrors::between(&references, &in_half)?;
            if in_half.errors > errors.errors {
                errors = WordErrors {
                    in_true_half_precision: true,
                    ..in_half
                };
            }
        }
        if let Some(worst) = &mut errors.worst {
            // Each image or clip is one sample.
            let groups = self.samples.groups().iter();
            let media = groups.take_while(|group| group.form.file_kind().is_media());
            let mut files = media.flat_map(|group| &group.files);
            worst.file = files.nth(worst.sample).map(|file| file.shown.clone());
        }
        Ok(errors)
    }

    /// The gates of all parts ask the same, so only the first runs any model.
    fn transcripts(&mut self, graphs: &PartGraphs, in_half: bool) -> Result<Option<Vec<String>>> {
        let session = self.pair.source.session;
        let runtime = session.runtime()?.digest();
        let question = (
            self.samples.digest()?,
            &self.decoding.options,
            graphs,
            in_half,
        );
        let key = Digest::of_json(&("transcripts", METHOD_VERSION, runtime, question))?;
        let task = format!("the words of {}", self.pair.label);
        measure_json_quietly(session, key, &task, Sharing::WithRemote, || {
            if !self.has_run_models {
                session.observer.notify(Event::Measuring { task: &task });
            }
            self.has_run_models = true;
            let _activity = session.activity(format!("transcribing with {}", self.pair.label));
            self.open_parts(graphs, in_half)?
                .map(|parts| self.transcribe(parts))
                .transpose()
        })
    }

    /// `None` if half precision is asked for, and no part computes in it.
    fn open_parts(
        &self,
        graphs: &PartGraphs,
        in_half: bool,
    ) -> Result<Option<BTreeMap<PartRole, OpenModel<'a>>>> {
        let session = self.pair.source.session;
        let mut rounded = BTreeMap::new();
        if in_half {
            for (role, graph) in graphs {
                if let Some(model) = with_rounded_halves(&session.store.read(*graph)?)? {
                    rounded.insert(*role, model);
                }
            }
            if rounded.is_empty() {
                return Ok(None);
            }
        }
        let mut parts = BTreeMap::new();
        for (role, part) in &self.decoding.parts {
            let storage = ArtifactStorage::new(session, &part.model);
            // A decoder's steps are too short to gain from threads.
            let threads = if *role == PartRole::Encoder {
                session.options.jobs
            } else {
                1
            };
            let open = match rounded.get(role) {
                Some(model) => OpenModel::new(storage, model, Purpose::Unoptimized(threads)),
                None => {
                    let pair = ModelPair {
                        source: storage,
                        result: graphs[role],
                        ..self.pair
                    };
                    OpenModel::new(storage, &pair.read_result()?, Purpose::Deploy(threads))
                }
            };
            parts.insert(
                *role,
                open.with_context(|| format!("with the part `{}`", part.name))?,
            );
        }
        Ok(Some(parts))
    }

    fn transcribe(&self, mut parts: BTreeMap<PartRole, OpenModel>) -> Result<Vec<String>> {
        let session = self.pair.source.session;
        let greedy = self.samples.leading_group().read(session, |files| {
            GreedyDecoder::new(&files, &self.decoding.options, parts.keys().copied())
        })?;
        let mut encoder = parts
            .remove(&PartRole::Encoder)
            .context("the model has no encoder")?;
        let mut decoders = PartRunner {
            models: parts
                .iter_mut()
                .map(|(role, open)| (*role, &mut open.model))
                .collect(),
            observe: &mut |_, _| Ok(()),
        };
        let inputs = encoder.model.inputs.clone();
        let mut texts = Vec::new();
        for_each_feed(session, &self.samples, &inputs, |feeds| {
            let encoded = Encoded {
                outputs: encoder.model.run(&feeds.tensors)?,
                feeds: feeds.tensors,
            };
            let mut rows = greedy.transcribe(&mut decoders, &encoded)?;
            rows.truncate((rows.len() as f64 * feeds.batch_share).round() as usize);
            texts.extend(rows);
            Ok(())
        })?;
        Ok(texts)
    }
}
