//! Tells activations from the values that no conversion may blur: lengths, positions, scales and masks.

use crate::onnx::{DataType, Flow, FlowNode, Graph, Rule, Signature, TensorProto, ValueId};

pub const NOT_CONSTANT: &str = "another weight of its node is computed";
pub const EXACT: &str = "feeds lengths, positions or scales";
pub const FILTER_BANK: &str = "a filter bank before a logarithm";
/// An additive constant this large before a Softmax is a mask.
pub const MASK_MAGNITUDE: f32 = 1000.0;

/// Operators that pick or rearrange values without computing, so that rounding before or after is the same.
pub fn only_moves(op: &str) -> bool {
    const OPS: &[&str] = &[
        "Cast",
        "CastLike",
        "Compress",
        "Concat",
        "ConstantOfShape",
        "DepthToSpace",
        "Dropout",
        "Expand",
        "Flatten",
        "Gather",
        "GatherElements",
        "GatherND",
        "Identity",
        "Pad",
        "Reshape",
        "ReverseSequence",
        "Slice",
        "SpaceToDepth",
        "Split",
        "Squeeze",
        "Tile",
        "Transpose",
        "Trilu",
        "Unsqueeze",
        "Where",
    ];
    OPS.contains(&op)
}

pub fn compares(op: &str) -> bool {
    matches!(
        op,
        "Equal" | "Less" | "LessOrEqual" | "Greater" | "GreaterOrEqual"
    )
}

/// Whether a unit sums products of its inputs, as layers with weights do.
pub fn is_layer(graph: &Graph, unit: &FlowNode) -> bool {
    const MARKS: &[&str] = &[
        "MatMul",
        "Gemm",
        "Conv",
        "Einsum",
        "Attention",
        "LSTM",
        "GRU",
        "RNN",
        "MoE",
    ];
    !unit.is_link
        && MARKS
            .iter()
            .any(|mark| graph[unit.node].op_type().contains(mark))
}

pub fn is_matrix(tensor: &TensorProto) -> bool {
    tensor.dims.iter().filter(|size| **size > 1).count() >= 2
}

fn is_whole_number(graph: &Graph, value: ValueId) -> bool {
    graph[value]
        .ty
        .element()
        .is_some_and(|element| element.is_integer() || element == DataType::Bool)
}

pub struct Roles {
    /// Made from constants alone, though perhaps stretched to a computed shape.
    pub fixed: Vec<bool>,
    /// Downstream of a layer with a weight matrix: approximate by nature.
    pub learned: Vec<bool>,
    /// Decides an index, a length, a comparison, a scale or a phase, and is not learned.
    pub exact: Vec<bool>,
    /// On the way to a Softmax.
    pub scores: Vec<bool>,
    /// Each unlearned value that is added to scores before a Softmax, with the unit that adds it.
    pub masks: Vec<(usize, ValueId)>,
}

impl Roles {
    pub fn of(graph: &Graph, flow: &Flow) -> Self {
        let constants = |wanted: fn(&TensorProto) -> bool| {
            graph
                .value_ids()
                .map(|value| graph.constant(value).is_some_and(wanted))
                .collect::<Vec<bool>>()
        };
        let fixed = flow.mark_forward(constants(|_| true), |unit, fixed| {
            let is_shape = |index| {
                index > 0 && matches!(unit.op(graph), "Expand" | "Reshape" | "Slice" | "Tile")
            };
            unit.op(graph) == "ConstantOfShape"
                || !unit.reads.is_empty()
                    && unit
                        .indexed_inputs()
                        .all(|(index, input)| fixed[input.0] || is_shape(index))
        });
        let from_matrix = flow.mark_forward(constants(is_matrix), |unit, marks| {
            !matches!(unit.op(graph), "Shape" | "Size") && unit.inputs().any(|input| marks[input.0])
        });
        let learned = flow.mark_forward(vec![false; fixed.len()], |unit, learned| {
            if is_layer(graph, unit) {
                return unit
                    .inputs()
                    .any(|input| learned[input.0] || from_matrix[input.0] && fixed[input.0]);
            }
            unit.inputs().any(|input| learned[input.0])
                && !unit
                    .writes
                    .iter()
                    .all(|value| is_whole_number(graph, *value))
        });
        let mut roles = Self {
            fixed,
            learned,
            exact: Vec::new(),
            scores: Vec::new(),
            masks: Vec::new(),
        };
        let seeds = flow
            .units
            .iter()
            .flat_map(|unit| roles.exact_inputs(graph, unit));
        roles.exact = roles.with_sources(graph, flow, seeds);
        let softmaxes = flow
            .units
            .iter()
            .filter(|unit| matches!(unit.op(graph), "Softmax" | "LogSoftmax"));
        roles.scores = flow.mark_backward(softmaxes.flat_map(FlowNode::inputs), |unit, _, _| {
            adjusts(unit.op(graph))
        });
        roles.masks = roles.find_masks(graph, flow);
        roles
    }

    /// Marks `values` and the unlearned floats that they are computed from.
    pub fn with_sources(
        &self,
        graph: &Graph,
        flow: &Flow,
        values: impl IntoIterator<Item = ValueId>,
    ) -> Vec<bool> {
        let counts = |value: ValueId| !self.learned[value.0] && !is_whole_number(graph, value);
        flow.mark_backward(
            values.into_iter().filter(|value| counts(*value)),
            |unit, index, input| counts(input) && !(unit.op(graph) == "CastLike" && index == 1),
        )
    }

    /// Whether a unit turns small errors of unlearned inputs into large ones.
    pub fn amplifies_errors(&self, graph: &Graph, unit: &FlowNode) -> bool {
        let amplifies = match unit.op(graph) {
            "Cast" | "CastLike" => unit
                .writes
                .iter()
                .any(|value| graph[*value].ty.element().is_some_and(DataType::is_integer)),
            "Floor" | "Ceil" | "Round" | "Mod" | "Range" | "Sin" | "Cos" | "Tan" | "OneHot" => true,
            op => compares(op),
        };
        amplifies && !unit.inputs().any(|input| self.learned[input.0])
    }

    fn exact_inputs(&self, graph: &Graph, unit: &FlowNode) -> Vec<ValueId> {
        let all = self.amplifies_errors(graph, unit);
        let signature = Signature::of(graph, &graph[unit.node]).filter(|_| !unit.is_link);
        let is_parameter = |index: usize| match unit.op(graph) {
            "Resize" | "Upsample" | "GridSample" | "RoiAlign" | "QuantizeLinear"
            | "DequantizeLinear" => index > 0,
            _ => {
                index > 0
                    && signature.is_some_and(|signature| {
                        signature.input(index) == Rule::Fixed(DataType::Float)
                    })
            }
        };
        unit.indexed_inputs()
            .filter(|(index, _)| all || is_parameter(*index))
            .map(|(_, input)| input)
            .collect()
    }

    fn find_masks(&self, graph: &Graph, flow: &Flow) -> Vec<(usize, ValueId)> {
        let adds = flow.units.iter().enumerate().filter(|(_, unit)| {
            matches!(unit.op(graph), "Add" | "Sub" | "Sum")
                && unit
                    .writes
                    .iter()
                    .any(|v| self.scores[v.0] && self.learned[v.0])
        });
        adds.flat_map(|(index, unit)| {
            unit.inputs()
                .filter(|v| !self.learned[v.0])
                .map(move |v| (index, v))
        })
        .collect()
    }
}

/// Operators that shift, scale, bound or move values.
fn adjusts(op: &str) -> bool {
    only_moves(op)
        || matches!(
            op,
            "Add" | "Sub" | "Sum" | "Mul" | "Div" | "Max" | "Min" | "Clip"
        )
}

/// The values whose logarithm is taken, perhaps after a floor or an offset: their small entries matter most.
pub fn feeds_log(graph: &Graph, flow: &Flow) -> Vec<bool> {
    feeds(graph, flow, |op, _| op == "Log")
}

/// The values that reach an operator's input, picked by its position, with only shifts, scales or bounds between.
pub fn feeds(graph: &Graph, flow: &Flow, is_wanted: impl Fn(&str, usize) -> bool) -> Vec<bool> {
    let inputs = flow.units.iter().flat_map(|unit| {
        unit.indexed_inputs()
            .map(move |input| (unit.op(graph), input))
    });
    let seeds = inputs
        .filter(|(op, (index, _))| is_wanted(op, *index))
        .map(|(_, (_, value))| value);
    flow.mark_backward(seeds, |unit, _, input| {
        adjusts(unit.op(graph)) && !is_whole_number(graph, input)
    })
}
