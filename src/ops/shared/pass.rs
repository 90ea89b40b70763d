//! What all converting ops share: the graph, the selected nodes, parallel conversion and the account of weights.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context as _, Result, ensure};
use rayon::prelude::*;

use super::selection::Globs;
use crate::kernels::range::Magnitude;
use crate::onnx::{DataType, Graph, NodeId, TensorProto, ValueId, Weight};
use crate::ops::coverage::{Coverage, Kept};
use crate::ops::op::{Context, Converted};
use crate::ops::runner::ModelRunner;
use crate::tensors::{Evaluator, MatrixView, NOT_FINITE};

/// The size from which a matrix counts as a weight worth converting or reporting.
pub const LARGE_ELEMENTS: usize = 4096;

pub struct Pass<'a> {
    pub graph: Graph,
    pub tensors: Evaluator<'a>,
    pub runner: Option<&'a dyn ModelRunner>,
    pub progress: &'a (dyn Fn(u64, u64) + Sync),
    /// Why each of the input's nodes must stay as it is.
    vetoes: Vec<Option<&'static str>>,
    input_values: usize,
    converted: BTreeSet<ValueId>,
    reasons: HashMap<ValueId, String>,
    warnings: Vec<String>,
}

impl<'a> Pass<'a> {
    pub fn new(model: &[u8], context: &Context<'a>, exclude: &Globs, only: &Globs) -> Result<Self> {
        let graph = Graph::decode(model)?;
        let matches = exclude
            .matching_nodes(&graph, "exclude")?
            .into_iter()
            .zip(only.matching_nodes(&graph, "only")?);
        // An Identity, Transpose or Cast on a weight's way belongs to the node at its end.
        let passes_weight = |node: NodeId| {
            !graph[node].inputs.is_empty()
                && graph[node]
                    .output(0)
                    .is_some_and(|value| graph.weight(value).is_some())
        };
        let veto = |(node, (excluded, listed)): (NodeId, (bool, bool))| match () {
            _ if excluded => Some("excluded"),
            _ if !listed && !only.is_empty() && !passes_weight(node) => Some("not in `only`"),
            _ => None,
        };
        Ok(Self {
            vetoes: graph.node_ids().zip(matches).map(veto).collect(),
            input_values: graph.value_ids().len(),
            graph,
            tensors: context.tensors,
            runner: context.runner,
            progress: context.progress,
            converted: BTreeSet::new(),
            reasons: HashMap::new(),
            warnings: Vec::new(),
        })
    }

    pub fn veto(&self, node: NodeId) -> Option<&'static str> {
        self.vetoes.get(node.0).copied().flatten()
    }

    /// The nodes that `wanted` picks and the recipe allows.
    pub fn select(&mut self, wanted: impl Fn(&Graph, NodeId) -> bool) -> Vec<NodeId> {
        let mut nodes: Vec<NodeId> = self
            .graph
            .node_ids()
            .filter(|node| wanted(&self.graph, *node))
            .collect();
        nodes.retain(|node| {
            self.veto(*node)
                .inspect(|veto| self.leave_node(*node, veto))
                .is_none()
        });
        nodes
    }

    /// The constant at a node's input, if it is of a type that can be quantized.
    pub fn float_weight(&self, node: NodeId, index: usize) -> Option<Weight> {
        let weight = self.graph.weight(self.graph[node].input(index)?)?;
        let tensor = weight.tensor(&self.graph);
        (tensor.element().widens_to_float() && tensor.element_count() > 0).then_some(weight)
    }

    /// Records why a constant stays in float. The first reason counts.
    pub fn leave(&mut self, constant: ValueId, reason: &str) {
        self.reasons
            .entry(constant)
            .or_insert_with(|| reason.to_owned());
    }

    pub fn leave_node(&mut self, node: NodeId, reason: &str) {
        let weights: Vec<Weight> = self.graph[node]
            .inputs
            .iter()
            .flatten()
            .filter_map(|v| self.graph.weight(*v))
            .collect();
        weights
            .into_iter()
            .for_each(|weight| self.leave(weight.source, reason));
    }

    pub fn warn(&mut self, warning: String) {
        self.warnings.push(warning);
    }

    pub fn count_converted(&mut self, constant: ValueId) {
        self.converted.insert(constant);
    }

    /// Runs `convert` once for each distinct job, in parallel. `source` gives the constant that a job reads.
    pub fn convert_each<J: Ord + Send + Sync, T: Send>(
        &self,
        jobs: impl IntoIterator<Item = J>,
        source: impl Fn(&J) -> ValueId + Sync,
        convert: impl Fn(&J) -> Result<T> + Sync,
    ) -> Result<BTreeMap<J, T>> {
        let jobs: Vec<J> = jobs
            .into_iter()
            .collect::<BTreeSet<J>>()
            .into_iter()
            .collect();
        let bytes = |job: &J| {
            self.graph
                .constant(source(job))
                .map_or(0, TensorProto::byte_length)
        };
        let (total, done) = (jobs.iter().map(bytes).sum(), AtomicU64::new(0));
        let run = |job: J| {
            let result = convert(&job)
                .with_context(|| format!("weight `{}`", self.graph[source(&job)].name))?;
            (self.progress)(
                done.fetch_add(bytes(&job), Ordering::Relaxed) + bytes(&job),
                total,
            );
            Ok((job, result))
        };
        self.tensors
            .pool
            .install(|| jobs.into_par_iter().with_max_len(1).map(run).collect())
    }

    pub fn magnitude(&self, constant: ValueId) -> Result<Magnitude> {
        let tensor = self
            .graph
            .constant(constant)
            .context("it is not a constant")?;
        self.tensors.magnitude(tensor)
    }

    /// `reported` picks the element types that this op would have liked to convert.
    pub fn finish(self, reported: impl Fn(DataType) -> bool) -> Result<Converted> {
        let graph = &self.graph;
        let is_live = graph.live_values()?;
        let mut readers = HashMap::new();
        for node in graph.node_ids().filter(|node| graph.is_current(*node)) {
            for weight in graph[node]
                .inputs
                .iter()
                .flatten()
                .filter_map(|input| graph.weight(*input))
            {
                // The last reader is the one beyond any Identity or Transpose.
                readers.insert(weight.source, graph[node].op_type());
            }
        }
        let mut coverage = Coverage {
            converted: self.converted.len(),
            warnings: self.warnings,
            ..Coverage::default()
        };
        for value in graph
            .value_ids()
            .take(self.input_values)
            .filter(|value| is_live[value.0])
        {
            let Some(tensor) = graph
                .constant(value)
                .filter(|tensor| reported(tensor.element()))
            else {
                continue;
            };
            let bytes = tensor.byte_length();
            coverage.float32_bytes += if tensor.element() == DataType::Float {
                bytes
            } else {
                0
            };
            if tensor.element_count() >= LARGE_ELEMENTS * if tensor.dims.len() < 2 { 16 } else { 1 }
            {
                let reason = match (self.reasons.get(&value), readers.get(&value)) {
                    (Some(reason), _) => reason.clone(),
                    _ if tensor.element() == DataType::Double => "float64".to_owned(),
                    _ if self.converted.contains(&value) => "also read in float".to_owned(),
                    (None, Some(op)) => format!("read by {op}"),
                    (None, None) => "a graph output".to_owned(),
                };
                coverage.kept.push(Kept {
                    name: graph[value].name.clone(),
                    bytes,
                    reason,
                });
            }
        }
        coverage
            .kept
            .sort_by_key(|kept| std::cmp::Reverse(kept.bytes));
        Ok(Converted {
            model: self.graph.encode()?,
            coverage: Some(coverage),
        })
    }
}

pub fn is_any_float(element: DataType) -> bool {
    element.widens_to_float() || element == DataType::Double
}

pub fn require_finite(is_finite: bool) -> Result<()> {
    ensure!(is_finite, NOT_FINITE);
    Ok(())
}

/// A weight as a matrix with its last axis as columns.
pub fn matrix_view(graph: &Graph, weight: Weight) -> MatrixView {
    let tensor = weight.tensor(graph);
    match &tensor.shape()[..] {
        [rows, ..] if weight.transposed => MatrixView::new(tensor, *rows).transposed(),
        shape => MatrixView::new(tensor, shape.iter().rev().skip(1).product()),
    }
}
