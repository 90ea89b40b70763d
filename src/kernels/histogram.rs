//! The distribution of a tensor's magnitudes, and where to clip it.

pub const BINS: usize = 2048;

/// Adds the magnitudes of `values` to `counts`, whose bins span zero to `reach`.
pub fn add(counts: &mut [u64], reach: f32, values: &[f32]) {
    let bins_per_unit = BINS as f64 / f64::from(reach);
    for value in values {
        let bin = (f64::from(value.abs()) * bins_per_unit) as usize;
        counts[bin.min(BINS - 1)] += 1;
    }
}

/// The share of the reach to keep: the left edge of the percentile's bin, as in ONNX Runtime, but
/// never zero.
pub fn percentile(counts: &[u64], percentile: f64) -> f64 {
    if percentile >= 100.0 {
        return 1.0;
    }
    bin_of_share(counts, percentile / 100.0).max(1) as f64 / BINS as f64
}

/// The share of the reach whose quantization to `levels` loses least information.
pub fn entropy(counts: &[u64], levels: usize) -> f64 {
    // Left alone, the search clips sparse distributions down to their densest spike.
    const ALWAYS_KEPT: f64 = 0.9999;
    const STEP: usize = 8;

    // Zero is always exact, and after a Relu it would drown out all else.
    let mut counts = counts.to_vec();
    counts[0] = counts[0].min(counts[1]);
    if counts.iter().all(|count| *count == 0) {
        return 1.0;
    }
    let fewest_bins = (bin_of_share(&counts, ALWAYS_KEPT) + 1).max(levels);
    let best = (fewest_bins.next_multiple_of(STEP)..=BINS)
        .step_by(STEP)
        .map(|kept| (kept, divergence(&counts, kept, levels)))
        .min_by(|(_, a), (_, b)| a.total_cmp(b));
    match best {
        Some((kept, _)) => kept as f64 / BINS as f64,
        None => 1.0,
    }
}

/// The first bin at which the counts so far reach `share` of all.
fn bin_of_share(counts: &[u64], share: f64) -> usize {
    let needed = total(counts) * share;
    let mut so_far = 0;
    for (bin, count) in counts.iter().enumerate() {
        so_far += count;
        if so_far as f64 >= needed {
            return bin;
        }
    }
    BINS
}

/// KL from the first `kept` bins, with the outliers in the last, to the same bins merged into
/// `levels` groups.
fn divergence(counts: &[u64], kept: usize, levels: usize) -> f64 {
    // A group that only the outliers fall into would otherwise be infinitely unlikely.
    const SMOOTHING: f64 = 1e-4;

    let inside = total(&counts[..kept]);
    let outliers = total(&counts[kept..]);
    let mut clipped: Vec<f64> = counts[..kept].iter().map(|count| *count as f64).collect();
    clipped[kept - 1] += outliers;

    let mut sum = 0.0;
    for level in 0..levels {
        let group = level * kept / levels..(level + 1) * kept / levels;
        // Quantizing spreads a group's count evenly over those of its bins that are in use.
        let used = clipped[group.clone()].iter().filter(|count| **count > 0.0);
        let merged_count = total(&counts[group]) / used.clone().count().max(1) as f64;
        let merged_share = merged_count.max(SMOOTHING) / inside.max(1.0);
        sum += used
            .map(|count| count / (inside + outliers))
            .map(|share| share * (share / merged_share).ln())
            .sum::<f64>();
    }
    sum
}

fn total(counts: &[u64]) -> f64 {
    counts.iter().sum::<u64>() as f64
}
