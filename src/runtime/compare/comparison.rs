//! Pairs the outputs of two models by name, sample by sample.

use anyhow::{Context, Result, ensure};
use indexmap::{IndexMap, IndexSet};

use super::labels::LabelCounts;
use super::measurement::Measurement;
use super::padding::Padding;
use super::predictions::Predictions;
use super::sums::OutputSums;
use crate::runtime::decoding::is_present;
use crate::runtime::tensor::{Tensor, named};
use crate::samples::Labels;

/// A decoder's later steps have few rows, so their figures about classes are noisy. They count only if the KL
/// divergence is this many times that of the first step.
const CLEARLY_WORSE: f64 = 2.0;

#[derive(Default)]
pub struct Comparison {
    samples: usize,
    outputs: IndexMap<String, OutputSums>,
    decoder_steps: usize,
    later_outputs: IndexMap<String, OutputSums>,
    missing: IndexSet<String>,
    labels: LabelCounts,
}

impl Comparison {
    pub fn add(&mut self, before: &[Tensor], after: &[Tensor], padding: &Padding) {
        self.samples += 1;
        for old in before {
            let new = named(after, &old.name);
            if new.is_none() {
                self.missing.insert(old.name.clone());
            }
            add_output(&mut self.outputs, old, new, padding);
        }
    }

    /// Adds a step that a decoder ran with its own past.
    pub fn add_later_step(&mut self, before: &[Tensor], after: &[Tensor]) {
        self.decoder_steps += 1;
        for old in before.iter().filter(|old| !is_present(&old.name)) {
            let new = named(after, &old.name);
            add_output(&mut self.later_outputs, old, new, &Padding::default());
        }
    }

    /// Compares a sample's labels with the output called `labelled`, or else with the first.
    pub fn add_labels(
        &mut self,
        before: &[Tensor],
        after: &[Tensor],
        labels: &Labels,
        batch_share: f64,
        labelled: Option<&str>,
    ) -> Result<()> {
        let mut outputs = before.iter().filter(|output| output.has_numbers());
        let old = outputs.find(|output| labelled.is_none_or(|name| name == output.name));
        let old = old.context("the model has no output of numbers to compare with `labels`")?;
        let labelled_rows = |output: &Tensor| {
            let mut predictions = Predictions::of(output);
            let count = (predictions.values.len() as f64 * batch_share).round();
            predictions.values.truncate(count as usize);
            predictions
        };
        let before = labelled_rows(old);
        let after = named(after, &old.name).map(labelled_rows);
        if let Some(count) = labels.class_count {
            ensure!(
                !before.is_real || before.width == count,
                "the {count} subfolders cannot be the {} classes of the output `{}`; \
                 name each by its class's number, or as `id2label` in the model's config.json does",
                before.width,
                old.name
            );
        }
        self.labels
            .add(labels.values.clone(), &old.name, &before, after.as_ref())
    }

    pub fn finish(mut self) -> Measurement {
        let mut outputs = Vec::new();
        for (name, sums) in self.outputs {
            let later_sums = self.later_outputs.swap_remove(&name);
            let mut error = sums.finish(&name);
            if let Some(later_sums) = later_sums {
                let mut later = later_sums.finish(&name);
                if later.kl <= error.kl.map(|kl| CLEARLY_WORSE * kl) {
                    later.kl = None;
                    later.top1_agreement = None;
                }
                error.worsen(&later, "in the steps with its own past");
            }
            outputs.push(error);
        }
        Measurement {
            samples: self.samples,
            decoder_steps: self.decoder_steps,
            outputs,
            missing_outputs: self.missing.into_iter().collect(),
            accuracy_before: self.labels.accuracy_before(),
            accuracy_after: self.labels.accuracy_after(),
        }
    }
}

fn add_output(
    outputs: &mut IndexMap<String, OutputSums>,
    old: &Tensor,
    new: Option<&Tensor>,
    padding: &Padding,
) {
    if !old.has_numbers() {
        return;
    }
    let sums = outputs.entry(old.name.clone()).or_default();
    let mut before = Predictions::of(old);
    let Some(new) = new.filter(|new| new.has_numbers() && new.shape == old.shape) else {
        return sums.add_broken(&before);
    };
    let mut after = Predictions::of(new);
    padding.blank(old, &mut [&mut before.values, &mut after.values]);
    sums.add(&before, &after);
}
