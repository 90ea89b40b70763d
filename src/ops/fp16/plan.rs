//! Decides the precision of every value, and of every place that reads one.

use std::collections::{HashMap, HashSet};

use super::narrow::Constants;
use crate::onnx::{Flow, FlowNode, Graph, Rule, ScopeId, Signature, Slot, Type, ValueId};
use crate::ops::shared::hazards::{Hazards, is_out_of_range};
use crate::ops::shared::pass::LARGE_ELEMENTS;
use crate::ops::shared::roles::{is_layer, only_moves};

/// A smaller constant that is read in float32 is stored so. A larger one is stored in half and widened.
const SMALL_ELEMENTS: usize = 1024;
/// Above this size a constant is a weight, whatever it feeds.
const MAX_EXACT_ELEMENTS: usize = 1 << 18;

/// Operators that accept float16 on paper, but lose too much in it or have no such kernel anywhere.
const FLOAT_OPS: &[&str] = &[
    "AffineGrid",
    "BitCast",
    "CumProd",
    "CumSum",
    "DFT",
    "DequantizeLinear",
    "Det",
    "GridSample",
    "LpNormalization",
    "MeanVarianceNormalization",
    "Multinomial",
    "OneHot",
    "QuantizeLinear",
    "Range",
    "ReduceL2",
    "ReduceLogSum",
    "ReduceLogSumExp",
    "RoiAlign",
    "STFT",
    "TreeEnsemble",
];

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Half,
    /// Only moves values, so it takes the precision that needs fewer Casts.
    Either,
    Float,
    /// Float32, and its constants too.
    Untouched(&'static str),
}

#[derive(Default)]
pub struct Plan {
    /// The float32 values that become half.
    pub half_values: HashSet<ValueId>,
    /// The places that read half. Other places read float32, but for those in `indifferent`.
    pub half_slots: HashSet<Slot>,
    pub indifferent: HashSet<Slot>,
    /// Why constants stay float32.
    pub reasons: HashMap<ValueId, &'static str>,
}

impl Plan {
    pub fn new(
        graph: &Graph,
        flow: &Flow,
        constants: &Constants,
        hazards: &Hazards,
        vetoes: &[Option<&'static str>],
        keep_io: bool,
    ) -> Self {
        let mode = |(index, unit): (usize, &FlowNode)| match vetoes[index]
            .or_else(|| obstacle(graph, unit))
        {
            Some(reason) => Mode::Untouched(reason),
            None if hazards.risky[index] || needs_float(graph, unit) => Mode::Float,
            None if only_moves(unit.op(graph)) => Mode::Either,
            None => Mode::Half,
        };
        let mut modes: Vec<Mode> = flow.units.iter().enumerate().map(mode).collect();
        let mut plan = Self::default();
        if !keep_io {
            let main = &graph[ScopeId::MAIN];
            let inputs = main
                .inputs
                .iter()
                .filter(|input| graph.constant(**input).is_none());
            plan.half_values
                .extend(inputs.filter(|input| graph[**input].ty == Type::FLOAT));
            plan.half_slots
                .extend((0..main.outputs.len()).map(|index| Slot::Output(ScopeId::MAIN, index)));
        }
        for unit in flow
            .units
            .iter()
            .filter(|unit| matches!(unit.op(graph), "Cast" | "Shape" | "Size"))
        {
            plan.indifferent
                .extend(unit.reads.iter().map(|(slot, _)| *slot));
        }
        plan.add_half_units(graph, flow, &modes);
        plan.settle_movers(graph, flow, &mut modes);
        plan.add_half_units(graph, flow, &modes);
        plan.place_constants(graph, flow, constants, &modes, hazards);
        plan
    }

    fn add_half_units(&mut self, graph: &Graph, flow: &Flow, modes: &[Mode]) {
        for (unit, _) in flow
            .units
            .iter()
            .zip(modes)
            .filter(|(_, mode)| **mode == Mode::Half)
        {
            let node = &graph[unit.node];
            let signature = Signature::of(graph, node).filter(|_| !unit.is_link);
            let switches = |rule: Option<Rule>| !matches!(rule, Some(Rule::Fixed(_)));
            for ((slot, _), (index, _)) in unit.reads.iter().zip(unit.indexed_inputs()) {
                let is_region = unit.op(graph) == "Resize" && index > 0;
                if switches(signature.map(|signature| signature.input(index))) && !is_region {
                    self.half_slots.insert(*slot);
                }
            }
            for value in unit
                .writes
                .iter()
                .filter(|value| graph[**value].ty == Type::FLOAT)
            {
                let index = node
                    .outputs
                    .iter()
                    .position(|output| *output == Some(*value));
                if switches(
                    signature
                        .zip(index)
                        .map(|(signature, index)| signature.output(index)),
                ) {
                    self.half_values.insert(*value);
                }
            }
        }
    }

    /// A unit that only moves values stays float32 if they come as such and are wanted as such further on.
    fn settle_movers(&self, graph: &Graph, flow: &Flow, modes: &mut [Mode]) {
        let is_mover = |value: &ValueId| {
            flow.writer(*value)
                .is_some_and(|unit| modes[unit] == Mode::Either)
        };
        let moves = |unit: &FlowNode| {
            unit.writes
                .iter()
                .any(|value| is_mover(value) && graph[*value].ty == Type::FLOAT)
        };
        let is_half = |value: ValueId| {
            let is_weight = graph
                .constant(value)
                .is_some_and(|tensor| tensor.element_count() >= SMALL_ELEMENTS);
            self.half_values.contains(&value) || is_weight && graph[value].ty == Type::FLOAT
        };
        let comes_half =
            flow.mark_forward(graph.value_ids().map(is_half).collect(), |unit, half| {
                moves(unit)
                    && unit
                        .inputs()
                        .any(|value| half[value.0] && graph[value].ty == Type::FLOAT)
            });
        let moved: HashSet<Slot> = flow
            .units
            .iter()
            .filter(|unit| moves(unit))
            .flat_map(|unit| &unit.reads)
            .map(|(slot, _)| *slot)
            .collect();
        let reads_float = |slot: &Slot| {
            !self.half_slots.contains(slot) && !moved.contains(slot) && !self.ignores(graph, *slot)
        };
        let wanted = graph
            .slots()
            .into_iter()
            .filter(|(slot, _)| reads_float(slot))
            .map(|(_, value)| value);
        let is_wanted = flow.mark_backward(wanted, |unit, _, _| moves(unit));
        let stays_float = |unit: &FlowNode| {
            unit.writes
                .iter()
                .any(|value| is_wanted[value.0] && !comes_half[value.0])
        };
        let settled: Vec<bool> = flow.units.iter().map(stays_float).collect();
        for (mode, stays_float) in modes
            .iter_mut()
            .zip(settled)
            .filter(|(mode, _)| **mode == Mode::Either)
        {
            *mode = if stays_float { Mode::Float } else { Mode::Half };
        }
    }

    /// Whether a place needs no precision at all.
    fn ignores(&self, graph: &Graph, slot: Slot) -> bool {
        matches!(slot, Slot::Input(node, _) if matches!(graph[node].standard_op(), "Shape" | "Size"))
    }

    fn place_constants(
        &mut self,
        graph: &Graph,
        flow: &Flow,
        constants: &Constants,
        modes: &[Mode],
        hazards: &Hazards,
    ) {
        let float_reads = graph
            .slots()
            .into_iter()
            .filter(|(slot, _)| !self.half_slots.contains(slot) && !self.ignores(graph, *slot));
        let read_in_float: HashSet<ValueId> = float_reads.map(|(_, value)| value).collect();
        // What an untouched node reads keeps its bits, also when it arrives through an Identity or a Transpose.
        let mut pinned = HashMap::new();
        for (unit, mode) in flow.units.iter().zip(modes) {
            if let Mode::Untouched(reason) = mode {
                pinned.extend(
                    unit.inputs()
                        .filter_map(|input| Some((graph.weight(input)?.source, *reason))),
                );
            }
        }
        let layers = flow
            .units
            .iter()
            .filter(|unit| is_layer(graph, unit) || unit.op(graph) == "Gather");
        let weights: HashSet<ValueId> = layers
            .flat_map(FlowNode::inputs)
            .filter_map(|input| Some(graph.weight(input)?.source))
            .collect();
        for (value, narrowed) in constants {
            let count = graph
                .constant(*value)
                .map_or(0, |tensor| tensor.element_count());
            let is_output =
                graph[graph[*value].scope].outputs.contains(value) && read_in_float.contains(value);
            let reason = match pinned.get(value) {
                Some(reason) => Some(*reason),
                None if is_out_of_range(narrowed.magnitude.largest)
                    || hazards.wide[value.0] && count < SMALL_ELEMENTS =>
                {
                    Some("outside the range of fp16")
                }
                None if hazards.roles.exact[value.0] && count <= MAX_EXACT_ELEMENTS => {
                    Some("feeds lengths, positions or scales")
                }
                None if graph.is_overridable(*value)
                    && (count < LARGE_ELEMENTS || !weights.contains(value)) =>
                {
                    Some("the default of an input")
                }
                None if is_output || narrowed.half.is_none() => Some("a graph output"),
                None if read_in_float.contains(value)
                    && (count < SMALL_ELEMENTS || hazards.wide[value.0]) =>
                {
                    Some("read in float32")
                }
                None => None,
            };
            match reason {
                Some(reason) => _ = self.reasons.insert(*value, reason),
                None => _ = self.half_values.insert(*value),
            }
        }
    }
}

/// Why the operator's rules rule out half precision.
fn obstacle(graph: &Graph, unit: &FlowNode) -> Option<&'static str> {
    if unit
        .inputs()
        .chain(unit.writes.iter().copied())
        .any(|value| graph[value].ty.element().is_none())
    {
        return Some("read beside a sequence or a value of unknown type");
    }
    let node = &graph[unit.node];
    let Some(signature) = Signature::of(graph, node) else {
        return Some("read by an unknown operator");
    };
    let inputs = node
        .inputs
        .iter()
        .enumerate()
        .map(|(index, value)| (signature.input(index), *value));
    let outputs = node
        .outputs
        .iter()
        .enumerate()
        .map(|(index, value)| (signature.output(index), *value));
    let floats: Vec<Rule> = inputs
        .chain(outputs)
        .filter(|(_, v)| v.is_some_and(|v| graph[v].ty == Type::FLOAT))
        .map(|(rule, _)| rule)
        .collect();
    let refuses = floats.iter().any(|rule| {
        matches!(
            rule,
            Rule::Any
                | Rule::Variable {
                    allows_half: false,
                    ..
                }
        )
    }) || !floats.is_empty()
        && floats.iter().all(|rule| matches!(rule, Rule::Fixed(_)));
    (refuses && !unit.is_link).then_some("read by an operator without fp16")
}

fn needs_float(graph: &Graph, unit: &FlowNode) -> bool {
    let node = &graph[unit.node];
    let Some(signature) = Signature::of(graph, node).filter(|_| !unit.is_link) else {
        return false;
    };
    // Where an attribute or a default sets a result's type, it stays. The plan retargets only these two.
    let is_retargeted = matches!(node.standard_op(), "Cast" | "ConstantOfShape");
    let is_bound = |rule: Rule| {
        unit.indexed_inputs()
            .any(|(index, _)| signature.input(index) == rule)
    };
    let sets_own_type = node.outputs.iter().enumerate().any(|(index, output)| {
        let rule = signature.output(index);
        output.is_some_and(|output| graph[output].ty == Type::FLOAT)
            && matches!(rule, Rule::Variable { .. })
            && !is_bound(rule)
    });
    // ONNX Runtime has fp16 kernels for these, which throw when asked to reduce.
    let scatters_sums = node.op_type().starts_with("Scatter")
        && node.text("reduction").is_some_and(|kind| kind != b"none");
    let inherits_type = matches!(
        node.standard_op(),
        "RandomNormalLike" | "RandomUniformLike" | "EyeLike" | "Bernoulli"
    );
    sets_own_type && !is_retargeted
        || scatters_sums
        || inherits_type
        || FLOAT_OPS.contains(&node.op_type())
}
