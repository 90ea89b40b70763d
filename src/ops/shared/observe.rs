//! Statistics of a model's values. Those of activations stream from runs on sample data, and are
//! cached apart from any op's options.

use std::borrow::Cow;
use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::layers::Layout;
use super::pass::Pass;
use super::stages::Stages;
use crate::kernels::channels::ChannelSummary;
use crate::kernels::extremes::Extremes;
use crate::kernels::histogram;
use crate::kernels::range::Magnitude;
use crate::onnx::{Graph, Owners, ScopeId, TensorProto, Type, ValueId, Visibility};
use crate::ops::runner::{ModelRunner, SampleRuns, required_runner};
use crate::runtime::{Summary, Tensor};

/// All watched values of a sample are in memory at once, so a model is watched in parts of about this size.
const WEIGHT_BYTES_PER_PART: u64 = 512 << 20;

/// What has been seen of one activation so far.
struct Watched<Statistic> {
    value: ValueId,
    statistic: Statistic,
}

/// The magnitude of each float32 constant.
pub fn constant_magnitudes(pass: &Pass) -> Result<BTreeMap<ValueId, Magnitude>> {
    let graph = &pass.graph;
    let constants = graph
        .value_ids()
        .filter(|value| graph[*value].ty == Type::FLOAT && graph.constant(*value).is_some());
    pass.convert_each(constants, |value| *value, |value| pass.magnitude(*value))
}

/// The extremes of each float32 activation, also inside If, Loop and Scan.
pub fn extremes(pass: &Pass) -> Result<BTreeMap<ValueId, Extremes>> {
    let graph = &pass.graph;
    let owners = Owners::of(graph);
    let mut watched = Vec::new();
    for value in graph.value_ids() {
        if is_activation(graph, value)
            && owners.visibility(graph, graph[value].scope) != Visibility::Hidden
        {
            let statistic = Extremes::default();
            watched.push(Watched { value, statistic });
        }
    }
    let update = |extremes: &mut Extremes, ends: &Tensor| extremes.add(ends.floats());
    watch(pass, "extremes 1", watched, |_| Summary::Extremes, update)
}

/// A second run, with bins that fit each value's extremes, so that neither order nor count of samples matters.
pub fn histograms(
    pass: &Pass,
    extremes: &BTreeMap<ValueId, Extremes>,
) -> Result<BTreeMap<ValueId, Vec<u64>>> {
    let graph = &pass.graph;
    let owners = Owners::of(graph);
    let mut watched = Vec::new();
    for (&value, seen) in extremes {
        let is_whole = owners.visibility(graph, graph[value].scope) == Visibility::Whole;
        if is_whole && !seen.has_non_finite && seen.reach() > 0.0 {
            let statistic = vec![0; histogram::BINS];
            watched.push(Watched { value, statistic });
        }
    }
    let summary_of = |value: ValueId| Summary::Histogram {
        reach: extremes[&value].reach(),
    };
    watch(
        pass,
        "histograms 1",
        watched,
        summary_of,
        |totals, counts| {
            for (total, count) in totals.iter_mut().zip(counts.elements::<u64>()) {
                *total += count;
            }
        },
    )
}

/// Each channel of each of `values`, which must follow from the graph alone. A value that no sample reaches has none.
pub fn channels(
    pass: &Pass,
    values: &BTreeMap<ValueId, Layout>,
) -> Result<BTreeMap<ValueId, Vec<ChannelSummary>>> {
    let graph = &pass.graph;
    let owners = Owners::of(graph);
    let mut watched = Vec::new();
    for &value in values.keys() {
        let is_whole = owners.visibility(graph, graph[value].scope) == Visibility::Whole;
        if is_whole && is_activation(graph, value) {
            let statistic = Vec::new();
            watched.push(Watched { value, statistic });
        }
    }
    let summary_of = |value: ValueId| Summary::Channels {
        are_first: values[&value] != Layout::ChannelsLast,
    };
    let update = |channels: &mut Vec<ChannelSummary>, numbers: &Tensor| {
        let (seen, _) = numbers.elements::<f64>().as_chunks();
        channels.resize(channels.len().max(seen.len()), ChannelSummary::default());
        for (channel, numbers) in channels.iter_mut().zip(seen) {
            channel.merge(ChannelSummary::from_numbers(*numbers));
        }
    };
    watch(pass, "channels 1", watched, summary_of, update)
}

fn is_activation(graph: &Graph, value: ValueId) -> bool {
    let is_computed = graph
        .producer(value)
        .is_some_and(|node| node.standard_op() != "Constant");
    (is_computed || graph[value].is_input)
        && graph[value].ty == Type::FLOAT
        && graph.weight(value).is_none()
}

/// The statistics from the cache, or else from a run. `update` adds one sample's summary to one statistic.
fn watch<Statistic: Serialize + DeserializeOwned>(
    pass: &Pass,
    question: &str,
    mut watched: Vec<Watched<Statistic>>,
    summary_of: impl Fn(ValueId) -> Summary,
    update: impl Fn(&mut Statistic, &Tensor),
) -> Result<BTreeMap<ValueId, Statistic>> {
    let graph = &pass.graph;
    let runner = required_runner(pass.runner)?;
    let mut question = pass.question_about_all_values(question);
    if watched
        .iter()
        .any(|entry| graph[entry.value].scope != ScopeId::MAIN)
    {
        question.push_str(", with subgraphs");
    }
    let answers = runner.remember(&[question], &mut |_| {
        run_in_parts(pass, runner, &mut watched, &summary_of, &update)?;
        let by_name: BTreeMap<String, &Statistic> = watched
            .iter()
            .map(|entry| (cached_name(graph, entry.value), &entry.statistic))
            .collect();
        Ok(vec![serde_json::to_vec(&by_name)?])
    })?;

    let mut by_name: BTreeMap<String, Statistic> = serde_json::from_slice(&answers[0])?;
    let mut statistics = BTreeMap::new();
    for Watched { value, .. } in watched {
        if let Some(statistic) = by_name.remove(&cached_name(graph, value)) {
            statistics.insert(value, statistic);
        }
    }
    Ok(statistics)
}

/// A value's number depends on how qbuild reads the graph, so the cache knows it by name. Subgraphs may share names.
fn cached_name(graph: &Graph, value: ValueId) -> String {
    let name = &graph[value].name;
    match graph[value].scope {
        ScopeId::MAIN => name.clone(),
        scope => format!("{name} in scope {}", scope.0),
    }
}

fn run_in_parts<Statistic>(
    pass: &Pass,
    runner: &dyn ModelRunner,
    watched: &mut [Watched<Statistic>],
    summary_of: &impl Fn(ValueId) -> Summary,
    update: &impl Fn(&mut Statistic, &Tensor),
) -> Result<()> {
    let owners = Owners::of(&pass.graph);
    let mut probe = Cow::Borrowed(&pass.graph);
    let mut values = Vec::with_capacity(watched.len());
    let mut originals = BTreeMap::new();
    for entry in watched.iter() {
        let visible = match pass.graph[entry.value].scope {
            ScopeId::MAIN => entry.value,
            scope => probe.to_mut().bring_out(&owners, scope, entry.value),
        };
        values.push(visible);
        originals.insert(visible, entry.value);
    }

    let values_per_part = values.len().div_ceil(part_count(&probe)).max(1);
    let mut stages = Stages::new(runner, SampleRuns::ALL);
    let mut remaining = &values[..];
    for part in watched.chunks_mut(values_per_part) {
        let (wanted, later) = remaining.split_at(part.len());
        let summary_of = |visible: ValueId| summary_of(originals[&visible]);
        stages.run(&probe, wanted, later, summary_of, |_, summaries| {
            for (entry, summary) in part.iter_mut().zip(summaries) {
                update(&mut entry.statistic, summary);
            }
            Ok(())
        })?;
        remaining = later;
    }
    Ok(())
}

fn part_count(graph: &Graph) -> usize {
    let constants = graph.value_ids().filter_map(|value| graph.constant(value));
    let weight_bytes: u64 = constants.map(TensorProto::byte_length).sum();
    weight_bytes.div_ceil(WEIGHT_BYTES_PER_PART).max(1) as usize
}
