//! What the stored statistics of a BatchNormalization say about its values.

use super::known::KnownValues;
use super::limits::is_huge;
use crate::analysis::property::RangeRule;
use crate::onnx::FlowNode;

/// Half precision has steps of 6e-8 near zero. Below this, they move a deviation by a share that shows.
const LEAST_VARIANCE: f32 = 4e-6;

pub struct BatchNorm {
    gains: Vec<f32>,
    /// With the epsilon added.
    variances: Vec<f32>,
}

impl BatchNorm {
    /// `None` for another operator, and for statistics that are computed or too large to be in the graph.
    pub fn of(known: &KnownValues, unit: &FlowNode) -> Option<Self> {
        let epsilon = epsilon_of(known, unit)?;
        let variances = known.entries_at(unit, 4)?.into_iter();
        Some(Self {
            gains: known.entries_at(unit, 1)?,
            variances: variances.map(|variance| variance + epsilon).collect(),
        })
    }

    pub fn largest_gain(&self) -> f32 {
        let channels = self.gains.iter().zip(&self.variances);
        channels
            .map(|(gain, variance)| gain.abs() / variance.sqrt())
            .fold(0.0, f32::max)
    }

    pub fn has_huge_input(&self) -> bool {
        self.variances
            .iter()
            .any(|variance| is_huge(variance.sqrt()))
    }
}

/// Whether a unit may divide by a variance that half precision cannot hold.
pub fn has_tiny_variance(known: &KnownValues, unit: &FlowNode) -> bool {
    if epsilon_of(known, unit).is_none_or(|epsilon| epsilon >= LEAST_VARIANCE) {
        return false;
    }
    BatchNorm::of(known, unit).is_none_or(|norm| {
        norm.variances
            .iter()
            .any(|variance| *variance < LEAST_VARIANCE)
    })
}

fn epsilon_of(known: &KnownValues, unit: &FlowNode) -> Option<f32> {
    if known.operator(unit).range_rule() != RangeRule::StoredNorm {
        return None;
    }
    Some(known.graph[unit.node].float("epsilon").unwrap_or(1e-5))
}
