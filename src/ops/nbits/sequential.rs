//! `sequential`: quantizes the layers in the order in which they run, each from what those before it really give.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc::{self, Receiver};
use std::thread;

use anyhow::{Context, Result};

use super::block_weight::BlockWeight;
use super::calibrated::{
    CalibratedWeight, CalibratedWeights, InputSeen, WeightKeys, calibrated_or_rounded,
};
use super::copies::{Fp32Values, QuantizedCopy, WatchedProduct, run_fp32_copy, watched_products};
use super::find::{WeightReader, WeightUse};
use super::layers::{InputLayer, RowProbe, weight_bytes};
use super::replace;
use crate::digest::Digest;
use crate::kernels::Simd;
use crate::kernels::drift::DriftMoments;
use crate::kernels::sequential::{LayerKind, SequentialQuantizer};
use crate::onnx::{Graph, TensorProto};
use crate::ops::runner::ModelRunner;
use crate::ops::shared::pass::Pass;
use crate::runtime::joined;
use crate::tensors::tensor_digest;

/// A model that looks up rows in a table of at least so many is taken to read text.
const LEAST_VOCABULARY: usize = 2000;
/// How many layers the fp32 copy may be ahead, besides those that it is running.
const LAYERS_AHEAD: usize = 4;

/// Raise this, and the op's version, whenever the same model and samples would give other bytes.
const METHOD_VERSION: u32 = 1;

/// The weights of all `layers`.
pub fn quantize(
    pass: &Pass,
    runner: &dyn ModelRunner,
    uses: &[WeightUse],
    layers: &[InputLayer],
) -> Result<CalibratedWeights> {
    let keys = weight_keys(pass, runner, uses, layers)?;
    let cached = keys.recall_all(pass);
    if cached.len() == keys.0.len() {
        return Ok(cached);
    }

    let mut probe = RowProbe::new(&pass.graph, layers)?;
    let watched = watched_products(&pass.graph, &mut probe, layers)?;
    let mut copy = QuantizedCopy::new(runner, probe.graph.clone());
    replace::require_opset(&mut copy.graph, uses)?;
    // A table that no layer shares has its codes from the start.
    let forms = uses.iter().map(|weight_use| weight_use.blocks);
    for table in BTreeSet::from_iter(forms.filter(|blocks| !keys.0.contains_key(blocks))) {
        let tensors = table.round_to_nearest(pass)?;
        replace::in_probe(&mut copy.graph, pass.tensors, uses, table, tensors)?;
    }

    let (sender, receiver) = mpsc::sync_channel(LAYERS_AHEAD);
    let weights = thread::scope(|scope| {
        let fp32_copy =
            scope.spawn(|| run_fp32_copy(runner, &probe.graph, layers, &watched, sender));
        let weights = quantize_in_turn(pass, uses, layers, &watched, copy, receiver);
        joined(fp32_copy)?;
        weights
    })?;
    for (blocks, weight) in &weights {
        keys.remember(pass, *blocks, weight)?;
    }
    Ok(weights)
}

/// Ends early if the fp32 copy does.
fn quantize_in_turn(
    pass: &Pass,
    uses: &[WeightUse],
    layers: &[InputLayer],
    watched: &[Vec<WatchedProduct>],
    mut copy: QuantizedCopy,
    fp32_values: Receiver<Fp32Values>,
) -> Result<CalibratedWeights> {
    let usual_kind = if has_vocabulary(&pass.graph) {
        LayerKind::ReadsText
    } else {
        LayerKind::Plain
    };
    let total_bytes = weight_bytes(&pass.graph, layers);
    let mut weights = CalibratedWeights::new();
    for (index, fp32_values) in fp32_values.into_iter().enumerate() {
        let layer = &layers[index];
        let later = watched[index + 1..].concat();
        let drift = copy.measure(pass, layer, &watched[index], &later, &fp32_values)?;
        for blocks in &layer.weights {
            let name = pass.weight_name(blocks.weight.source);
            let kind = if is_looked_up(uses, *blocks) {
                LayerKind::SharesTable
            } else {
                usual_kind
            };
            let weight = quantize_weight(pass, layer, *blocks, &drift, kind);
            let weight = weight.with_context(|| format!("weight `{name}`"))?;
            weights.insert(*blocks, weight);
            let tensors = calibrated_or_rounded(pass, &weights, *blocks)?;
            replace::in_probe(&mut copy.graph, pass.tensors, uses, *blocks, tensors)?;
        }
        (pass.progress)(weight_bytes(&pass.graph, &layers[..=index]), total_bytes);
    }
    Ok(weights)
}

/// Each weight's codes depend on those of all before it, so each key covers them all.
fn weight_keys(
    pass: &Pass,
    runner: &dyn ModelRunner,
    uses: &[WeightUse],
    layers: &[InputLayer],
) -> Result<WeightKeys> {
    let graph = &pass.graph;
    let mut all_uses = Vec::new();
    for weight_use in uses {
        let blocks = weight_use.blocks;
        all_uses.push((
            weight_use.reader.origin().0,
            tensor_digest(blocks.weight.tensor(graph)),
            blocks.block_format(graph),
            blocks.layout as u8,
            weight_use.accuracy_level,
        ));
    }
    let samples_key = runner.question_key(&format!("sequential {METHOD_VERSION}"))?;
    let step_key = Digest::of_json(&(samples_key, all_uses))?;
    let mut keys = BTreeMap::new();
    for (index, blocks) in layers.iter().flat_map(|layer| &layer.weights).enumerate() {
        keys.insert(*blocks, Digest::of_json(&(step_key, index))?);
    }
    Ok(WeightKeys(keys))
}

fn has_vocabulary(graph: &Graph) -> bool {
    graph.node_ids().any(|node| {
        let node = &graph[node];
        if !node.op_type().starts_with("Gather") {
            return false;
        }
        let Some(table) = node.input(0) else {
            return false;
        };
        // A table that an output layer shares may be the transpose of that layer's weight.
        let shape = match graph.weight(table) {
            Some(weight) => weight.shape(graph),
            None => graph
                .constant(table)
                .map(TensorProto::shape)
                .unwrap_or_default(),
        };
        matches!(shape[..], [rows, _] if rows >= LEAST_VOCABULARY)
    })
}

fn is_looked_up(uses: &[WeightUse], blocks: BlockWeight) -> bool {
    let mut readers = uses.iter().filter(|weight_use| weight_use.blocks == blocks);
    readers.any(|weight_use| matches!(weight_use.reader, WeightReader::Lookup(_)))
}

fn quantize_weight(
    pass: &Pass,
    layer: &InputLayer,
    blocks: BlockWeight,
    drift: &DriftMoments,
    kind: LayerKind,
) -> Result<CalibratedWeight> {
    let pool = pass.tensors.pool;
    let Some(quantizer) = pool.install(|| SequentialQuantizer::new(drift, blocks.format, kind))
    else {
        return Ok(CalibratedWeight::UNSEEN);
    };
    let tensors = blocks.quantize_with(pass, |columns, values| {
        quantizer.quantize(Simd::best(), columns, values)
    })?;
    Ok(CalibratedWeight {
        seen: InputSeen::of(layer, drift.moments.rows),
        tensors,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::onnx::DataType;
    use crate::onnx::builder::GraphBuilder;

    #[test]
    fn a_vocabulary_is_found_behind_a_transpose_too() {
        for (dims, table, expected) in [
            ([LEAST_VOCABULARY, 2], "w", true),
            ([2, LEAST_VOCABULARY], "transposed", true),
            ([2, LEAST_VOCABULARY], "w", false),
        ] {
            let mut builder = GraphBuilder::new();
            builder.input("ids", DataType::Int64, "n");
            builder.output("y", DataType::Float, "n,m");
            builder.weight("w", &dims);
            builder.node("Transpose", &["w"], &["transposed"]);
            builder.node("Gather", &[table, "ids"], &["y"]);
            assert_eq!(
                has_vocabulary(&builder.graph()),
                expected,
                "{dims:?} {table}"
            );
        }
    }
}
