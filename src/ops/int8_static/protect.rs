//! The values that 256 levels would ruin: masks, epsilons, scales and index arithmetic.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::onnx::{Flow, Type, ValueId};
use crate::ops::shared::hazards::Hazards;
use crate::ops::shared::observe::Extremes;
use crate::ops::shared::pass::Pass;
use crate::ops::shared::roles;

/// No activation gets this large: it is a stand-in for infinity.
const SENTINEL: f32 = 1e9;

pub struct Protection {
    /// Never quantized.
    pub always: Vec<bool>,
    /// Made from whole numbers or flags. Quantized only as the data of a layer, as pixels are.
    pub discrete: Vec<bool>,
    /// Activations that were infinite or NaN on the samples, though they are no masks.
    pub unbounded: Vec<ValueId>,
}

impl Protection {
    pub fn find(pass: &Pass, extremes: &BTreeMap<ValueId, Extremes>) -> Result<Self> {
        let (graph, flow) = (&pass.graph, Flow::of(&pass.graph));
        let floats = graph
            .value_ids()
            .filter(|value| graph[*value].ty == Type::FLOAT && graph.constant(*value).is_some());
        let magnitudes =
            pass.convert_each(floats, |value| *value, |value| pass.magnitude(*value))?;
        let hazards = Hazards::find(graph, &flow, &magnitudes, &BTreeMap::new());

        let reaches = |value: ValueId, limit: f32| match (extremes.get(&value), graph.weight(value))
        {
            (Some(extremes), _) => extremes.has_non_finite || extremes.reach() >= limit,
            (_, Some(weight)) => magnitudes
                .get(&weight.source)
                .is_some_and(|size| size.has_non_finite || size.largest >= limit),
            _ => false,
        };
        // A mask that hid nothing in the samples will hide something later, so structure counts as well as size.
        let mut masked: Vec<bool> = graph
            .value_ids()
            .map(|v| hazards.roles.scores[v.0] && reaches(v, roles::MASK_MAGNITUDE))
            .collect();
        hazards
            .masks
            .iter()
            .for_each(|(_, mask)| masked[mask.0] = true);
        let masked = flow.mark_forward(masked, |unit, masked| {
            unit.writes
                .iter()
                .any(|value| hazards.roles.scores[value.0])
                && unit.inputs().any(|value| masked[value.0])
        });
        // Small values round to zero, which a logarithm or a division turns into infinity.
        let needs_nonzero = roles::feeds(graph, &flow, |op, index| {
            matches!((op, index), ("Log" | "Reciprocal", 0) | ("Div", 1))
        });
        let is_weight = |value: ValueId| {
            flow.readers(value)
                .iter()
                .any(|unit| roles::is_layer(graph, &flow.units[*unit]))
                && graph.weight(value).is_some()
        };
        let always = |value: ValueId| {
            let by_role = hazards.roles.exact[value.0]
                || hazards.in_mask[value.0]
                || masked[value.0]
                || needs_nonzero[value.0];
            // A broken weight is left for the quantizer to name.
            by_role || !is_weight(value) && (hazards.guarded[value.0] || reaches(value, SENTINEL))
        };
        let is_surprise = |value: &ValueId| {
            extremes[value].has_non_finite && !masked[value.0] && !hazards.in_mask[value.0]
        };
        let unbounded = extremes.keys().copied().filter(is_surprise).collect();
        let discrete = graph
            .value_ids()
            .map(|value| hazards.counts[value.0] || hazards.flags[value.0])
            .collect();
        Ok(Self {
            always: graph.value_ids().map(always).collect(),
            discrete,
            unbounded,
        })
    }
}
