//! Decides the precision of every value, and of every place that reads one.

use super::constants::{ConstantUses, SMALL_ELEMENTS};
use super::interface::HalfInterface;
use super::precision::{HalfAnalysis, Precision};
use super::slot_set::SlotSet;
use crate::analysis::operators::{Operator, Property};
use crate::onnx::{Flow, FlowNode, Graph, Rule, ScopeId, Signature, Slot, Type, ValueId};
use crate::ops::shared::pass::LARGE_ELEMENTS;

/// Each list of booleans has one entry for each value of the graph.
pub struct HalfPlan {
    /// The float32 values that become half.
    pub is_half: Vec<bool>,
    /// The places that read half.
    pub half_slots: SlotSet,
    /// The constants that stay in float32, each with the reason.
    pub kept: Vec<(ValueId, &'static str)>,
    /// Those of them that a reader of half gets as a second constant, and not through a Cast.
    pub is_copied: Vec<bool>,
}

impl HalfPlan {
    pub fn new(analysis: &HalfAnalysis, interface: &HalfInterface) -> Self {
        let graph = analysis.graph;
        let flow = analysis.flow;
        let mut plan = Self {
            is_half: vec![false; graph.value_ids().len()],
            half_slots: SlotSet::empty(graph),
            kept: Vec::new(),
            is_copied: vec![false; graph.value_ids().len()],
        };
        plan.add_interface(interface);
        let precisions = analysis.precisions();
        for (unit, precision) in flow.units.iter().zip(&precisions) {
            if *precision == Precision::Half {
                plan.add_unit(graph, unit);
            }
        }
        plan.add_movers(graph, flow, &precisions);
        plan.add_constants(analysis, &precisions);
        plan
    }

    fn add_interface(&mut self, interface: &HalfInterface) {
        for input in &interface.inputs {
            self.is_half[input.0] = true;
        }
        for index in &interface.outputs {
            self.half_slots.insert(Slot::Output(ScopeId::MAIN, *index));
        }
    }

    /// Has a unit read and write half, wherever its operator does not fix the type.
    fn add_unit(&mut self, graph: &Graph, unit: &FlowNode) {
        let node = &graph[unit.node];
        let signature = match Signature::of(graph, node) {
            Some(signature) if !unit.is_link => signature,
            _ => return self.add_link(graph, unit),
        };
        for (index, input) in node.inputs.iter().enumerate() {
            let is_fixed = matches!(signature.input(index), Rule::Fixed(_));
            if input.is_some() && !is_fixed {
                self.half_slots.insert(Slot::Input(unit.node, index));
            }
        }
        for (index, output) in node.outputs.iter().enumerate() {
            let is_fixed = matches!(signature.output(index), Rule::Fixed(_));
            if let Some(output) = *output
                && graph[output].ty == Type::FLOAT
                && !is_fixed
            {
                self.is_half[output.0] = true;
            }
        }
    }

    fn add_link(&mut self, graph: &Graph, link: &FlowNode) {
        for (slot, _) in &link.reads {
            self.half_slots.insert(*slot);
        }
        for &output in &link.writes {
            if graph[output].ty == Type::FLOAT {
                self.is_half[output.0] = true;
            }
        }
    }

    /// A mover is a unit that only moves values. It works in half, unless its values come in
    /// float32 and are wanted in float32 further on, where half would only add two Casts.
    fn add_movers(&mut self, graph: &Graph, flow: &Flow, precisions: &[Precision]) {
        let mut movers = Vec::new();
        let mut is_moved_float = vec![false; self.is_half.len()];
        for (unit, precision) in flow.units.iter().zip(precisions) {
            if *precision == Precision::Either {
                movers.push(unit);
                for &output in &unit.writes {
                    is_moved_float[output.0] = graph[output].ty == Type::FLOAT;
                }
            }
        }
        let comes_in_half = self.comes_in_half(graph, flow, &is_moved_float);
        let is_wanted = self.wanted_in_float32(graph, flow, &is_moved_float);
        for mover in movers {
            let stays_float32 = mover
                .writes
                .iter()
                .any(|output| is_wanted[output.0] && !comes_in_half[output.0]);
            if !stays_float32 {
                self.add_unit(graph, mover);
            }
        }
    }

    /// The values that are half so far, the weights, and all that movers make of either.
    fn comes_in_half(&self, graph: &Graph, flow: &Flow, is_moved_float: &[bool]) -> Vec<bool> {
        let mut sources = self.is_half.clone();
        for value in graph.value_ids() {
            if let Some(tensor) = graph.constant(value)
                && graph[value].ty == Type::FLOAT
                && tensor.element_count() >= SMALL_ELEMENTS
            {
                sources[value.0] = true;
            }
        }
        flow.mark_forward(sources, |unit, comes_in_half| {
            unit.writes_marked(is_moved_float)
                && unit
                    .inputs()
                    .any(|input| comes_in_half[input.0] && graph[input].ty == Type::FLOAT)
        })
    }

    /// The values that reach a reader of float32, directly or through movers.
    fn wanted_in_float32(&self, graph: &Graph, flow: &Flow, is_moved_float: &[bool]) -> Vec<bool> {
        let mut undecided = SlotSet::empty(graph);
        for unit in &flow.units {
            if unit.writes_marked(is_moved_float) {
                for (slot, _) in &unit.reads {
                    undecided.insert(*slot);
                }
            }
        }
        let mut wanted = Vec::new();
        for (slot, value) in graph.slots() {
            if self.reads_float32(graph, slot) && !undecided.contains(slot) {
                wanted.push(value);
            }
        }
        flow.mark_backward(wanted, |unit, _, _| unit.writes_marked(is_moved_float))
    }

    fn add_constants(&mut self, analysis: &HalfAnalysis, precisions: &[Precision]) {
        let graph = analysis.graph;
        let mut is_read_in_float32 = vec![false; self.is_half.len()];
        for (slot, value) in graph.slots() {
            if self.reads_float32(graph, slot) {
                is_read_in_float32[value.0] = true;
            }
        }
        let uses = ConstantUses::new(analysis, precisions, is_read_in_float32);
        for &constant in analysis.magnitudes.keys() {
            let Some(tensor) = graph.constant(constant) else {
                continue;
            };
            let size = tensor.element_count();
            let Some(reason) = uses.reason_to_keep(constant, size) else {
                self.is_half[constant.0] = true;
                continue;
            };
            self.kept.push((constant, reason));
            // A copy of an input's default would not follow what the caller feeds.
            self.is_copied[constant.0] = size < LARGE_ELEMENTS
                && !graph.is_overridable(constant)
                && analysis.has_selected_reader(constant);
        }
    }

    fn reads_float32(&self, graph: &Graph, slot: Slot) -> bool {
        !self.half_slots.contains(slot) && !reads_only_shape(graph, slot)
    }
}

/// Whether a place takes either precision as it comes, and so never needs a Cast before it.
pub fn takes_any_precision(graph: &Graph, slot: Slot) -> bool {
    let is_cast = matches!(slot, Slot::Input(node, _) if graph[node].standard_op() == "Cast");
    is_cast || reads_only_shape(graph, slot)
}

fn reads_only_shape(graph: &Graph, slot: Slot) -> bool {
    match slot {
        Slot::Input(node, _) => Operator::of(&graph[node]).has(Property::ReadsOnlyShape),
        Slot::Output(..) => false,
    }
}
