//! Runs a result and its reference on the same feeds, and a decoder on further steps of its own.

use anyhow::{Context, Result};

use super::feeds::{Feeds, for_each_feed};
use super::staged::OpenModel;
use crate::engine::inputs::SampleSet;
use crate::engine::session::Session;
use crate::onnx::Interface;
use crate::runtime::{Comparison, Decoder, LoadedModel, Measurement, Padding, Reference, Tensor};
use crate::samples::InputSpec;

/// A decoder runs this many further steps, after each of this many samples.
const DECODER_STEPS: usize = 8;
const DECODED_SAMPLES: usize = 8;
pub const FP32_FAILS: &str = "the fp32 model fails";
/// Where a figure was measured, or an error met.
pub const IN_TRUE_HALF: &str = "in true half precision";

/// The ports and inputs are those of the reference.
pub struct Comparer<'a> {
    ports: &'a Interface,
    inputs: &'a [InputSpec],
    labelled_output: Option<&'a str>,
    comparison: Comparison,
    decoded_samples: usize,
}

/// One step of a model.
struct Exchange {
    feeds: Vec<Tensor>,
    outputs: Vec<Tensor>,
}

pub fn compare(
    session: &Session,
    reference: &mut OpenModel,
    candidate: &mut OpenModel,
    samples: &SampleSet,
    labelled_output: Option<&str>,
) -> Result<Measurement> {
    let inputs = reference.model.inputs.clone();
    let mut comparer = Comparer::new(&reference.interface, &inputs, labelled_output);
    for_each_feed(session, samples, &inputs, |sample| {
        comparer.add(&mut reference.model, &mut candidate.model, &sample)
    })?;
    Ok(comparer.finish())
}

impl<'a> Comparer<'a> {
    pub fn new(
        ports: &'a Interface,
        inputs: &'a [InputSpec],
        labelled_output: Option<&'a str>,
    ) -> Self {
        Self {
            ports,
            inputs,
            labelled_output,
            comparison: Comparison::default(),
            decoded_samples: 0,
        }
    }

    pub fn add(
        &mut self,
        reference: &mut dyn Reference,
        candidate: &mut LoadedModel,
        sample: &Feeds,
    ) -> Result<()> {
        let feeds = &sample.tensors;
        let before = reference.outputs_for(feeds).context(FP32_FAILS)?;
        candidate.keep_pace_with(reference);
        let after = candidate.run(feeds)?;
        let padding = Padding::of(&self.ports.inputs, &self.ports.outputs, feeds, &before);
        self.comparison.add(&before, &after, &padding);
        if let Some(labels) = &sample.labels {
            self.comparison.add_labels(
                &before,
                &after,
                labels,
                sample.batch_share,
                self.labelled_output,
            )?;
        }
        if self.decoded_samples < DECODED_SAMPLES
            && let Some(decoder) = Decoder::of(self.inputs, &before)
        {
            self.decoded_samples += 1;
            let exchange = |outputs| Exchange {
                feeds: feeds.clone(),
                outputs,
            };
            decode(
                &decoder,
                (reference, exchange(before)),
                (candidate, exchange(after)),
                &mut self.comparison,
            )
            .context("in a step with its own past")?;
        }
        Ok(())
    }

    pub fn finish(self) -> Measurement {
        self.comparison.finish()
    }
}

/// Each model goes on from its first step with its own past, and both read the fp32 model's tokens.
fn decode(
    decoder: &Decoder,
    (reference, mut old): (&mut dyn Reference, Exchange),
    (candidate, mut new): (&mut LoadedModel, Exchange),
    comparison: &mut Comparison,
) -> Result<()> {
    for _ in 0..DECODER_STEPS {
        let old_feeds = decoder.next_feeds(&old.feeds, &old.outputs, &old.outputs)?;
        let new_feeds = decoder.next_feeds(&new.feeds, &new.outputs, &old.outputs)?;
        let (Some(old_feeds), Some(new_feeds)) = (old_feeds, new_feeds) else {
            break;
        };
        // The model's positions may end here, or its inputs mean something else than their names say.
        let Ok(before) = reference.outputs_for(&old_feeds) else {
            break;
        };
        let after = candidate.run(&new_feeds)?;
        comparison.add_later_step(&before, &after);
        old = Exchange {
            feeds: old_feeds,
            outputs: before,
        };
        new = Exchange {
            feeds: new_feeds,
            outputs: after,
        };
    }
    Ok(())
}
