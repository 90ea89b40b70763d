//! Works out the range of every value, by the rule that the table of operators has for each unit.

use std::collections::{BTreeMap, HashMap};

use super::batch_norm::BatchNorm;
use super::discrete::Discrete;
use super::known::KnownValues;
use super::limits::is_tiny;
use super::range::{Range, Strain};
use crate::analysis::property::{Property, RangeRule};
use crate::analysis::roles::{self, MASK_MAGNITUDE};
use crate::kernels::range::Magnitude;
use crate::onnx::{FlowNode, TensorProto, ValueId};

/// What masked scores are taken to reach, if their mask does not say more.
const MASKED_SCORE: f32 = 1e9;

pub struct Ranges<'a> {
    known: &'a KnownValues<'a>,
    discrete: &'a Discrete,
    /// The values that reach a root, a divisor or a logarithm without being multiplied by an activation.
    feeds_root: Vec<bool>,
    ranges: Vec<Range>,
}

impl<'a> Ranges<'a> {
    pub fn find(
        known: &'a KnownValues,
        discrete: &'a Discrete,
        constants: &BTreeMap<ValueId, Magnitude>,
    ) -> Self {
        let feeds_root = find_feeds_root(known);
        let values = known.graph.value_ids();
        let ranges = values
            .map(|value| first_range(known, constants, &feeds_root, value))
            .collect();
        let mut found = Self {
            known,
            discrete,
            feeds_root,
            ranges,
        };

        let mut masks: HashMap<usize, Vec<ValueId>> = HashMap::new();
        for (adder, mask) in &known.roles.masks {
            masks.entry(*adder).or_default().push(*mask);
        }
        known.flow.settle(|index, unit| {
            let mut added = masks.get(&index).into_iter().flatten();
            let hides_scores = known.operator(unit).has(Property::Adds)
                && added.any(|mask| !found.is_small_constant(*mask));
            let mut changed = Vec::new();
            for &result in &unit.writes {
                if known.graph[result].is_constant() {
                    continue;
                }
                let mut range = found.range_of_result(unit, result);
                if hides_scores {
                    range.size = range.size.max(MASKED_SCORE);
                }
                if range != found.of(result) {
                    found.ranges[result.0] = range;
                    changed.push(result);
                }
            }
            changed
        });
        found
    }

    pub fn of(&self, value: ValueId) -> Range {
        self.ranges[value.0]
    }

    pub fn is_tiny_constant(&self, value: ValueId) -> bool {
        self.known.is_float(value)
            && self.known.roles.fixed[value.0]
            && is_tiny(self.of(value).size)
    }

    /// Whether a term before a Softmax is known to hide no scores, as a bias does not.
    pub fn is_small_constant(&self, value: ValueId) -> bool {
        let graph = self.known.graph;
        let range = self.of(value);
        let is_filled = graph
            .producer(range.source)
            .is_some_and(|node| node.standard_op() == "ConstantOfShape");
        let is_stored = is_filled || graph[range.source].is_constant();
        self.known.roles.fixed[value.0] && is_stored && range.size < MASK_MAGNITUDE
    }

    fn range_of_result(&self, unit: &FlowNode, result: ValueId) -> Range {
        let known = self.known;
        if !known.is_float(result) {
            // Of another type's values, only a constant's are followed: a Cast may make floats of them.
            let is_copy = known.roles.fixed[result.0] && self.rule(unit) == RangeRule::Copy;
            return if is_copy {
                self.input(unit, 0, result)
            } else {
                Range::ordinary(result)
            };
        }
        if unit.is_link {
            return self.passed_by_link(unit, result);
        }
        let mut range = self.by_rule(unit, result);
        if known.has_attribute(unit, is_tiny) {
            range = range.strained();
        }
        if self.discrete.counts[result.0] {
            range.is_accumulated = !known.roles.fixed[result.0];
        }
        // Lengths and masks do not grow with the activations.
        if known.roles.fixed[result.0] || self.discrete.has(result) {
            range.degree = 0.0;
        }
        range
    }

    fn by_rule(&self, unit: &FlowNode, result: ValueId) -> Range {
        let first = self.input(unit, 0, result);
        match self.rule(unit) {
            RangeRule::Copy => first,
            RangeRule::Part if self.known.roles.fixed[result.0] => first,
            RangeRule::Part => Range {
                source: result,
                ..first
            },
            RangeRule::Fill => self.filled(unit, result),
            RangeRule::Join => self.joined(unit, result, |_| true),
            RangeRule::Least => self.joined(unit, result, |index| !self.is_limit(unit, index, 1.0)),
            RangeRule::Greatest => {
                self.joined(unit, result, |index| !self.is_limit(unit, index, -1.0))
            }
            RangeRule::Clip => self.clipped(unit, result),
            RangeRule::Product => first.times(self.input(unit, 1, result), result),
            RangeRule::Quotient => self.quotient(unit, result),
            RangeRule::Inverse => first.to_the(-1.0, result),
            RangeRule::Root => first.to_the(0.5, result),
            RangeRule::Power => first.to_the(self.known.exponent(unit), result),
            RangeRule::Total => Range {
                source: result,
                is_bounded: false,
                ..first.strained()
            },
            RangeRule::RunningTotal => Range {
                source: result,
                is_bounded: false,
                is_accumulated: true,
                ..first.strained()
            },
            RangeRule::TotalOfSquares => Range {
                is_bounded: false,
                ..first.to_the(2.0, result).strained()
            },
            RangeRule::Exponential => self.restarted(unit, result).strained(),
            RangeRule::Bounded => Range::bounded(result),
            RangeRule::StoredNorm => self.batch_normalized(unit, result),
            RangeRule::Layer => self.after_layer(unit, result),
            RangeRule::Unknown => self.restarted(unit, result),
        }
    }

    fn rule(&self, unit: &FlowNode) -> RangeRule {
        self.known.operator(unit).range_rule()
    }

    fn input(&self, unit: &FlowNode, index: usize, result: ValueId) -> Range {
        unit.input(index)
            .map_or(Range::ordinary(result), |input| self.of(input))
    }

    /// A loop feeds its own link. The range only widens, and in few steps, so that the walk ends.
    fn passed_by_link(&self, link: &FlowNode, result: ValueId) -> Range {
        let mut range = link
            .inputs()
            .fold(self.of(result), |range, input| range.or(self.of(input)));
        // The nearest power of 16, so that slow growth is no growth.
        range.size = libm::exp2f(4.0 * (libm::log2f(range.size) / 4.0).round()).min(f32::MAX);
        range.degree = range.degree.ceil().max(1.0);
        range
    }

    fn filled(&self, unit: &FlowNode, result: ValueId) -> Range {
        let fill = self.known.graph[unit.node].attribute("value");
        let size = fill.and_then(|fill| largest_finite_entry(fill.t.as_ref()?));
        Range::constant(result, size.unwrap_or(0.0))
    }

    /// The size comes from the inputs at the positions for which `can_be_result` holds.
    fn joined(
        &self,
        unit: &FlowNode,
        result: ValueId,
        can_be_result: impl Fn(usize) -> bool,
    ) -> Range {
        let known = self.known;
        let mut joined = Range::constant(result, 0.0);
        let mut has_plain_term = false;
        for (index, input) in unit.indexed_inputs() {
            if !known.is_float(input) || known.is_parameter(unit, index) {
                continue;
            }
            let mut range = self.of(input);
            if !can_be_result(index) {
                range.size = 0.0;
            }
            has_plain_term |= known.roles.learned[input.0] && range.strain == Strain::None;
            joined = joined.or(range);
        }
        // A residual stream does not become a product because one is added to it.
        if has_plain_term
            && joined.strain == Strain::Possible
            && known.operator(unit).has(Property::Adds)
        {
            joined.strain = Strain::None;
            joined.degree = 1.0;
        }
        // Before opset 11, Pad has its fill value in an attribute.
        if let Some(fill) = known.graph[unit.node].float("value") {
            joined.size = joined.size.max(fill.abs());
        }
        joined
    }

    /// Whether an input is a constant that only holds the result back from the side with this sign.
    fn is_limit(&self, unit: &FlowNode, index: usize, sign: f32) -> bool {
        let entries = self.known.entries_at(unit, index);
        entries.is_some_and(|entries| entries.iter().all(|entry| entry * sign > 0.0))
    }

    fn clipped(&self, unit: &FlowNode, result: ValueId) -> Range {
        let mut range = self.joined(unit, result, |index| index == 0);
        let node = &self.known.graph[unit.node];
        let limit = |index: usize, name: &str| match unit.input(index) {
            Some(limit) => Some(self.of(limit).size),
            None => node.float(name).map(f32::abs),
        };
        if let (Some(low), Some(high)) = (limit(1, "min"), limit(2, "max")) {
            let reach = low.max(high);
            // An infinite limit has the size zero, and a Clip to zero is not in any model.
            if high > 0.0 && !Range::constant(result, reach).is_huge() {
                range.size = range.size.min(reach);
                range.is_bounded |= !Range::constant(result, reach).is_coarse();
            }
        }
        range
    }

    fn quotient(&self, unit: &FlowNode, result: ValueId) -> Range {
        let mut divisor = self.input(unit, 1, result);
        let entries = self.known.entries_at(unit, 1).unwrap_or_default();
        if let Some(least) = entries
            .into_iter()
            .map(f32::abs)
            .filter(|entry| *entry > 0.0)
            .reduce(f32::min)
        {
            divisor.size = least;
        }
        let mut quotient = self
            .input(unit, 0, result)
            .times(divisor.to_the(-1.0, result), result);
        // A total over a count is a mean.
        let is_mean = unit.input(1).is_some_and(|count| self.discrete.has(count));
        if is_mean && quotient.degree == 1.0 {
            quotient.strain = Strain::None;
        }
        quotient
    }

    /// An ordinary activation again, unless an input is huge.
    fn restarted(&self, unit: &FlowNode, result: ValueId) -> Range {
        let mut range = Range::ordinary(result);
        for input in unit.inputs() {
            if self.known.is_float(input) && self.of(input).is_huge() {
                range.size = range.size.max(self.of(input).size);
            }
        }
        range
    }

    /// Stored statistics scale a value by a constant. They do not bound it.
    fn batch_normalized(&self, unit: &FlowNode, result: ValueId) -> Range {
        let input = self.input(unit, 0, result);
        match BatchNorm::of(self.known, unit) {
            Some(norm) if input.is_huge() => {
                Range::ordinary(result).with_size(input.size * norm.largest_gain())
            }
            _ => Range::ordinary(result),
        }
    }

    fn after_layer(&self, layer: &FlowNode, result: ValueId) -> Range {
        let fixed = &self.known.roles.fixed;
        let (left, right) = (self.input(layer, 0, result), self.input(layer, 1, result));
        let product = left.times(right, result);
        let mut range = self.restarted(layer, result);
        let has_weight = self.known.has_fixed_operand(layer);
        // A filter bank carries a power spectrum to its logarithm, and a row of ones sums squares for a norm.
        if !has_weight || layer.writes_marked(&self.feeds_root) {
            range.strain = product.strain;
            range.degree = product.degree;
        }
        // A product of activations and a mask is a total.
        let is_total =
            !layer.reads_marked(fixed) && layer.inputs().any(|input| self.discrete.has(input));
        if is_total
            || layer
                .input(1)
                .is_some_and(|weight| self.is_tiny_constant(weight))
        {
            range.strain = Strain::Likely;
        }
        range.is_accumulated = left.is_accumulated || right.is_accumulated;
        range.is_accumulated &= !self.known.roles.learned[result.0] || !has_weight;
        range
    }
}

/// The range of a constant. Any other value starts as an ordinary one.
fn first_range(
    known: &KnownValues,
    constants: &BTreeMap<ValueId, Magnitude>,
    feeds_root: &[bool],
    value: ValueId,
) -> Range {
    let graph = known.graph;
    if !graph[value].is_constant() {
        return Range::ordinary(value);
    }
    let Some(magnitude) = constants.get(&value) else {
        let size = graph.constant(value).and_then(largest_finite_entry);
        return Range::constant(value, size.unwrap_or(1.0));
    };
    // Of a list of floors or divisors, a tiny entry is the one at risk.
    if feeds_root[value.0] {
        let entries = graph
            .constant(value)
            .and_then(TensorProto::small_values)
            .unwrap_or_default();
        if let Some(tiny) = entries
            .into_iter()
            .map(f32::abs)
            .find(|entry| is_tiny(*entry))
        {
            return Range::constant(value, tiny);
        }
    }
    Range::constant(value, magnitude.largest)
}

fn find_feeds_root(known: &KnownValues) -> Vec<bool> {
    let units = known.flow.units.iter();
    let roots = units.filter_map(|unit| known.root_or_divisor(unit));
    let feeds_root = known.flow.mark_backward(roots, |unit, _, input| {
        let passes = match known.operator(unit).range_rule() {
            RangeRule::Product | RangeRule::Quotient => known.has_fixed_operand(unit),
            _ => known
                .operator(unit)
                .has_any(&[Property::Moves, Property::Arithmetic]),
        };
        passes && known.is_float(input)
    });
    let feeds_log = roles::feeds_log(known.graph, known.flow);
    known.mark(|value| feeds_root[value.0] || feeds_log[value.0])
}

/// `None` unless the tensor is small.
fn largest_finite_entry(tensor: &TensorProto) -> Option<f32> {
    let finite = tensor
        .small_values()?
        .into_iter()
        .filter(|entry| entry.is_finite());
    Some(finite.map(f32::abs).fold(0.0, f32::max))
}
