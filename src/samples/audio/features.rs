//! The log-mel features of Whisper, NeMo and Kaldi. All have frames of 25 ms every 10 ms.

use crate::kernels::mel::{MelBands, MelScale, MelSpectrum, hann_window};

const PREEMPHASIS: f32 = 0.97;

/// Frame after frame.
pub struct Features {
    pub values: Vec<f32>,
    /// The values of one frame.
    pub width: usize,
    /// How many of the frames hold audio. The rest is padding.
    pub length: usize,
}

#[derive(Clone, Copy)]
pub struct Framing {
    pub sample_rate: usize,
    pub mel_bins: usize,
}

pub struct KaldiSettings {
    pub snip_edges: bool,
    pub high_freq: f64,
    pub subtracts_mean: bool,
}

impl Framing {
    fn window(self) -> usize {
        self.sample_rate / 40
    }

    fn hop(self) -> usize {
        self.sample_rate / 100
    }

    fn slaney_bands(self) -> MelBands {
        MelBands {
            scale: MelScale::Slaney,
            count: self.mel_bins,
            sample_rate: self.sample_rate as f64,
            low_hertz: 0.0,
            high_hertz: self.sample_rate as f64 / 2.0,
        }
    }

    /// The positions of the window whose middle is at `middle`. They may lie outside the clip.
    fn around(self, middle: usize) -> impl Iterator<Item = isize> {
        let start = middle as isize - (self.window() / 2) as isize;
        start..start + self.window() as isize
    }
}

pub fn raw(mut samples: Vec<f32>, is_normalized: bool) -> Features {
    if is_normalized {
        let (mean, squares) = mean_and_squares(samples.iter().copied());
        let deviation = (squares / samples.len() as f64 + 1e-7).sqrt();
        for sample in &mut samples {
            *sample = ((f64::from(*sample) - mean) / deviation) as f32;
        }
    }
    Features {
        length: samples.len(),
        values: samples,
        width: 1,
    }
}

/// The clip is cut or padded with silence to `frames`.
pub fn whisper(mut samples: Vec<f32>, framing: Framing, frames: usize) -> Features {
    let length = samples.len().div_ceil(framing.hop()).min(frames);
    samples.resize(frames * framing.hop(), 0.0);
    let last = samples.len() as isize - 1;
    let reflected =
        |position: isize| samples[(last - (last - position.abs()).abs()).max(0) as usize];

    let window = hann_window(framing.window(), framing.window());
    let mut spectrum = MelSpectrum::new(window, framing.window(), framing.slaney_bands());
    let mut values = Vec::new();
    for frame in 0..frames {
        spectrum.add_frame(
            framing.around(frame * framing.hop()).map(reflected),
            &mut values,
        );
    }
    for value in &mut values {
        *value = value.max(1e-10).log10();
    }
    // Only the 80 dB below the peak are kept.
    let floor = values.iter().copied().fold(f32::MIN, f32::max) - 8.0;
    for value in &mut values {
        *value = (value.max(floor) + 4.0) / 4.0;
    }
    Features {
        values,
        width: framing.mel_bins,
        length,
    }
}

/// As NeMo computes them for inference: without dither, and with one frame of zeros at the end.
pub fn nemo(mut samples: Vec<f32>, framing: Framing, is_normalized: bool) -> Features {
    for index in (1..samples.len()).rev() {
        samples[index] -= PREEMPHASIS * samples[index - 1];
    }
    let padded = |position: isize| *samples.get(position as usize).unwrap_or(&0.0);
    let window = hann_window(framing.window(), framing.window() - 1);
    let mut spectrum = MelSpectrum::new(
        window,
        framing.window().next_power_of_two(),
        framing.slaney_bands(),
    );
    let length = samples.len() / framing.hop();
    let mut values = Vec::new();
    for frame in 0..length {
        spectrum.add_frame(
            framing.around(frame * framing.hop()).map(padded),
            &mut values,
        );
    }
    for value in &mut values {
        *value = (*value + 2f32.powi(-24)).ln();
    }
    let width = framing.mel_bins;
    if is_normalized {
        for band in 0..width {
            let (mean, squares) =
                mean_and_squares(values.iter().copied().skip(band).step_by(width));
            let deviation = (squares / length.saturating_sub(1).max(1) as f64).sqrt() + 1e-5;
            for value in values.iter_mut().skip(band).step_by(width) {
                *value = ((f64::from(*value) - mean) / deviation) as f32;
            }
        }
    }
    values.resize((length + 1) * width, 0.0);
    Features {
        values,
        width,
        length,
    }
}

/// Kaldi's filter bank, without dither.
pub fn kaldi(samples: &[f32], framing: Framing, settings: &KaldiSettings) -> Features {
    let half_rate = framing.sample_rate as f64 / 2.0;
    let bands = MelBands {
        scale: MelScale::Kaldi,
        low_hertz: 20.0,
        high_hertz: if settings.high_freq > 0.0 {
            settings.high_freq
        } else {
            half_rate + settings.high_freq
        },
        ..framing.slaney_bands()
    };
    let hann = hann_window(framing.window(), framing.window() - 1);
    let povey = hann.iter().map(|weight| weight.powf(0.85)).collect();
    let mut spectrum = MelSpectrum::new(povey, framing.window().next_power_of_two(), bands);

    let hop = framing.hop();
    let (length, first_middle) = if settings.snip_edges {
        (
            (samples.len() + hop).saturating_sub(framing.window()) / hop,
            framing.window() / 2,
        )
    } else {
        ((samples.len() + hop / 2) / hop, hop / 2)
    };
    // Outside itself, the clip goes on as in a pair of mirrors.
    let period = 2 * samples.len();
    let mirrored = |position: isize| {
        let position = position.rem_euclid(period as isize) as usize;
        samples[position.min(period - 1 - position)]
    };
    let mut values = Vec::new();
    for index in 0..length {
        let frame = Vec::from_iter(framing.around(first_middle + index * hop).map(mirrored));
        let mean = frame.iter().sum::<f32>() / frame.len() as f32;
        let emphasized = (0..frame.len())
            .map(|at| (frame[at] - mean) - PREEMPHASIS * (frame[at.saturating_sub(1)] - mean));
        spectrum.add_frame(emphasized, &mut values);
    }
    for value in &mut values {
        *value = value.max(f32::EPSILON).ln();
    }
    let width = framing.mel_bins;
    if settings.subtracts_mean {
        for band in 0..width {
            let (mean, _) = mean_and_squares(values.iter().copied().skip(band).step_by(width));
            for value in values.iter_mut().skip(band).step_by(width) {
                *value -= mean as f32;
            }
        }
    }
    Features {
        values,
        width,
        length,
    }
}

/// The mean, and the sum of the squared distances from it.
fn mean_and_squares(values: impl Iterator<Item = f32> + Clone) -> (f64, f64) {
    let values = values.map(f64::from);
    let mean = values.clone().sum::<f64>() / values.clone().count().max(1) as f64;
    (mean, values.map(|value| (value - mean).powi(2)).sum())
}
