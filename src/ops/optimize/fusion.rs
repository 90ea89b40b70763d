//! Puts one operator in the place of the nodes that spell it out, and raises the opset for it.

use std::collections::{BTreeMap, HashSet};

use anyhow::Result;

use super::editor::Editor;
use crate::onnx::{Graph, Node, NodeId, Opset, STANDARD, ValueId};

#[derive(Clone, Copy)]
pub struct FusedOperator {
    pub name: &'static str,
    /// The first that has it.
    pub opset: i64,
}

/// Something that looks like an operator.
pub struct Match {
    pub operator: FusedOperator,
    /// The node by which it was noticed.
    pub anchor: NodeId,
    /// Or else how it differs.
    pub fusion: Result<Fusion, &'static str>,
}

pub struct Fusion {
    pub node: Node,
    pub output: ValueId,
    /// The length of a gain of ones, for a norm that has none.
    pub missing_gain: Option<usize>,
}

pub fn fuse(editor: &mut Editor, matches: Vec<Match>, newest_opset: i64) -> Result<()> {
    let mut obstacles = BTreeMap::new();
    let mut fused = Vec::new();
    let mut needed_opset = 0;
    let unedited = editor.graph.clone();
    for Match {
        operator,
        anchor,
        fusion,
    } in matches
    {
        if !editor.may_change(anchor) {
            continue;
        }
        let fusion = match fusion {
            Ok(fusion) => fusion,
            Err(difference) => {
                editor.near_miss(operator.name, anchor, difference);
                continue;
            }
        };
        let Some(last) = editor.graph[fusion.output].producer else {
            continue;
        };
        if !may_replace(editor, &fusion) {
            continue;
        }
        let obstacle = obstacles
            .entry(operator.opset)
            .or_insert_with(|| obstacle_to(&unedited, operator.opset, newest_opset));
        if let Some(obstacle) = obstacle {
            editor.near_miss(operator.name, anchor, obstacle);
            continue;
        }
        let suffix = format!("_{}", operator.name);
        let node = fusion.node.named_after(&editor.graph[last], &suffix);
        let node = editor.graph.add_node(node, [fusion.output]);
        if let Some(length) = fusion.missing_gain {
            let ones = editor.tensors.store_floats(&[length], &vec![1.0; length])?;
            editor.graph.set_constant_input(node, 1, "_gain", ones);
        }
        fused.push(operator.name);
        needed_opset = needed_opset.max(operator.opset);
    }
    editor.report("fused {}", &fused);
    editor.graph.clear_dead_nodes()?;

    let opset = editor.graph.opset(STANDARD).unwrap_or_default();
    if needed_opset > opset {
        editor.graph.require_opset(Opset::new(needed_opset)?)?;
        editor.note(format!(
            "raised the opset from {opset} to {needed_opset} for that"
        ));
    }
    Ok(())
}

/// Whether every node between a fusion's input and its output may change.
fn may_replace(editor: &Editor, fusion: &Fusion) -> bool {
    let graph = &editor.graph;
    let mut seen: HashSet<ValueId> = fusion.node.inputs.iter().flatten().copied().collect();
    let mut pending = vec![fusion.output];
    while let Some(value) = pending.pop() {
        if graph[value].is_constant() || !seen.insert(value) {
            continue;
        }
        if let Some(node) = graph[value].producer {
            if !editor.may_change(node) {
                return false;
            }
            pending.extend(graph[node].inputs.iter().flatten().copied());
        }
    }
    true
}

/// Why the model cannot have this opset.
fn obstacle_to(graph: &Graph, opset: i64, newest_opset: i64) -> Option<String> {
    if graph.opset(STANDARD) >= Some(opset) {
        return None;
    }
    if opset > newest_opset {
        return Some(format!(
            "it needs opset {opset}, and the step allows {newest_opset}"
        ));
    }
    let moved = Opset::new(opset).and_then(|opset| graph.clone().require_opset(opset));
    moved.err().map(|error| format!("{error:#}"))
}
