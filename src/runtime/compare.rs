//! How far one model's outputs are from another's, summed over samples.

use anyhow::{Result, bail, ensure};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::output::OutputTensor;
use crate::kernels::distance::{Distance, argmax, kl_divergence};
use crate::samples::{Array, Number};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Measurement {
    pub samples: usize,
    pub outputs: Vec<OutputError>,
    pub accuracy_before: Option<f64>,
    pub accuracy_after: Option<f64>,
}

/// An output whose shape changed, or that became NaN or infinite, has the worst value of every
/// figure.
#[derive(Clone, Serialize, Deserialize)]
pub struct OutputError {
    pub name: String,
    pub cosine: f64,
    pub relative_error: f64,
    pub max_abs_diff: f64,
    /// The mean over rows of the last axis. Whole numbers have none, and nor has a single score.
    pub kl: Option<f64>,
    /// A single score has none, since it would always agree.
    pub top1_agreement: Option<f64>,
    pub is_broken: bool,
}

#[derive(Default)]
pub struct Comparison {
    samples: usize,
    outputs: IndexMap<String, OutputSums>,
    labels: LabelCounts,
}

impl Comparison {
    /// Adds one sample. Labels are compared with the output called `labelled`, or else the first.
    pub fn add(
        &mut self,
        before: &[OutputTensor],
        after: &[OutputTensor],
        labels: Option<&Array>,
        labelled: Option<&str>,
    ) -> Result<()> {
        self.samples += 1;
        let mut unused_labels = labels;
        for (old, new) in before.iter().zip(after) {
            let name = &old.name;
            let (Some(old), Some(new)) = (Predictions::of(old), Predictions::of(new)) else {
                continue;
            };
            if let Some(labels) = unused_labels
                && labelled.is_none_or(|labelled| labelled == name)
            {
                let labels = labels.numbers().map(Number::real).collect();
                self.labels.add(labels, name, &old, &new)?;
                unused_labels = None;
            }
            self.outputs
                .entry(name.clone())
                .or_default()
                .add(&old, &new);
        }
        ensure!(
            unused_labels.is_none(),
            "the model has no output of numbers to compare with `labels`"
        );
        Ok(())
    }

    pub fn finish(self) -> Measurement {
        let outputs = self.outputs.into_iter();
        Measurement {
            samples: self.samples,
            outputs: outputs.map(|(name, sums)| sums.finish(name)).collect(),
            accuracy_before: self.labels.share(self.labels.right_before),
            accuracy_after: self.labels.share(self.labels.right_after),
        }
    }
}

/// An output as rows of class scores. Whole numbers are classes already, one to a row.
struct Predictions {
    shape: Vec<usize>,
    values: Vec<f64>,
    is_real: bool,
    /// The length of a row.
    width: usize,
}

impl Predictions {
    /// `None` for what is not a tensor of numbers.
    fn of(output: &OutputTensor) -> Option<Self> {
        Some(Self::new(
            output.shape(),
            output.numbers()?,
            output.is_real(),
        ))
    }

    fn new(shape: Vec<usize>, values: Vec<f64>, is_real: bool) -> Self {
        Self {
            width: if is_real { class_count(&shape) } else { 1 },
            shape,
            values,
            is_real,
        }
    }

    fn has_classes(&self) -> bool {
        !self.is_real || self.width > 1
    }

    fn rows(&self) -> impl ExactSizeIterator<Item = &[f64]> {
        self.values.chunks_exact(self.width)
    }

    fn classes(&self) -> impl Iterator<Item = f64> {
        self.rows().map(|row| {
            if self.is_real {
                argmax(row) as f64
            } else {
                row[0]
            }
        })
    }

    /// How many rows predict the class that `classes` has for them.
    fn count_matches(&self, classes: impl Iterator<Item = f64>) -> usize {
        self.classes().zip(classes).filter(|(a, b)| a == b).count()
    }
}

/// The size of the last axis that is neither the batch nor of size one. Convolutional classifiers
/// end in [batch, classes, 1, 1].
fn class_count(shape: &[usize]) -> usize {
    let without_batch = if shape.len() > 1 { &shape[1..] } else { shape };
    match without_batch.iter().rfind(|size| **size != 1) {
        None | Some(0) => 1,
        Some(size) => *size,
    }
}

/// Running sums for one output.
#[derive(Default)]
struct OutputSums {
    distance: Distance,
    rows: usize,
    agreeing_rows: usize,
    has_classes: bool,
    /// `None` while no real numbers were compared.
    kl: Option<f64>,
}

impl OutputSums {
    fn add(&mut self, old: &Predictions, new: &Predictions) {
        self.has_classes |= old.has_classes();
        if old.shape != new.shape {
            self.distance.is_broken = true;
            return;
        }
        self.distance.add(&old.values, &new.values);
        self.rows += old.rows().len();
        self.agreeing_rows += old.count_matches(new.classes());
        if old.is_real {
            let pairs = old.rows().zip(new.rows());
            let kl: f64 = pairs.map(|(old, new)| kl_divergence(old, new)).sum();
            self.kl = Some(self.kl.unwrap_or(0.0) + kl);
        }
    }

    fn finish(self, name: String) -> OutputError {
        let is_broken = self.distance.is_broken;
        let mut kl = None;
        let mut top1_agreement = None;
        if self.has_classes {
            kl = self
                .kl
                .map(|sum| self.or_worst(sum / self.rows.max(1) as f64));
            top1_agreement = Some(self.agreement());
        }
        OutputError {
            name,
            cosine: if is_broken {
                -1.0
            } else {
                self.distance.cosine()
            },
            relative_error: self.or_worst(self.distance.relative_error()),
            max_abs_diff: self.or_worst(self.distance.largest),
            kl,
            top1_agreement,
            is_broken,
        }
    }

    /// The worst error is the largest finite number, since JSON has no infinity.
    fn or_worst(&self, error: f64) -> f64 {
        if self.distance.is_broken || !error.is_finite() {
            f64::MAX
        } else {
            error
        }
    }

    fn agreement(&self) -> f64 {
        if self.distance.is_broken {
            0.0
        } else if self.rows == 0 {
            1.0
        } else {
            self.agreeing_rows as f64 / self.rows as f64
        }
    }
}

/// How many labels there were, and how many each model got right.
#[derive(Default)]
struct LabelCounts {
    total: usize,
    right_before: usize,
    right_after: usize,
}

impl LabelCounts {
    fn add(
        &mut self,
        labels: Vec<f64>,
        output: &str,
        old: &Predictions,
        new: &Predictions,
    ) -> Result<()> {
        let classes = labelled_classes(labels, output, old)?;
        // Against scores, a negative label such as -100 marks a position to pass over.
        let is_counted = |class: &&f64| **class >= 0.0 || !old.is_real;
        self.total += classes.iter().filter(is_counted).count();
        self.right_before += old.count_matches(classes.iter().copied());
        self.right_after += new.count_matches(classes.iter().copied());
        Ok(())
    }

    fn share(&self, right: usize) -> Option<f64> {
        if self.total == 0 {
            return None;
        }
        Some(right as f64 / self.total as f64)
    }
}

/// The right class for each row of `predictions`, from labels that are classes or one-hot rows.
fn labelled_classes(labels: Vec<f64>, output: &str, predictions: &Predictions) -> Result<Vec<f64>> {
    ensure!(
        predictions.has_classes(),
        "`labels` need an output with a score for each class, and `{output}` has one number"
    );
    let width = predictions.width;
    let rows = predictions.rows().len();
    let classes = if labels.len() == rows {
        labels
    } else if labels.len() == rows * width {
        let one_hot = labels.chunks_exact(width);
        one_hot.map(|row| argmax(row) as f64).collect()
    } else {
        let count = labels.len();
        bail!("a sample has {count} labels, but the output `{output}` makes {rows} predictions");
    };
    for label in &classes {
        if label.fract() != 0.0 || (predictions.is_real && *label >= width as f64) {
            bail!("the label {label} is none of the {width} classes of the output `{output}`");
        }
    }
    Ok(classes)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scores(shape: &[usize], values: &[f64]) -> Predictions {
        Predictions::new(shape.to_vec(), values.to_vec(), true)
    }

    fn error_between(old: &Predictions, new: &Predictions) -> OutputError {
        let mut sums = OutputSums::default();
        sums.add(old, new);
        sums.finish("y".to_owned())
    }

    #[test]
    fn figures_follow_their_definitions() {
        let old = scores(&[2, 2, 1, 1], &[4.0, 0.0, 0.0, 3.0]);
        let new = scores(&[2, 2, 1, 1], &[4.0, 0.0, 3.0, 0.0]);
        let error = error_between(&old, &new);
        assert!((error.cosine - 16.0 / 25.0).abs() < 1e-12);
        assert!((error.relative_error - 18f64.sqrt() / 5.0).abs() < 1e-12);
        assert_eq!(error.max_abs_diff, 3.0);
        assert_eq!(error.top1_agreement, Some(0.5));
        // Swapping two logits that are d apart costs d tanh(d / 2), in one row of the two.
        assert!((error.kl.unwrap() - 3.0 * 1.5f64.tanh() / 2.0).abs() < 1e-12);
    }

    #[test]
    fn a_new_shape_or_a_nan_is_the_worst_in_every_figure() {
        let old = scores(&[1, 2], &[1.0, 2.0]);
        for new in [
            scores(&[2, 1], &[1.0, 2.0]),
            scores(&[1, 2], &[f64::NAN, 2.0]),
        ] {
            let error = error_between(&old, &new);
            assert!(error.is_broken);
            assert_eq!(error.cosine, -1.0);
            assert_eq!(error.relative_error, f64::MAX);
            assert_eq!(error.top1_agreement, Some(0.0));
        }
    }

    #[test]
    fn class_figures_are_left_out_where_they_mean_nothing() {
        let single = scores(&[2, 1], &[1.0, 2.0]);
        let error = error_between(&single, &single);
        assert_eq!((error.kl, error.top1_agreement), (None, None));

        let ids = |values: [f64; 2]| Predictions::new(vec![1, 2], values.to_vec(), false);
        let error = error_between(&ids([5.0, 6.0]), &ids([5.0, 7.0]));
        assert_eq!((error.kl, error.top1_agreement), (None, Some(0.5)));
    }

    #[test]
    fn labels_are_classes_or_one_hot_rows() {
        let old = scores(&[2, 2], &[1.0, 0.0, 0.0, 1.0]);
        let new = scores(&[2, 2], &[1.0, 0.0, 1.0, 0.0]);
        let count = |labels: &[f64]| {
            let mut counts = LabelCounts::default();
            counts.add(labels.to_vec(), "y", &old, &new).ok()?;
            Some([counts.total, counts.right_before, counts.right_after])
        };
        assert_eq!(count(&[0.0, 1.0]), Some([2, 2, 1]));
        assert_eq!(count(&[1.0, 0.0, 0.0, 1.0]), Some([2, 2, 1]));
        assert_eq!(count(&[-100.0, 1.0]), Some([1, 1, 0]));
        for bad in [&[0.0, 2.0][..], &[0.0, 0.5], &[0.0]] {
            assert_eq!(count(bad), None);
        }
    }
}
