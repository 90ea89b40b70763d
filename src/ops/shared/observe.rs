//! Statistics of a model's activations on sample data. They stream, and they are cached apart from any op's options.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result};
use rayon::prelude::*;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::pass::Pass;
use super::stages::Stages;
pub use crate::analysis::Extremes;
use crate::kernels::histogram;
use crate::onnx::{ScopeId, TensorProto, Type, ValueId};

/// All watched values of a sample are in memory at once, so a model is watched in parts of about this size.
const WEIGHT_BYTES_PER_PART: u64 = 512 << 20;

/// Of each float32 activation of the main graph. Values inside subgraphs cannot be watched.
pub fn extremes(pass: &Pass) -> Result<BTreeMap<ValueId, Extremes>> {
    let graph = &pass.graph;
    let is_activation = |value: &ValueId| {
        graph[*value].ty == Type::FLOAT
            && graph[*value].scope == ScopeId::MAIN
            && graph.weight(*value).is_none()
    };
    let is_there = |value: &ValueId| {
        graph
            .producer(*value)
            .is_some_and(|node| node.standard_op() != "Constant")
            || graph[*value].is_input
    };
    let states = graph
        .value_ids()
        .filter(is_activation)
        .filter(is_there)
        .map(|value| (value, Extremes::default()));
    watch(
        pass,
        "extremes 1",
        states.collect(),
        |_, extremes, values| extremes.add(values),
    )
}

/// A second pass, with bins that fit each value's extremes, so that neither order nor count of samples matters.
pub fn histograms(
    pass: &Pass,
    extremes: &BTreeMap<ValueId, Extremes>,
) -> Result<BTreeMap<ValueId, Vec<u64>>> {
    let bounded = extremes
        .iter()
        .filter(|(_, extremes)| !extremes.has_non_finite && extremes.reach() > 0.0);
    let states = bounded
        .map(|(value, _)| (*value, vec![0; histogram::BINS]))
        .collect();
    watch(pass, "histograms 1", states, |value, counts, values| {
        histogram::add(counts, extremes[&value].reach(), values)
    })
}

fn watch<S: Send + Serialize + DeserializeOwned>(
    pass: &Pass,
    question: &str,
    mut states: Vec<(ValueId, S)>,
    update: impl Fn(ValueId, &mut S, &[f32]) + Sync,
) -> Result<BTreeMap<ValueId, S>> {
    let (graph, runner) = (
        &pass.graph,
        pass.runner.context("the step has no `calibration`")?,
    );
    let weight_bytes: u64 = graph
        .value_ids()
        .filter_map(|value| graph.constant(value))
        .map(TensorProto::byte_length)
        .sum();
    let group_size = states
        .len()
        .div_ceil(weight_bytes.div_ceil(WEIGHT_BYTES_PER_PART).max(1) as usize)
        .max(1);
    let answers = runner.remember(&[question.to_owned()], &mut |_| {
        let (mut stages, values) = (
            Stages::new(graph, runner),
            Vec::from_iter(states.iter().map(|(value, _)| *value)),
        );
        for (index, group) in states.chunks_mut(group_size).enumerate() {
            let (wanted, later) = values[index * group_size..].split_at(group.len());
            stages.run(wanted, later, |outputs| {
                let watched = group.par_iter_mut().zip(outputs);
                pass.tensors.pool.install(|| {
                    watched
                        .for_each(|((value, state), output)| update(*value, state, output.floats()))
                });
            })?;
        }
        let named: BTreeMap<&str, &S> = states
            .iter()
            .map(|(value, state)| (graph[*value].name.as_str(), state))
            .collect();
        Ok(vec![serde_json::to_vec(&named)?])
    })?;
    let mut named: BTreeMap<String, S> = serde_json::from_slice(&answers[0])?;
    Ok(states
        .into_iter()
        .filter_map(|(value, _)| Some((value, named.remove(&graph[value].name)?)))
        .collect())
}
