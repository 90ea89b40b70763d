//! Chooses the activations and constants to quantize, node by node, as ONNX Runtime's QDQ quantizer does.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::Int8Static;
use super::protect::Protection;
use crate::kernels::int8::Scheme;
use crate::onnx::{Graph, NodeId, ScopeId, Slot, Type, ValueId, Weight};
use crate::ops::shared::pass::Pass;
use crate::ops::shared::{products, roles};

/// Input, weight, optional bias and output.
const LAYERS: &[&str] = &[
    "BatchNormalization",
    "Conv",
    "ConvTranspose",
    "Gemm",
    "InstanceNormalization",
    "LayerNormalization",
    "MatMul",
];
/// Each float input and output has a range of its own.
const ELEMENTWISE: &[&str] = &[
    "Add",
    "ArgMax",
    "Concat",
    "CumSum",
    "GlobalAveragePool",
    "LeakyRelu",
    "Mul",
    "Sigmoid",
    "Softmax",
];
/// The output has the range of the input, if that is quantized.
const PASSING: &[&str] = &[
    "AveragePool",
    "Flatten",
    "Gather",
    "GatherElements",
    "MaxPool",
    "Reshape",
    "Resize",
    "Slice",
    "Squeeze",
    "TopK",
    "Transpose",
    "Unsqueeze",
];
const OTHERS: &[&str] = &["Clip", "Pad", "Relu", "Split", "Where"];

pub fn operators() -> impl Iterator<Item = &'static str> {
    [LAYERS, ELEMENTWISE, PASSING, OTHERS]
        .into_iter()
        .flatten()
        .copied()
}

pub fn has_own_range(op: &str) -> bool {
    LAYERS.contains(&op) || ELEMENTWISE.contains(&op)
}

/// A constant in 8 bits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Form {
    pub weight: Weight,
    pub scheme: Scheme,
    pub axis: Option<usize>,
}

/// Where an activation's scale and zero point come from.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    Activation(ValueId),
    Table(Form),
}

pub struct Bias {
    pub slot: Slot,
    pub bias: Weight,
    pub input: ValueId,
    pub weight: Form,
}

#[derive(Default)]
pub struct Marks {
    pub activations: BTreeMap<ValueId, Owner>,
    /// The scale and zero point of each activation that owns them.
    pub parameters: BTreeMap<ValueId, (f32, i32)>,
    pub constants: Vec<(Slot, Form)>,
    pub biases: Vec<Bias>,
    /// Relus and Clips that their output's range makes needless.
    pub folded: Vec<NodeId>,
    pub nodes: HashSet<NodeId>,
}

struct Marker<'a> {
    pass: &'a Pass<'a>,
    graph: &'a Graph,
    options: &'a Int8Static,
    ranges: &'a BTreeMap<ValueId, (f32, f32)>,
    protection: &'a Protection,
    embeddings: HashSet<ValueId>,
    read_counts: HashMap<ValueId, usize>,
    marks: Marks,
}

pub fn mark(
    pass: &mut Pass,
    options: &Int8Static,
    ranges: &BTreeMap<ValueId, (f32, f32)>,
    protection: &Protection,
) -> Marks {
    let nodes = pass.select(|graph, node| options.ops.contains(graph[node].standard_op()));
    let (nodes, nested): (Vec<NodeId>, Vec<NodeId>) = nodes
        .into_iter()
        .partition(|node| pass.graph[*node].scope == ScopeId::MAIN);
    nested
        .into_iter()
        .for_each(|node| pass.leave_node(node, "in a subgraph, which calibration cannot watch"));
    let graph = &pass.graph;
    let mut read_counts = HashMap::new();
    graph
        .slots()
        .into_iter()
        .for_each(|(_, value)| *read_counts.entry(value).or_default() += 1);
    let mut marker = Marker {
        pass,
        graph,
        options,
        ranges,
        protection,
        embeddings: products::embeddings(graph, &HashSet::new()),
        read_counts,
        marks: Marks::default(),
    };
    for node in nodes {
        if marker.visit(node).is_some() {
            marker.marks.nodes.insert(node);
        }
    }
    marker.marks
}

impl Marker<'_> {
    /// `None` if the node stays in float.
    fn visit(&mut self, id: NodeId) -> Option<()> {
        let node = &self.graph[id];
        let (op, input, output) = (node.standard_op(), node.input(0)?, node.output(0)?);
        let is_float = |value: &ValueId| self.graph[*value].ty == Type::FLOAT;
        if LAYERS.contains(&op) {
            return (is_float(&output) && !self.protection.always[output.0]
                || self.is_product(id, output))
            .then(|| self.layer(id, input, output));
        }
        let data = node
            .inputs
            .iter()
            .take(if ELEMENTWISE.contains(&op) || op == "Where" {
                usize::MAX
            } else {
                1
            });
        let floats: Vec<ValueId> = data
            .flatten()
            .chain([&output])
            .copied()
            .filter(is_float)
            .collect();
        if floats.is_empty()
            || floats
                .iter()
                .any(|value| self.protection.always[value.0] || self.protection.discrete[value.0])
        {
            return None;
        }
        match op {
            "Relu" | "Clip" => {
                self.marks.activations.get(&input)?;
                self.own(output)?;
                if self.is_needless(id, input, output) {
                    self.marks.activations.remove(&input);
                    self.marks.folded.push(id);
                }
            }
            "Where" => {
                (1..=2)
                    .all(|index| {
                        node.input(index)
                            .is_some_and(|branch| self.marks.activations.contains_key(&branch))
                    })
                    .then_some(())?;
                self.own(output)?;
            }
            "Gather" | "GatherElements" if self.constant(id, 0).is_some() => {
                let form = self
                    .constant(id, 0)
                    .filter(|form| form.weight.shape(self.graph).len() >= 2)?;
                self.marks.constants.push((Slot::Input(id, 0), form));
                self.marks.activations.insert(output, Owner::Table(form));
            }
            "Split" | "Pad" => {
                self.own(input)?;
                let fills = node.input(2).map(|fill| {
                    self.graph
                        .weight(fill)
                        .and_then(|fill| fill.tensor(self.graph).small_values())
                });
                if op == "Pad" && fills.is_some_and(|fill| fill != Some(vec![0.0])) {
                    self.own(output)?;
                } else {
                    let owner = self.marks.activations[&input];
                    self.marks
                        .activations
                        .extend(node.outputs.iter().flatten().map(|output| (*output, owner)));
                }
            }
            "Resize"
                if node
                    .float("extrapolation_value")
                    .is_some_and(|fill| fill != 0.0) =>
            {
                return None;
            }
            _ if PASSING.contains(&op) => {
                _ = self
                    .marks
                    .activations
                    .insert(output, *self.marks.activations.get(&input)?)
            }
            _ => {
                (0..node.inputs.len()).for_each(|index| self.operand(id, index));
                self.own(output);
            }
        }
        Some(())
    }

    /// A product still takes 8-bit operands when its result must stay in float, as masked scores must.
    fn is_product(&self, id: NodeId, output: ValueId) -> bool {
        let has_matrix = self
            .constant(id, 1)
            .is_some_and(|form| roles::is_matrix(form.weight.tensor(self.graph)));
        has_matrix && self.graph[output].ty == Type::FLOAT
    }

    fn layer(&mut self, id: NodeId, input: ValueId, output: ValueId) {
        let node = &self.graph[id];
        self.operand(id, 0);
        self.own(output);
        let Some(mut form) = self.constant(id, 1) else {
            return self.operand(id, 1);
        };
        if form.weight.transposed && self.embeddings.contains(&form.weight.source) {
            // A tied output layer transposes the embedding's one copy.
            let transpose = node
                .input(1)
                .and_then(|value| self.graph[value].producer)
                .filter(|node| self.graph[*node].standard_op() == "Transpose");
            return self.marks.constants.extend(
                transpose.and_then(|node| Some((Slot::Input(node, 0), self.constant(node, 0)?))),
            );
        }
        let shape = form.weight.shape(self.graph);
        let axis = match node.standard_op() {
            "Conv" => Some(0),
            "ConvTranspose" => (node.int("group").unwrap_or(1) == 1).then_some(1),
            "Gemm" => Some(usize::from(node.int("transB").unwrap_or(0) == 0)),
            "MatMul" => (shape.len() == 2).then_some(1),
            _ => None,
        };
        (form.scheme, form.axis) = (
            self.options.weight_scheme(),
            axis.filter(|axis| self.options.per_channel && *axis < shape.len()),
        );
        self.marks.constants.push((Slot::Input(id, 1), form));

        let is_unscaled = ["alpha", "beta"]
            .iter()
            .all(|factor| node.float(factor).is_none_or(|factor| factor == 1.0));
        let fits = |bias: &Weight| {
            form.axis
                .is_none_or(|axis| bias.shape(self.graph) == [shape[axis]])
        };
        let bias = self
            .constant(id, 2)
            .map(|bias| bias.weight)
            .filter(|bias| is_unscaled && fits(bias) && !bias.transposed);
        if let Some(bias) = bias.filter(|_| self.marks.activations.contains_key(&input)) {
            self.marks.biases.push(Bias {
                slot: Slot::Input(id, 2),
                bias,
                input,
                weight: form,
            });
        }
    }

    fn operand(&mut self, id: NodeId, index: usize) {
        match (self.constant(id, index), self.graph[id].input(index)) {
            (Some(form), _) => self.marks.constants.push((Slot::Input(id, index), form)),
            (None, Some(value)) => _ = self.own(value),
            (None, None) => {}
        }
    }

    /// A float32 constant, in the type of activations.
    fn constant(&self, id: NodeId, index: usize) -> Option<Form> {
        let (value, weight) = (
            self.graph[id].input(index)?,
            self.pass.float_weight(id, index)?,
        );
        let is_default = self.graph.is_overridable(weight.source)
            && !roles::is_matrix(weight.tensor(self.graph));
        let is_usable =
            self.graph[value].ty == Type::FLOAT && !self.protection.always[value.0] && !is_default;
        is_usable.then_some(Form {
            weight,
            scheme: self.options.activation_scheme(),
            axis: None,
        })
    }

    /// Marks an activation, with its own range unless it has one already.
    fn own(&mut self, value: ValueId) -> Option<()> {
        let is_softmax = self.graph.producer(value).is_some_and(|node| {
            node.standard_op() == "Softmax" && self.options.ops.contains("Softmax")
        });
        let (low, high) = if is_softmax {
            (0.0, 1.0)
        } else {
            *self.ranges.get(&value)?
        };
        (!self.protection.always[value.0] && self.graph[value].ty == Type::FLOAT).then_some(())?;
        self.marks
            .parameters
            .insert(value, self.options.activation_scheme().fit(low, high));
        self.marks
            .activations
            .entry(value)
            .or_insert(Owner::Activation(value));
        Some(())
    }

    /// Whether quantizing the output clamps at least as tightly as the node does, and nothing else needs its input.
    fn is_needless(&self, id: NodeId, input: ValueId, output: ValueId) -> bool {
        let bound = |index, default: f32| match self.graph[id].input(index) {
            Some(bound) => self
                .graph
                .weight(bound)?
                .tensor(self.graph)
                .small_values()?
                .first()
                .copied(),
            None => Some(default),
        };
        let bounds = if self.graph[id].standard_op() == "Relu" {
            Some((0.0, f32::MAX))
        } else {
            bound(1, f32::MIN).zip(bound(2, f32::MAX))
        };
        let (scale, zero) = self.marks.parameters[&output];
        let first = if self.options.activation_scheme().signed {
            -128
        } else {
            0
        };
        let covers = |(low, high): (f32, f32)| {
            (first - zero) as f32 * scale >= low - scale / 2.0
                && (first + 255 - zero) as f32 * scale <= high + scale / 2.0
        };
        let is_made_here = self.graph[input]
            .producer
            .is_some_and(|node| !self.marks.folded.contains(&node));
        bounds.is_some_and(covers) && self.read_counts[&input] == 1 && is_made_here
    }
}
