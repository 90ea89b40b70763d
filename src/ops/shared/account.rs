//! Keeps track of what an op did with each constant, and turns that into the step's coverage.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;

use crate::onnx::{DataType, Graph, TensorProto, ValueId};
use crate::ops::coverage::{Coverage, Kept};

/// The size from which a matrix counts as a weight worth converting or reporting.
pub const LARGE_ELEMENTS: usize = 4096;

/// A shorter vector is a bias or the like, which nobody expects to be converted.
const LARGE_VECTOR_ELEMENTS: usize = 16 * LARGE_ELEMENTS;

pub struct WeightAccount {
    /// How many values the model had when the op began. Later ones are the op's own.
    input_values: usize,
    /// The stored tensor by whose name users know each folded one.
    sources: HashMap<ValueId, ValueId>,
    pub converted: BTreeSet<ValueId>,
    /// Why constants stay in float.
    pub reasons: HashMap<ValueId, String>,
    pub warnings: Vec<String>,
}

impl WeightAccount {
    pub fn new(input: &Graph, sources: HashMap<ValueId, ValueId>) -> Self {
        Self {
            input_values: input.value_ids().len(),
            sources,
            converted: BTreeSet::new(),
            reasons: HashMap::new(),
            warnings: Vec::new(),
        }
    }

    /// The name that a constant has in the input model.
    pub fn name<'a>(&self, graph: &'a Graph, constant: ValueId) -> &'a str {
        &graph[*self.sources.get(&constant).unwrap_or(&constant)].name
    }

    /// The first reason counts.
    pub fn leave(&mut self, constant: ValueId, reason: &str) {
        self.reasons
            .entry(constant)
            .or_insert_with(|| reason.to_owned());
    }

    /// `reported` picks the element types that the op would have liked to convert.
    pub fn into_coverage(
        self,
        graph: &Graph,
        reported: impl Fn(DataType) -> bool,
    ) -> Result<Coverage> {
        let is_live = graph.live_values()?;
        let readers = last_readers(graph);
        let mut coverage = Coverage {
            converted: self.converted.len(),
            ..Coverage::default()
        };
        for value in graph.value_ids().take(self.input_values) {
            // Asking for a tensor decodes it, so the dead ones are passed over first.
            if !is_live[value.0] {
                continue;
            }
            let Some(tensor) = graph
                .constant(value)
                .filter(|tensor| reported(tensor.element()))
            else {
                continue;
            };
            if tensor.element() == DataType::Float {
                coverage.float32_bytes += tensor.byte_length();
            }
            if is_large(tensor) {
                coverage.kept.push(Kept {
                    name: self.name(graph, value).to_owned(),
                    bytes: tensor.byte_length(),
                    reason: self.why_kept(value, tensor, readers.get(&value).copied()),
                });
            }
        }
        coverage
            .kept
            .sort_by_key(|kept| std::cmp::Reverse(kept.bytes));
        coverage.warnings = self.warnings;
        Ok(coverage)
    }

    fn why_kept(&self, constant: ValueId, tensor: &TensorProto, reader: Option<&str>) -> String {
        if let Some(reason) = self.reasons.get(&constant) {
            return reason.clone();
        }
        if tensor.element() == DataType::Double {
            return "float64".to_owned();
        }
        if self.converted.contains(&constant) {
            return "also read in float".to_owned();
        }
        match reader {
            Some(op) => format!("read by {op}"),
            None => "a graph output".to_owned(),
        }
    }
}

fn is_large(tensor: &TensorProto) -> bool {
    if tensor.dims.len() < 2 {
        tensor.element_count() >= LARGE_VECTOR_ELEMENTS
    } else {
        tensor.element_count() >= LARGE_ELEMENTS
    }
}

/// The operator that reads each constant last, which is the one beyond any Identity or Transpose.
fn last_readers(graph: &Graph) -> HashMap<ValueId, &str> {
    let mut readers = HashMap::new();
    for node in graph.node_ids().filter(|node| graph.is_current(*node)) {
        for weight in graph.weights_of(node) {
            readers.insert(weight.source, graph[node].op_type());
        }
    }
    readers
}
