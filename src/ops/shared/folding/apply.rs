//! Puts folded tensors into the graph before an op runs, and judges afterwards whether that paid.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::{Context, Result};
use rayon::prelude::*;

use super::plan::{Fold, FoldGroup, FoldPlan};
use super::trained::TrainedScales;
use super::vetoes::pass_vetoes_back;
use crate::onnx::{Graph, Node, TensorProto, ValueId, Weight};
use crate::ops::shared::account::WeightAccount;
use crate::tensors::Evaluator;

/// No op shrinks a weight to less than an eighth, so a group that grows by more cannot pay.
const MAX_EXPANSION: u64 = 8;
const TOO_MANY_FORMS: &str = "read in forms that together would be larger";
const LOSES_TRAINED_SCALES: &str = "trained with scales per channel, which would be lost";

/// The kind of op that weights are folded for.
#[derive(Clone, Copy)]
pub enum FoldFor<'a> {
    /// One that quantizes weights. The function tells the nodes whose weights it may take.
    Quantizing(&'a dyn Fn(&Node) -> bool),
    /// One that halves all constants, wherever they stand.
    Halving,
}

/// The groups that are to stay unfolded, by their position in the plan, each with the reason.
pub type Refusals = BTreeMap<usize, String>;

#[derive(Default)]
pub struct Folding {
    groups: Vec<FoldedGroup>,
    /// The stored tensor by whose name users know each folded one.
    pub sources: HashMap<ValueId, ValueId>,
    /// Why the tensors behind the other groups stay in float.
    pub reasons: Vec<(ValueId, String)>,
    /// The stored tensors behind the tables that a Gather reads and that stay expressions.
    pub unfolded_tables: HashSet<ValueId>,
    trained_scales: HashMap<ValueId, TrainedScales>,
    /// The folded tensors that the op gave coarser scales than they were trained with.
    coarsened: HashSet<ValueId>,
}

struct FoldedGroup {
    index: usize,
    folded: Vec<ValueId>,
    /// The constants that the group reads, with the bytes that each would take without folding.
    stored: Vec<(ValueId, u64)>,
    /// The reason to give if the op leaves all of the group and does not say why.
    default_reason: String,
}

impl Folding {
    /// `vetoes` says why each node must stay as it is. The nodes that compute a vetoed node's weight
    /// get its veto too.
    pub fn apply(
        graph: &mut Graph,
        plan: &FoldPlan,
        tensors: Evaluator,
        purpose: FoldFor,
        vetoes: &mut [Option<&'static str>],
        refusals: &Refusals,
    ) -> Result<Self> {
        let mut folding = Self::default();
        let mut chosen = Vec::new();
        let has_veto = pass_vetoes_back(graph, plan, vetoes);
        for (index, group) in plan.groups.iter().enumerate() {
            let refusal = refusals.get(&index).cloned();
            let obstacle = refusal.or_else(|| obstacle(graph, group, purpose, vetoes));
            // Halving works through rearrangements as it is, and gives its own reasons.
            let is_halving = matches!(purpose, FoldFor::Halving);
            let is_halved_anyway = is_halving && !has_veto[index];
            match obstacle {
                Some(_) if is_halving => {}
                Some(reason) => {
                    let reasons = group.stored.iter().map(|stored| (*stored, reason.clone()));
                    folding.reasons.extend(reasons);
                    folding
                        .unfolded_tables
                        .extend(group.gathered_constants(graph));
                }
                None if is_halved_anyway && !group.computes() => {}
                None => {
                    let group = FoldedGroup::new(graph, group, index, is_halved_anyway);
                    folding.groups.push(group);
                    chosen.push(index);
                }
            }
        }
        let evaluated = evaluate(graph, plan, &chosen, tensors)?;
        folding.insert(graph, plan, evaluated);
        if !chosen.is_empty() {
            answer_shape_readers(graph, plan, &chosen)?;
            graph.clear_dead_nodes()?;
        }
        Ok(folding)
    }

    /// The positions in the plan of the groups that were folded.
    pub fn group_indices(&self) -> Vec<usize> {
        self.groups.iter().map(|group| group.index).collect()
    }

    /// Records that the op gives a weight scales along `axis`, or else one scale for all of it.
    pub fn record_scales(&mut self, weight: Weight, axis: Option<usize>) {
        let stored_axis = match axis {
            Some(0) if weight.transposed => Some(1),
            Some(_) if weight.transposed => Some(0),
            axis => axis,
        };
        if let Some(trained) = self.trained_scales.get(&weight.source)
            && !trained.are_kept_by(stored_axis)
        {
            self.coarsened.insert(weight.source);
        }
    }

    /// The groups in which the op converted nothing or lost trained scales, or which now take more
    /// bytes than they freed.
    pub fn wasted(&self, graph: &Graph, account: &WeightAccount) -> Result<Refusals> {
        let mut wasted = Refusals::new();
        if self.groups.is_empty() {
            return Ok(wasted);
        }
        let is_live = graph.live_values()?;
        let added_bytes = self.added_bytes(graph, &is_live);
        for group in &self.groups {
            if group
                .folded
                .iter()
                .any(|value| self.coarsened.contains(value))
            {
                wasted.insert(group.index, LOSES_TRAINED_SCALES.to_owned());
            } else if let Some(reason) = group.why_wasted(account, &is_live, &added_bytes) {
                wasted.insert(group.index, reason);
            }
        }
        Ok(wasted)
    }

    /// `evaluated` has the tensors of the groups to fold.
    fn insert(
        &mut self,
        graph: &mut Graph,
        plan: &FoldPlan,
        mut evaluated: BTreeMap<usize, Vec<TensorProto>>,
    ) {
        let mut folded_groups = self.groups.iter_mut();
        for (index, group) in plan.groups.iter().enumerate() {
            let Some(tensors) = evaluated.remove(&index) else {
                // A fold has the same number in every pass over a model, whichever others are folded,
                // so an op may remember its conversions from one pass to the next.
                for fold in &group.folds {
                    let name = format!("{}_folded", graph[fold.source].name);
                    graph.add_value(graph[fold.source].scope, &name, fold.bound.formula.element);
                }
                continue;
            };
            let mut folded = Vec::new();
            for (fold, tensor) in group.folds.iter().zip(tensors) {
                let value = fold.insert(graph, tensor);
                self.sources.insert(value, fold.source);
                self.trained_scales.insert(value, fold.trained_scales);
                folded.push(value);
            }
            if let Some(group) = folded_groups.next() {
                group.folded = folded;
            }
        }
    }

    /// For each value, the bytes of the new initializers that the file will hold in its place.
    fn added_bytes(&self, graph: &Graph, is_live: &[bool]) -> HashMap<ValueId, u64> {
        let mut bytes = HashMap::new();
        for (origin, value) in graph.derived_initializers() {
            if is_live[value.0] {
                let is_folded = self.sources.contains_key(&value);
                let owner = if is_folded { value } else { origin };
                *bytes.entry(owner).or_default() += graph.constant_bytes(value);
            }
        }
        bytes
    }
}

impl FoldedGroup {
    fn new(graph: &Graph, group: &FoldGroup, index: usize, is_halved_anyway: bool) -> Self {
        let divisor = if is_halved_anyway { 2 } else { 1 };
        let stored = group.stored.iter();
        Self {
            index,
            folded: Vec::new(),
            stored: stored
                .map(|stored| (*stored, graph.constant_bytes(*stored) / divisor))
                .collect(),
            default_reason: read_by(graph, group),
        }
    }

    fn why_wasted(
        &self,
        account: &WeightAccount,
        is_live: &[bool],
        added_bytes: &HashMap<ValueId, u64>,
    ) -> Option<String> {
        // A table that is tied to a converted layer is gone without being converted itself.
        let is_converted = |value: &ValueId| account.converted.contains(value) || !is_live[value.0];
        if !self.folded.iter().any(is_converted) {
            let mut folded = self.folded.iter();
            let given = folded.find_map(|value| account.reasons.get(value));
            return Some(given.unwrap_or(&self.default_reason).clone());
        }
        let added = |value: &ValueId| added_bytes.get(value).copied().unwrap_or(0);
        let mut cost: u64 = self.folded.iter().map(added).sum();
        let mut freed = 0;
        for (stored, bytes) in &self.stored {
            if !is_live[stored.0] {
                cost += added(stored);
                freed += bytes;
            }
        }
        if cost <= freed {
            return None;
        }
        let mut values = self
            .stored
            .iter()
            .map(|(stored, _)| stored)
            .chain(&self.folded);
        if values.any(|value| is_live[value.0]) {
            return Some("also read in float".to_owned());
        }
        Some(TOO_MANY_FORMS.to_owned())
    }
}

/// Why folding a group cannot pay, if that is plain before the op runs.
fn obstacle(
    graph: &Graph,
    group: &FoldGroup,
    purpose: FoldFor,
    vetoes: &[Option<&str>],
) -> Option<String> {
    let mut readers: Vec<_> = group.weight_reads().map(|read| read.reader).collect();
    if let FoldFor::Quantizing(takes) = purpose {
        readers.retain(|reader| takes(&graph[*reader]));
    }
    let Some(first) = readers.first() else {
        return Some(read_by(graph, group));
    };
    if readers.iter().all(|reader| vetoes[reader.0].is_some()) {
        return vetoes[first.0].map(str::to_owned);
    }
    let stored = group.stored.iter();
    let stored: u64 = stored.map(|stored| graph.constant_bytes(*stored)).sum();
    if group.folded_bytes() > MAX_EXPANSION.saturating_mul(stored) {
        return Some(TOO_MANY_FORMS.to_owned());
    }
    None
}

fn read_by(graph: &Graph, group: &FoldGroup) -> String {
    let first = group.weight_reads().next();
    let op = first.map_or("", |read| graph[read.reader].op_type());
    format!("read by {op}")
}

/// The tensors of the `chosen` groups.
pub(super) fn evaluate(
    graph: &Graph,
    plan: &FoldPlan,
    chosen: &[usize],
    tensors: Evaluator,
) -> Result<BTreeMap<usize, Vec<TensorProto>>> {
    let evaluate_fold = |fold: &Fold| {
        let stored = fold.bound.stored.iter();
        let stored: Vec<&TensorProto> = stored.filter_map(|value| graph.constant(*value)).collect();
        tensors
            .fold(&fold.bound.formula, &stored)
            .with_context(|| format!("weight `{}`", graph[fold.source].name))
    };
    let evaluate_group = |index: &usize| {
        let folds = plan.groups[*index].folds.par_iter();
        Ok((*index, folds.map(evaluate_fold).collect::<Result<_>>()?))
    };
    tensors
        .pool
        .install(|| chosen.par_iter().map(evaluate_group).collect())
}

/// Replaces the Shape nodes that are still needed with their results.
fn answer_shape_readers(graph: &mut Graph, plan: &FoldPlan, chosen: &[usize]) -> Result<()> {
    let is_live = graph.live_values()?;
    for index in chosen {
        for (result, sizes) in &plan.groups[*index].shape_readers {
            if is_live[result.0] {
                let sizes = TensorProto::from_ints(sizes);
                let constant = graph.derive_initializer(*result, "_folded", sizes);
                graph.add_node(Node::new("Identity", [constant]), [*result]);
            }
        }
    }
    Ok(())
}
