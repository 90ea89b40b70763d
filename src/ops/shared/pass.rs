//! What every op that converts weights works with: the graph, the nodes that it may change, and one
//! path by which weights are converted and stored.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context as _, Result, ensure};
use rayon::prelude::*;

pub use super::account::LARGE_ELEMENTS;
use super::account::WeightAccount;
use super::folding::{FoldFor, FoldPlan, Folding, Refusals};
use super::selection::{Aliases, Globs, Selection};
use crate::kernels::range::Magnitude;
use crate::onnx::{DataType, Graph, GraphSize, Node, NodeId, TensorProto, ValueId, Weight};
use crate::ops::op::{Context, Converted};
use crate::ops::remarks::Remarks;
use crate::ops::runner::ModelRunner;
use crate::targets::Target;
use crate::tensors::{Evaluator, NOT_FINITE};

/// New tensors are large until the graph has taken them in, and a model may have 50,000 weights.
const FORMS_AT_A_TIME: usize = 1024;

struct BytesConverted {
    done: AtomicU64,
    total: u64,
}

pub struct Pass<'a> {
    pub graph: Graph,
    pub tensors: Evaluator<'a>,
    pub runner: Option<&'a dyn ModelRunner>,
    pub target: Option<Target>,
    pub progress: &'a (dyn Fn(u64, u64) + Sync),
    pub notes: Vec<String>,
    /// Why each of the input's nodes must stay as it is.
    vetoes: Vec<Option<&'static str>>,
    aliases: Aliases,
    folding: Folding,
    lowered_einsums: Vec<NodeId>,
    account: WeightAccount,
    input_size: GraphSize,
}

impl<'a> Pass<'a> {
    /// Lets `convert` edit the model, in which the weights that are constant expressions are folded.
    ///
    /// Only the result shows whether a fold paid. Where one did not, `convert` runs again on a graph
    /// that keeps the expression, and so gives the bytes that it would without any folding.
    pub fn run(
        model: &[u8],
        context: &Context<'a>,
        selection: Selection,
        purpose: FoldFor,
        mut convert: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<Converted> {
        let mut refusals = Refusals::new();
        loop {
            let mut pass = Self::with_refusals(model, context, selection, purpose, &refusals)?;
            convert(&mut pass)?;
            let wasted = pass.folding.wasted(&pass.graph, &pass.account)?;
            if wasted.is_empty() {
                return pass.finish(model, purpose);
            }
            // Each round refuses more groups, so this ends. A third round is rare: it takes a node
            // with two weights of which only one paid.
            refusals.extend(wasted);
        }
    }

    /// The graph as [`Self::run`] first shows it, for looking at what an op would do.
    pub fn open(
        model: &[u8],
        context: &Context<'a>,
        selection: Selection,
        purpose: FoldFor,
    ) -> Result<Self> {
        Self::with_refusals(model, context, selection, purpose, &Refusals::new())
    }

    fn with_refusals(
        model: &[u8],
        context: &Context<'a>,
        selection: Selection,
        purpose: FoldFor,
        refusals: &Refusals,
    ) -> Result<Self> {
        let mut graph = Graph::decode(model)?;
        let lowered_einsums = lower_einsums(&mut graph, selection, purpose)?;
        let plan = FoldPlan::of(&graph);
        let aliases = plan.aliases(&graph);
        let mut vetoes = selection.vetoes(&graph, &aliases)?;
        let tensors = context.tensors;
        let folding = Folding::apply(&mut graph, &plan, tensors, purpose, &mut vetoes, refusals)?;
        let mut account = WeightAccount::new(&graph, folding.sources.clone());
        for (constant, reason) in &folding.reasons {
            account.leave(*constant, reason);
        }
        Ok(Self {
            input_size: graph.size(),
            graph,
            tensors,
            runner: context.runner,
            target: context.target,
            progress: context.progress,
            notes: Vec::new(),
            vetoes,
            aliases,
            folding,
            lowered_einsums,
            account,
        })
    }

    /// For each node, whether one of the patterns in the option `key` means it.
    pub fn matching_nodes(&self, patterns: &Globs, key: &str) -> Result<Vec<bool>> {
        patterns.matching_nodes(&self.graph, &self.aliases, key)
    }

    /// The name that a constant has in the input model.
    pub fn weight_name(&self, constant: ValueId) -> &str {
        self.account.name(&self.graph, constant)
    }

    /// Folding removes values and lowering adds some, so a cached answer about all holds only after the same edits.
    pub fn question_about_all_values(&self, question: &str) -> String {
        let mut question = question.to_owned();
        let folded = self.folding.group_indices();
        if !folded.is_empty() {
            question = format!("{question}, with the groups {folded:?} folded");
        }
        if !self.lowered_einsums.is_empty() {
            let lowered: Vec<usize> = self.lowered_einsums.iter().map(|node| node.0).collect();
            question = format!("{question}, with the nodes {lowered:?} lowered");
        }
        question
    }

    /// Why the recipe does not let this node change.
    pub fn veto(&self, node: NodeId) -> Option<&'static str> {
        self.vetoes.get(node.0).copied().flatten()
    }

    /// The nodes that `wanted` picks and the recipe allows.
    pub fn select(&mut self, wanted: impl Fn(&Graph, NodeId) -> bool) -> Vec<NodeId> {
        let mut selected = Vec::new();
        for node in self.graph.node_ids() {
            if !wanted(&self.graph, node) {
                continue;
            }
            match self.veto(node) {
                Some(reason) => self.leave_node(node, reason),
                None => selected.push(node),
            }
        }
        selected
    }

    /// The constant at a node's input, if it is of a type that can be quantized.
    pub fn float_weight(&self, node: NodeId, index: usize) -> Option<Weight> {
        let weight = self.graph.weight(self.graph[node].input(index)?)?;
        let tensor = weight.tensor(&self.graph);
        if !tensor.element().widens_to_float() || tensor.element_count() == 0 {
            return None;
        }
        Some(weight)
    }

    /// Records why a constant stays in float. The first reason counts.
    pub fn leave(&mut self, constant: ValueId, reason: &str) {
        self.account.leave(constant, reason);
    }

    /// Records why all constants of a node stay in float.
    pub fn leave_node(&mut self, node: NodeId, reason: &str) {
        for weight in self.graph.weights_of(node) {
            self.account.leave(weight.source, reason);
        }
    }

    /// Records that a weight gets scales along `axis`, or else one scale. A fold that was trained with
    /// finer ones is then taken back.
    pub fn record_scales(&mut self, weight: Weight, axis: Option<usize>) {
        self.folding.record_scales(weight, axis);
    }

    /// The stored tensors behind the tables that a Gather reads and that stay expressions.
    pub fn unfolded_tables(&self) -> impl Iterator<Item = ValueId> {
        self.folding.unfolded_tables.iter().copied()
    }

    pub fn warn(&mut self, warning: String) {
        self.account.warnings.push(warning);
    }

    pub fn warnings(&self) -> &[String] {
        &self.account.warnings
    }

    pub fn count_converted(&mut self, constant: ValueId) {
        self.account.converted.insert(constant);
    }

    /// Converts each distinct form of a weight once, in parallel, and counts the weight as converted.
    ///
    /// `convert` gives the form's tensors, each with the end of its name. They become initializers
    /// beside the weight, and are returned in the same order.
    pub fn convert_weights<Form: Ord + Send + Sync, Suffix: AsRef<str> + Send>(
        &mut self,
        forms: impl IntoIterator<Item = Form>,
        weight_of: impl Fn(&Form) -> Weight + Sync,
        convert: impl Fn(&Self, &Form) -> Result<Vec<(Suffix, TensorProto)>> + Sync,
    ) -> Result<BTreeMap<Form, Vec<ValueId>>> {
        let stored = self.convert_uncounted(forms, &weight_of, convert)?;
        for form in stored.keys() {
            self.count_converted(weight_of(form).source);
        }
        Ok(stored)
    }

    /// [`Self::convert_weights`] for an op that also converts constants which are no weights, and so
    /// calls [`Self::count_converted`] itself.
    pub fn convert_uncounted<Form: Ord + Send + Sync, Suffix: AsRef<str> + Send>(
        &mut self,
        forms: impl IntoIterator<Item = Form>,
        weight_of: impl Fn(&Form) -> Weight + Sync,
        convert: impl Fn(&Self, &Form) -> Result<Vec<(Suffix, TensorProto)>> + Sync,
    ) -> Result<BTreeMap<Form, Vec<ValueId>>> {
        let mut remaining = distinct(forms).into_iter();
        let source = |form: &Form| weight_of(form).source;
        let progress = self.progress_over(remaining.as_slice().iter().map(source));
        let mut stored = BTreeMap::new();
        while remaining.len() > 0 {
            let batch = remaining.by_ref().take(FORMS_AT_A_TIME).collect();
            for (form, tensors) in
                self.convert_in_parallel(batch, source, |form| convert(self, form), &progress)?
            {
                let weight = weight_of(&form);
                let mut values = Vec::with_capacity(tensors.len());
                for (suffix, tensor) in tensors {
                    let suffix = weight.suffix(suffix.as_ref());
                    values.push(
                        self.graph
                            .derive_initializer(weight.source, &suffix, tensor),
                    );
                }
                stored.insert(form, values);
            }
        }
        Ok(stored)
    }

    /// Runs `convert` once for each distinct job, in parallel. `source` gives the constant that a job
    /// reads, which an error then names.
    pub fn convert_each<Job: Ord + Send + Sync, Output: Send>(
        &self,
        jobs: impl IntoIterator<Item = Job>,
        source: impl Fn(&Job) -> ValueId + Sync,
        convert: impl Fn(&Job) -> Result<Output> + Sync,
    ) -> Result<BTreeMap<Job, Output>> {
        let jobs = distinct(jobs);
        let progress = self.progress_over(jobs.iter().map(&source));
        self.convert_in_parallel(jobs, source, convert, &progress)
    }

    /// Runs `inspect` once for each distinct job, in parallel, without reporting progress.
    pub fn inspect_each<Job: Ord + Send + Sync, Output: Send>(
        &self,
        jobs: impl IntoIterator<Item = Job>,
        inspect: impl Fn(&Job) -> Result<Output> + Sync,
    ) -> Result<Vec<(Job, Output)>> {
        let jobs = distinct(jobs).into_par_iter();
        let run = |job: Job| inspect(&job).map(|output| (job, output));
        self.tensors.pool.install(|| jobs.map(run).collect())
    }

    fn progress_over(&self, constants: impl Iterator<Item = ValueId>) -> BytesConverted {
        BytesConverted {
            done: AtomicU64::new(0),
            total: constants
                .map(|constant| self.graph.constant_bytes(constant))
                .sum(),
        }
    }

    fn convert_in_parallel<Job: Ord + Send + Sync, Output: Send>(
        &self,
        jobs: Vec<Job>,
        source: impl Fn(&Job) -> ValueId + Sync,
        convert: impl Fn(&Job) -> Result<Output> + Sync,
        progress: &BytesConverted,
    ) -> Result<BTreeMap<Job, Output>> {
        let run = |job: Job| {
            let constant = source(&job);
            let output = convert(&job)
                .with_context(|| format!("weight `{}`", self.weight_name(constant)))?;
            let bytes = self.graph.constant_bytes(constant);
            let done = progress.done.fetch_add(bytes, Ordering::Relaxed) + bytes;
            (self.progress)(done, progress.total);
            Ok((job, output))
        };
        // Weights differ widely in size, so threads take them one at a time.
        let jobs = jobs.into_par_iter().with_max_len(1);
        self.tensors.pool.install(|| jobs.map(run).collect())
    }

    pub fn magnitude(&self, constant: ValueId) -> Result<Magnitude> {
        let tensor = self.graph.constant(constant);
        self.tensors
            .magnitude(tensor.context("it is not a constant")?)
    }

    fn finish(mut self, source: &[u8], purpose: FoldFor) -> Result<Converted> {
        let reported = |element: DataType| match purpose {
            FoldFor::Quantizing(_) => element.widens_to_float() || element == DataType::Double,
            FoldFor::Halving => matches!(element, DataType::Float | DataType::Double),
        };
        let coverage = self.account.into_coverage(&self.graph, reported)?;
        self.graph.shorten_names_since(self.input_size, source)?;
        Ok(Converted {
            model: self.graph.encode()?,
            coverage: Some(coverage),
            remarks: Remarks {
                notes: self.notes,
                ..Remarks::default()
            },
        })
    }
}

/// Spells each Einsum layer that the op may change as a MatMul, so that no op needs to know about them.
/// Returns those nodes, as the graph numbered them before.
fn lower_einsums(graph: &mut Graph, selection: Selection, purpose: FoldFor) -> Result<Vec<NodeId>> {
    let matmul = Node::new("MatMul", [None, None]);
    if !matches!(purpose, FoldFor::Quantizing(takes_weights_of) if takes_weights_of(&matmul)) {
        return Ok(Vec::new());
    }
    let einsums: Vec<NodeId> = graph
        .node_ids()
        .filter(|node| graph[*node].standard_op() == "Einsum")
        .collect();
    if einsums.is_empty() {
        return Ok(einsums);
    }
    let vetoes = selection.vetoes(graph, &FoldPlan::of(graph).aliases(graph))?;
    let shapes = graph.shapes();
    let mut lowered = Vec::new();
    for node in einsums {
        if vetoes[node.0].is_none() && graph.lower_einsum(node, &shapes, LARGE_ELEMENTS) {
            lowered.push(node);
        }
    }
    if !lowered.is_empty() {
        // The analyses expect nodes in the order in which they run.
        *graph = Graph::decode(&std::mem::take(graph).encode()?)?;
    }
    Ok(lowered)
}

pub fn require_finite(is_finite: bool) -> Result<()> {
    ensure!(is_finite, NOT_FINITE);
    Ok(())
}

/// In order.
fn distinct<T: Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    BTreeSet::from_iter(items).into_iter().collect()
}
