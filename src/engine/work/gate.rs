//! Measures a result against its fp32 model, as a step's `verify` asks.

use anyhow::{Result, ensure};

use super::limits::check_limits;
use super::measurements::{Sharing, measure_json};
use super::pair::ModelPair;
use super::sound::measure_sound;
use super::transcripts::{PartGraphs, Transcriber};
use crate::engine::inputs::SampleSet;
use crate::onnx::Interface;
use crate::recipe::Gate;
use crate::reports::Verdict;
use crate::runtime::Measurement;
use crate::suggest;

/// Limits are no part of a measurement's key, so changing one runs no model. `other_parts` are the results that
/// transcribe together with this one.
pub fn judge(
    pair: ModelPair,
    gate: &Gate,
    samples: Option<&SampleSet>,
    other_parts: &PartGraphs,
) -> Result<Verdict> {
    let session = pair.source.session;
    let mut verdict = Verdict {
        runtime: Some(session.runtime()?.version),
        ..Verdict::default()
    };
    verdict.measurement = if gate.compares_outputs() {
        measure_outputs(pair, gate, samples, &mut verdict.cached)?
    } else {
        compare_interfaces(pair, gate)?
    };
    if let Some(samples) = samples {
        measure_task(pair, gate, samples, other_parts, &mut verdict)?;
    }

    // Remembered too, so that noise cannot fail a build that has passed.
    if let (Some(_), Some(samples)) = (gate.max_latency, samples) {
        let key = pair.key(&(
            "latency",
            pair.source.artifact.digest,
            samples.first(1).digest()?,
        ))?;
        verdict.latency = measure_json(session, key, pair.label, Sharing::Local, || {
            verdict.cached = false;
            let _activity = session.activity(format!("timing {}", pair.label));
            pair.time(samples).map(Some)
        })?;
    }

    verdict.checks = check_limits(gate, &verdict)?;
    verdict.passed = verdict.checks.iter().all(|check| check.passed);
    Ok(verdict)
}

fn measure_outputs(
    pair: ModelPair,
    gate: &Gate,
    samples: Option<&SampleSet>,
    is_cached: &mut bool,
) -> Result<Measurement> {
    let session = pair.source.session;
    let labelled_output = match gate.labels {
        Some(_) => gate.outputs.first().map(String::as_str),
        None => None,
    };
    let compared_with = match samples {
        Some(samples) => Some((
            pair.source.artifact.digest,
            samples.digest()?,
            labelled_output,
        )),
        None => None,
    };
    let key = pair.key(&("gate", compared_with))?;
    measure_json(session, key, pair.label, Sharing::WithRemote, || {
        *is_cached = false;
        let _activity = session.activity(format!("measuring {}", pair.label));
        let candidate = pair.open_result(session.options.jobs)?;
        let Some(samples) = samples else {
            return Ok(Measurement::default());
        };
        let mut reference = pair.open_source(session.options.jobs)?;
        pair.measure(&mut reference, candidate, samples, labelled_output)
    })
}

/// Finds only which outputs are missing.
fn compare_interfaces(pair: ModelPair, gate: &Gate) -> Result<Measurement> {
    let store = &pair.source.session.store;
    let before = Interface::of(&store.read(pair.source.artifact.digest)?)?.outputs;
    let after = Interface::of(&store.read(pair.result)?)?.outputs;
    for name in &gate.outputs {
        let known = before.iter().map(|port| port.name.as_str());
        ensure!(
            known.clone().any(|known| known == name),
            "`outputs` names `{name}`, which is no output; {}",
            suggest::hint(name, known)
        );
    }
    let names = before.into_iter().map(|port| port.name);
    Ok(Measurement {
        missing_outputs: names
            .filter(|name| after.iter().all(|port| port.name != *name))
            .collect(),
        ..Measurement::default()
    })
}

pub(super) fn measure_task(
    pair: ModelPair,
    gate: &Gate,
    samples: &SampleSet,
    other_parts: &PartGraphs,
    verdict: &mut Verdict,
) -> Result<()> {
    let session = pair.source.session;
    let mut sample_count = 0;
    if gate.max_wer.is_some() {
        let mut transcriber = Transcriber::new(pair, samples)?;
        let errors = transcriber.word_errors(other_parts)?;
        verdict.cached &= !transcriber.has_run_models;
        sample_count = errors.samples;
        verdict.word_errors = Some(errors);
    }
    if gate.max_spectral_distance.is_some() {
        let mut outputs = Vec::from_iter(gate.outputs.iter().map(|name| Some(name.as_str())));
        if outputs.is_empty() {
            outputs.push(None);
        }
        for output in outputs {
            let key = pair.key(&(
                "sound",
                pair.source.artifact.digest,
                samples.digest()?,
                output,
            ))?;
            let sound = measure_json(session, key, pair.label, Sharing::WithRemote, || {
                verdict.cached = false;
                let _activity = session.activity(format!("measuring {}", pair.label));
                measure_sound(pair, samples, output)
            })?;
            sample_count = sound.samples;
            let worst = &mut verdict.spectral_distance;
            if worst
                .as_ref()
                .is_none_or(|worst| sound.distance > worst.distance)
            {
                *worst = Some(sound);
            }
        }
    }
    if !gate.compares_outputs() {
        verdict.measurement.samples = sample_count;
    }
    Ok(())
}
