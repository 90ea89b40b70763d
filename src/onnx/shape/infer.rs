//! Applies the rules to a graph, from its inputs and constants onwards.
//! What a file declares of its inner values and outputs is often stale, and is not used.

use std::collections::{HashMap, HashSet};

use super::dim::{Dim, all_fixed};
use super::elements::output_elements;
use super::layout::AxisSlice;
use super::operands::{KnownTensor, MAX_ELEMENTS, MAX_RANK, Operands};
use super::rules::output_shape;
use crate::onnx::graph::Graph;
use crate::onnx::ids::{ScopeId, ValueId};
use crate::onnx::node::{Node, STANDARD};
use crate::onnx::proto::tensor_shape_proto::{Dimension, dimension};
use crate::onnx::proto::{TensorProto, type_proto};

/// Older opsets broadcast by other rules, and ONNX Runtime does not run them.
pub const OLDEST_OPSET: i64 = 7;

/// What is known of all values at one moment. Later edits of the graph do not show in it.
pub struct Shapes {
    known: HashMap<ValueId, KnownTensor>,
}

impl Shapes {
    /// `None` if even the rank is unknown, or the value is no tensor.
    pub fn of(&self, value: ValueId) -> Option<&[Dim]> {
        Some(&self.known.get(&value)?.shape)
    }

    /// The shape, if all of its sizes are numbers.
    pub fn fixed(&self, value: ValueId) -> Option<Vec<i64>> {
        all_fixed(self.of(value)?)
    }

    /// The elements of a small integer or boolean tensor, if they are the same in every run of the model.
    /// It may be a constant, or be computed from constants and fixed shapes.
    pub fn ints(&self, value: ValueId) -> Option<Vec<i64>> {
        all_fixed(self.known.get(&value)?.elements.as_ref()?)
    }

    /// What a Slice node takes of each axis that it names.
    pub fn slices(&self, graph: &Graph, node: &Node) -> Option<Vec<AxisSlice>> {
        AxisSlice::all_of(&Operands {
            graph,
            node,
            opset: graph.opset(STANDARD)?,
            known: &self.known,
        })
    }
}

impl Graph {
    /// Works out the shapes of all values. Keep the result: each call does the work again.
    pub fn shapes(&self) -> Shapes {
        let mut inference = ShapeInference::new(self);
        for value in self.value_ids() {
            inference.learn(value);
        }
        inference.shapes
    }

    /// As it is declared. `None` if not even its rank is.
    pub fn input_shape(&self, input: ValueId) -> Option<Vec<Dim>> {
        let type_proto::Value::TensorType(tensor) = self.declaration(input)?.r#type?.value? else {
            return None;
        };
        Some(tensor.shape?.dim.iter().map(declared_size).collect())
    }
}

struct ShapeInference<'a> {
    graph: &'a Graph,
    opset: i64,
    shapes: Shapes,
    visited: HashSet<ValueId>,
}

enum Visit {
    /// Put what the value depends on before it.
    Enter(ValueId),
    /// Those are done, so apply its rule.
    Leave(ValueId),
}

impl<'a> ShapeInference<'a> {
    fn new(graph: &'a Graph) -> Self {
        Self {
            graph,
            opset: graph.opset(STANDARD).unwrap_or(OLDEST_OPSET),
            shapes: Shapes {
                known: HashMap::new(),
            },
            visited: HashSet::new(),
        }
    }

    /// Works out a value after all that it depends on. The stack is explicit, since chains of nodes can be very long.
    fn learn(&mut self, value: ValueId) {
        let mut stack = vec![Visit::Enter(value)];
        while let Some(visit) = stack.pop() {
            match visit {
                Visit::Enter(value) => {
                    if !self.visited.insert(value) {
                        continue;
                    }
                    stack.push(Visit::Leave(value));
                    if let Some(node) = self.graph.producer(value) {
                        stack.extend(self.dependencies(node).map(Visit::Enter));
                    }
                }
                Visit::Leave(value) => {
                    if let Some(known) = self.work_out(value) {
                        self.shapes.known.insert(value, known);
                    }
                }
            }
        }
    }

    fn dependencies(&self, node: &'a Node) -> impl Iterator<Item = ValueId> + use<'a> {
        let graph = self.graph;
        let results = node.bodies.iter().flat_map(|body| &graph[*body].outputs);
        node.inputs.iter().flatten().chain(results).copied()
    }

    fn work_out(&self, value: ValueId) -> Option<KnownTensor> {
        if let Some(tensor) = self.graph.fixed_constant(value) {
            return of_constant(tensor);
        }
        match self.graph.producer(value) {
            Some(node) => self.of_output(node, value),
            None => self.of_input(value),
        }
    }

    /// A runtime checks what is fed against the main graph's declarations. Nothing checks those of a subgraph.
    fn of_input(&self, value: ValueId) -> Option<KnownTensor> {
        if self.graph[value].scope != ScopeId::MAIN || !self.graph[value].is_input {
            return None;
        }
        Some(KnownTensor {
            shape: self.graph.input_shape(value)?,
            elements: None,
        })
    }

    fn of_output(&self, node: &Node, value: ValueId) -> Option<KnownTensor> {
        if self.opset < OLDEST_OPSET {
            return None;
        }
        let operands = Operands {
            graph: self.graph,
            node,
            opset: self.opset,
            known: &self.shapes.known,
        };
        let output = node.outputs.iter().position(|slot| *slot == Some(value))?;
        let shape = output_shape(&operands, output)?;
        if !is_plausible(&shape) {
            return None;
        }
        let elements = match self.graph[value].ty.element() {
            Some(element) if output == 0 => output_elements(&operands, &shape, element),
            _ => None,
        };
        Some(KnownTensor { shape, elements })
    }
}

fn of_constant(tensor: &TensorProto) -> Option<KnownTensor> {
    let shape: Vec<Dim> = tensor.dims.iter().copied().map(Dim::Fixed).collect();
    if !is_plausible(&shape) {
        return None;
    }
    let mut elements = None;
    if tensor.element_count() <= MAX_ELEMENTS
        && let Some(numbers) = tensor.small_ints()
    {
        elements = Some(numbers.into_iter().map(Dim::Fixed).collect());
    }
    Some(KnownTensor { shape, elements })
}

/// A model that cannot run may call for negative sizes. The rules rely on never seeing one.
fn is_plausible(shape: &[Dim]) -> bool {
    shape.len() <= MAX_RANK && !shape.iter().any(|size| matches!(size, Dim::Fixed(..0)))
}

fn declared_size(size: &Dimension) -> Dim {
    match &size.value {
        Some(dimension::Value::DimValue(size @ 0..)) => Dim::Fixed(*size),
        // Some converters give all open sizes one of these names, though they differ.
        Some(dimension::Value::DimParam(name)) if !matches!(&**name, "" | "?" | "None" | "-1") => {
            Dim::Symbol(name.as_str().into())
        }
        _ => Dim::Unknown,
    }
}
