//! Measures what each weight is multiplied by, a group of layers at a time, and packs it with that knowledge.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use rayon::prelude::*;

use super::pack;
use super::sites::{Job, Site};
use crate::kernels::gptq::CalibratedQuantizer;
use crate::kernels::moments::Moments;
use crate::onnx::{Graph, TensorProto, ValueId, Weight};
use crate::ops::shared::pass::Pass;
use crate::ops::shared::products::Input;
use crate::ops::shared::stages::Stages;
use crate::runtime::OutputTensor;

/// The weights and moments of one group.
const GROUP_BYTES: u64 = 256 << 20;

/// Weights that multiply the same rows, and so share their moments.
struct Layer {
    /// Values of the probe that hold those rows.
    taps: Vec<ValueId>,
    width: usize,
    question: String,
    jobs: BTreeSet<Job>,
}

/// Adds to `packed` the weights that the samples reach, and returns warnings.
pub fn pack(
    pass: &Pass,
    sites: &[&Site],
    with_feedback: bool,
    packed: &mut BTreeMap<Job, Vec<TensorProto>>,
) -> Result<Vec<String>> {
    let runner = pass.runner.context("the step has no `calibration`")?;
    let (probe, layers) = layers(&pass.graph, sites, with_feedback)?;
    let weight_bytes = |layer: &Layer| {
        layer
            .jobs
            .iter()
            .map(|job| job.weight.tensor(&probe).byte_length())
            .sum::<u64>()
    };
    let (mut stages, total, mut done) = (
        Stages::new(&probe, runner),
        layers.iter().map(weight_bytes).sum(),
        0,
    );
    let (mut rest, mut unseen, mut starved) = (&layers[..], Vec::new(), Vec::new());
    while !rest.is_empty() {
        let sizes = rest.iter().scan(0, |bytes, layer| {
            *bytes += weight_bytes(layer) + 4 * Moments::count(layer.width, with_feedback) as u64;
            Some(*bytes)
        });
        let group;
        (group, rest) = rest.split_at(
            sizes
                .take_while(|bytes| *bytes <= GROUP_BYTES)
                .count()
                .max(1),
        );
        let questions: Vec<String> = group.iter().map(|layer| layer.question.clone()).collect();
        let answers = runner.remember(&questions, &mut |missing| {
            let missing: Vec<&Layer> = missing.iter().map(|index| &group[*index]).collect();
            measure(pass, &mut stages, &missing, rest, with_feedback)
        })?;

        let convert = |(layer, answer): (&Layer, Vec<u8>)| {
            let moments = Moments::from_bytes(layer.width, with_feedback, &answer)
                .context("bad cached moments")?;
            let (rows, guide) = (moments.rows, CalibratedQuantizer::new(&moments));
            drop((answer, moments));
            let convert = |job: &Job| {
                let name = || format!("weight `{}`", probe[job.weight.source].name);
                Ok((
                    *job,
                    pack::pack(pass, *job, guide.as_ref()).with_context(name)?,
                ))
            };
            Ok((
                guide.as_ref().map(|_| rows),
                layer
                    .jobs
                    .par_iter()
                    .map(convert)
                    .collect::<Result<Vec<_>>>()?,
            ))
        };
        let results: Vec<_> = pass.tensors.pool.install(|| {
            group
                .par_iter()
                .zip(answers)
                .map(convert)
                .collect::<Result<_>>()
        })?;
        for (layer, (rows, tensors)) in group.iter().zip(results) {
            let names = layer
                .jobs
                .iter()
                .map(|job| probe[job.weight.source].name.as_str());
            match rows {
                None => unseen.extend(names),
                Some(rows) if with_feedback && rows < layer.width as u64 => starved.extend(names),
                Some(_) => {}
            }
            packed.extend(tensors);
            done += weight_bytes(layer);
        }
        (pass.progress)(done, total);
    }
    let warning = |names: Vec<&str>, trouble: &str| {
        let others = if names.len() > 1 {
            format!(" and {} more", names.len() - 1)
        } else {
            String::new()
        };
        Some(format!("for `{}`{others}, {trouble}", names.first()?))
    };
    let warnings = [
        warning(
            unseen,
            "calibration saw no finite input but zeros, or cannot look into a loop; codes are rounded to nearest",
        ),
        warning(
            starved,
            "calibration saw fewer rows than there are input channels; more samples would do better",
        ),
    ];
    Ok(warnings.into_iter().flatten().collect())
}

/// A graph that computes each layer's rows, and the layers in the order in which it does.
fn layers(graph: &Graph, sites: &[&Site], with_feedback: bool) -> Result<(Graph, Vec<Layer>)> {
    let mut probe = graph.clone();
    let mut taps: BTreeMap<&Input, Option<ValueId>> = BTreeMap::new();
    let mut weights: BTreeMap<Weight, (BTreeSet<&Input>, BTreeSet<Job>)> = BTreeMap::new();
    for (site, product) in sites
        .iter()
        .filter_map(|site| Some((site, site.product.as_ref()?)))
    {
        if !taps.contains_key(&product.input) {
            let rows = product.rows(&mut probe);
            taps.insert(&product.input, probe.expose(product.input.scope, rows)?);
        }
        let (inputs, jobs) = weights.entry(product.weight).or_default();
        inputs.insert(&product.input);
        jobs.insert(site.job);
    }
    // Steps share cached moments, so the last bits must not depend on which Gemms a step has split.
    for gemm in graph
        .node_ids()
        .filter(|node| graph[*node].standard_op() == "Gemm")
    {
        graph[gemm]
            .output(0)
            .into_iter()
            .for_each(|output| probe[output].producer = Some(gemm));
    }

    let mut layers: BTreeMap<BTreeSet<&Input>, Layer> = BTreeMap::new();
    for (weight, (inputs, jobs)) in weights {
        let names: Vec<(&Input, &str)> = inputs
            .iter()
            .map(|input| (*input, &*graph[input.activation].name))
            .collect();
        let question = format!("moments 1 {with_feedback} {names:?}");
        let (taps, shape) = (
            inputs.iter().filter_map(|input| taps[input]).collect(),
            weight.shape(graph),
        );
        let layer = Layer {
            taps,
            width: shape[shape.len() - 2],
            question,
            jobs: BTreeSet::new(),
        };
        layers.entry(inputs).or_insert(layer).jobs.extend(jobs);
    }
    Ok((probe, layers.into_values().collect()))
}

fn measure(
    pass: &Pass,
    stages: &mut Stages,
    layers: &[&Layer],
    later: &[Layer],
    with_feedback: bool,
) -> Result<Vec<Vec<u8>>> {
    let mut moments: Vec<Moments> = layers
        .iter()
        .map(|layer| Moments::new(layer.width, with_feedback))
        .collect();
    let wanted: Vec<ValueId> = layers
        .iter()
        .flat_map(|layer| layer.taps.iter().copied())
        .collect();
    let later: Vec<ValueId> = later
        .iter()
        .flat_map(|layer| layer.taps.iter().copied())
        .collect();
    stages.run(&wanted, &later, |mut outputs| {
        let shares: Vec<_> = layers
            .iter()
            .filter_map(|layer| outputs.split_off(..layer.taps.len()))
            .collect();
        let add = |(moments, share): (&mut Moments, &[&OutputTensor])| {
            share.iter().for_each(|rows| moments.add(rows.floats()))
        };
        pass.tensors
            .pool
            .install(|| moments.par_iter_mut().zip(shares).for_each(add));
    })?;
    Ok(moments.into_iter().map(Moments::into_bytes).collect())
}
