//! Runs the searches for each kind of hazard, and decides from them which units must compute in float32.

use std::collections::BTreeMap;

use super::discrete::{find_counts, find_flags};
use super::guarded::find_guarded;
use super::huge::find_huge;
use super::known::{KnownValues, reads_marked, writes_marked};
use super::limits::{OVERFLOWING, is_out_of_range};
use crate::analysis::property::Property;
use crate::analysis::roles::{MASK_MAGNITUDE, Roles};
use crate::kernels::extremes::Extremes;
use crate::kernels::range::Magnitude;
use crate::onnx::{Flow, FlowNode, Graph, ValueId};

pub struct Hazards {
    /// Values that must be float32 on both sides: masks, and those that may leave the range.
    pub wide: Vec<bool>,
    /// Squares, sums and epsilons that something depends on the range of.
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
        let known = KnownValues::new(graph, flow, constants);
        let flags = find_flags(&known);
        let counts = find_counts(&known);

        // A term before a Softmax that is known to be small, such as a bias, hides no scores.
        let mut masks = known.roles.masks.clone();
        masks.retain(|(_, mask)| {
            known
                .magnitude(*mask)
                .is_none_or(|magnitude| magnitude >= MASK_MAGNITUDE)
        });
        let in_mask = known
            .roles
            .with_sources(graph, flow, masks.iter().map(|(_, mask)| *mask));

        // Measured values do not spread, since what follows them was measured too.
        let mut huge = find_huge(&known, &masks);
        for (value, extremes) in seen {
            if extremes.reach() > OVERFLOWING {
                huge[value.0] = true;
            }
        }
        let out_of_range = known.mark(|value| huge[value.0] || known.is_tiny(value));
        let guarded = find_guarded(&known, &huge, &counts, &flags);
        let wide = known.mark(|value| out_of_range[value.0] || guarded[value.0]);

        let mut risky = Vec::with_capacity(flow.units.len());
        for unit in &flow.units {
            let computes = !known.operator(unit).has(Property::Moves);
            let reads_wide = reads_marked(unit, &out_of_range)
                || (computes && reads_marked(unit, &guarded))
                || known.has_attribute(unit, is_out_of_range);
            let writes_wide = writes_marked(unit, &wide) || writes_marked(unit, &in_mask);
            let must_be_exact = writes_marked(unit, &known.roles.exact)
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

/// A count that only multiplies activations, as a padding mask of integers does, need not be exact.
fn works_on_counts(known: &KnownValues, unit: &FlowNode, counts: &[bool]) -> bool {
    let multiplies = unit.op(known.graph) == "Mul" || known.operator(unit).has(Property::Layer);
    writes_marked(unit, counts) || (reads_marked(unit, counts) && !multiplies)
}
