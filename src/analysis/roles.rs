//! Tells activations from the values that no conversion may blur: lengths, positions, scales and masks.
//!
//! Each list of booleans here has one entry for each value of the graph.

use super::operators::Operator;
use super::property::Property;
use crate::onnx::{DataType, Flow, FlowNode, Graph, Rule, Signature, TensorProto, ValueId};

// Reasons to leave a weight in float, as reports give them.
pub const NOT_CONSTANT: &str = "another weight of its node is computed";
pub const EXACT: &str = "feeds lengths, positions or scales";

/// An additive constant this large before a Softmax is a mask.
pub const MASK_MAGNITUDE: f32 = 1000.0;

/// Frequencies turn the few coordinates of a position into angles.
const MAX_COORDINATES: usize = 8;

/// Whether a unit sums products of its inputs, as layers with weights do.
pub fn is_layer(graph: &Graph, unit: &FlowNode) -> bool {
    Operator::of_unit(graph, unit).has(Property::Layer)
}

/// Whether a layer multiplies by `value`, which it does not by a bias or a mask. Those may be infinite.
pub fn reads_as_weight(graph: &Graph, unit: &FlowNode, value: ValueId) -> bool {
    let operator = Operator::of_unit(graph, unit);
    let is_weight_slot = |index: usize| index < 2 || operator.has(Property::WeightAt(index));
    let mut inputs = unit.indexed_inputs();
    operator.has(Property::Layer)
        && inputs.any(|(index, input)| input == value && is_weight_slot(index))
}

/// Whether a tensor is longer than one along two axes or more.
pub fn is_matrix(tensor: &TensorProto) -> bool {
    tensor.dims.iter().filter(|size| **size > 1).count() >= 2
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
    /// Each unlearned value that is added to scores before a Softmax, after the index of the unit that adds it.
    pub masks: Vec<(usize, ValueId)>,
}

impl Roles {
    pub fn of(graph: &Graph, flow: &Flow) -> Self {
        let fixed = find_fixed(graph, flow);
        let learned = find_learned(graph, flow, &fixed);
        let exact = find_exact(graph, flow, &learned);
        let scores = find_scores(graph, flow);
        let masks = find_masks(graph, flow, &learned, &scores);
        Self {
            fixed,
            learned,
            exact,
            scores,
            masks,
        }
    }

    /// Marks `values` and the unlearned floats that they are computed from.
    pub fn with_sources(
        &self,
        graph: &Graph,
        flow: &Flow,
        values: impl IntoIterator<Item = ValueId>,
    ) -> Vec<bool> {
        mark_unlearned_sources(graph, flow, &self.learned, values)
    }

    /// Whether a unit turns small errors of unlearned inputs into large ones.
    pub fn amplifies_errors(&self, graph: &Graph, unit: &FlowNode) -> bool {
        amplifies_errors(graph, unit, &self.learned)
    }
}

/// The values whose logarithm is taken, perhaps after a floor or an offset: their small entries matter most.
pub fn feeds_log(graph: &Graph, flow: &Flow) -> Vec<bool> {
    feeds(graph, flow, |op, _| op == "Log")
}

/// The values that reach a standard operator's input, picked by its position, with only shifts, scales or limits
/// between.
pub fn feeds(graph: &Graph, flow: &Flow, is_wanted: impl Fn(&str, usize) -> bool) -> Vec<bool> {
    let mut wanted = Vec::new();
    for unit in &flow.units {
        for (index, input) in unit.indexed_inputs() {
            if is_wanted(unit.op(graph), index) {
                wanted.push(input);
            }
        }
    }
    flow.mark_backward(wanted, |unit, _, input| {
        moves_or_adjusts(graph, unit) && !is_whole_number(graph, input)
    })
}

fn find_fixed(graph: &Graph, flow: &Flow) -> Vec<bool> {
    let constants = graph
        .value_ids()
        .map(|value| graph.constant(value).is_some());
    flow.mark_forward(constants.collect(), |unit, fixed| {
        if unit.op(graph) == "ConstantOfShape" {
            return true;
        }
        let takes_shape = Operator::of_unit(graph, unit).has(Property::TakesShape);
        let mut data = unit
            .indexed_inputs()
            .filter(|(index, _)| *index == 0 || !takes_shape);
        !unit.reads.is_empty() && data.all(|(_, input)| fixed[input.0])
    })
}

fn find_learned(graph: &Graph, flow: &Flow, fixed: &[bool]) -> Vec<bool> {
    let matrices = graph
        .value_ids()
        .map(|value| graph.constant(value).is_some_and(is_matrix));
    let from_matrix = flow.mark_forward(matrices.collect(), |unit, from_matrix| {
        !Operator::of_unit(graph, unit).has(Property::ReadsOnlyShape)
            && unit.reads_marked(from_matrix)
    });
    let is_weight = |value: ValueId| from_matrix[value.0] && fixed[value.0];

    let is_angle = feeds(graph, flow, |op, _| matches!(op, "Sin" | "Cos"));

    flow.mark_forward(vec![false; fixed.len()], |unit, learned| {
        let reads_learned = unit.reads_marked(learned);
        if is_layer(graph, unit) {
            let has_weight = unit.indexed_inputs().any(|(index, input)| {
                is_weight(input) && !Operator::of_unit(graph, unit).has(Property::MaskAt(index))
            });
            return reads_learned || (has_weight && !applies_frequencies(graph, unit, &is_angle));
        }
        // A shape or an index that is taken from an activation is exact again.
        reads_learned
            && !unit
                .writes
                .iter()
                .all(|output| is_whole_number(graph, *output))
    })
}

fn applies_frequencies(graph: &Graph, layer: &FlowNode, is_angle: &[bool]) -> bool {
    if !layer.writes_marked(is_angle) {
        return false;
    }
    let node = &graph[layer.node];
    layer.indexed_inputs().any(|(index, input)| {
        let Some(shape) = graph.weight(input).map(|weight| weight.shape(graph)) else {
            return false;
        };
        let summed = match (layer.op(graph), index, &shape[..]) {
            ("Einsum", _, [first, last]) => first.min(last),
            ("Gemm", 0, [first, _]) if node.is_set("transA") => first,
            ("Gemm", 1, [_, last]) if node.is_set("transB") => last,
            ("MatMul" | "Gemm", 0, [.., last]) => last,
            ("MatMul" | "Gemm", 1, [.., rows, _]) => rows,
            _ => return false,
        };
        *summed <= MAX_COORDINATES
    })
}

fn find_exact(graph: &Graph, flow: &Flow, learned: &[bool]) -> Vec<bool> {
    let mut needed_exactly = Vec::new();
    for unit in &flow.units {
        let amplifies = amplifies_errors(graph, unit, learned);
        for (index, input) in unit.indexed_inputs() {
            if amplifies || is_parameter(graph, unit, index) {
                needed_exactly.push(input);
            }
        }
    }
    mark_unlearned_sources(graph, flow, learned, needed_exactly)
}

fn find_scores(graph: &Graph, flow: &Flow) -> Vec<bool> {
    let mut scores = Vec::new();
    for unit in &flow.units {
        let operator = Operator::of_unit(graph, unit);
        for (index, input) in unit.indexed_inputs() {
            if operator.has_any(&[Property::TakesScores, Property::MaskAt(index)]) {
                scores.push(input);
            }
        }
    }
    flow.mark_backward(scores, |unit, _, _| moves_or_adjusts(graph, unit))
}

fn find_masks(
    graph: &Graph,
    flow: &Flow,
    learned: &[bool],
    scores: &[bool],
) -> Vec<(usize, ValueId)> {
    let mut masks = Vec::new();
    for (index, unit) in flow.units.iter().enumerate() {
        let gives_scores = unit
            .writes
            .iter()
            .any(|output| scores[output.0] && learned[output.0]);
        let operator = Operator::of_unit(graph, unit);
        let adds_to_scores = gives_scores && operator.has(Property::Adds);
        for (position, input) in unit.indexed_inputs() {
            let is_added = adds_to_scores || operator.has(Property::MaskAt(position));
            if is_added && !learned[input.0] && !is_whole_number(graph, input) {
                masks.push((index, input));
            }
        }
    }
    masks
}

fn mark_unlearned_sources(
    graph: &Graph,
    flow: &Flow,
    learned: &[bool],
    values: impl IntoIterator<Item = ValueId>,
) -> Vec<bool> {
    let is_unlearned_float = |value: ValueId| !learned[value.0] && !is_whole_number(graph, value);
    let seeds = values
        .into_iter()
        .filter(|value| is_unlearned_float(*value));
    flow.mark_backward(seeds, |unit, index, input| {
        let gives_only_type = unit.op(graph) == "CastLike" && index == 1;
        is_unlearned_float(input) && !gives_only_type
    })
}

fn amplifies_errors(graph: &Graph, unit: &FlowNode, learned: &[bool]) -> bool {
    if unit.reads_marked(learned) {
        return false;
    }
    let operator = Operator::of_unit(graph, unit);
    if operator.has(Property::Casts) {
        let mut elements = unit
            .writes
            .iter()
            .filter_map(|output| graph[*output].ty.element());
        return elements.any(DataType::is_integer);
    }
    operator.has_any(&[Property::AmplifiesErrors, Property::Compares])
}

/// Whether an input sets how a unit works, as a scale does, and is not its data.
fn is_parameter(graph: &Graph, unit: &FlowNode, index: usize) -> bool {
    if index == 0 {
        return false;
    }
    if Operator::of_unit(graph, unit).has(Property::ExactParameters) {
        return true;
    }
    // An input that must be float32, whatever type the data has, is one too.
    Signature::of(graph, &graph[unit.node])
        .is_some_and(|signature| signature.input(index) == Rule::Fixed(DataType::Float))
}

fn moves_or_adjusts(graph: &Graph, unit: &FlowNode) -> bool {
    Operator::of_unit(graph, unit).has_any(&[Property::Moves, Property::Adjusts])
}

fn is_whole_number(graph: &Graph, value: ValueId) -> bool {
    let element = graph[value].ty.element();
    element.is_some_and(|element| element.is_integer() || element == DataType::Bool)
}
