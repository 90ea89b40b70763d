//! The models and options that `fp16` refuses.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};

use crate::analysis::roles::reads_as_weight;
use crate::kernels::range::Magnitude;
use crate::onnx::{Flow, Graph, STANDARD, Signature, TensorProto, ValueId};
use crate::ops::shared::pass::require_finite;
use crate::suggest;

pub fn check_opset(graph: &Graph) -> Result<()> {
    let opset = graph.opset(STANDARD).unwrap_or(i64::MAX);
    ensure!(
        opset >= 6,
        "the model has opset {opset}, whose Cast no runtime runs; export it with opset 7 or newer"
    );
    Ok(())
}

pub fn check_keep_ops(graph: &Graph, keep_ops: &BTreeSet<String>) -> Result<()> {
    if keep_ops.is_empty() {
        return Ok(());
    }
    let mut known: BTreeSet<&str> = Signature::operators().collect();
    known.extend(graph.node_ids().map(|node| graph[node].op_type()));
    let Some(op) = keep_ops.iter().find(|op| !known.contains(op.as_str())) else {
        return Ok(());
    };
    let hint = match suggest::nearest(op, known) {
        Some(name) => format!("; did you mean `{name}`?"),
        None => String::new(),
    };
    bail!("`keep_ops` names `{op}`, which is no operator{hint}")
}

/// Refuses a broken export, unless the recipe keeps all readers of the broken constant in float32.
/// `vetoes` has an entry for each unit.
pub fn check_constants(
    graph: &Graph,
    flow: &Flow,
    vetoes: &[Option<&str>],
    magnitudes: &BTreeMap<ValueId, Magnitude>,
) -> Result<()> {
    for (&constant, magnitude) in magnitudes {
        if !magnitude.has_non_finite {
            continue;
        }
        // Infinities make masks, and a single NaN is a fill value. Neither belongs in a weight.
        let is_list = graph.constant(constant).map(TensorProto::element_count) > Some(1);
        let is_initializer = graph[constant].producer.is_none();
        let has_stray_nan = magnitude.has_nan && is_list && is_initializer;
        for &reader in flow.readers(constant) {
            if vetoes[reader].is_some() {
                continue;
            }
            let is_broken = has_stray_nan || reads_as_weight(graph, &flow.units[reader], constant);
            require_finite(!is_broken)
                .with_context(|| format!("weight `{}`", graph[constant].name))?;
        }
    }
    Ok(())
}
