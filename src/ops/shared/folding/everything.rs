//! Folds every float expression that does not make the file larger, whether or not it is a weight.

use std::collections::HashSet;

use anyhow::Result;

use super::apply::evaluate;
use super::plan::{FoldGroup, FoldPlan};
use crate::onnx::{Graph, Slot, ValueId};
use crate::tensors::{Evaluator, TermOperation, UnaryOperation};

/// A fold may add this much, since the nodes that it replaces take room too.
const FREE_BYTES: u64 = 4096;

/// `may_change` has an entry for each node.
pub fn fold_constants(graph: &mut Graph, tensors: Evaluator, may_change: &[bool]) -> Result<()> {
    let plan = FoldPlan::of_all_expressions(graph);
    let is_kept = plan.ways.passing(|value| {
        graph[value]
            .producer
            .is_some_and(|node| !may_change[node.0])
    });
    let mut chosen = Vec::from_iter(0..plan.groups.len());
    chosen.retain(|index| {
        let group = &plan.groups[*index];
        is_allowed(graph, group, may_change, &is_kept) && !is_trained_quantization(group)
    });

    let is_live = live_after(graph, &plan, &chosen)?;
    chosen.retain(|index| {
        let group = &plan.groups[*index];
        let freed = group.stored.iter().filter(|stored| !is_live[stored.0]);
        let freed: u64 = freed.map(|stored| graph.constant_bytes(*stored)).sum();
        group.folded_bytes() <= FREE_BYTES + freed
    });

    for (index, folded) in evaluate(graph, &plan, &chosen, tensors)? {
        for (fold, tensor) in plan.groups[index].folds.iter().zip(folded) {
            fold.insert(graph, tensor);
        }
    }
    Ok(())
}

fn slots_of(group: &FoldGroup) -> impl Iterator<Item = Slot> {
    group
        .folds
        .iter()
        .flat_map(|fold| fold.slots.iter().copied())
}

fn is_allowed(
    graph: &Graph,
    group: &FoldGroup,
    may_change: &[bool],
    is_kept: &HashSet<ValueId>,
) -> bool {
    slots_of(group).all(|slot| {
        matches!(slot, Slot::Input(reader, _) if may_change[reader.0])
            && graph
                .read_by(slot)
                .is_some_and(|value| !is_kept.contains(&value))
    })
}

/// A runtime computes in integers where it finds such a weight, and would not on the folded one.
fn is_trained_quantization(group: &FoldGroup) -> bool {
    let mut terms = group
        .folds
        .iter()
        .flat_map(|fold| &fold.bound.formula.terms);
    terms.any(|term| term.operation == TermOperation::Unary(UnaryOperation::Round))
}

/// For each value, whether anything would still read it once the `chosen` groups are folded.
fn live_after(graph: &Graph, plan: &FoldPlan, chosen: &[usize]) -> Result<Vec<bool>> {
    let mut trial = graph.clone();
    for slot in chosen
        .iter()
        .flat_map(|index| slots_of(&plan.groups[*index]))
    {
        if let Slot::Input(reader, index) = slot {
            trial[reader].inputs[index] = None;
        }
    }
    trial.live_values()
}
