//! The constant expressions of a graph that can be folded, in groups.
//!
//! A stored tensor leaves the file only if all that is computed from it is folded. So the folds that
//! share one form a group, which is folded as a whole or not at all.

use std::collections::{BTreeSet, HashMap};

use super::terms::BoundFormula;
use super::trained::TrainedScales;
use crate::onnx::{Graph, NodeId, Slot, TensorProto, ValueId};
use crate::ops::shared::selection::Aliases;
use crate::ops::shared::ways::Ways;

/// It depends on the graph alone, and takes no look at the values of any weight.
#[derive(Default)]
pub struct FoldPlan {
    pub groups: Vec<FoldGroup>,
    /// The constants and computed values behind the weights, without single numbers and indices.
    pub ways: Ways,
}

#[derive(Default)]
pub struct FoldGroup {
    pub folds: Vec<Fold>,
    /// All constants that the folds read.
    pub stored: BTreeSet<ValueId>,
    /// Shape nodes that look at the stored tensors, or at values computed from them, with their results.
    pub shape_readers: Vec<(ValueId, Vec<i64>)>,
}

/// One tensor that takes the place of a constant expression.
pub struct Fold {
    pub bound: BoundFormula,
    /// The largest constant that it reads, by whose name users know it.
    pub source: ValueId,
    pub trained_scales: TrainedScales,
    pub slots: Vec<Slot>,
    /// Those of the slots where a weight belongs.
    pub weight_reads: Vec<WeightRead>,
}

pub struct WeightRead {
    pub reader: NodeId,
    pub weight: ValueId,
}

impl FoldPlan {
    /// A pattern that matches anything on a weight's way means the node that reads the weight.
    pub fn aliases(&self, graph: &Graph) -> Aliases {
        let reads = self.weight_reads().map(|read| (read.reader, read.weight));
        Aliases::new(graph, self.ways.clone(), reads.collect())
    }

    /// For each node with weights that are constant expressions, their size.
    pub fn weight_bytes(&self) -> HashMap<NodeId, u64> {
        let mut bytes = HashMap::new();
        for fold in self.groups.iter().flat_map(|group| &group.folds) {
            for read in &fold.weight_reads {
                *bytes.entry(read.reader).or_default() += fold.byte_length();
            }
        }
        bytes
    }

    /// The nodes that compute weights.
    pub fn nodes_on_the_way(&self, graph: &Graph) -> BTreeSet<NodeId> {
        let weights = self.weight_reads().map(|read| read.weight);
        let values = self.ways.leading_to(weights).into_iter();
        values.filter_map(|value| graph[value].producer).collect()
    }

    fn weight_reads(&self) -> impl Iterator<Item = &WeightRead> {
        self.groups.iter().flat_map(FoldGroup::weight_reads)
    }
}

impl FoldGroup {
    pub fn weight_reads(&self) -> impl Iterator<Item = &WeightRead> {
        self.folds.iter().flat_map(|fold| &fold.weight_reads)
    }

    pub fn folded_bytes(&self) -> u64 {
        self.folds.iter().map(Fold::byte_length).sum()
    }

    /// The constants behind those of its weights that a Gather reads.
    pub fn gathered_constants(&self, graph: &Graph) -> Vec<ValueId> {
        let mut constants = Vec::new();
        for fold in &self.folds {
            let mut reads = fold.weight_reads.iter();
            if reads.any(|read| graph[read.reader].standard_op() == "Gather") {
                constants.extend(&fold.bound.stored);
            }
        }
        constants
    }

    /// Whether any fold does more than pick and rearrange values.
    pub fn computes(&self) -> bool {
        let mut terms = self.folds.iter().flat_map(|fold| &fold.bound.formula.terms);
        terms.any(|term| term.operation.computes())
    }
}

impl Fold {
    /// Of the folded tensor.
    pub fn byte_length(&self) -> u64 {
        let formula = &self.bound.formula;
        let shape = formula.terms.last().map_or(&[][..], |term| &term.shape);
        TensorProto::outline(formula.element, shape).byte_length()
    }

    /// Has its slots read the folded `tensor`, and returns that new initializer.
    pub fn insert(&self, graph: &mut Graph, tensor: TensorProto) -> ValueId {
        let value = graph.derive_initializer(self.source, "_folded", tensor);
        for slot in &self.slots {
            graph.redirect(*slot, value);
        }
        value
    }
}
