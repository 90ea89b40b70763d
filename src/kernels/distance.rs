//! Distances between a reference and an approximation of it.

/// Running sums over all values so far.
#[derive(Default)]
pub struct Distance {
    dot: f64,
    reference: f64,
    approximation: f64,
    difference: f64,
    pub largest: f64,
    /// A value is NaN, or infinite on one side only.
    pub is_broken: bool,
}

impl Distance {
    pub fn add(&mut self, reference: &[f64], approximation: &[f64]) {
        for (old, new) in reference.iter().zip(approximation) {
            if old.is_finite() && new.is_finite() {
                self.dot += old * new;
                self.reference += old * old;
                self.approximation += new * new;
                self.difference += (old - new) * (old - new);
                self.largest = self.largest.max((old - new).abs());
            } else {
                self.is_broken |= old != new;
            }
        }
    }

    pub fn cosine(&self) -> f64 {
        let cosine = self.dot / (self.reference.sqrt() * self.approximation.sqrt());
        if self.difference == 0.0 {
            1.0
        } else if cosine.is_finite() {
            cosine.clamp(-1.0, 1.0)
        } else {
            0.0
        }
    }

    pub fn relative_error(&self) -> f64 {
        if self.difference == 0.0 {
            0.0
        } else {
            (self.difference / self.reference).sqrt()
        }
    }
}

/// The first of the largest.
pub fn argmax(values: &[f64]) -> usize {
    (0..values.len()).fold(0, |best, index| {
        if values[index] > values[best] {
            index
        } else {
            best
        }
    })
}

/// KL(reference ‖ approximation) in nats. Rows are logits, unless the reference is a distribution already.
pub fn kl_divergence(reference: &[f64], approximation: &[f64]) -> f64 {
    // A quantized probability is often exactly zero.
    const FLOOR: f64 = 1e-10;
    let is_distribution = reference.iter().all(|value| *value >= 0.0)
        && (reference.iter().sum::<f64>() - 1.0).abs() < 1e-3;
    let log_probabilities = |row: &[f64]| {
        let logits: Vec<f64> = row
            .iter()
            .map(|value| {
                if is_distribution {
                    value.max(FLOOR).ln()
                } else {
                    *value
                }
            })
            .collect();
        let peak = logits.iter().copied().fold(f64::MIN, f64::max);
        let total = peak
            + logits
                .iter()
                .map(|logit| (logit - peak).exp())
                .sum::<f64>()
                .ln();
        logits.into_iter().map(move |logit| logit - total)
    };
    let pairs = log_probabilities(reference).zip(log_probabilities(approximation));
    pairs
        .filter(|(old, _)| old.is_finite())
        .map(|(old, new)| old.exp() * (old - new))
        .sum::<f64>()
        .max(0.0)
}
