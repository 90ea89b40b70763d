//! The values that 256 levels would ruin: masks, epsilons, scales and index arithmetic.

use std::collections::BTreeMap;

use anyhow::Result;

use super::options::Placement;
use super::scopes::SeenScopes;
use super::unreliable;
use crate::analysis::hazards::Hazards;
use crate::analysis::operators::{Operator, Property};
use crate::analysis::roles;
use crate::kernels::extremes::Extremes;
use crate::kernels::range::Magnitude;
use crate::onnx::{Flow, Graph, ValueId};
use crate::ops::shared::fragile::FragileLayers;
use crate::ops::shared::observe;
use crate::ops::shared::pass::Pass;

/// No activation gets this large: it is a stand-in for infinity.
const SENTINEL: f32 = 1e9;

/// Each list of booleans has one entry for each value of the graph.
pub struct ProtectedValues {
    /// Never quantized.
    pub always: Vec<bool>,
    /// Made from whole numbers or flags. Quantized only as the data of a layer, as pixels are.
    pub discrete: Vec<bool>,
    pub layers: FragileLayers,
    /// Activations that were infinite or NaN on the samples, though they are no masks.
    unbounded: Vec<ValueId>,
}

impl ProtectedValues {
    pub fn find(
        pass: &Pass,
        extremes: &BTreeMap<ValueId, Extremes>,
        scopes: &SeenScopes,
        placement: Placement,
    ) -> Result<Self> {
        let graph = &pass.graph;
        let flow = Flow::of(graph);
        let magnitudes = observe::constant_magnitudes(pass)?;
        // An activation that is too large for half precision is no hazard to codes, which have a scale.
        let hazards = Hazards::find(graph, &flow, &magnitudes, &BTreeMap::new());
        let sizes = MeasuredSizes {
            graph,
            activations: extremes,
            constants: &magnitudes,
        };
        let is_masked = find_masked_scores(&flow, &hazards, &sizes);
        // Small values round to zero, which a logarithm or a division turns into infinity.
        let needs_nonzero = roles::feeds(graph, &flow, |op, index| {
            Operator::standard(op).has(Property::InfiniteAtZero(index))
        });
        let is_unreliable = unreliable::find(graph, &flow, &hazards.roles, extremes, scopes);

        let mut protected = Self {
            always: Vec::new(),
            discrete: Vec::new(),
            layers: FragileLayers::find(pass, &flow, &hazards.roles)?,
            unbounded: Vec::new(),
        };
        for value in graph.value_ids() {
            let is_mask = is_masked[value.0] || hazards.in_mask[value.0];
            // A single number sets its own scale, so it keeps its size. QNN needs codes for the divisor of a Div too.
            let may_vanish = needs_nonzero[value.0]
                && (placement != Placement::Qnn || graph.scalar(value).is_none());
            let by_role = is_mask || hazards.roles.exact[value.0] || may_vanish;
            // A broken weight is left for the quantizer to name.
            let by_range = (hazards.guarded[value.0] || sizes.reaches(value, SENTINEL))
                && !is_layer_weight(graph, &flow, value);
            protected
                .always
                .push(by_role || by_range || is_unreliable[value.0]);

            let is_discrete = hazards.counts[value.0] || hazards.flags[value.0];
            protected.discrete.push(is_discrete);
            if !is_mask && extremes.get(&value).is_some_and(|seen| seen.has_non_finite) {
                protected.unbounded.push(value);
            }
        }
        Ok(protected)
    }

    pub fn warn_of_unbounded(&self, pass: &mut Pass) {
        let Some(first) = self.unbounded.first() else {
            return;
        };
        let name = &pass.graph[*first].name;
        let count = self.unbounded.len();
        pass.warn(format!(
            "`{name}` is infinite or NaN on the calibration data, so it stays in float \
             (in all, {count} activations do)"
        ));
    }
}

struct MeasuredSizes<'a> {
    graph: &'a Graph,
    activations: &'a BTreeMap<ValueId, Extremes>,
    constants: &'a BTreeMap<ValueId, Magnitude>,
}

impl MeasuredSizes<'_> {
    /// Whether a value is known to get as large as `limit`, or not to stay finite.
    fn reaches(&self, value: ValueId, limit: f32) -> bool {
        if let Some(seen) = self.activations.get(&value) {
            return seen.has_non_finite || seen.reach() >= limit;
        }
        let Some(weight) = self.graph.weight(value) else {
            return false;
        };
        let magnitude = self.constants.get(&weight.source);
        magnitude.is_some_and(|size| size.has_non_finite || size.largest >= limit)
    }
}

/// Masks, and the scores between them and their Softmax.
fn find_masked_scores(flow: &Flow, hazards: &Hazards, sizes: &MeasuredSizes) -> Vec<bool> {
    let is_score = &hazards.roles.scores;
    let values = sizes.graph.value_ids();
    let mut is_masked: Vec<bool> = values
        .map(|value| is_score[value.0] && sizes.reaches(value, roles::MASK_MAGNITUDE))
        .collect();
    // A mask that hid nothing in the samples will hide something later, so structure counts as well as size.
    for (_, mask) in &hazards.masks {
        is_masked[mask.0] = true;
    }
    flow.mark_forward(is_masked, |unit, is_masked| {
        unit.writes_marked(is_score) && unit.reads_marked(is_masked)
    })
}

fn is_layer_weight(graph: &Graph, flow: &Flow, value: ValueId) -> bool {
    let mut readers = flow.readers(value).iter();
    graph.weight(value).is_some()
        && readers.any(|unit| roles::reads_as_weight(graph, &flow.units[*unit], value))
}
