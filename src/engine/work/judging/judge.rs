//! Every figure is cached by its candidate's graph, so a search that runs again takes the same turns.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::criterion::Criterion;
use super::profile::{MOST_JUDGED, SourceProfile, least_seconds};
use super::record::RecordedModel;
use super::view;
use crate::analysis::outputs::OutputRoles;
use crate::digest::Digest;
use crate::engine::inputs::{ArtifactStorage, SampleSet};
use crate::engine::work::comparing::{Comparer, FP32_FAILS, IN_TRUE_HALF};
use crate::engine::work::feeds::{Feeds, for_each_feed};
use crate::engine::work::gate::measure_task;
use crate::engine::work::measurements::{Sharing, measure_json_quietly};
use crate::engine::work::pair::ModelPair;
use crate::engine::work::staged::OpenModel;
use crate::engine::work::transcripts::PartGraphs;
use crate::onnx::{Graph, Interface, node_count};
use crate::ops::{Judge, LARGE_MODEL_BYTES, LimitedFigure, Refusal, SampleFacts};
use crate::recipe::Gate;
use crate::reports::Verdict;
use crate::runtime::{
    Latency, Measurement, ModelFailed, ModelRefused, Purpose, Reference, with_rounded_halves,
};
use crate::samples::Split;
use crate::targets::Target;

/// Raise this when the same candidate and samples would measure differently.
const METHOD_VERSION: u32 = 1;
/// A candidate is judged on as many samples as the fp32 model runs in this time, within bounds.
const JUDGING_SECONDS: f64 = 4.0;
const FEWEST_JUDGED: usize = 4;
/// The same for the damage of some layers.
const DAMAGE_SECONDS: f64 = 0.1;
const MOST_FOR_DAMAGE: usize = 8;
/// For all measures of damage that rank one plan's layers.
const RANKING_SECONDS: f64 = 10.0;
const TIMING_PATIENCE: Duration = Duration::from_secs(1);

pub struct TrialJudge<'a> {
    /// Its result is the fp32 model itself.
    pair: ModelPair<'a>,
    samples: &'a SampleSet,
    max_latency: Option<f64>,
    profile: SourceProfile,
    roles: OutputRoles,
    criterion: Criterion,
    set_aside: SampleSet,
    for_damage: SampleSet,
    /// The fp32 model as it is compared.
    comparable: Vec<u8>,
    state: Mutex<LoadedState<'a>>,
}

/// All of this is made only once the cache lacks a figure.
struct LoadedState<'a> {
    reference: RecordedModel<'a>,
    /// By the digest of their samples.
    feeds: BTreeMap<Digest, Vec<Feeds>>,
    for_timing: Option<OpenModel<'a>>,
}

impl<'a> TrialJudge<'a> {
    pub fn new(
        source: ArtifactStorage<'a>,
        label: &'a str,
        target: Option<Target>,
        gate: &Gate,
        samples: &'a SampleSet,
    ) -> Result<Self> {
        let pair = ModelPair {
            source,
            result: source.artifact.digest,
            label,
            target,
        };
        let profile = SourceProfile::of(pair, samples)?;
        let model = source.session.store.read(source.artifact.digest)?;
        let roles = OutputRoles::of(&Graph::decode(&model)?, &profile.outputs_without_numbers);
        let comparable = view::comparable(&model, &roles)?;

        let count_within =
            |seconds: f64| ((seconds / profile.seconds) as usize).next_power_of_two();
        let judged = count_within(JUDGING_SECONDS / 2.0).clamp(FEWEST_JUDGED, MOST_JUDGED);
        let for_damage = count_within(DAMAGE_SECONDS).clamp(1, MOST_FOR_DAMAGE);
        let is_voice = profile.has_waveform && view::draws_noise(&model)?;
        let judged_count = judged.min(profile.samples.count.div_ceil(2));
        Ok(Self {
            pair,
            samples,
            max_latency: gate.max_latency,
            criterion: Criterion::new(gate, samples.decoding().is_some(), judged_count, is_voice),
            set_aside: profile.half_of(samples, Split::Odd).first(judged),
            for_damage: profile.half_of(samples, Split::Even).first(for_damage),
            profile,
            roles,
            state: Mutex::new(LoadedState {
                reference: RecordedModel::new(source, comparable.clone())?,
                feeds: BTreeMap::new(),
                for_timing: None,
            }),
            comparable,
        })
    }

    /// Those of the step's `calibration` that are not set aside.
    pub fn for_fitting(&self, calibration: &SampleSet) -> SampleSet {
        self.profile.half_of(calibration, Split::Even)
    }

    /// A large model and its candidate are timed apart.
    fn is_large(&self) -> bool {
        self.pair.source.artifact.bytes > LARGE_MODEL_BYTES
    }

    fn pair_with(&self, model: &[u8]) -> Result<ModelPair<'a>> {
        Ok(ModelPair {
            result: self.pair.source.session.store.put(model)?,
            ..self.pair
        })
    }

    fn figure(
        &self,
        model: &[u8],
        criterion: &Criterion,
        samples: &SampleSet,
    ) -> Result<Result<LimitedFigure, Refusal>> {
        let pair = self.pair_with(model)?;
        let measure = || {
            let mut verdict = Verdict::default();
            if criterion.compares_outputs() {
                verdict.measurement = remember(pair, "outputs", samples, || {
                    self.compare(pair, model, samples)
                })?;
                // Words and sound take far longer, and cannot save a candidate that has failed.
                let figure = criterion.worst_figure(verdict.clone(), &self.roles)?;
                if figure.share_of_limit > 1.0 {
                    return Ok(figure);
                }
            }
            measure_task(
                pair,
                &criterion.task_gate(),
                samples,
                &PartGraphs::new(),
                &mut verdict,
            )?;
            criterion.worst_figure(verdict, &self.roles)
        };
        match measure() {
            Err(error) if is_the_candidates_fault(&error) => {
                Ok(Err(error.root_cause().to_string()))
            }
            outcome => outcome.map(Ok),
        }
    }

    /// Like a gate's figures, each is the worse of the candidate on a CPU and in true half precision.
    fn compare(&self, pair: ModelPair, model: &[u8], samples: &SampleSet) -> Result<Measurement> {
        let threads = pair.source.session.options.jobs;
        let ports = Interface::of(&self.comparable)?;
        let mut state = self.state.lock();
        let key = self.prepare(&mut state, samples)?;
        let LoadedState {
            reference, feeds, ..
        } = &mut *state;
        let mut compare = |model: &[u8], purpose: Purpose| {
            let mut candidate = OpenModel::new(pair.source, model, purpose)?;
            let mut comparer = Comparer::new(&ports, &self.profile.inputs, None);
            for sample in &feeds[&key] {
                comparer.add(reference, &mut candidate.model, sample)?;
            }
            anyhow::Ok(comparer.finish())
        };
        let model = view::comparable(model, &self.roles)?;
        let mut measurement = compare(&model, pair.purpose_of_result(threads))?;
        if let Some(rounded) = with_rounded_halves(&model)? {
            measurement.worsen(
                &compare(&rounded, Purpose::Unoptimized(threads))?,
                IN_TRUE_HALF,
            );
        }
        Ok(measurement)
    }

    /// Makes the feeds of these samples, and has the fp32 model answer them. Returns their key.
    fn prepare(&self, state: &mut LoadedState, samples: &SampleSet) -> Result<Digest> {
        let key = samples.digest()?;
        if state.feeds.contains_key(&key) {
            return Ok(key);
        }
        let mut feeds = Vec::new();
        for_each_feed(
            self.pair.source.session,
            samples,
            &self.profile.inputs,
            |sample| {
                state
                    .reference
                    .outputs_for(&sample.tensors)
                    .context(FP32_FAILS)?;
                feeds.push(sample);
                Ok(())
            },
        )?;
        if self.is_large() {
            state.reference.close();
        }
        state.feeds.insert(key, feeds);
        Ok(key)
    }

    fn measure_time(&self, pair: ModelPair<'a>) -> Result<f64> {
        let session = pair.source.session;
        let mut candidate = pair.open_result(1)?;
        let mut state = self.state.lock();
        if !self.is_large() && state.for_timing.is_none() {
            state.for_timing = Some(pair.open_source(1)?);
        }
        for_each_feed(
            session,
            &self.samples.first(1),
            &self.profile.inputs,
            |sample| {
                for open in state.for_timing.iter_mut().chain([&mut candidate]) {
                    open.model.run(&sample.tensors)?;
                }
                Ok(())
            },
        )?;
        match &mut state.for_timing {
            Some(reference) => {
                Ok(
                    Latency::measure(&mut reference.model, &mut candidate.model, TIMING_PATIENCE)?
                        .ratio,
                )
            }
            None => Ok(least_seconds(&mut candidate)? / self.profile.seconds),
        }
    }
}

impl Judge for TrialJudge<'_> {
    fn samples(&self) -> &SampleFacts {
        &self.profile.samples
    }

    fn error(&self, model: &[u8]) -> Result<Result<LimitedFigure, Refusal>> {
        self.figure(model, &self.criterion, &self.set_aside)
    }

    fn damage(&self, model: &[u8]) -> Result<f64> {
        let figure = self.figure(model, &self.criterion.usual(), &self.for_damage)?;
        Ok(figure.map_or(f64::from(f32::MAX), |figure| figure.share_of_limit.powi(2)))
    }

    /// The rates are roughly those of one x86 core. Most of such a candidate is in float.
    fn affordable_trials(&self) -> usize {
        const BYTES_PER_SECOND: f64 = 6e8;
        const NODES_PER_SECOND: f64 = 2e4;
        let seconds = self.pair.source.artifact.bytes as f64 / BYTES_PER_SECOND
            + node_count(&self.comparable) as f64 / NODES_PER_SECOND
            + self.for_damage.share.limit as f64 * self.profile.seconds;
        (RANKING_SECONDS / seconds.max(0.1)) as usize
    }

    fn time(&self, model: &[u8]) -> Result<f64> {
        let pair = self.pair_with(model)?;
        remember(pair, "time", &self.samples.first(1), || {
            self.measure_time(pair)
        })
    }

    fn max_latency(&self) -> Option<f64> {
        self.max_latency
    }

    fn opaque_output(&self) -> Option<&str> {
        if self.follows_gate() {
            return None;
        }
        self.roles.opaque.first().map(String::as_str)
    }

    fn follows_gate(&self) -> bool {
        self.criterion.follows_gate()
    }
}

fn remember<T: Serialize + DeserializeOwned>(
    pair: ModelPair,
    question: &str,
    samples: &SampleSet,
    measure: impl FnMut() -> Result<T>,
) -> Result<T> {
    let compared_with = (pair.source.artifact.digest, samples.digest()?);
    let key = pair.key(&("trial", METHOD_VERSION, question, compared_with))?;
    measure_json_quietly(
        pair.source.session,
        key,
        pair.label,
        Sharing::Local,
        measure,
    )
}

/// Any other error, such as a full disk, must not pass for a bad candidate.
fn is_the_candidates_fault(error: &anyhow::Error) -> bool {
    let is_of_fp32 = error.chain().any(|cause| cause.to_string() == FP32_FAILS);
    (error.is::<ModelRefused>() || error.is::<ModelFailed>()) && !is_of_fp32
}
