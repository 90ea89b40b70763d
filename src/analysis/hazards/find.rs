//! Runs the searches for each kind of hazard, and decides from them which units must compute in float32.

use std::collections::BTreeMap;

use super::batch_norm::{BatchNorm, has_tiny_variance};
use super::discrete::Discrete;
use super::guarded::GuardSearch;
use super::known::KnownValues;
use super::limits::{OVERFLOWING, is_out_of_range};
use super::ranges::Ranges;
use crate::analysis::property::Property;
use crate::analysis::roles::Roles;
use crate::kernels::extremes::Extremes;
use crate::kernels::range::Magnitude;
use crate::onnx::{Flow, FlowNode, Graph, ValueId};

pub struct Hazards {
    /// Values that must be float32 on both sides: masks, and those that may leave the range.
    pub wide: Vec<bool>,
    /// Squares, sums and epsilons that something depends on the range of, and phases that need every bit.
    pub guarded: Vec<bool>,
    /// Floats made from whole numbers.
    pub counts: Vec<bool>,
    /// Floats made from booleans.
    pub flags: Vec<bool>,
    /// The masks that may hide scores, each after the index of the unit that adds it.
    pub masks: Vec<(usize, ValueId)>,
    /// Those masks, and all that they are made from.
    pub in_mask: Vec<bool>,
    pub roles: Roles,
    /// For each unit, whether it must compute in float32.
    pub risky: Vec<bool>,
}

impl Hazards {
    /// `seen` has the activations that were measured, if any were.
    pub fn find(
        graph: &Graph,
        flow: &Flow,
        constants: &BTreeMap<ValueId, Magnitude>,
        seen: &BTreeMap<ValueId, Extremes>,
    ) -> Self {
        let known = KnownValues::new(graph, flow);
        let discrete = Discrete::find(&known);
        let ranges = Ranges::find(&known, &discrete, constants);

        let mut masks = known.roles.masks.clone();
        masks.retain(|(_, mask)| !ranges.is_small_constant(*mask));
        let in_mask = known
            .roles
            .with_sources(graph, flow, masks.iter().map(|(_, mask)| *mask));

        let huge = find_huge(&known, &ranges, seen);
        let out_of_range = known.mark(|value| huge[value.0] || ranges.is_tiny_constant(value));
        let search = GuardSearch {
            known: &known,
            ranges: &ranges,
            discrete: &discrete,
            huge: &huge,
        };
        let reasons = [
            search.in_need_of_range(),
            search.in_need_of_precision(),
            search.in_phase_ratios(),
            search.near_poles(),
        ];
        let guarded = known.mark(|value| reasons.iter().any(|marks| marks[value.0]));
        let mut wide = known.mark(|value| out_of_range[value.0] || guarded[value.0]);
        let Discrete { flags, counts } = discrete;

        let mut risky = Vec::with_capacity(flow.units.len());
        for unit in &flow.units {
            let computes = !known.operator(unit).has(Property::Moves);
            let has_tiny_variance = has_tiny_variance(&known, unit);
            if has_tiny_variance && let Some(variances) = unit.input(4) {
                wide[variances.0] = true;
            }
            let reads_wide = unit.reads_marked(&out_of_range)
                || has_tiny_variance
                || (computes && unit.reads_marked(&guarded))
                || known.has_attribute(unit, is_out_of_range);
            let writes_wide = unit.writes_marked(&wide) || unit.writes_marked(&in_mask);
            let must_be_exact = unit.writes_marked(&known.roles.exact)
                || known.roles.amplifies_errors(graph, unit)
                || (computes && works_on_counts(&known, unit, &counts));
            risky.push(reads_wide || writes_wide || must_be_exact);
        }

        Self {
            wide,
            guarded,
            counts,
            flags,
            masks,
            in_mask,
            roles: known.roles,
            risky,
        }
    }
}

/// A size that was measured, or that a norm's statistics tell, marks only its own value and does not spread.
fn find_huge(
    known: &KnownValues,
    ranges: &Ranges,
    seen: &BTreeMap<ValueId, Extremes>,
) -> Vec<bool> {
    let mut huge = known.mark(|value| known.is_float(value) && ranges.of(value).is_huge());
    for (value, extremes) in seen {
        if extremes.reach() > OVERFLOWING {
            huge[value.0] = true;
        }
    }
    for unit in &known.flow.units {
        if BatchNorm::of(known, unit).is_some_and(|norm| norm.has_huge_input())
            && let Some(input) = unit.input(0)
        {
            huge[input.0] = true;
        }
    }
    huge
}

/// A count that only multiplies activations, as a padding mask of integers does, need not be exact.
fn works_on_counts(known: &KnownValues, unit: &FlowNode, counts: &[bool]) -> bool {
    let multiplies = unit.op(known.graph) == "Mul" || known.operator(unit).has(Property::Layer);
    unit.writes_marked(counts) || (unit.reads_marked(counts) && !multiplies)
}
