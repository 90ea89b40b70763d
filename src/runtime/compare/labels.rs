//! Counts the labels that each of two models gets right.

use anyhow::{Result, bail, ensure};

use super::predictions::Predictions;
use crate::kernels::distance::argmax;

/// How many labels there were, and how many each model got right.
#[derive(Default)]
pub struct LabelCounts {
    total: usize,
    right_before: usize,
    right_after: usize,
}

impl LabelCounts {
    /// `new` is `None` if the result lacks the output.
    pub fn add(
        &mut self,
        labels: Vec<f64>,
        output: &str,
        old: &Predictions,
        new: Option<&Predictions>,
    ) -> Result<()> {
        let classes = labelled_classes(labels, output, old)?;
        // Against scores, a negative label such as -100 marks a position to pass over.
        let is_counted = |class: &&f64| **class >= 0.0 || !old.is_real;
        self.total += classes.iter().filter(is_counted).count();
        self.right_before += old.count_matches(&classes);
        self.right_after += new.map_or(0, |new| new.count_matches(&classes));
        Ok(())
    }

    pub fn accuracy_before(&self) -> Option<f64> {
        self.share(self.right_before)
    }

    pub fn accuracy_after(&self) -> Option<f64> {
        self.share(self.right_after)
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

    #[test]
    fn labels_are_classes_or_one_hot_rows() {
        let old = Predictions::new(vec![2, 2], vec![1.0, 0.0, 0.0, 1.0], true);
        let new = Predictions::new(vec![2, 2], vec![1.0, 0.0, 1.0, 0.0], true);
        let count = |labels: &[f64]| {
            let mut counts = LabelCounts::default();
            counts.add(labels.to_vec(), "y", &old, Some(&new)).ok()?;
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
