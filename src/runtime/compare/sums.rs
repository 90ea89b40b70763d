//! Running sums for one output.

use super::measurement::OutputError;
use super::parts::PartSums;
use super::predictions::Predictions;
use crate::kernels::distance::{Distance, kl_divergence};

#[derive(Default)]
pub struct OutputSums {
    distance: Distance,
    parts: PartSums,
    rows: usize,
    agreeing_rows: usize,
    has_classes: bool,
    changed_shape: bool,
    /// `None` while no real numbers were compared.
    kl: Option<f64>,
}

impl OutputSums {
    /// The two have one shape.
    pub fn add(&mut self, old: &Predictions, new: &Predictions) {
        self.has_classes |= old.has_classes();
        self.distance.add(&old.values, &new.values);
        let mut kl = 0.0;
        for (old_row, new_row) in old.rows().zip(new.rows()) {
            let is_padding = old_row.iter().all(|value| *value == f64::NEG_INFINITY);
            if is_padding {
                continue;
            }
            self.rows += 1;
            self.agreeing_rows += usize::from(old.class_of(old_row) == new.class_of(new_row));
            if old.is_real {
                kl += kl_divergence(old_row, new_row);
            }
        }
        if old.is_real {
            self.kl = Some(self.kl.unwrap_or(0.0) + kl);
            self.parts.add(&old.shape, &old.values, &new.values);
        }
    }

    /// For a sample on which the result has nothing that could be compared with `old`.
    pub fn add_broken(&mut self, old: &Predictions) {
        self.has_classes |= old.has_classes();
        self.distance.is_broken = true;
        self.changed_shape = true;
        if old.is_real {
            self.kl.get_or_insert(0.0);
        }
    }

    pub fn finish(self, name: &str) -> OutputError {
        let mut error = distance_figures(name, &self.distance);
        error.changed_shape = self.changed_shape;
        if self.has_classes {
            let mean = |sum| or_worst(sum / self.rows.max(1) as f64, &self.distance);
            error.kl = self.kl.map(mean);
            error.top1_agreement = Some(self.agreement());
        }
        for part in self.parts.finish() {
            error.worsen(&distance_figures(name, &part.distance), &part.place);
        }
        error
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

fn distance_figures(name: &str, distance: &Distance) -> OutputError {
    OutputError {
        name: name.to_owned(),
        cosine: if distance.is_broken {
            -1.0
        } else {
            distance.cosine()
        },
        relative_error: or_worst(distance.relative_error(), distance),
        max_abs_diff: or_worst(distance.largest, distance),
        kl: None,
        top1_agreement: None,
        is_broken: distance.is_broken,
        changed_shape: false,
        worst: None,
    }
}

/// The worst error is the largest finite number, since JSON has no infinity.
fn or_worst(error: f64, distance: &Distance) -> f64 {
    if distance.is_broken || !error.is_finite() {
        f64::MAX
    } else {
        error
    }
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
        sums.finish("y")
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
        let mut reshaped = OutputSums::default();
        reshaped.add_broken(&old);
        let with_nan = error_between(&old, &scores(&[1, 2], &[f64::NAN, 2.0]));
        for error in [reshaped.finish("y"), with_nan] {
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
    fn scores_beside_boxes_are_judged_on_their_own_scale() {
        let old = scores(&[2, 3], &[600.0, 400.0, 0.9, 500.0, 300.0, 0.1]);
        let new = scores(&[2, 3], &[600.0, 400.0, 0.0, 500.0, 300.0, 0.0]);
        let error = error_between(&old, &new);
        assert_eq!((error.cosine, error.relative_error), (0.0, 1.0));
        assert_eq!(error.worst.as_deref(), Some("in entry 2 of axis 1"));
    }
}
