//! The factor for each channel.

/// A channel that adds this many times less than the median one was hardly seen. It is taken to add that much, since
/// other inputs may well wake it.
const QUIET: f32 = 4.0;
/// No factor lies further than this from that of the loudest channel.
const MAX_RATIO: f32 = 1e4;

/// What each channel of the input is divided by, given the largest magnitudes of its values and of its weights. The
/// loudest channel stays as it is. `None` if there is nothing to go by.
pub fn divisors(inputs: &[f32], weights: &[f32], strength: f64) -> Option<Vec<f32>> {
    let largest = |values: &[f32]| values.iter().copied().fold(0.0, f32::max);
    let (loudest, heaviest) = (largest(inputs), largest(weights));
    if !loudest.is_normal() || !heaviest.is_normal() {
        return None;
    }
    // In shares of the largest, so that no product overflows.
    let inputs = Vec::from_iter(inputs.iter().map(|reach| reach / loudest));
    let weights = Vec::from_iter(
        weights
            .iter()
            .map(|reach| (reach / heaviest).max(1.0 / MAX_RATIO)),
    );

    let mut contributions = Vec::from_iter(
        inputs
            .iter()
            .zip(&weights)
            .map(|(input, weight)| input * weight),
    );
    contributions.retain(|contribution| *contribution > 0.0);
    contributions.sort_by(f32::total_cmp);
    let least_contribution = contributions.get(contributions.len() / 2)? / QUIET;

    let mut divisors = Vec::new();
    for (input, weight) in inputs.iter().zip(&weights) {
        let input = input.max(least_contribution / weight).min(1.0);
        let divisor =
            libm::pow(input.into(), strength) / libm::pow((*weight).into(), 1.0 - strength);
        divisors.push(divisor as f32);
    }
    let of_loudest = divisors[inputs.iter().position(|input| *input == 1.0)?];
    for divisor in &mut divisors {
        *divisor = (*divisor / of_loudest).clamp(1.0 / MAX_RATIO, MAX_RATIO);
    }
    Some(divisors)
}

#[cfg(test)]
mod tests {
    use super::divisors;

    #[test]
    fn the_strength_decides_which_side_becomes_even() {
        let (inputs, weights) = ([16.0, 1.0, 4.0], [1.0, 16.0, 4.0]);
        assert_eq!(
            divisors(&inputs, &weights, 1.0).unwrap(),
            [1.0, 0.0625, 0.25]
        );
        assert_eq!(
            divisors(&inputs, &[2.0, 8.0, 4.0], 0.0).unwrap(),
            [1.0, 0.25, 0.5]
        );
    }

    #[test]
    fn a_channel_that_the_samples_never_woke_is_not_blown_up() {
        let found = divisors(&[8.0, 8.0, 0.0], &[1.0, 1.0, 1.0], 1.0).unwrap();
        assert_eq!(found, [1.0, 1.0, 0.25]);
        assert_eq!(divisors(&[0.0, 0.0], &[1.0, 1.0], 0.5), None);
    }
}
