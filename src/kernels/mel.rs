//! The energies of a frame of audio in mel bands.

use std::f64::consts::TAU;
use std::sync::Arc;

use realfft::num_complex::Complex;
use realfft::{RealFftPlanner, RealToComplex};

/// Slaney's scale is linear up to this frequency, which is this many mels, and logarithmic above.
const SLANEY_KNEE_HERTZ: f64 = 1000.0;
const SLANEY_KNEE_MELS: f64 = 15.0;

#[derive(Clone, Copy)]
pub enum MelScale {
    /// As librosa has it, with bands of equal area.
    Slaney,
    /// Triangles on the mel axis, each with a peak of one.
    Kaldi,
}

#[derive(Clone, Copy)]
pub struct MelBands {
    pub scale: MelScale,
    pub count: usize,
    pub sample_rate: f64,
    pub low_hertz: f64,
    pub high_hertz: f64,
}

pub struct MelSpectrum {
    fft: Arc<dyn RealToComplex<f32>>,
    window: Vec<f32>,
    bands: Vec<BandWeights>,
    frame: Vec<f32>,
    spectrum: Vec<Complex<f32>>,
}

struct BandWeights {
    first_bin: usize,
    weights: Vec<f32>,
}

/// `period` is the length for a periodic window, and one less for a symmetric one.
pub fn hann_window(length: usize, period: usize) -> Vec<f32> {
    let value = |index: usize| 0.5 - 0.5 * libm::cos(TAU * index as f64 / period as f64);
    (0..length).map(|index| value(index) as f32).collect()
}

impl MelSpectrum {
    /// The window must be no longer than `fft_length`.
    pub fn new(window: Vec<f32>, fft_length: usize, bands: MelBands) -> Self {
        let fft = RealFftPlanner::new().plan_fft_forward(fft_length);
        Self {
            window,
            bands: (0..bands.count)
                .map(|band| bands.weights(band, fft_length))
                .collect(),
            frame: fft.make_input_vec(),
            spectrum: fft.make_output_vec(),
            fft,
        }
    }

    /// Appends the energy of each band. `samples` are as many as the window is long.
    pub fn add_frame(&mut self, samples: impl Iterator<Item = f32>, energies: &mut Vec<f32>) {
        self.frame.fill(0.0);
        for ((slot, sample), weight) in self.frame.iter_mut().zip(samples).zip(&self.window) {
            *slot = sample * weight;
        }
        let outcome = self.fft.process(&mut self.frame, &mut self.spectrum);
        outcome.expect("the buffers were made for this transform");
        for band in &self.bands {
            let bins = self.spectrum[band.first_bin..].iter().zip(&band.weights);
            energies.push(bins.map(|(bin, weight)| bin.norm_sqr() * weight).sum());
        }
    }
}

impl MelBands {
    fn weights(self, band: usize, fft_length: usize) -> BandWeights {
        let low = self.scale.to_mels(self.low_hertz);
        let step = (self.scale.to_mels(self.high_hertz) - low) / (self.count + 1) as f64;
        let corners = [0, 1, 2].map(|corner| low + step * (band + corner) as f64);
        let mut weights = Vec::new();
        for bin in 0..=fft_length / 2 {
            let hertz = bin as f64 * self.sample_rate / fft_length as f64;
            let weight = match self.scale {
                MelScale::Slaney => {
                    let corners = corners.map(slaney_hertz);
                    triangle(corners, hertz) * 2.0 / (corners[2] - corners[0])
                }
                MelScale::Kaldi => triangle(corners, self.scale.to_mels(hertz)),
            };
            weights.push(weight as f32);
        }
        let first_bin = weights.iter().position(|weight| *weight > 0.0).unwrap_or(0);
        let band = weights[first_bin..]
            .iter()
            .take_while(|weight| **weight > 0.0);
        BandWeights {
            first_bin,
            weights: band.copied().collect(),
        }
    }
}

impl MelScale {
    fn to_mels(self, hertz: f64) -> f64 {
        match self {
            Self::Kaldi => 1127.0 * libm::log(1.0 + hertz / 700.0),
            Self::Slaney if hertz < SLANEY_KNEE_HERTZ => {
                SLANEY_KNEE_MELS * hertz / SLANEY_KNEE_HERTZ
            }
            Self::Slaney => {
                SLANEY_KNEE_MELS + libm::log(hertz / SLANEY_KNEE_HERTZ) / slaney_log_step()
            }
        }
    }
}

fn slaney_hertz(mels: f64) -> f64 {
    if mels < SLANEY_KNEE_MELS {
        return SLANEY_KNEE_HERTZ * mels / SLANEY_KNEE_MELS;
    }
    SLANEY_KNEE_HERTZ * libm::exp((mels - SLANEY_KNEE_MELS) * slaney_log_step())
}

/// Above the knee, 27 mels span a factor of 6.4.
fn slaney_log_step() -> f64 {
    libm::log(6.4) / 27.0
}

fn triangle([left, peak, right]: [f64; 3], place: f64) -> f64 {
    let rising = (place - left) / (peak - left);
    let falling = (right - place) / (right - peak);
    rising.min(falling).max(0.0)
}
