//! Compares the sound of a voice with that of its fp32 model, with the voice's noise on.

use anyhow::{Context, Result};

use super::comparing::{FP32_FAILS, IN_TRUE_HALF};
use super::feeds::for_each_feed;
use super::pair::ModelPair;
use super::staged::OpenModel;
use crate::engine::inputs::SampleSet;
use crate::reports::SpectralDistance;
use crate::runtime::{Purpose, Spectrogram, Tensor, named, with_rounded_halves, with_seeded_noise};

/// All that is compared with the reference draws other noise than it does, and the same as each other.
const REFERENCE_SEED: u8 = 0;
const OTHER_SEED: u8 = 1;

/// A model, and how far each of its samples is from the reference.
struct Voice<'a> {
    open: OpenModel<'a>,
    distances: Vec<f64>,
}

/// `output` names the waveform. The default is the largest output.
pub fn measure_sound(
    pair: ModelPair,
    samples: &SampleSet,
    output: Option<&str>,
) -> Result<SpectralDistance> {
    let session = pair.source.session;
    let threads = session.options.jobs;
    let source = session.store.read(pair.source.artifact.digest)?;
    let result = pair.read_result()?;
    let open = |model: &[u8], purpose| {
        Ok::<_, anyhow::Error>(Voice {
            open: OpenModel::new(pair.source, model, purpose)?,
            distances: Vec::new(),
        })
    };
    let deployed = Purpose::Deploy(threads);

    let result = with_seeded_noise(&result, OTHER_SEED)?.unwrap_or(result);
    let mut on_cpu = open(&result, pair.purpose_of_result(threads))?;
    let in_half =
        with_rounded_halves(&result)?.map(|model| open(&model, Purpose::Unoptimized(threads)));
    let mut in_half = in_half.transpose().context(IN_TRUE_HALF)?;
    let twin = with_seeded_noise(&source, OTHER_SEED)?.map(|model| open(&model, deployed));
    let mut twin = twin.transpose().context(FP32_FAILS)?;
    let source = with_seeded_noise(&source, REFERENCE_SEED)?.unwrap_or(source);
    let mut reference = OpenModel::new(pair.source, &source, deployed).context(FP32_FAILS)?;

    let inputs = reference.model.inputs.clone();
    let mut name = String::new();
    for_each_feed(session, samples, &inputs, |feeds| {
        let outputs = reference.model.run(&feeds.tensors).context(FP32_FAILS)?;
        let waveform = waveform_among(&outputs, output)?;
        name.clone_from(&waveform.name);
        let expected = Spectrogram::of_reference(waveform)?;
        for voice in [&mut on_cpu]
            .into_iter()
            .chain(&mut in_half)
            .chain(&mut twin)
        {
            voice.open.model.keep_pace_with(&reference.model);
            let outputs = voice.open.model.run(&feeds.tensors)?;
            let distance = named(&outputs, &name).map(|waveform| expected.distance_to(waveform));
            voice
                .distances
                .push(distance.unwrap_or(Spectrogram::WORST_DISTANCE));
        }
        Ok(())
    })?;

    let noise = twin.map_or(0.0, |twin| twin.mean());
    let cpu_distance = on_cpu.distance_beyond(noise);
    let half_distance = in_half.map_or(0.0, |voice| voice.distance_beyond(noise));
    Ok(SpectralDistance {
        output: name,
        distance: cpu_distance.max(half_distance),
        noise,
        samples: on_cpu.distances.len(),
        in_true_half_precision: half_distance > cpu_distance,
    })
}

impl Voice<'_> {
    fn mean(&self) -> f64 {
        self.distances.iter().sum::<f64>() / self.distances.len() as f64
    }

    /// No mean may hide that one sample has no sound at all.
    fn distance_beyond(&self, noise: f64) -> f64 {
        if self.distances.contains(&Spectrogram::WORST_DISTANCE) {
            return Spectrogram::WORST_DISTANCE;
        }
        (self.mean() - noise).max(0.0)
    }
}

fn waveform_among<'a>(outputs: &'a [Tensor], name: Option<&str>) -> Result<&'a Tensor> {
    let Some(name) = name else {
        let reals = outputs.iter().filter(|output| output.is_real());
        let largest = reals.max_by_key(|output| output.element_count());
        return largest.context(
            "`max_spectral_distance` needs a waveform, and the model has no output of real numbers",
        );
    };
    named(outputs, name).with_context(|| format!("`outputs` names `{name}`, which is no output"))
}
