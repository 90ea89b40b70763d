//! Sets a search up, and turns its winner into the step's result, with an account of all that was tried.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};

use super::chain::{Chain, ChainBuilder};
use super::layers::LayerCensus;
use super::options::Preference;
use super::plan::{PlainOp, Plan};
use super::routes::Routes;
use super::search::Search;
use super::trials::{Trial, TrialId, Trials};
use crate::onnx::Interface;
use crate::ops::judge::{Judge, MIN_SAMPLES_TO_SPLIT, SampleFacts};
use crate::ops::op::{Converted, share_if_hardly_smaller};
use crate::ops::remarks::{PlainStep, Remarks, TrialReport};
use crate::ops::runner::{SampleShare, required_runner};
use crate::ops::shared::pass::LARGE_ELEMENTS;
use crate::targets::{Platform, UsedForms};

/// With fewer, half of them say little about other inputs.
const ENOUGH_SAMPLES: usize = 16;
/// Below this share of the weights, as in a transformer's first layer, convolutions take little of the time.
const LEAST_SHARE_OF_KERNELS: f64 = 0.03;
/// A network's small first layers often suffer most from rounding, so this share of the weights is spared untried.
const SPARED_SHARE: f64 = 0.015;
/// Calibrating on more samples moves the figures this much either way.
const REFIT_NOISE: f64 = 1.15;

pub fn without_samples(builder: &ChainBuilder) -> Result<Converted> {
    ensure!(
        builder.target.platform != Platform::Qnn,
        "`qnn` computes only with ranges that were measured; give the step `calibration`"
    );
    let mut chain = from_the_graph(builder)?;
    chain.notes.push(
        "without `calibration` it ran no model, and only stores the weights in 8 bits; \
         with samples it can look for a quicker file, or for one that meets a gate"
            .to_owned(),
    );
    Ok(result(chain, Vec::new(), Vec::new()))
}

/// The safe choice, which takes no run of the model.
fn from_the_graph(builder: &ChainBuilder) -> Result<Chain> {
    let routes = Routes {
        target: builder.target,
        can_calibrate: false,
        has_convolutions: false,
        min_elements: spared_size(&LayerCensus::of(builder.model)?),
        shapes: BTreeMap::new(),
    };
    builder.build(&routes.safest(), SampleShare::All)
}

pub fn by_measuring(
    builder: &ChainBuilder,
    judge: &dyn Judge,
    preference: Preference,
) -> Result<Converted> {
    let is_qnn = builder.target.platform == Platform::Qnn;
    if let Some(output) = judge.opaque_output() {
        let cause =
            format!("it cannot compare the output `{output}`, which holds no plain numbers");
        ensure!(!is_qnn, "{cause}; write an `int8-static` step");
        let warning = format!("{cause}, so it only stores the weights in 8 bits, untested");
        return Ok(result(from_the_graph(builder)?, Vec::new(), vec![warning]));
    }
    let samples = judge.samples();
    let runner = required_runner(builder.context.runner)?;
    let for_products = builder.optimized(&Plan::of([Routes::optimize_for_products()]))?;
    let census = LayerCensus::of(&for_products.model)?;
    let mut search = Search {
        trials: Trials {
            builder,
            judge,
            given_forms: UsedForms::of(builder.model)?,
            all: Vec::new(),
        },
        routes: Routes {
            target: builder.target,
            can_calibrate: samples.count >= MIN_SAMPLES_TO_SPLIT,
            has_convolutions: census.share_of_kernels() >= LEAST_SHARE_OF_KERNELS,
            min_elements: match preference {
                Preference::Speed => spared_size(&census),
                Preference::Size => None,
            },
            shapes: shapes_to_fix(builder, samples)?,
        },
        source_bytes: runner.published_bytes(builder.model)?,
    };
    let mut warnings = Vec::from_iter(few_samples_warning(samples.count));
    let mut winner = search.run(preference)?;
    let mut refitted = refit(&mut search.trials, winner)?;
    let most_expected = REFIT_NOISE * search.trials[winner].share_of_limit().max(search.slack());
    if search.trials[refitted].share_of_limit() > most_expected {
        warnings.push(
            "its best candidate was far worse once calibrated on all samples; look for one that is unlike the rest"
                .to_owned(),
        );
        if !is_qnn {
            winner = search.in_float(preference)?;
            refitted = winner;
        }
    }
    let Search {
        trials,
        routes,
        source_bytes,
    } = search;

    let chosen = &trials[refitted];
    let mut chain = match (&chosen.error, &chosen.chain) {
        (Ok(error), Some(_)) if error.measured == f64::MAX => bail!(
            "it found nothing whose outputs can be compared with the fp32 model's; see whether that gives NaN for a sample"
        ),
        (Ok(_), Some(chain)) => chain.clone(),
        (Err(refusal), _) => bail!("it found nothing that runs: {refusal}"),
        (Ok(_), None) => bail!("it found nothing that runs"),
    };
    let is_static = |step: &PlainStep| step.op == PlainOp::Static.name();
    ensure!(
        !is_qnn || census.count == 0 || chain.steps.iter().any(is_static),
        "it found no layer to quantize for `qnn`; start from a model in fp32"
    );
    warnings.extend(shortfall_warning(&trials, winner, refitted));
    if let Some(share) = share_if_hardly_smaller(chosen.bytes, source_bytes) {
        warnings.push(format!(
            "it has {:.0}% of the size that it started from, since nothing smaller was good enough or could be made",
            100.0 * share
        ));
    }
    for (input, shape) in routes.shapes {
        chain.notes.push(format!(
            "the input `{input}` now has the shape of the samples, {shape:?}"
        ));
    }
    let reports = trials.ids().map(|id| report(&trials[id], id == refitted));
    Ok(result(chain, reports.collect(), warnings))
}

/// The refit has seen the samples that were set aside, so its figure can only speak against it.
fn shortfall_warning(trials: &Trials, winner: TrialId, refitted: TrialId) -> Option<String> {
    let short = if trials[refitted].share_of_limit() > REFIT_NOISE {
        &trials[refitted]
    } else if trials[winner].is_good() {
        return None;
    } else {
        &trials[winner]
    };
    let error = short.error.as_ref().ok()?;
    let cure = if trials.judge.follows_gate() {
        "more samples may help"
    } else {
        "judge it by its task, or state what will do in `verify`"
    };
    Some(format!(
        "the best that it found for {} has `{}` {:.3} on the samples, where it aimed for {}; {cure}",
        trials.builder.target, error.figure, error.measured, error.limit
    ))
}

/// `None` if `int8-weights` spares those by default.
fn spared_size(census: &LayerCensus) -> Option<usize> {
    let size = census.size_of_smallest(SPARED_SHARE) + 1;
    (size > LARGE_ELEMENTS).then_some(size)
}

/// Makes the winner again with all samples, as the printed steps will.
fn refit(trials: &mut Trials, winner: TrialId) -> Result<TrialId> {
    let count_before = trials.all.len();
    let refitted = trials.attempt_on(&trials[winner].plan.clone(), SampleShare::All)?;
    if refitted.0 >= count_before {
        trials.all[refitted.0].description += ", on all samples";
        if trials[winner].time.is_some() {
            trials.time(refitted)?;
        }
    }
    Ok(refitted)
}

/// QNN takes only fixed shapes, so free dimensions get the sizes that the samples have.
fn shapes_to_fix(
    builder: &ChainBuilder,
    samples: &SampleFacts,
) -> Result<BTreeMap<String, Vec<usize>>> {
    let mut shapes = BTreeMap::new();
    if builder.target.platform != Platform::Qnn {
        return Ok(shapes);
    }
    for input in Interface::of(builder.model)?.inputs {
        if input.has_fixed_shape() {
            continue;
        }
        let Some(shape) = samples.shapes.get(&input.name) else {
            bail!(
                "`qnn` needs a fixed shape for the input `{}`, and the samples have several; pad them to one",
                input.name
            );
        };
        shapes.insert(input.name, shape.clone());
    }
    Ok(shapes)
}

fn few_samples_warning(count: usize) -> Option<String> {
    let consequence = match count {
        ..MIN_SAMPLES_TO_SPLIT => "too few to set any aside, so its choice was hardly tested",
        MIN_SAMPLES_TO_SPLIT..ENOUGH_SAMPLES => "so its choice is uncertain",
        _ => return None,
    };
    let noun = if count == 1 { "sample" } else { "samples" };
    Some(format!(
        "it has only {count} calibration {noun}, {consequence}; give it {ENOUGH_SAMPLES} or more"
    ))
}

fn report(trial: &Trial, is_chosen: bool) -> TrialReport {
    TrialReport {
        candidate: trial.description.clone(),
        bytes: trial.chain.is_some().then_some(trial.bytes),
        time: trial.time,
        error: trial.error.clone().ok(),
        verdict: match &trial.error {
            Err(refusal) => format!("refused: {refusal}"),
            Ok(_) if is_chosen => "chosen".to_owned(),
            Ok(_) if trial.is_good() => "good enough".to_owned(),
            Ok(_) => "too far from fp32".to_owned(),
        },
    }
}

fn result(mut chain: Chain, trials: Vec<TrialReport>, warnings: Vec<String>) -> Converted {
    if chain.steps.is_empty() {
        chain.steps.push(PlainStep {
            op: "copy".to_owned(),
            ..PlainStep::default()
        });
    }
    let mut coverage = chain.coverage.unwrap_or_default();
    coverage.warnings.extend(warnings);
    Converted {
        model: chain.model,
        coverage: Some(coverage),
        remarks: Remarks {
            notes: chain.notes,
            trials,
            plain_steps: chain.steps,
        },
    }
}
