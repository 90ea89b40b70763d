//! Measures a result against its fp32 model, and holds it to the recipe's limits.

use std::time::Instant;

use anyhow::{Context, Result, bail};

use super::lab::Staged;
use crate::digest::Digest;
use crate::engine::inputs::content::Content;
use crate::engine::inputs::dataset::Feed;
use crate::engine::report::{Activity, Check, Latency, Verdict};
use crate::recipe::Gate;
use crate::runtime::{Comparison, LoadedModel, Measurement, OutputError, Purpose};
use crate::suggest;

/// Raise this when the same models and data would measure differently.
const METHOD_VERSION: u32 = 1;

/// Limits are no part of the measurement's key, so changing one runs no model.
pub fn judge(
    content: Content,
    result: Digest,
    gate: &Gate,
    feed: Option<Feed>,
    label: &str,
) -> Result<Verdict> {
    let session = content.session;
    let runtime = session.runtime()?;
    let labelled = gate
        .outputs
        .first()
        .map(String::as_str)
        .filter(|_| gate.labels.is_some());
    let against = feed
        .map(|feed| anyhow::Ok((content.source.digest(), feed.digest()?, labelled)))
        .transpose()?;
    let key = Digest::of_json(&("gate", METHOD_VERSION, runtime.digest(), result, against))?;
    let mut is_cached = true;
    let measurement: Measurement = session.remember_json(key, label, || {
        is_cached = false;
        let _activity = Activity::start(session.observer, format!("measuring {label}"));
        let mut candidate = Deployed::new(content, result)?;
        let Some(feed) = feed else {
            return Ok(Measurement::default());
        };
        let mut reference = Deployed::new(content, content.source.digest())
            .context("cannot measure against the fp32 model")?;
        compare(content, &mut reference, &mut candidate, feed, labelled)
    })?;
    let checks = checks(gate, &measurement)?;
    let passed = checks.iter().all(|check| check.passed);
    Ok(Verdict {
        passed,
        cached: is_cached,
        runtime: runtime.version,
        measurement,
        checks,
    })
}

/// A model loaded as users load it.
pub struct Deployed {
    model: LoadedModel,
    _files: Staged,
}

impl Deployed {
    pub fn new(content: Content, graph: Digest) -> Result<Self> {
        let files = Staged::of_result(content, graph)?;
        Ok(Self {
            model: files.open(Purpose::Deploy(content.session.options.jobs))?,
            _files: files,
        })
    }
}

pub fn compare(
    content: Content,
    reference: &mut Deployed,
    candidate: &mut Deployed,
    feed: Feed,
    labelled: Option<&str>,
) -> Result<Measurement> {
    let (mut comparison, inputs) = (Comparison::default(), reference.model.inputs.clone());
    feed.read(content.session, |files| {
        files.for_each(&inputs, |sample| {
            let before = reference
                .model
                .run(&sample)
                .context("the fp32 model fails")?;
            comparison.add(
                &before,
                &candidate.model.run(&sample)?,
                sample.labels.as_ref(),
                labelled,
            )
        })
    })?;
    Ok(comparison.finish())
}

fn checks(gate: &Gate, measurement: &Measurement) -> Result<Vec<Check>> {
    let all = &measurement.outputs;
    let find = |name: &String| {
        let hint = || suggest::hint(name, all.iter().map(|output| output.name.as_str()));
        all.iter()
            .find(|output| output.name == *name)
            .with_context(|| {
                format!(
                    "`outputs` names `{name}`, which is no numeric output; {}",
                    hint()
                )
            })
    };
    let named: Vec<&OutputError> = gate.outputs.iter().map(find).collect::<Result<_>>()?;
    type Figure = fn(&OutputError) -> Option<f64>;
    let limits: [(&str, Option<f64>, Figure, usize); 5] = [
        (
            "min_cosine",
            gate.min_cosine,
            |output| Some(output.cosine),
            usize::MAX,
        ),
        (
            "max_relative_error",
            gate.max_relative_error,
            |output| Some(output.relative_error),
            usize::MAX,
        ),
        (
            "max_abs_diff",
            gate.max_abs_diff,
            |output| Some(output.max_abs_diff),
            usize::MAX,
        ),
        ("max_kl", gate.max_kl, |output| output.kl, 1),
        (
            "min_top1_agreement",
            gate.min_top1_agreement,
            |output| output.top1_agreement,
            1,
        ),
    ];
    let mut checks = Vec::new();
    for (limit, required, figure, by_default) in limits {
        let Some(required) = required else { continue };
        let (outputs, count) = if named.is_empty() {
            (all.iter().collect(), by_default)
        } else {
            (named.clone(), usize::MAX)
        };
        let measured: Vec<(&OutputError, f64)> = outputs
            .into_iter()
            .filter_map(|output| Some((output, figure(output)?)))
            .take(count)
            .collect();
        if measured.is_empty() {
            bail!(
                "`{limit}` applies to no output of the model; it needs a score for each of several classes"
            );
        }
        checks.extend(measured.into_iter().map(|(output, measured)| {
            Check::new(limit, Some(output.name.clone()), measured, required)
        }));
    }
    if let Some(required) = gate.max_accuracy_drop {
        let (before, after) = measurement
            .accuracy_before
            .zip(measurement.accuracy_after)
            .context("the samples have no labels")?;
        // A drop of exactly one in a hundred must not fail a limit of 0.01 by a rounding error.
        checks.push(Check::new(
            "max_accuracy_drop",
            None,
            ((before - after) * 1e12).round() / 1e12,
            required,
        ));
    }
    Ok(checks)
}

pub fn require_passed(verdict: &Verdict) -> Result<()> {
    let describe = |check: &Check| {
        let subject = check
            .output
            .as_ref()
            .map(|output| format!(" of `{output}`"))
            .unwrap_or_default();
        let is_broken = verdict
            .measurement
            .outputs
            .iter()
            .any(|output| output.is_broken && Some(&output.name) == check.output.as_ref());
        let measured = if is_broken {
            "cannot be measured (its shape changed, or it has NaN or infinite values)".to_owned()
        } else {
            format!("is {}", check.measured as f32)
        };
        format!(
            "\n  {}{subject} {measured}, and `{}` requires {}",
            &check.limit[4..],
            check.limit,
            check.required
        )
    };
    let failures: Vec<String> = verdict
        .checks
        .iter()
        .filter(|check| !check.passed)
        .map(describe)
        .collect();
    if failures.is_empty() {
        Ok(())
    } else {
        bail!("it is not published, because{}", failures.concat())
    }
}

/// The median of several runs on the first sample, for the fp32 model and the result in turn.
pub fn latency(content: Content, result: Digest, feed: Feed) -> Result<Latency> {
    const RUNS: usize = 21;
    const PATIENCE_SECONDS: u64 = 3;
    let time = |graph| {
        let Deployed { mut model, _files } = Deployed::new(content, graph)?;
        let mut times = Vec::new();
        Feed {
            limit: 1,
            labels: None,
            ..feed
        }
        .files(content.session)?
        .for_each(&model.inputs.clone(), |sample| {
            model.run(&sample)?;
            let started = Instant::now();
            while times.len() < 3
                || times.len() < RUNS && started.elapsed().as_secs() < PATIENCE_SECONDS
            {
                let start = Instant::now();
                model.run(&sample)?;
                times.push(start.elapsed().as_secs_f64() * 1e3);
            }
            Ok(())
        })?;
        times.sort_by(f64::total_cmp);
        times
            .get(times.len() / 2)
            .copied()
            .context("there is no sample")
    };
    Ok(Latency {
        source_ms: time(content.source.digest())?,
        ms: time(result)?,
    })
}
