//! How audio is prepared: the keys of a recipe, and the `preprocessor_config.json` of a feature extractor.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::decode::{MAX_SECONDS, SAMPLE_RATES};
use crate::samples::json::read_json;

pub const DEFAULT_RATE: u32 = 16_000;
const MAX_MEL_BINS: usize = 512;

/// Each key wins over the `preprocessor`.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct AudioOptions {
    /// What the model takes.
    pub features: Option<FeatureKind>,
    /// The rate that clips are resampled to. The default is 16000.
    pub sample_rate: Option<u32>,
    /// The default is what the model's input fixes, or else 80.
    pub mel_bins: Option<usize>,
    /// Whether raw samples and NeMo's bands get mean 0 and variance 1, and Kaldi's bands mean 0. The default for NeMo.
    pub normalize: Option<bool>,
    /// Reads only the start of each clip.
    pub seconds: Option<f64>,
    /// What samples from -1 to 1 are multiplied with first. Kaldi's own programs have 32768.
    pub scale: Option<f32>,
    /// Whether Kaldi's frames must lie inside the clip. The default is false.
    pub snip_edges: Option<bool>,
    /// Where Kaldi's bands end, in hertz. Zero or less counts from half the rate. The default is -400.
    pub high_freq: Option<f64>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum FeatureKind {
    Raw,
    Whisper,
    Nemo,
    Kaldi,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ExtractorConfig {
    feature_extractor_type: Option<String>,
    feature_size: Option<usize>,
    sampling_rate: Option<u32>,
    do_normalize: Option<bool>,
    chunk_length: Option<usize>,
    hop_length: Option<u32>,
    n_fft: Option<u32>,
}

/// What a preprocessor says.
#[derive(Default)]
pub struct Extractor {
    pub options: AudioOptions,
    /// The length of Whisper's window.
    pub window_seconds: Option<usize>,
}

impl Extractor {
    pub fn read(path: &Path) -> Result<Self> {
        let config: ExtractorConfig = read_json(path)?;
        let features = match (
            config.feature_extractor_type.as_deref(),
            config.feature_size,
        ) {
            (Some("WhisperFeatureExtractor"), _) => FeatureKind::Whisper,
            (Some("ParakeetFeatureExtractor"), _) => FeatureKind::Nemo,
            (Some("Wav2Vec2FeatureExtractor"), _) | (None, Some(1)) => FeatureKind::Raw,
            (Some(other), _) => bail!(
                "qbuild lacks the features of a `{other}`; `features` picks raw, whisper, nemo or kaldi"
            ),
            (None, _) => {
                bail!("it describes no audio features: it has no `feature_extractor_type`")
            }
        };
        let rate = config.sampling_rate.unwrap_or(DEFAULT_RATE);
        let window = rate / 40;
        let fft_length = if features == FeatureKind::Whisper {
            window
        } else {
            window.next_power_of_two()
        };
        ensure!(
            config.hop_length.is_none_or(|hop| hop == rate / 100)
                && config.n_fft.is_none_or(|length| length == fft_length),
            "its `hop_length` or `n_fft` is unusual, and qbuild has only frames of 25 ms every 10 ms"
        );
        let mut options = AudioOptions {
            features: Some(features),
            sample_rate: Some(rate),
            ..AudioOptions::default()
        };
        if features == FeatureKind::Raw {
            options.normalize = Some(config.do_normalize.unwrap_or(true));
        } else {
            options.mel_bins = config.feature_size;
        }
        Ok(Self {
            options,
            window_seconds: config
                .chunk_length
                .filter(|seconds| (1..=MAX_SECONDS as usize).contains(seconds)),
        })
    }
}

impl AudioOptions {
    pub(super) fn or(&self, other: &Self) -> Self {
        Self {
            features: self.features.or(other.features),
            sample_rate: self.sample_rate.or(other.sample_rate),
            mel_bins: self.mel_bins.or(other.mel_bins),
            normalize: self.normalize.or(other.normalize),
            ..self.clone()
        }
    }

    /// The key that has a value out of its range, and what it expects.
    pub fn fault(&self) -> Option<(&'static str, &'static str)> {
        let is_kaldi = self.features == Some(FeatureKind::Kaldi);
        let half_rate = f64::from(self.sample_rate.unwrap_or(DEFAULT_RATE)) / 2.0;
        if self
            .sample_rate
            .is_some_and(|rate| !SAMPLE_RATES.contains(&rate))
        {
            Some(("sample_rate", "a rate from 1000 to 384000"))
        } else if self
            .mel_bins
            .is_some_and(|bins| !(1..=MAX_MEL_BINS).contains(&bins))
        {
            Some(("mel_bins", "a number from 1 to 512"))
        } else if self
            .seconds
            .is_some_and(|seconds| !(0.1..=MAX_SECONDS).contains(&seconds))
        {
            Some(("seconds", "a number from 0.1 to 600"))
        } else if self.snip_edges.is_some() && !is_kaldi {
            Some(("snip_edges", "it only beside `features = \"kaldi\"`"))
        } else if self.high_freq.is_some() && !is_kaldi {
            Some(("high_freq", "it only beside `features = \"kaldi\"`"))
        } else if self
            .high_freq
            .is_some_and(|hertz| hertz > half_rate || hertz <= 100.0 - half_rate)
        {
            Some(("high_freq", "a frequency within half the sample rate"))
        } else if self.normalize == Some(true) && self.features == Some(FeatureKind::Whisper) {
            Some(("normalize", "no `normalize` for Whisper's features"))
        } else {
            None
        }
    }
}
