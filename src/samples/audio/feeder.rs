//! Gives each input of a speech model its part of a clip, in the model's layout.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::decode::read_clip;
use super::features::{self, Features, Framing, KaldiSettings};
use super::settings::{AudioOptions, DEFAULT_RATE, Extractor, FeatureKind};
use crate::samples::array::Array;
use crate::samples::input::InputSpec;
use crate::samples::source::{SampleFiles, SideFile};

const DEFAULT_MEL_BINS: usize = 80;
const WHISPER_SECONDS: usize = 30;
const FRAMES_PER_SECOND: usize = 100;
/// sherpa-onnx's, with which icefall's models are trained.
const DEFAULT_HIGH_FREQ: f64 = -400.0;

pub struct AudioFeeder<'a> {
    inputs: Vec<(&'a InputSpec, AudioRole)>,
    options: AudioOptions,
    kind: FeatureKind,
    framing: Framing,
    is_time_last: bool,
    /// The frames or raw samples that the model takes, if that is fixed.
    fixed_length: Option<usize>,
}

#[derive(Clone, Copy, PartialEq)]
enum AudioRole {
    Audio,
    Length,
    Mask,
}

impl<'a> AudioFeeder<'a> {
    pub fn new(
        source: &SampleFiles,
        options: &AudioOptions,
        inputs: &'a [InputSpec],
    ) -> Result<Self> {
        let extractor = match source.side_files.get(&SideFile::Preprocessor) {
            Some(file) => {
                Extractor::read(&file.path).with_context(|| format!("cannot use {}", file.shown))?
            }
            None => Extractor::default(),
        };
        let options = options.or(&extractor.options);
        if let Some((key, expected)) = options.fault() {
            bail!("bad `{key}`: expected {expected}");
        }
        let kind = options.features.context(
            "`audio` needs a `preprocessor` or `features`, since no preprocessor_config.json lies beside the model; \
             `features` is \"raw\", \"whisper\", \"nemo\" or \"kaldi\"",
        )?;
        let inputs = assign_roles(source, inputs)?;
        let audio_input = inputs.iter().find(|(_, role)| *role == AudioRole::Audio);
        let (input, _) = audio_input.context("the model has no input for audio")?;

        let max_rank = if kind == FeatureKind::Raw { 3 } else { 4 };
        ensure!(
            input.shape.len() <= max_rank,
            "the input {input} does not take audio with these `features`"
        );

        let size = |from_end: usize| input.fixed_size_from_end(from_end);
        let is_time_last = is_time_last(kind, input, options.mel_bins.unwrap_or(DEFAULT_MEL_BINS));
        let (bins, mut fixed_length) = if is_time_last {
            (size(2), size(1))
        } else {
            (size(1), size(2))
        };
        if kind == FeatureKind::Whisper && fixed_length.is_none() {
            fixed_length =
                Some(extractor.window_seconds.unwrap_or(WHISPER_SECONDS) * FRAMES_PER_SECOND);
        }
        Ok(Self {
            framing: Framing {
                sample_rate: options.sample_rate.unwrap_or(DEFAULT_RATE) as usize,
                mel_bins: options.mel_bins.or(bins).unwrap_or(DEFAULT_MEL_BINS),
            },
            inputs,
            options,
            kind,
            is_time_last,
            fixed_length,
        })
    }

    pub fn feed(&self, path: &Path) -> Result<Vec<Array>> {
        let mut features = self.features_of(path)?;
        ensure!(features.length > 0, "it is shorter than one frame");
        if let Some(frames) = self.fixed_length {
            features.values.resize(frames * features.width, 0.0);
            features.length = features.length.min(frames);
        }
        let frames = features.values.len() / features.width;

        let mut feeds = Vec::new();
        for (input, role) in &self.inputs {
            let array = match role {
                AudioRole::Audio => self.laid_out(&features, input),
                AudioRole::Length => {
                    Array::from_ints(vec![1; input.shape.len()], &[features.length as i64])
                }
                AudioRole::Mask => {
                    let mut mask = vec![1; features.length];
                    mask.resize(frames, 0);
                    Array::from_ints(vec![1, frames], &mask)
                }
            };
            ensure!(
                input.accepts_row(&array.shape),
                "it is prepared as {:?}, which does not fit the input {input}; check `features` and `mel_bins`",
                array.shape
            );
            feeds.push(array);
        }
        Ok(feeds)
    }

    fn features_of(&self, path: &Path) -> Result<Features> {
        let options = &self.options;
        let mut samples = read_clip(path, self.framing.sample_rate as u32, options.seconds)?;
        if let Some(scale) = options.scale {
            for sample in &mut samples {
                *sample *= scale;
            }
        }
        let is_normalized = options.normalize.unwrap_or(self.kind == FeatureKind::Nemo);
        Ok(match self.kind {
            FeatureKind::Raw => {
                samples.truncate(self.fixed_length.unwrap_or(usize::MAX));
                features::raw(samples, is_normalized)
            }
            FeatureKind::Whisper => {
                features::whisper(samples, self.framing, self.fixed_length.unwrap_or_default())
            }
            FeatureKind::Nemo => features::nemo(samples, self.framing, is_normalized),
            FeatureKind::Kaldi => {
                let settings = KaldiSettings {
                    snip_edges: options.snip_edges.unwrap_or(false),
                    high_freq: options.high_freq.unwrap_or(DEFAULT_HIGH_FREQ),
                    subtracts_mean: is_normalized,
                };
                features::kaldi(&samples, self.framing, &settings)
            }
        })
    }

    fn laid_out(&self, features: &Features, input: &InputSpec) -> Array {
        let width = features.width;
        let frames = features.values.len() / width;
        let own_axes = match self.kind {
            FeatureKind::Raw if self.is_time_last => vec![frames],
            _ if self.is_time_last => vec![width, frames],
            _ => vec![frames, width],
        };
        // The axes before those are the batch, and perhaps one channel.
        let outer_axes = match input.shape.len() {
            0 => 1,
            rank => rank.saturating_sub(own_axes.len()),
        };
        let shape = [vec![1; outer_axes], own_axes].concat();
        if !self.is_time_last {
            return Array::from_floats(shape, &features.values);
        }
        let bands = (0..width).flat_map(|band| features.values.iter().skip(band).step_by(width));
        Array::from_floats(shape, &Vec::from_iter(bands.copied()))
    }
}

/// Which of the input's last two axes is time. The other has the bands, or a single channel.
fn is_time_last(kind: FeatureKind, input: &InputSpec, mel_bins: usize) -> bool {
    let before_last = input.fixed_size_from_end(2);
    let last = input.fixed_size_from_end(1);
    if kind == FeatureKind::Raw {
        return last != Some(1);
    }
    match (before_last, last) {
        (Some(_), None) => true,
        (None, Some(_)) => false,
        // Where neither size is the number of bands, a clip has more frames than bands.
        (Some(first), Some(last)) if first != last => {
            first == mel_bins || last != mel_bins && first < last
        }
        // Whisper and NeMo have time last, and Kaldi first.
        _ => kind != FeatureKind::Kaldi,
    }
}

/// Unless the recipe says which input takes the audio, it is the first of real numbers.
fn assign_roles<'a>(
    source: &SampleFiles,
    inputs: &'a [InputSpec],
) -> Result<Vec<(&'a InputSpec, AudioRole)>> {
    let mut needs_audio = !inputs.iter().any(|input| source.role_of(input) == "audio");
    let mut roles = Vec::new();
    for input in inputs {
        let role = source.role_of(input);
        if role == "audio" {
            roles.push((input, AudioRole::Audio));
        } else if role.contains("len") && !role.starts_with("target") && input.shape.len() < 2 {
            roles.push((input, AudioRole::Length));
        } else if role.ends_with("attention_mask") {
            roles.push((input, AudioRole::Mask));
        } else if needs_audio && input.is_real() && !role.starts_with("encoder_") {
            needs_audio = false;
            roles.push((input, AudioRole::Audio));
        } else {
            bail!(
                "audio cannot feed the input {input}; it gives audio, length and attention_mask\n  \
                 `inputs = {{ INPUT = \"length\" }}` maps other names, `values = {{ INPUT = 1 }}` gives a constant, \
                 and a decoder needs `encoder = \"MODEL\"`"
            );
        }
    }
    Ok(roles)
}
