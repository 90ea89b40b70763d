//! Runs models for an op, on its step's calibration data.

use anyhow::{Context, Result};

use super::feeds::for_each_feed;
use super::gate;
use super::measurements::{Sharing, measure_all};
use super::pair::ModelPair;
use super::staged::StagedModel;
use super::transcripts::PartGraphs;
use crate::digest::Digest;
use crate::engine::inputs::{ArtifactStorage, SampleSet};
use crate::onnx::{DataFiles, lay_out};
use crate::ops::{Measure, ModelRunner, SampleRuns, SampleShare, VisitOutputs};
use crate::recipe::Gate;
use crate::runtime::{
    LoadedModel, Purpose, SpilledValue, Tensor, side_by_side, with_noise_by_name,
};
use crate::targets::Target;

/// Each copy of a model that runs beside another holds all of a sample's activations.
const MAX_PARALLEL_SAMPLES: usize = 4;
const MAX_PARALLEL_MODEL_BYTES: u64 = 1 << 30;

#[derive(Clone)]
pub struct CalibrationRunner<'a> {
    /// Of the fp32 model.
    pub source: ArtifactStorage<'a>,
    /// The graph that the step starts from.
    pub input: Digest,
    pub label: &'a str,
    pub samples: SampleSet,
    /// What is left of those when a judge has set some aside.
    pub for_fitting: Option<SampleSet>,
    /// The step's gate with its samples, if the op aims to meet it.
    pub gate: Option<(&'a Gate, &'a SampleSet)>,
    pub target: Option<Target>,
    /// How the result will be published.
    pub layout: &'a DataFiles,
}

impl ModelRunner for CalibrationRunner<'_> {
    fn question_key(&self, question: &str) -> Result<Digest> {
        let runtime = self.source.session.runtime()?.digest();
        Ok(Digest::of_json(&(
            (self.input, self.samples.digest()?, runtime),
            question,
        ))?)
    }

    fn remember(&self, questions: &[String], measure: Measure) -> Result<Vec<Vec<u8>>> {
        let keys: Vec<Digest> = questions
            .iter()
            .map(|question| self.question_key(question))
            .collect::<Result<_>>()?;
        let task = format!("the activations for {}", self.label);
        measure_all(self.source.session, &keys, &task, Sharing::Local, measure)
    }

    fn run(&self, model: &[u8], runs: SampleRuns, visit: VisitOutputs) -> Result<()> {
        let session = self.source.session;
        let seeded = with_noise_by_name(model)?;
        let staged = StagedModel::new(self.source, seeded.as_deref().unwrap_or(model))?;
        // Each copy would draw the same noise, so that a sample's would depend on the number of copies.
        let most_copies = if staged.bytes > MAX_PARALLEL_MODEL_BYTES || seeded.is_some() {
            1
        } else {
            MAX_PARALLEL_SAMPLES
        };
        let purpose = if runs.packs_weights {
            Purpose::ObservePacked
        } else {
            Purpose::Observe
        };
        let copy_count = most_copies.min(session.options.jobs).min(runs.limit);
        let loaded = side_by_side(0..copy_count, |_| staged.load(purpose));
        let mut copies = loaded
            .into_iter()
            .collect::<Result<Vec<_>>>()
            .context("cannot calibrate the model")?;
        let mut sampled_inputs = copies[0].inputs.clone();
        sampled_inputs.truncate(sampled_inputs.len() - runs.spilled.len());

        let mut batch = Vec::new();
        let mut count = 0;
        for_each_feed(
            session,
            &self.samples.first(runs.limit),
            &sampled_inputs,
            |feeds| {
                batch.push((count, feeds.tensors));
                count += 1;
                if batch.len() == copies.len() {
                    run_side_by_side(&mut copies, std::mem::take(&mut batch), runs, visit)?;
                }
                Ok(())
            },
        )?;
        run_side_by_side(&mut copies, batch, runs, visit)
    }

    fn starting_from(&self, model: &[u8], share: SampleShare) -> Box<dyn ModelRunner + '_> {
        let mut runner = self.clone();
        runner.input = Digest::of(model);
        if let (SampleShare::ForFitting, Some(samples)) = (share, &self.for_fitting) {
            runner.samples = samples.clone();
        }
        Box::new(runner)
    }

    fn new_spilled_value(&self) -> Result<SpilledValue> {
        Ok(SpilledValue(self.source.session.scratch_folder()?))
    }

    fn published_bytes(&self, model: &[u8]) -> Result<u64> {
        // A candidate too large for the one file that the recipe demands is merely over its budget.
        let mut layout = self.layout.clone();
        if layout.wanted == Some(false) {
            layout.wanted = None;
        }
        let (graph, data_files) = lay_out(model, &layout)?;
        Ok(graph.length + data_files.iter().map(|(_, plan)| plan.length).sum::<u64>())
    }

    fn passes_gate(&self, model: &[u8]) -> Result<bool> {
        let (gate, samples) = self.gate.context("the step has no `verify`")?;
        let graph = self.source.session.store.put(model)?;
        let pair = ModelPair {
            source: self.source,
            result: graph,
            label: self.label,
            target: self.target,
        };
        // More bits would mend an error, but not a slow result.
        let errors_only = Gate {
            max_latency: None,
            ..gate.clone()
        };
        Ok(gate::judge(pair, &errors_only, Some(samples), &PartGraphs::new())?.passed)
    }
}

/// Runs each sample, which comes with its index, on a copy of its own. Visits the outputs in order.
fn run_side_by_side(
    copies: &mut [LoadedModel],
    batch: Vec<(usize, Vec<Tensor>)>,
    runs: SampleRuns,
    visit: VisitOutputs,
) -> Result<()> {
    let finished = side_by_side(copies.iter_mut().zip(batch), |(model, (index, feeds))| {
        Ok((index, run_sample(model, feeds, index, runs)?))
    });
    for sample in finished {
        let (index, outputs) = sample?;
        visit(index, outputs)?;
    }
    Ok(())
}

fn run_sample(
    model: &mut LoadedModel,
    mut feeds: Vec<Tensor>,
    index: usize,
    runs: SampleRuns,
) -> Result<Vec<Tensor>> {
    let later_inputs = &model.inputs[model.inputs.len() - runs.spilled.len()..];
    for (input, spilled) in later_inputs.iter().zip(runs.spilled) {
        let mut feed = spilled.get(index)?;
        feed.name.clone_from(&input.name);
        feeds.push(feed);
    }
    model.run_and_read(&feeds, runs.readings)
}
