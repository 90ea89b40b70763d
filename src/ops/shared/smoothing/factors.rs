//! The factor for each channel.

use crate::ops::shared::layers::Layout;

/// No factor lies further than this from that of the loudest channel.
const MAX_RATIO: f32 = 1e4;

/// The largest magnitudes of each channel's values, and of the weights that read them, in shares of the largest.
pub struct ChannelSizes {
    inputs: Vec<f32>,
    weights: Vec<f32>,
}

impl ChannelSizes {
    /// `None` if there is nothing to go by.
    pub fn new(inputs: &[f32], weights: &[f32]) -> Option<Self> {
        let shares = |values: &[f32], least: f32| {
            let largest = values.iter().copied().fold(0.0, f32::max);
            let shares = values.iter().map(|value| (value / largest).max(least));
            largest.is_normal().then(|| shares.collect())
        };
        Some(Self {
            inputs: shares(inputs, 0.0)?,
            weights: shares(weights, 1.0 / MAX_RATIO)?,
        })
    }

    fn contributions(&self) -> impl Iterator<Item = f32> {
        self.inputs
            .iter()
            .zip(&self.weights)
            .map(|(input, weight)| input * weight)
    }

    /// How many times as much rounding error one scale for all channels makes as one for each would.
    pub fn unevenness(&self) -> f32 {
        let weight_squares: f32 = self.weights.iter().map(|weight| weight * weight).sum();
        let contribution_squares: f32 = self.contributions().map(|size| size * size).sum();
        (weight_squares / contribution_squares).sqrt()
    }

    /// What each channel of the input is divided by. The loudest stays as it is.
    pub fn divisors(&self, strength: f64, layout: Layout) -> Vec<f32> {
        // A quiet channel may be loud on other inputs, so this share of all count as equally loud. A transformer's
        // trouble is a few outliers, and a convolution's a wide spread.
        let quiet_share = if layout == Layout::ChannelsLast {
            0.9
        } else {
            0.5
        };
        let mut contributions = Vec::from_iter(self.contributions().filter(|size| *size > 0.0));
        contributions.sort_by(f32::total_cmp);
        let least_contribution = contributions[(contributions.len() as f64 * quiet_share) as usize];

        let divisor = |input: f32, weight: f32| {
            let input = input.max(least_contribution / weight).min(1.0);
            libm::pow(input.into(), strength) / libm::pow(weight.into(), 1.0 - strength)
        };
        let loudest = self
            .inputs
            .iter()
            .position(|input| *input == 1.0)
            .unwrap_or(0);
        let of_loudest = divisor(1.0, self.weights[loudest]);
        let pairs = self.inputs.iter().zip(&self.weights);
        let divisors = pairs.map(|(input, weight)| (divisor(*input, *weight) / of_loudest) as f32);
        divisors
            .map(|divisor| divisor.clamp(1.0 / MAX_RATIO, MAX_RATIO))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONVOLUTION: Layout = Layout::ChannelsFirst { spatial_axes: 2 };

    #[test]
    fn the_strength_decides_which_side_becomes_even() {
        let sizes = ChannelSizes::new(&[16.0, 1.0, 4.0], &[1.0, 16.0, 4.0]).unwrap();
        assert_eq!(sizes.divisors(1.0, CONVOLUTION), [1.0, 0.0625, 0.25]);
        assert_eq!(sizes.divisors(0.0, CONVOLUTION), [1.0, 0.0625, 0.25]);
        let sizes = ChannelSizes::new(&[4.0, 4.0], &[1.0, 2.0]).unwrap();
        assert_eq!(sizes.divisors(1.0, CONVOLUTION), [1.0, 1.0]);
        assert_eq!(sizes.divisors(0.0, CONVOLUTION), [1.0, 0.5]);
    }

    #[test]
    fn a_channel_that_the_samples_never_woke_is_not_blown_up() {
        let sizes = ChannelSizes::new(&[64.0, 8.0, 8.0, 0.0], &[1.0; 4]).unwrap();
        assert_eq!(sizes.divisors(1.0, CONVOLUTION), [1.0, 0.125, 0.125, 0.125]);
        assert!(ChannelSizes::new(&[0.0, 0.0], &[1.0, 1.0]).is_none());
    }

    #[test]
    fn one_outlier_makes_channels_uneven() {
        let unevenness =
            |inputs: &[f32]| ChannelSizes::new(inputs, &[1.0; 4]).unwrap().unevenness();
        assert_eq!(
            (unevenness(&[3.0; 4]), unevenness(&[9.0, 0.0, 0.0, 0.0])),
            (1.0, 2.0)
        );
    }
}
