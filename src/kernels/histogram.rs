//! The distribution of a tensor's magnitudes, and where to clip it.

pub const BINS: usize = 2048;

/// Adds the magnitudes of `values` to `counts`, whose bins span zero to `reach`.
pub fn add(counts: &mut [u64], reach: f32, values: &[f32]) {
    let scale = BINS as f64 / f64::from(reach);
    for value in values {
        counts[((f64::from(value.abs()) * scale) as usize).min(BINS - 1)] += 1;
    }
}

/// The first bin at which the counts so far reach `share` of all.
fn bin_of_share(counts: &[u64], share: f64) -> usize {
    let needed = counts.iter().sum::<u64>() as f64 * share;
    let mut so_far = 0;
    let reaches = |count: &u64| {
        so_far += count;
        so_far as f64 >= needed
    };
    counts.iter().position(reaches).unwrap_or(BINS)
}

/// The share of the reach to keep: the left edge of the percentile's bin, as in ONNX Runtime, but never zero.
pub fn percentile(counts: &[u64], percentile: f64) -> f64 {
    if percentile >= 100.0 {
        1.0
    } else {
        bin_of_share(counts, percentile / 100.0).max(1) as f64 / BINS as f64
    }
}

/// The share of the reach whose quantization to `levels` loses least information.
pub fn entropy(counts: &[u64], levels: usize) -> f64 {
    // Left alone, the search clips sparse distributions down to their densest spike.
    const ALWAYS_KEPT: f64 = 0.9999;
    const STEP: usize = 8;
    // Zero is always exact, and after a Relu it would drown out all else.
    let mut counts = counts.to_vec();
    counts[0] = counts[0].min(counts[1]);
    let first = (bin_of_share(&counts, ALWAYS_KEPT) + 1)
        .max(levels)
        .next_multiple_of(STEP);
    let losses = (first..=BINS)
        .step_by(STEP)
        .map(|kept| (divergence(&counts, kept, levels), kept));
    let best = losses
        .min_by(|a, b| a.0.total_cmp(&b.0))
        .filter(|_| counts.iter().any(|count| *count > 0));
    best.map_or(1.0, |(_, kept)| kept as f64 / BINS as f64)
}

/// KL from the first `kept` bins, with the outliers in the last, to the same bins merged into `levels` groups.
fn divergence(counts: &[u64], kept: usize, levels: usize) -> f64 {
    const SMOOTHING: f64 = 1e-4;
    let (inside, outliers) = (
        counts[..kept].iter().sum::<u64>() as f64,
        counts[kept..].iter().sum::<u64>() as f64,
    );
    let mut sum = 0.0;
    for level in 0..levels {
        let group = level * kept / levels..(level + 1) * kept / levels;
        let clipped =
            |bin: usize| counts[bin] as f64 + if bin + 1 == kept { outliers } else { 0.0 };
        let used = group.clone().map(clipped).filter(|count| *count > 0.0);
        let merged = (counts[group].iter().sum::<u64>() as f64
            / used.clone().count().max(1) as f64)
            .max(SMOOTHING)
            / inside.max(1.0);
        sum += used
            .map(|count| count / (inside + outliers))
            .map(|share| share * (share / merged).ln())
            .sum::<f64>();
    }
    sum
}
