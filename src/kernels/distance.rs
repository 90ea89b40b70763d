//! Distances between a reference and an approximation of it.

/// Running sums over all values so far.
#[derive(Clone, Default)]
pub struct Distance {
    dot_product: f64,
    reference_squares: f64,
    approximation_squares: f64,
    difference_squares: f64,
    /// The largest absolute difference.
    pub largest: f64,
    /// The largest finite magnitude of the reference.
    pub reference_peak: f64,
    /// A value is NaN, or infinite on one side only.
    pub is_broken: bool,
}

impl Distance {
    pub fn add(&mut self, reference: &[f64], approximation: &[f64]) {
        for (old, new) in reference.iter().zip(approximation) {
            if old.is_finite() && new.is_finite() {
                self.dot_product += old * new;
                self.reference_squares += old * old;
                self.approximation_squares += new * new;
                self.difference_squares += (old - new) * (old - new);
                self.largest = self.largest.max((old - new).abs());
                self.reference_peak = self.reference_peak.max(old.abs());
            } else if old != new {
                self.is_broken = true;
            }
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.dot_product += other.dot_product;
        self.reference_squares += other.reference_squares;
        self.approximation_squares += other.approximation_squares;
        self.difference_squares += other.difference_squares;
        self.largest = self.largest.max(other.largest);
        self.reference_peak = self.reference_peak.max(other.reference_peak);
        self.is_broken |= other.is_broken;
    }

    /// One for equal values, even if all are zero, and zero if only one side is all zeros.
    pub fn cosine(&self) -> f64 {
        if self.difference_squares == 0.0 {
            return 1.0;
        }
        let lengths = self.reference_squares.sqrt() * self.approximation_squares.sqrt();
        let cosine = self.dot_product / lengths;
        if cosine.is_finite() {
            cosine.clamp(-1.0, 1.0)
        } else {
            0.0
        }
    }

    pub fn relative_error(&self) -> f64 {
        if self.difference_squares == 0.0 {
            return 0.0;
        }
        (self.difference_squares / self.reference_squares).sqrt()
    }
}

/// The first of the largest.
pub fn argmax(values: &[f64]) -> usize {
    let mut best = 0;
    for (index, value) in values.iter().enumerate() {
        if *value > values[best] {
            best = index;
        }
    }
    best
}

/// KL(reference ‖ approximation) in nats. Rows are logits, unless the reference is a distribution
/// already.
pub fn kl_divergence(reference: &[f64], approximation: &[f64]) -> f64 {
    let is_distribution = reference.iter().all(|value| *value >= 0.0)
        && (reference.iter().sum::<f64>() - 1.0).abs() < 1e-3;
    let reference = log_probabilities(reference, is_distribution);
    let approximation = log_probabilities(approximation, is_distribution);
    // A class that the reference masks with a logit of minus infinity adds nothing.
    reference
        .iter()
        .zip(&approximation)
        .filter(|(old, _)| old.is_finite())
        .map(|(old, new)| old.exp() * (old - new))
        .sum::<f64>()
        .max(0.0)
}

fn log_probabilities(row: &[f64], is_distribution: bool) -> Vec<f64> {
    // A quantized probability is often exactly zero.
    const FLOOR: f64 = 1e-10;

    let mut logits = row.to_vec();
    if is_distribution {
        for value in &mut logits {
            *value = value.max(FLOOR).ln();
        }
    }
    // Taking out the peak keeps the exponentials from overflowing.
    let peak = logits.iter().copied().fold(f64::MIN, f64::max);
    let exponentials: f64 = logits.iter().map(|logit| (logit - peak).exp()).sum();
    let log_total = peak + exponentials.ln();
    for logit in &mut logits {
        *logit -= log_total;
    }
    logits
}
