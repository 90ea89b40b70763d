//! Finds the weights that are constant expressions, and what must be folded together with each.

use std::collections::{BTreeMap, HashMap, HashSet};

use indexmap::IndexMap;
use petgraph::unionfind::UnionFind;

use super::constants::ConstantValues;
use super::plan::{Fold, FoldGroup, FoldPlan, WeightRead};
use super::terms::TermId;
use super::trained::TrainedWeights;
use super::translate::{Translation, translate};
use crate::analysis::operators::{Operator, Property};
use crate::analysis::roles::is_matrix;
use crate::onnx::{DataType, Graph, NodeId, Slot, TensorProto, ValueId};
use crate::ops::shared::account::LARGE_ELEMENTS;
use crate::ops::shared::ways::Ways;

/// A smaller computed constant is a table of frequencies or the like, and not worth the change.
const MIN_WEIGHT_ELEMENTS: usize = 256;

impl FoldPlan {
    /// Of the expressions that are weights.
    pub fn of(graph: &Graph) -> Self {
        Self::find(graph, true)
    }

    pub(super) fn of_all_expressions(graph: &Graph) -> Self {
        Self::find(graph, false)
    }

    fn find(graph: &Graph, only_weights: bool) -> Self {
        let constants = ConstantValues::of(graph);
        let reads = ConstantRead::all(graph, &constants);
        if !reads
            .iter()
            .any(|read| !only_weights || read.is_at_weight_slot(graph))
        {
            return Self::default();
        }
        let mut translation = translate(graph, &constants.computed);
        forget_layers(graph, &mut translation, &constants.computed, &reads);
        let ways = find_ways(graph, &translation, &constants.computed);
        let mut groups = group(graph, find_folds(graph, &translation, &ways, &reads));
        groups.retain(|group| !only_weights || group.weight_reads().next().is_some());
        add_shape_readers(graph, &translation, &ways, &mut groups);
        Self { groups, ways }
    }
}

/// An input of a node that may be a constant expression, and that `Graph::weight` does not resolve.
struct ConstantRead {
    reader: NodeId,
    index: usize,
    value: ValueId,
}

impl ConstantRead {
    fn all(graph: &Graph, constants: &ConstantValues) -> Vec<Self> {
        let mut reads = Vec::new();
        for reader in graph.node_ids() {
            for (index, input) in graph[reader].inputs.iter().enumerate() {
                if let Some(value) = *input
                    && constants.contains(value)
                    && !graph[value].is_constant()
                    && graph.weight(value).is_none()
                {
                    reads.push(Self {
                        reader,
                        index,
                        value,
                    });
                }
            }
        }
        reads
    }

    fn is_at_weight_slot(&self, graph: &Graph) -> bool {
        Operator::of(&graph[self.reader]).has(Property::WeightAt(self.index))
    }

    fn is_weight(&self, graph: &Graph, translation: &Translation, term: TermId) -> bool {
        if !self.is_at_weight_slot(graph) || translation.table.shape(term).len() < 2 {
            return false;
        }
        let node = &graph[self.reader];
        let count = translation.table.element_count(term);
        match (node.standard_op(), self.index) {
            // With a weight on the right, what stands on the left is the layer's input.
            ("MatMul" | "Gemm", 0) => {
                let has_other_weight = node.input(1).is_some_and(|right| {
                    graph.weight(right).is_some() || translation.terms.contains_key(&right)
                });
                !has_other_weight && count >= LARGE_ELEMENTS
            }
            // Its two weights are converted together, however small one of them is.
            ("LSTM", _) => true,
            _ => count >= MIN_WEIGHT_ELEMENTS,
        }
    }
}

/// A product of constants that leads to no weight is a layer with a constant input, and no low-rank
/// update. It loses its term, as does all that is computed from it, so that its own weight is folded.
fn forget_layers(
    graph: &Graph,
    translation: &mut Translation,
    computed: &[ValueId],
    reads: &[ConstantRead],
) {
    let mut leads_to_weight = HashSet::new();
    for read in reads {
        if let Some(term) = translation.terms.get(&read.value)
            && read.is_weight(graph, translation, *term)
        {
            leads_to_weight.insert(read.value);
        }
    }
    for value in computed.iter().rev() {
        if leads_to_weight.contains(value)
            && let Some(node) = graph.producer(*value)
        {
            leads_to_weight.extend(node.inputs.iter().flatten());
        }
    }
    let mut forgotten = HashSet::new();
    for value in computed {
        let Some(node) = graph.producer(*value) else {
            continue;
        };
        let mut inputs = node.inputs.iter().flatten();
        let follows_layer = inputs.any(|input| forgotten.contains(input));
        if !leads_to_weight.contains(value) && (follows_layer || node.standard_op() == "MatMul") {
            translation.terms.remove(value);
            forgotten.insert(*value);
        }
    }
}

/// The reads by nodes that are no part of an expression themselves, each with the term that it reads.
fn outer_reads<'a>(
    graph: &Graph,
    translation: &Translation,
    reads: &'a [ConstantRead],
) -> Vec<(&'a ConstantRead, TermId)> {
    let mut outer = Vec::new();
    for read in reads {
        let reader = &graph[read.reader];
        let mut results = reader.outputs.iter().flatten();
        let is_inner = results.any(|result| translation.terms.contains_key(result));
        if !is_inner
            && reader.standard_op() != "Shape"
            && let Some(term) = translation.terms.get(&read.value)
        {
            outer.push((read, *term));
        }
    }
    outer
}

/// The input of the Transpose that computes `value`, if that is a computed matrix, with its term.
fn transposed_matrix(
    graph: &Graph,
    translation: &Translation,
    value: ValueId,
) -> Option<(Slot, ValueId, TermId)> {
    let node = graph[value].producer?;
    let matrix = graph[node].input(0)?;
    let term = *translation.terms.get(&matrix)?;
    if graph[node].standard_op() != "Transpose" || translation.table.shape(term).len() != 2 {
        return None;
    }
    Some((Slot::Input(node, 0), matrix, term))
}

/// One fold for each distinct float expression that the rest of the graph reads.
fn find_folds(
    graph: &Graph,
    translation: &Translation,
    ways: &Ways,
    reads: &[ConstantRead],
) -> Vec<Fold> {
    let trained = TrainedWeights::find(graph, translation, ways);
    let reads = outer_reads(graph, translation, reads);
    let read_terms: HashSet<TermId> = reads.iter().map(|(_, term)| *term).collect();
    let mut folds: IndexMap<(TermId, DataType), Option<Fold>> = IndexMap::new();
    for (read, term) in reads {
        let Some(element) = graph[read.value].ty.element() else {
            continue;
        };
        // The Transpose of another fold stays, so that ops see one tied table and store it once.
        let (slot, value, folded_term) = transposed_matrix(graph, translation, read.value)
            .filter(|(_, _, matrix)| read_terms.contains(matrix))
            .unwrap_or((Slot::Input(read.reader, read.index), read.value, term));
        let fold = folds
            .entry((folded_term, element))
            .or_insert_with(|| new_fold(graph, translation, &trained, value, folded_term, element));
        let Some(fold) = fold else {
            continue;
        };
        fold.slots.push(slot);
        if read.is_weight(graph, translation, term) {
            fold.weight_reads.push(WeightRead {
                reader: read.reader,
                weight: read.value,
            });
        }
    }
    folds.into_values().flatten().collect()
}

fn new_fold(
    graph: &Graph,
    translation: &Translation,
    trained: &TrainedWeights,
    value: ValueId,
    term: TermId,
    element: DataType,
) -> Option<Fold> {
    let bound = translation.table.formula(term, element)?;
    let source = largest(graph, &bound.stored)?;
    // Integers with a scale beside them are a weight that was converted already.
    if !element.widens_to_float() || !graph.constant(source)?.element().widens_to_float() {
        return None;
    }
    Some(Fold {
        bound,
        source,
        trained_scales: trained.scales_of(graph, translation, value),
        slots: Vec::new(),
        weight_reads: Vec::new(),
    })
}

/// Of equals, the first.
fn largest(graph: &Graph, constants: &[ValueId]) -> Option<ValueId> {
    let size = |value: &ValueId| graph.constant(*value).map(TensorProto::element_count);
    constants.iter().copied().rev().max_by_key(size)
}

/// Exporters share single numbers and indices between layers, so those belong to no one weight.
fn find_ways(graph: &Graph, translation: &Translation, computed: &[ValueId]) -> Ways {
    let mut ways = Ways::default();
    for value in computed {
        let (Some(term), Some(node)) = (translation.terms.get(value), graph.producer(*value))
        else {
            continue;
        };
        if translation.table.element_count(*term) <= 1 {
            continue;
        }
        // The second input of a CastLike only lends its type.
        let is_cast = node.standard_op() == "CastLike";
        let inputs = node
            .inputs
            .iter()
            .take(if is_cast { 1 } else { usize::MAX });
        let mut sources = Vec::new();
        for input in inputs.flatten() {
            if let Some(tensor) = graph.constant(*input)
                && tensor.element().widens_to_float()
                && tensor.element_count() > 1
            {
                ways.add(*input, Vec::new());
            }
            if ways.contains(*input) {
                sources.push(*input);
            }
        }
        ways.add(*value, sources);
    }
    ways
}

/// Joins the folds that read the same weight. Small vectors, which layers may share, join nothing.
fn group(graph: &Graph, folds: Vec<Fold>) -> Vec<FoldGroup> {
    let is_heavy =
        |tensor: &TensorProto| is_matrix(tensor) || tensor.element_count() >= LARGE_ELEMENTS;
    let mut sets = UnionFind::new(folds.len());
    let mut first_readers = HashMap::new();
    for (index, fold) in folds.iter().enumerate() {
        for constant in &fold.bound.stored {
            if *constant == fold.source || graph.constant(*constant).is_some_and(is_heavy) {
                sets.union(index, *first_readers.entry(*constant).or_insert(index));
            }
        }
    }
    let mut groups: BTreeMap<usize, FoldGroup> = BTreeMap::new();
    for (index, fold) in folds.into_iter().enumerate() {
        let group = groups.entry(sets.find(index)).or_default();
        group.stored.extend(&fold.bound.stored);
        group.folds.push(fold);
    }
    groups.into_values().collect()
}

/// A node that only asks for a shape would otherwise keep the float tensor in the file.
fn add_shape_readers(
    graph: &Graph,
    translation: &Translation,
    ways: &Ways,
    groups: &mut [FoldGroup],
) {
    let mut weights = Vec::new();
    for (index, group) in groups.iter().enumerate() {
        weights.extend(group.weight_reads().map(|read| (read.weight, index)));
    }
    let owners = ways.spread_back(weights);
    for node in graph.node_ids().map(|node| &graph[node]) {
        if node.standard_op() == "Shape"
            && let Some(index) = node.input(0).and_then(|input| owners.get(&input))
            && let Some(result) = node.output(0)
            && let Some(sizes) = translation.shapes.ints(result)
        {
            groups[*index].shape_readers.push((result, sizes));
        }
    }
}
