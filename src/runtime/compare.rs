//! How far one model's outputs are from another's, summed over samples.

use anyhow::{Result, bail, ensure};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::OutputTensor;
use super::npy::{Array, Number};
use crate::kernels::distance::{Distance, argmax, kl_divergence};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Measurement {
    pub samples: usize,
    pub outputs: Vec<OutputError>,
    pub accuracy_before: Option<f64>,
    pub accuracy_after: Option<f64>,
}

/// An output whose shape changed, or that became NaN or infinite, has the worst value of every figure.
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
    outputs: IndexMap<String, Sums>,
    /// How many labels there were, and how many each model got right.
    labels: [usize; 3],
}

#[derive(Default)]
struct Sums {
    distance: Distance,
    rows: usize,
    agreeing_rows: usize,
    has_classes: bool,
    kl: Option<f64>,
}

/// An output as rows of class scores. Whole numbers are classes already.
struct Rows {
    values: Vec<f64>,
    width: usize,
    is_real: bool,
}

impl Rows {
    fn of(output: &OutputTensor) -> Option<Self> {
        // Convolutional classifiers end in [batch, classes, 1, 1].
        let shape = output.shape();
        let classes = shape
            .iter()
            .skip(usize::from(shape.len() > 1))
            .rfind(|size| **size != 1);
        Some(Self {
            values: output.numbers()?,
            width: classes
                .filter(|_| output.is_real())
                .map_or(1, |size| (*size).max(1)),
            is_real: output.is_real(),
        })
    }

    fn classes(&self) -> impl Iterator<Item = f64> {
        self.values.chunks_exact(self.width).map(|row| {
            if self.is_real {
                argmax(row) as f64
            } else {
                row[0]
            }
        })
    }
}

impl Comparison {
    /// Labels are compared with the output called `labelled`, or else the first.
    pub fn add(
        &mut self,
        before: &[OutputTensor],
        after: &[OutputTensor],
        labels: Option<&Array>,
        labelled: Option<&str>,
    ) -> Result<()> {
        self.samples += 1;
        let mut labels = labels;
        for (old, new) in before.iter().zip(after) {
            let Some((expected, found)) = Rows::of(old).zip(Rows::of(new)) else {
                continue;
            };
            if let Some(labels) = labels.take_if(|_| labelled.is_none_or(|name| name == old.name)) {
                self.score(labels, &old.name, [&expected, &found])?;
            }
            let sums = self.outputs.entry(old.name.clone()).or_default();
            sums.has_classes |= !expected.is_real || expected.width > 1;
            if old.shape() != new.shape() {
                sums.distance.is_broken = true;
                continue;
            }
            sums.distance.add(&expected.values, &found.values);
            sums.rows += expected.values.len() / expected.width;
            sums.agreeing_rows += expected
                .classes()
                .zip(found.classes())
                .filter(|(old, new)| old == new)
                .count();
            if expected.is_real {
                let rows = expected
                    .values
                    .chunks_exact(expected.width)
                    .zip(found.values.chunks_exact(found.width));
                *sums.kl.get_or_insert(0.0) +=
                    rows.map(|(old, new)| kl_divergence(old, new)).sum::<f64>();
            }
        }
        ensure!(
            labels.is_none(),
            "the model has no output of numbers to compare with `labels`"
        );
        Ok(())
    }

    fn score(&mut self, labels: &Array, name: &str, outputs: [&Rows; 2]) -> Result<()> {
        let (values, width) = (
            labels.numbers().map(Number::real).collect::<Vec<f64>>(),
            outputs[0].width,
        );
        ensure!(
            width > 1 || !outputs[0].is_real,
            "`labels` need an output with a score for each class, and `{name}` has one number"
        );
        let rows = outputs[0].values.len() / width;
        let classes: Vec<f64> = match values.len() {
            count if count == rows => values,
            count if count == rows * width => values
                .chunks_exact(width)
                .map(|one_hot| argmax(one_hot) as f64)
                .collect(),
            count => bail!(
                "a sample has {count} labels, but the output `{name}` makes {rows} predictions"
            ),
        };
        if let Some(label) = classes
            .iter()
            .find(|label| label.fract() != 0.0 || outputs[0].is_real && **label >= width as f64)
        {
            bail!("the label {label} is none of the {width} classes of the output `{name}`");
        }
        // A negative label, such as -100, marks a position to pass over.
        self.labels[0] += classes
            .iter()
            .filter(|label| **label >= 0.0 || !outputs[0].is_real)
            .count();
        for (right, output) in self.labels[1..].iter_mut().zip(outputs) {
            *right += output
                .classes()
                .zip(&classes)
                .filter(|(predicted, label)| predicted == *label)
                .count();
        }
        Ok(())
    }

    pub fn finish(self) -> Measurement {
        let error = |(name, sums): (String, Sums)| {
            let is_broken = sums.distance.is_broken;
            let worst = |value: f64| {
                if is_broken || !value.is_finite() {
                    f64::MAX
                } else {
                    value
                }
            };
            OutputError {
                name,
                cosine: if is_broken {
                    -1.0
                } else {
                    sums.distance.cosine()
                },
                relative_error: worst(sums.distance.relative_error()),
                max_abs_diff: worst(sums.distance.largest),
                kl: sums
                    .kl
                    .filter(|_| sums.has_classes)
                    .map(|kl| worst(kl / sums.rows.max(1) as f64)),
                top1_agreement: sums.has_classes.then_some(if is_broken {
                    0.0
                } else if sums.rows == 0 {
                    1.0
                } else {
                    sums.agreeing_rows as f64 / sums.rows as f64
                }),
                is_broken,
            }
        };
        let accuracy =
            |right: usize| (self.labels[0] > 0).then(|| right as f64 / self.labels[0] as f64);
        let (accuracy_before, accuracy_after) =
            (accuracy(self.labels[1]), accuracy(self.labels[2]));
        Measurement {
            samples: self.samples,
            outputs: self.outputs.into_iter().map(error).collect(),
            accuracy_before,
            accuracy_after,
        }
    }
}
