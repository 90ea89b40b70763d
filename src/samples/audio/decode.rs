//! From an audio file to one channel of samples at the model's rate.

use std::io::ErrorKind;
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Fft, FixedSync, Resampler, WindowFunction};
use symphonia::core::codecs::audio::{AudioCodecParameters, AudioDecoderOptions};
use symphonia::core::errors::Error;
use symphonia::core::formats::probe::Hint;
use symphonia::core::formats::{FormatOptions, TrackType};
use symphonia::core::io::MediaSourceStream;
use symphonia::core::meta::MetadataOptions;

pub const MAX_SECONDS: f64 = 600.0;
pub const SAMPLE_RATES: RangeInclusive<u32> = 1000..=384_000;
/// The resampler's filter is about this many input samples long.
const FILTER_LENGTH: usize = 2048;

/// Two frames of MP3.
const MAX_ENCODER_PADDING: usize = 2304;

const UNKNOWN_FORMAT: &str =
    "it is no WAV, FLAC or MP3 audio of a kind that qbuild reads; convert it to FLAC";

struct Clip {
    samples: Vec<f32>,
    rate: u32,
}

/// Channels are averaged. With `seconds`, only so much is read, and the clip may be of any length.
pub fn read_clip(path: &Path, rate: u32, seconds: Option<f64>) -> Result<Vec<f32>> {
    let clip = decode(path, seconds)?;
    ensure!(!clip.samples.is_empty(), "it has no samples");
    ensure!(
        clip.samples.iter().all(|sample| sample.is_finite()),
        "it holds NaN or infinite samples"
    );
    if clip.rate == rate {
        return Ok(clip.samples);
    }
    resample(&clip, rate as usize)
}

fn decode(path: &Path, seconds: Option<f64>) -> Result<Clip> {
    let file = fs_err::File::open(path)?.into_file();
    let stream = MediaSourceStream::new(Box::new(file), Default::default());
    let mut format = symphonia::default::get_probe()
        .probe(
            &Hint::new(),
            stream,
            FormatOptions::default(),
            MetadataOptions::default(),
        )
        .context(UNKNOWN_FORMAT)?;
    let track = format
        .default_track(TrackType::Audio)
        .context(UNKNOWN_FORMAT)?;
    let parameters = track
        .codec_params
        .as_ref()
        .and_then(|parameters| parameters.audio());
    let parameters = parameters.context(UNKNOWN_FORMAT)?;
    let rate = parameters.sample_rate.unwrap_or(0);
    ensure!(
        SAMPLE_RATES.contains(&rate),
        "it has {rate} samples a second, and the limits are 1,000 and 384,000"
    );
    let mut decoder = symphonia::default::get_codecs()
        .make_audio_decoder(parameters, &AudioDecoderOptions::default())
        .context("its samples have an encoding that qbuild does not read")?;

    let max_samples = (seconds.unwrap_or(MAX_SECONDS) * f64::from(rate)) as usize;
    let too_long = || {
        format!(
            "it is longer than the limit of {MAX_SECONDS} seconds; `seconds = 30` reads only its start"
        )
    };
    // A recorder that writes to a pipe cannot go back to state the length, and leaves the largest one.
    let file_bytes = fs_err::metadata(path)?.len();
    let stated = track
        .num_frames
        .filter(|frames| !is_placeholder(*frames, parameters, file_bytes));
    ensure!(
        seconds.is_some() || stated.unwrap_or(0) <= max_samples as u64,
        too_long()
    );
    let is_length_exact = parameters.bits_per_sample.is_some();

    let mut samples = Vec::new();
    let mut past_end = 0;
    let mut interleaved: Vec<f32> = Vec::new();
    while samples.len() <= max_samples + MAX_ENCODER_PADDING {
        let mut packet = match format.next_packet() {
            Ok(Some(packet)) => packet,
            Ok(None) => break,
            Err(Error::IoError(error)) if error.kind() == ErrorKind::UnexpectedEof => break,
            Err(error) => return Err(error).context("it is damaged"),
        };
        past_end += std::mem::take(&mut packet.trim_end).get() as usize;
        let audio = decoder.decode(&packet).context("it is damaged")?;
        let channels = audio.spec().channels().count().max(1);
        interleaved.resize(audio.samples_interleaved(), 0.0);
        audio.copy_to_slice_interleaved(&mut interleaved);
        let frames = interleaved.chunks_exact(channels);
        samples.extend(frames.map(|frame| frame.iter().sum::<f32>() / channels as f32));
    }
    // An MP3's stated end may be a guess, or that of the first of several files that were joined.
    if past_end <= MAX_ENCODER_PADDING {
        samples.truncate(samples.len().saturating_sub(past_end));
    }
    if samples.len() > max_samples {
        ensure!(seconds.is_some(), too_long());
        samples.truncate(max_samples);
    } else if is_length_exact && stated.is_some_and(|stated| (samples.len() as u64) < stated) {
        bail!("it is cut short");
    }
    Ok(Clip { samples, rate })
}

/// Whether a WAV header claims about 2 GiB or more in a file that is smaller.
fn is_placeholder(frames: u64, parameters: &AudioCodecParameters, file_bytes: u64) -> bool {
    let channels = parameters
        .channels
        .as_ref()
        .map_or(1, |channels| channels.count());
    let frame_bytes = channels as u64 * u64::from(parameters.bits_per_sample.unwrap_or(32)) / 8;
    let claimed_bytes = frames.saturating_mul(frame_bytes);
    claimed_bytes >= 0x7f00_0000 && claimed_bytes > file_bytes
}

fn resample(clip: &Clip, rate: usize) -> Result<Vec<f32>> {
    let from = clip.rate as usize;
    // The resampler makes up for a delay of half a chunk, which must be a whole number of samples at both rates.
    let whole_period = (1..=from)
        .find(|length| (length * rate).is_multiple_of(from))
        .unwrap_or(from);
    let chunk = FILTER_LENGTH.next_multiple_of(2 * whole_period);
    let window = WindowFunction::BlackmanHarris2;
    let mut resampler = Fft::new_custom(from, rate, chunk, 1, 1, window, FixedSync::Both)?;
    let length = clip.samples.len();
    let input = InterleavedSlice::new(&clip.samples, 1, length)?;
    let mut samples = resampler.process_all(&input, length, None)?.take_data();
    samples.truncate((length * rate).div_ceil(from));
    Ok(samples)
}

#[cfg(test)]
mod tests {
    use std::f64::consts::TAU;

    use super::*;

    fn tone(hertz: f64, rate: u32) -> Vec<f32> {
        let sample = |index: u32| (TAU * hertz * f64::from(index) / f64::from(rate)).sin() as f32;
        (0..rate / 2).map(sample).collect()
    }

    #[test]
    fn a_tone_keeps_its_phase_and_one_above_the_new_range_goes() {
        for rate in [8000, 11_025, 22_050, 44_100, 48_000] {
            let resampled = |hertz| {
                let samples = tone(hertz, rate);
                resample(&Clip { samples, rate }, 16_000).unwrap()
            };
            let got = resampled(3000.0);
            assert_eq!(got.len(), 8000);
            let pairs = got.iter().zip(tone(3000.0, 16_000)).take(6000).skip(2000);
            let worst = pairs
                .map(|(got, want)| (got - want).abs())
                .fold(0.0, f32::max);
            assert!(worst < 1e-4, "{rate}: {worst}");
            if rate > 20_000 {
                assert!(
                    resampled(9000.0)[2000..6000]
                        .iter()
                        .all(|sample| sample.abs() < 1e-4)
                );
            }
        }
    }
}
