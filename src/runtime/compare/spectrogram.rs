//! How unlike two waveforms sound, whatever their phases and their timing.

use anyhow::{Context, Result, ensure};

use crate::kernels::alignment::warped_distance;
use crate::kernels::mel::{MelBands, MelScale, MelSpectrum, hann_window};
use crate::runtime::tensor::Tensor;

const WINDOW: usize = 1024;
const HOP: usize = 256;
/// A model does not state its rate, and voices are near enough to this one.
const BANDS: MelBands = MelBands {
    scale: MelScale::Slaney,
    count: 40,
    sample_rate: 22_050.0,
    low_hertz: 0.0,
    high_hertz: 11_025.0,
};
/// What is this many decibels below the reference's loudest band counts as silence.
const AUDIBLE_RANGE: f32 = 60.0;
/// Aligning two waveforms takes the product of their lengths.
const MAX_SAMPLES: usize = 3_000_000;

/// In decibels, frame after frame.
pub struct Spectrogram {
    levels: Vec<f32>,
    samples: usize,
}

impl Spectrogram {
    /// The distance of a result that has no sound at all, or NaN.
    pub const WORST_DISTANCE: f64 = AUDIBLE_RANGE as f64;

    /// Of the fp32 model's output. The rows of a batch follow each other.
    pub fn of_reference(output: &Tensor) -> Result<Self> {
        let name = &output.name;
        let long_axes = output
            .shape
            .iter()
            .skip(1)
            .filter(|size| **size > 1)
            .count();
        ensure!(
            output.is_real() && long_axes <= 1 && output.element_count() >= WINDOW,
            "`max_spectral_distance` needs a waveform of {WINDOW} samples or more, and `{name}` has the shape {:?}",
            output.shape
        );
        ensure!(
            output.element_count() <= MAX_SAMPLES,
            "`{name}` passes the limit of 3 million samples; use shorter sentences"
        );
        let samples = output.numbers();
        ensure!(
            samples.iter().any(|sample| *sample != 0.0),
            "the fp32 model's `{name}` is silent"
        );
        Self::of(output)
            .with_context(|| format!("the fp32 model's `{name}` has NaN or infinite values"))
    }

    /// The mean difference of the levels after the two are aligned in time, plus the ratio of their lengths, both in
    /// decibels.
    pub fn distance_to(&self, output: &Tensor) -> f64 {
        // Aligning a runaway output could take hours.
        if !(1..=8 * self.samples).contains(&output.element_count()) {
            return Self::WORST_DISTANCE;
        }
        let Some(other) = Self::of(output) else {
            return Self::WORST_DISTANCE;
        };
        let floor = self.levels.iter().copied().fold(f32::MIN, f32::max) - AUDIBLE_RANGE;
        let audible = |levels: &[f32]| Vec::from_iter(levels.iter().map(|level| level.max(floor)));
        let levels = warped_distance(&audible(&self.levels), &audible(&other.levels), BANDS.count);
        let lengths = 10.0 * (other.samples as f64 / self.samples as f64).log10().abs();
        (levels + lengths).min(Self::WORST_DISTANCE)
    }

    fn of(output: &Tensor) -> Option<Self> {
        let samples = output.numbers();
        let mut spectrum = MelSpectrum::new(hann_window(WINDOW, WINDOW), WINDOW, BANDS);
        let mut energies = Vec::new();
        for start in (0..samples.len()).step_by(HOP) {
            let frame = samples[start..].iter().take(WINDOW);
            spectrum.add_frame(frame.map(|sample| *sample as f32), &mut energies);
        }
        if energies.is_empty() || !energies.iter().all(|energy| energy.is_finite()) {
            return None;
        }
        let levels = energies
            .iter()
            .map(|energy| 10.0 * energy.max(f32::MIN_POSITIVE).log10());
        Some(Self {
            levels: levels.collect(),
            samples: samples.len(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::onnx::DataType;

    fn waveform(length: usize, sample: impl Fn(f64) -> f64) -> Tensor {
        let samples = Vec::from_iter((0..length).map(|index| sample(index as f64)));
        Tensor::new("wave", DataType::Double, vec![1, length], &samples)
    }

    #[test]
    fn phase_is_forgiven_and_pitch_length_and_nan_are_not() {
        let reference =
            Spectrogram::of_reference(&waveform(40_000, |time| (0.1 * time).sin())).unwrap();
        let distance =
            |length, sample: fn(f64) -> f64| reference.distance_to(&waveform(length, sample));
        assert!(distance(40_000, |time| -(0.1 * time).sin()) < 1e-3);
        assert!(distance(40_000, |time| (0.3 * time).sin()) > 10.0);
        assert!((distance(80_000, |time| (0.1 * time).sin()) - 3.0).abs() < 0.3);
        assert_eq!(distance(40_000, |_| f64::NAN), Spectrogram::WORST_DISTANCE);
        assert_eq!(distance(0, |_| 0.0), Spectrogram::WORST_DISTANCE);
    }
}
