//! Finds the values that a narrow type would ruin. The limits are those of half precision, which has 11 bits,
//! ends at 65504 and loses bits below 6.1e-5.

use std::collections::BTreeMap;

use super::observe::Extremes;
use super::roles::{self, Roles, only_moves};
use crate::kernels::range::Magnitude;
use crate::onnx::{DataType, Flow, FlowNode, Graph, Type, ValueId};

/// A few values of this size add up to an overflow.
const HUGE: f32 = 16384.0;
/// An activation that was seen to be this large may well overflow on other data.
pub const OVERFLOWING: f32 = 32752.0;
/// The smallest normal half. GPUs may flush what is below.
const TINY: f32 = 6.103_515_6e-5;
/// A factor below this is there to bring a large sum back into range.
const SHRINKING: f32 = 1.0 / 64.0;

pub struct Hazards {
    /// Values that must be float32 on both sides: masks, and those that may leave the range.
    pub wide: Vec<bool>,
    /// Squares, sums and epsilons that something depends on the range of.
    pub guarded: Vec<bool>,
    /// Floats made from whole numbers.
    pub counts: Vec<bool>,
    /// Floats made from booleans.
    pub flags: Vec<bool>,
    /// The masks that may hide scores, each with the unit that adds it, and all that they are made from.
    pub masks: Vec<(usize, ValueId)>,
    pub in_mask: Vec<bool>,
    pub roles: Roles,
    /// Units that must compute in float32.
    pub risky: Vec<bool>,
}

struct Search<'a> {
    graph: &'a Graph,
    flow: &'a Flow,
    roles: Roles,
    /// The largest magnitude of each constant, also after it was moved about.
    sizes: Vec<Option<f32>>,
    flags: Vec<bool>,
}

pub fn is_out_of_range(size: f32) -> bool {
    size > HUGE || is_tiny(size)
}

fn is_tiny(size: f32) -> bool {
    size > 0.0 && size < TINY
}

impl Hazards {
    /// `seen` has the activations that were measured, if any were.
    pub fn find(
        graph: &Graph,
        flow: &Flow,
        constants: &BTreeMap<ValueId, Magnitude>,
        seen: &BTreeMap<ValueId, Extremes>,
    ) -> Self {
        let roles = Roles::of(graph, flow);
        let search = Search {
            graph,
            flow,
            flags: flags(graph, flow, &roles),
            roles,
            sizes: sizes(graph, flow, constants),
        };
        let masks: Vec<(usize, ValueId)> = search
            .roles
            .masks
            .iter()
            .copied()
            .filter(|(_, mask)| search.may_hide(*mask))
            .collect();
        let in_mask = search
            .roles
            .with_sources(graph, flow, masks.iter().map(|(_, mask)| *mask));
        let (mut huge, counts) = (search.huge(&masks), search.counts());
        seen.iter()
            .filter(|(_, seen)| seen.reach() > OVERFLOWING)
            .for_each(|(value, _)| huge[value.0] = true);
        let guarded = search.guarded(&huge, &counts);
        let is_wide =
            |value: ValueId| huge[value.0] || guarded[value.0] || search.is(value, is_tiny);
        let risky = flow.units.iter().map(|unit| {
            let op = unit.op(graph);
            let computes_on_counts = !only_moves(op)
                && (unit.writes.iter().any(|value| counts[value.0])
                    || op != "Mul"
                        && !roles::is_layer(graph, unit)
                        && unit.inputs().any(|value| counts[value.0]));
            computes_on_counts
                || search.roles.amplifies_errors(graph, unit)
                || search.has_attribute(unit, is_out_of_range)
                || unit.inputs().any(|value| {
                    huge[value.0]
                        || search.is(value, is_tiny)
                        || guarded[value.0] && !only_moves(op)
                })
                || unit
                    .writes
                    .iter()
                    .any(|value| is_wide(*value) || search.roles.exact[value.0] || in_mask[value.0])
        });
        let (risky, wide) = (risky.collect(), graph.value_ids().map(is_wide).collect());
        Self {
            wide,
            guarded,
            counts,
            flags: search.flags,
            masks,
            in_mask,
            roles: search.roles,
            risky,
        }
    }
}

fn flags(graph: &Graph, flow: &Flow, roles: &Roles) -> Vec<bool> {
    flow.mark_forward(vec![false; roles.fixed.len()], |unit, flags| {
        let mut floats = unit
            .inputs()
            .filter(|value| graph[*value].ty == Type::FLOAT)
            .peekable();
        let casts_flag = unit.op(graph) == "Cast"
            && unit
                .inputs()
                .any(|value| graph[value].ty == Type::Tensor(DataType::Bool));
        let keeps_flags = only_moves(unit.op(graph)) || matches!(unit.op(graph), "Sub" | "Mul");
        casts_flag
            || keeps_flags
                && unit.inputs().any(|v| flags[v.0])
                && floats.all(|v| flags[v.0] || roles.fixed[v.0])
    })
}

fn sizes(graph: &Graph, flow: &Flow, constants: &BTreeMap<ValueId, Magnitude>) -> Vec<Option<f32>> {
    let mut sizes: Vec<Option<f32>> = graph
        .value_ids()
        .map(|value| Some(constants.get(&value)?.largest))
        .collect();
    // Of a list of floors or divisors, the smallest entry is the one at risk.
    let is_floor = roles::feeds(graph, flow, |op, index| {
        matches!((op, index), ("Log" | "Sqrt" | "Reciprocal", 0) | ("Div", 1))
    });
    for value in constants.keys().filter(|value| is_floor[value.0]) {
        let entries = graph
            .constant(*value)
            .and_then(|tensor| tensor.small_values())
            .unwrap_or_default();
        sizes[value.0] = entries
            .into_iter()
            .map(f32::abs)
            .find(|size| is_tiny(*size))
            .or(sizes[value.0]);
    }
    flow.settle(|_, unit| {
        let node = &graph[unit.node];
        let largest = |values: Vec<f32>| {
            values
                .into_iter()
                .filter(|v| v.is_finite())
                .fold(0.0, |a, b| b.abs().max(a))
        };
        let size = match unit.op(graph) {
            "ConstantOfShape" => node
                .attribute("value")
                .and_then(|value| value.t.as_ref()?.small_values())
                .map(largest),
            "Cast" | "CastLike" => node.input(0).and_then(|input| {
                sizes[input.0].or_else(|| graph.constant(input)?.small_values().map(largest))
            }),
            "Identity" | "Reshape" | "Squeeze" | "Unsqueeze" | "Expand" | "Transpose" | "Slice"
            | "Neg"
                if !unit.is_link =>
            {
                node.input(0).and_then(|input| sizes[input.0])
            }
            _ => None,
        };
        let unsized_floats = unit
            .writes
            .iter()
            .filter(|value| graph[**value].ty == Type::FLOAT && sizes[value.0].is_none());
        let changed: Vec<ValueId> = unsized_floats.copied().filter(|_| size.is_some()).collect();
        changed.iter().for_each(|value| sizes[value.0] = size);
        changed
    });
    sizes
}

impl Search<'_> {
    fn is(&self, value: ValueId, test: impl Fn(f32) -> bool) -> bool {
        self.sizes[value.0].is_some_and(test)
    }

    fn input(&self, unit: &FlowNode, index: usize) -> Option<ValueId> {
        unit.indexed_inputs()
            .find(|(position, _)| *position == index)
            .map(|(_, value)| value)
    }

    fn is_fixed(&self, unit: &FlowNode, index: usize) -> bool {
        self.input(unit, index)
            .is_some_and(|value| self.roles.fixed[value.0])
    }

    /// The values of a small constant input, seen through a Cast.
    fn numbers(&self, unit: &FlowNode, index: usize) -> Option<Vec<f32>> {
        let mut value = self.input(unit, index)?;
        if let Some(cast) = self
            .graph
            .producer(value)
            .filter(|node| matches!(node.standard_op(), "Cast" | "CastLike"))
        {
            value = cast.input(0)?;
        }
        self.graph.weight(value)?.tensor(self.graph).small_values()
    }

    /// Old opsets keep bounds and fill values in attributes.
    fn has_attribute(&self, unit: &FlowNode, test: fn(f32) -> bool) -> bool {
        let names = ["min", "max", "value", "alpha", "beta"];
        !unit.is_link
            && names.iter().any(|name| {
                self.graph[unit.node]
                    .float(name)
                    .is_some_and(|value| test(value.abs()))
            })
    }

    fn has_float_result(&self, unit: &FlowNode) -> bool {
        unit.writes
            .iter()
            .any(|value| self.graph[*value].ty == Type::FLOAT)
    }

    /// Whether a term before a Softmax may be large enough to hide scores.
    fn may_hide(&self, mask: ValueId) -> bool {
        self.sizes[mask.0].is_none_or(|size| size >= roles::MASK_MAGNITUDE)
    }

    /// Values that come from huge constants or masks, up to an operator that bounds its result.
    fn huge(&self, masks: &[(usize, ValueId)]) -> Vec<bool> {
        let graph = self.graph;
        let mut marks: Vec<bool> = graph
            .value_ids()
            .map(|value| self.is(value, |size| size > HUGE))
            .collect();
        masks
            .iter()
            .flat_map(|(unit, _)| &self.flow.units[*unit].writes)
            .for_each(|value| marks[value.0] = true);
        self.flow.mark_forward(marks, |unit, huge| {
            let is_huge = |index| self.input(unit, index).is_some_and(|value| huge[value.0]);
            let all_numbers = |index, test: fn(f32) -> bool| {
                self.numbers(unit, index)
                    .is_some_and(|n| n.into_iter().all(test))
            };
            let spreads = match unit.op(graph) {
                "Clip" => {
                    is_huge(0)
                        && !(1..=2).all(|index| {
                            self.input(unit, index).is_some_and(|bound| !huge[bound.0])
                        })
                }
                "Min" => unit
                    .indexed_inputs()
                    .any(|(index, _)| is_huge(index) && !all_numbers(index, |bound| bound > 0.0)),
                "Max" => unit
                    .indexed_inputs()
                    .any(|(index, _)| is_huge(index) && !all_numbers(index, |bound| bound < 0.0)),
                "Div" => {
                    !is_huge(1)
                        && (is_huge(0)
                            || self
                                .numbers(unit, 1)
                                .is_some_and(|n| n.iter().any(|d| is_tiny(d.abs()))))
                }
                "Mul" if unit.inputs().any(|value| self.is(value, is_tiny)) => false,
                "CastLike" => is_huge(0),
                "Pad" if self.has_attribute(unit, |size| size > HUGE) => true,
                _ => !bounds_result(graph, unit) && unit.inputs().any(|value| huge[value.0]),
            };
            spreads && self.has_float_result(unit)
        })
    }

    /// Floats made from whole numbers and constants alone: lengths, positions and integer sums.
    fn counts(&self) -> Vec<bool> {
        let graph = self.graph;
        self.flow
            .mark_forward(vec![false; self.sizes.len()], |unit, counts| {
                let mut floats = unit
                    .inputs()
                    .filter(|value| graph[*value].ty == Type::FLOAT);
                let from_integer = self
                    .input(unit, 0)
                    .and_then(|value| graph[value].ty.element())
                    .is_some_and(DataType::is_integer);
                let spreads = match unit.op(graph) {
                    "Cast" | "CastLike" => {
                        from_integer || self.input(unit, 0).is_some_and(|value| counts[value.0])
                    }
                    "Floor" | "Ceil" | "Round" | "Range" | "DynamicQuantizeLinear" => true,
                    _ if unit.is_link => floats.any(|value| counts[value.0]),
                    op if only_moves(op) || is_arithmetic(op) => {
                        unit.inputs().any(|value| counts[value.0])
                            && floats.all(|value| counts[value.0] || self.roles.fixed[value.0])
                    }
                    _ => false,
                };
                spreads && self.has_float_result(unit)
            })
            .into_iter()
            .zip(graph.value_ids())
            .map(|(is_count, value)| is_count && graph[value].ty == Type::FLOAT)
            .collect()
    }

    /// Squares, sums and epsilons, from where they arise to the operator that depends on their range.
    /// The cube in a GELU is not among them: it ends in a Tanh, which takes an overflow well.
    fn guarded(&self, huge: &[bool], counts: &[bool]) -> Vec<bool> {
        let (graph, flow) = (self.graph, self.flow);
        let feeds_log = roles::feeds_log(graph, flow);
        let inverses = flow.mark_forward(vec![false; huge.len()], |unit, inverses| {
            match unit.op(graph) {
                "Reciprocal" => true,
                "Div" => self.is_fixed(unit, 0),
                "Pow" => self
                    .numbers(unit, 1)
                    .is_some_and(|exponents| exponents.iter().all(|exponent| *exponent < 0.0)),
                op => {
                    (only_moves(op) || op == "Mul" && (0..2).any(|i| self.is_fixed(unit, i)))
                        && unit.inputs().any(|v| inverses[v.0])
                }
            }
        });
        let carries = |unit: &FlowNode| match unit.op(graph) {
            "Mul" => {
                (0..2).any(|index| self.is_fixed(unit, index))
                    || !unit.inputs().any(|value| inverses[value.0])
            }
            "Div" => (0..2).any(|index| self.is_fixed(unit, index)),
            "Sqrt" | "Pow" | "Relu" | "AveragePool" | "GlobalAveragePool" => true,
            _ if roles::is_layer(graph, unit) => unit.writes.iter().any(|value| feeds_log[value.0]),
            op => only_moves(op) || is_arithmetic(op),
        };
        let tiny: Vec<bool> = graph
            .value_ids()
            .map(|value| self.is(value, is_tiny))
            .collect();
        let fragile = flow.mark_forward(tiny, |unit, fragile| {
            self.has_float_result(unit)
                && (self.strains_range(unit, huge, counts)
                    || carries(unit) && unit.inputs().any(|v| fragile[v.0]))
        });

        let depends_on_range = |unit: &FlowNode| match unit.op(graph) {
            "Sqrt" | "Reciprocal" | "Div" | "Pow" | "ReduceMean" => true,
            "Mul"
                if unit
                    .inputs()
                    .any(|value| counts[value.0] || self.is(value, |size| size < SHRINKING)) =>
            {
                true
            }
            "Tanh" | "Sigmoid" | "Erf" | "Shape" | "Size" => false,
            _ if unit.inputs().any(|value| huge[value.0]) || !self.has_float_result(unit) => true,
            _ => !carries(unit) && !roles::is_layer(graph, unit),
        };
        let seeds = flow
            .units
            .iter()
            .filter(|unit| depends_on_range(unit))
            .flat_map(FlowNode::inputs);
        let seeds = seeds.chain(graph[crate::onnx::ScopeId::MAIN].outputs.iter().copied());
        let is_guarded = |value: &ValueId| fragile[value.0] && graph[*value].ty == Type::FLOAT;
        flow.mark_backward(seeds.filter(is_guarded), |unit, _, input| {
            carries(unit) && is_guarded(&input)
        })
    }

    /// Whether a unit can turn ordinary inputs into a result far from 1.
    fn strains_range(&self, unit: &FlowNode, huge: &[bool], counts: &[bool]) -> bool {
        let strains = match unit.op(self.graph) {
            "Pow" => self
                .numbers(unit, 1)
                .is_none_or(|exponents| exponents.iter().any(|exponent| exponent.abs() > 1.0)),
            "Mul" | "Einsum"
                if self
                    .input(unit, 0)
                    .zip(self.input(unit, 1))
                    .is_some_and(|(a, b)| are_equal(self.graph, a, b)) =>
            {
                true
            }
            "Div" => {
                self.is_fixed(unit, 1) && self.input(unit, 1).is_some_and(|divisor| huge[divisor.0])
            }
            "Exp" | "ReduceSum" | "ReduceSumSquare" | "ReduceL1" | "ReduceL2" | "ReduceProd"
            | "CumSum" | "CumProd" => true,
            // A product of activations and a mask is a sum.
            _ if roles::is_layer(self.graph, unit)
                && !unit.inputs().any(|value| self.roles.fixed[value.0]) =>
            {
                unit.inputs()
                    .any(|value| counts[value.0] || self.flags[value.0])
            }
            _ => {
                roles::is_layer(self.graph, unit)
                    && self
                        .input(unit, 1)
                        .is_some_and(|weight| self.is(weight, is_tiny))
            }
        };
        strains || self.has_attribute(unit, is_tiny)
    }
}

/// Whether two values are copies of one, or are computed alike from the same inputs.
fn are_equal(graph: &Graph, first: ValueId, second: ValueId) -> bool {
    let copied = |value: &ValueId| {
        graph
            .producer(*value)
            .filter(|node| matches!(node.standard_op(), "Identity" | "Cast"))?
            .input(0)
    };
    let [first, second] = [first, second].map(|value| {
        std::iter::successors(Some(value), copied)
            .last()
            .unwrap_or(value)
    });
    let twins = graph.producer(first).zip(graph.producer(second));
    first == second
        || twins.is_some_and(|(a, b)| {
            a.op_type() == b.op_type()
                && a.inputs == b.inputs
                && a.outputs.len() == 1
                && !a.inputs.is_empty()
        })
}

fn is_arithmetic(op: &str) -> bool {
    const OPS: &[&str] = &[
        "Abs",
        "Add",
        "Clip",
        "CumSum",
        "Div",
        "Max",
        "Mean",
        "Min",
        "Mod",
        "Mul",
        "Neg",
        "Reciprocal",
        "ReduceMax",
        "ReduceMean",
        "ReduceMin",
        "ReduceProd",
        "ReduceSum",
        "Sub",
        "Sum",
    ];
    OPS.contains(&op)
}

/// Whether a unit's result is of ordinary size whatever goes in.
fn bounds_result(graph: &Graph, unit: &FlowNode) -> bool {
    const OPS: &[&str] = &[
        "Atan",
        "Cos",
        "Erf",
        "GRU",
        "HardSigmoid",
        "Hardmax",
        "LSTM",
        "Log",
        "RNN",
        "Sigmoid",
        "Sign",
        "Sin",
        "Softmax",
        "BiasSoftmax",
        "Softsign",
        "Tanh",
    ];
    let op = graph[unit.node].op_type();
    !unit.is_link && (OPS.contains(&op) || op.contains("Norm") || op.contains("Attention"))
}
