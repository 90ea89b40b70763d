//! Follows strained and coarse values back from the operators that depend on them.
//!
//! A spelled-out norm is the usual case. The cube in a GELU is not one: it ends in a Tanh, which takes an overflow well.

use super::discrete::Discrete;
use super::known::KnownValues;
use super::range::Strain;
use super::ranges::Ranges;
use crate::analysis::operators::Operator;
use crate::analysis::property::{Property, RangeRule};
use crate::analysis::roles;
use crate::onnx::{FlowNode, ScopeId, ValueId};

/// A factor below this is there to bring a large sum back into range.
const SHRINKING: f32 = 1.0 / 64.0;

pub struct GuardSearch<'a> {
    pub known: &'a KnownValues<'a>,
    pub ranges: &'a Ranges<'a>,
    pub discrete: &'a Discrete,
    pub huge: &'a [bool],
}

impl GuardSearch<'_> {
    /// The values that may be far from 1, and lead to a place where that matters.
    pub fn in_need_of_range(&self) -> Vec<bool> {
        let known = self.known;
        let mut needed = known.graph[ScopeId::MAIN].outputs.clone();
        for unit in &known.flow.units {
            if self.depends_on_range(unit) {
                needed.extend(unit.inputs());
            }
        }
        needed.retain(|value| self.strain(*value) == Strain::Likely);
        // A product that might do no harm elsewhere is part of a norm here.
        let roots = known
            .flow
            .units
            .iter()
            .filter_map(|unit| known.root_or_divisor(unit));
        needed.extend(roots.filter(|value| self.strain(*value) != Strain::None));

        known.flow.mark_backward(needed, |unit, _, input| {
            self.strain(input) != Strain::None && self.carries_strain(unit)
        })
    }

    /// The large values whose last bits decide a result: phases, and boxes that are moved apart by their class.
    pub fn in_need_of_precision(&self) -> Vec<bool> {
        let known = self.known;
        let is_coarse = |value: ValueId| known.is_float(value) && self.ranges.of(value).is_coarse();
        let mut needed = Vec::new();
        for unit in &known.flow.units {
            let operator = known.operator(unit);
            for (index, input) in unit.indexed_inputs() {
                let is_needed =
                    operator.has_any(&[Property::AmplifiesErrors, Property::CoordinatesAt(index)]);
                if is_needed && is_coarse(input) && known.roles.learned[input.0] {
                    needed.push(input);
                }
            }
        }
        known.flow.mark_backward(needed, |unit, _, input| {
            is_coarse(input) && known.operator(unit).range_rule().follows_inputs()
        })
    }

    /// A phase's ratio, and all that its two parts come from since the last layer. Where a signal is silent both
    /// are next to nothing, and rounding would leave zero over zero.
    pub fn in_phase_ratios(&self) -> Vec<bool> {
        let known = self.known;
        let is_ratio = roles::feeds(known.graph, known.flow, |op, _| {
            Operator::standard(op).has(Property::TakesRatio)
        });
        let parts = known
            .graph
            .value_ids()
            .filter(|value| is_ratio[value.0] && known.is_float(*value));
        known.flow.mark_backward(parts, |unit, _, input| {
            known.is_float(input) && !known.operator(unit).has(Property::Layer)
        })
    }

    /// Probabilities and the like on their way to a logarithm. Half precision rounds them to exactly 0 or 1.
    pub fn near_poles(&self) -> Vec<bool> {
        let known = self.known;
        let passes = |unit: &FlowNode| {
            known
                .operator(unit)
                .has_any(&[Property::Moves, Property::Arithmetic])
        };
        let mut arguments = Vec::new();
        for unit in &known.flow.units {
            if known
                .operator(unit)
                .has_any(&[Property::InfiniteAtZero(0), Property::InfiniteAtOne])
            {
                arguments.extend(unit.inputs().filter(|input| known.is_float(*input)));
            }
        }
        let is_given =
            known.mark(|value| known.graph[value].is_input && !known.graph[value].is_constant());
        let is_share = known.flow.mark_forward(is_given, |unit, is_share| {
            let mut floats = unit
                .inputs()
                .filter(|input| known.is_float(*input) && !known.roles.fixed[input.0]);
            let has_limits = known
                .operator(unit)
                .has_any(&[Property::TakesScores, Property::Saturates])
                || known.operator(unit).range_rule() == RangeRule::Clip;
            has_limits
                || (passes(unit)
                    && unit.reads_marked(is_share)
                    && floats.all(|input| is_share[input.0]))
        });
        arguments.retain(|argument| is_share[argument.0]);
        known.flow.mark_backward(arguments, |unit, _, input| {
            passes(unit) && is_share[input.0] && known.is_float(input)
        })
    }

    fn strain(&self, value: ValueId) -> Strain {
        if self.known.is_float(value) {
            self.ranges.of(value).strain
        } else {
            Strain::None
        }
    }

    /// A division by an activation does not, as at the end of a norm.
    fn carries_strain(&self, unit: &FlowNode) -> bool {
        let is_strained = unit
            .writes
            .iter()
            .any(|result| self.strain(*result) != Strain::None);
        is_strained && self.known.operator(unit).range_rule().follows_inputs()
    }

    /// Whether a unit's result is wrong if an input overflowed or was flushed to zero.
    fn depends_on_range(&self, unit: &FlowNode) -> bool {
        let known = self.known;
        let operator = known.operator(unit);
        if operator.has(Property::NeedsRange) || self.shrinks(unit) {
            return true;
        }
        if operator.has_any(&[Property::Saturates, Property::ReadsOnlyShape]) {
            return false;
        }
        if unit.reads_marked(self.huge) || !known.has_float_result(unit) {
            return true;
        }
        !self.carries_strain(unit) && !operator.has(Property::Layer)
    }

    /// Whether a unit multiplies by a small constant or by a count, as a mean does after its sum.
    fn shrinks(&self, unit: &FlowNode) -> bool {
        if self.known.operator(unit).range_rule() != RangeRule::Product {
            return false;
        }
        let is_small = |input: ValueId| {
            self.known.roles.fixed[input.0] && self.ranges.of(input).size < SHRINKING
        };
        unit.reads_marked(&self.discrete.counts) || unit.inputs().any(is_small)
    }
}
