//! What is known of a graph before the search for hazards, and the small questions that each stage asks of it.

use std::collections::BTreeMap;

use super::limits;
use super::magnitudes::find_magnitudes;
use crate::analysis::operators::Operator;
use crate::analysis::property::Property;
use crate::analysis::roles::Roles;
use crate::kernels::range::Magnitude;
use crate::onnx::{Flow, FlowNode, Graph, Type, ValueId};

pub struct KnownValues<'a> {
    pub graph: &'a Graph,
    pub flow: &'a Flow,
    pub roles: Roles,
    magnitudes: Vec<Option<f32>>,
}

impl<'a> KnownValues<'a> {
    pub fn new(graph: &'a Graph, flow: &'a Flow, constants: &BTreeMap<ValueId, Magnitude>) -> Self {
        Self {
            graph,
            flow,
            roles: Roles::of(graph, flow),
            magnitudes: find_magnitudes(graph, flow, constants),
        }
    }

    /// Tests each value of the graph.
    pub fn mark(&self, test: impl Fn(ValueId) -> bool) -> Vec<bool> {
        self.graph.value_ids().map(test).collect()
    }

    pub fn no_marks(&self) -> Vec<bool> {
        vec![false; self.magnitudes.len()]
    }

    pub fn operator(&self, unit: &FlowNode) -> Operator<'a> {
        Operator::of_unit(self.graph, unit)
    }

    /// `None` unless a constant decides it.
    pub fn magnitude(&self, value: ValueId) -> Option<f32> {
        self.magnitudes[value.0]
    }

    pub fn is_tiny(&self, value: ValueId) -> bool {
        self.magnitude(value).is_some_and(limits::is_tiny)
    }

    pub fn is_float(&self, value: ValueId) -> bool {
        self.graph[value].ty == Type::FLOAT
    }

    pub fn has_float_result(&self, unit: &FlowNode) -> bool {
        unit.writes.iter().any(|output| self.is_float(*output))
    }

    /// Whether one of the first two inputs is made from constants alone.
    pub fn has_fixed_operand(&self, unit: &FlowNode) -> bool {
        is_marked_at(unit, 0, &self.roles.fixed) || is_marked_at(unit, 1, &self.roles.fixed)
    }

    /// The entries of an input that is a small constant, perhaps behind a Cast.
    pub fn entries_at(&self, unit: &FlowNode, index: usize) -> Option<Vec<f32>> {
        let mut value = input_at(unit, index)?;
        if let Some(producer) = self.graph.producer(value)
            && Operator::of(producer).has(Property::Casts)
        {
            value = producer.input(0)?;
        }
        self.graph.weight(value)?.tensor(self.graph).small_values()
    }

    /// Tests the magnitudes of a unit's attributes, in which old opsets keep limits, factors and fill values.
    pub fn has_attribute(&self, unit: &FlowNode, test: fn(f32) -> bool) -> bool {
        if unit.is_link {
            return false;
        }
        let node = &self.graph[unit.node];
        let names = ["min", "max", "value", "alpha", "beta"];
        names
            .into_iter()
            .filter_map(|name| node.float(name))
            .any(|number| test(number.abs()))
    }
}

pub fn input_at(unit: &FlowNode, index: usize) -> Option<ValueId> {
    let (_, input) = unit
        .indexed_inputs()
        .find(|(position, _)| *position == index)?;
    Some(input)
}

pub fn is_marked_at(unit: &FlowNode, index: usize, marks: &[bool]) -> bool {
    input_at(unit, index).is_some_and(|input| marks[input.0])
}

pub fn reads_marked(unit: &FlowNode, marks: &[bool]) -> bool {
    unit.inputs().any(|input| marks[input.0])
}

pub fn writes_marked(unit: &FlowNode, marks: &[bool]) -> bool {
    unit.writes.iter().any(|output| marks[output.0])
}
