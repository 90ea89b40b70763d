//! Measures a result against its fp32 model, as a step's `verify` asks.

use anyhow::Result;

use super::limits::check_limits;
use super::measurements::{Sharing, measure_json};
use super::pair::ModelPair;
use crate::engine::inputs::SampleSet;
use crate::engine::report::Verdict;
use crate::recipe::Gate;
use crate::runtime::{Latency, Measurement};

/// Limits are no part of a measurement's key, so changing one runs no model.
pub fn judge(pair: ModelPair, gate: &Gate, samples: Option<&SampleSet>) -> Result<Verdict> {
    let session = pair.source.session;
    let source = pair.source.artifact.digest;
    let labelled_output = match gate.labels {
        Some(_) => gate.outputs.first().map(String::as_str),
        None => None,
    };
    let compared_with = match samples {
        Some(samples) => Some((source, samples.digest()?, labelled_output)),
        None => None,
    };
    let mut is_cached = true;
    let key = pair.key(&("gate", compared_with))?;
    let measurement = measure_json(session, key, pair.label, Sharing::WithRemote, || {
        is_cached = false;
        let _activity = session.activity(format!("measuring {}", pair.label));
        let candidate = pair.open_result(session.options.jobs)?;
        let Some(samples) = samples else {
            return Ok(Measurement::default());
        };
        let mut reference = pair.open_source(session.options.jobs)?;
        pair.measure(&mut reference, candidate, samples, labelled_output)
    })?;

    // Remembered too, so that noise cannot fail a build that has passed.
    let mut latency: Option<Latency> = None;
    if let (Some(_), Some(samples)) = (gate.max_latency, samples) {
        let key = pair.key(&("latency", source, samples.first(1).digest()?))?;
        latency = measure_json(session, key, pair.label, Sharing::Local, || {
            is_cached = false;
            let _activity = session.activity(format!("timing {}", pair.label));
            pair.time(samples).map(Some)
        })?;
    }

    let checks = check_limits(gate, &measurement, latency.as_ref())?;
    Ok(Verdict {
        passed: checks.iter().all(|check| check.passed),
        cached: is_cached,
        runtime: session.runtime()?.version,
        measurement,
        checks,
        latency,
    })
}
