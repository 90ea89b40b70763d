//! What is known of a graph before the search for hazards, and the small questions that each stage asks of it.

use crate::analysis::operators::Operator;
use crate::analysis::property::{Property, RangeRule};
use crate::analysis::roles::Roles;
use crate::onnx::{Flow, FlowNode, Graph, Type, ValueId};

pub struct KnownValues<'a> {
    pub graph: &'a Graph,
    pub flow: &'a Flow,
    pub roles: Roles,
}

impl<'a> KnownValues<'a> {
    pub fn new(graph: &'a Graph, flow: &'a Flow) -> Self {
        Self {
            graph,
            flow,
            roles: Roles::of(graph, flow),
        }
    }

    /// Tests each value of the graph.
    pub fn mark(&self, test: impl Fn(ValueId) -> bool) -> Vec<bool> {
        self.graph.value_ids().map(test).collect()
    }

    pub fn no_marks(&self) -> Vec<bool> {
        vec![false; self.graph.value_ids().len()]
    }

    pub fn operator(&self, unit: &FlowNode) -> Operator<'a> {
        Operator::of_unit(self.graph, unit)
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
        let mut value = unit.input(index)?;
        if let Some(producer) = self.graph.producer(value)
            && Operator::of(producer).has(Property::Casts)
        {
            value = producer.input(0)?;
        }
        self.graph.small_weight(value)
    }

    /// The exponent of a Pow that is furthest from zero. One that is computed is taken for a square.
    pub fn exponent(&self, power: &FlowNode) -> f32 {
        let exponents = self.entries_at(power, 1).unwrap_or_default().into_iter();
        let finite = exponents.filter(|exponent| exponent.is_finite());
        finite
            .max_by(|a, b| a.abs().total_cmp(&b.abs()))
            .unwrap_or(2.0)
    }

    /// The input that a unit divides by, or takes the root or the logarithm of.
    pub fn root_or_divisor(&self, unit: &FlowNode) -> Option<ValueId> {
        let operator = self.operator(unit);
        let takes_root = match operator.range_rule() {
            RangeRule::Root => true,
            RangeRule::Power => self.exponent(unit) < 1.0,
            _ => false,
        };
        if takes_root || operator.has(Property::InfiniteAtZero(0)) {
            unit.input(0)
        } else if operator.has(Property::InfiniteAtZero(1)) {
            unit.input(1)
        } else {
            None
        }
    }

    /// Whether an input sets how a unit works, and is not its data.
    pub fn is_parameter(&self, unit: &FlowNode, index: usize) -> bool {
        index > 0 && self.operator(unit).has(Property::ExactParameters)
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

pub fn is_marked_at(unit: &FlowNode, index: usize, marks: &[bool]) -> bool {
    unit.input(index).is_some_and(|input| marks[input.0])
}
