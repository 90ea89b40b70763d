//! The inputs and outputs of the model that become half, and what that costs.

use std::collections::BTreeMap;

use anyhow::{Result, bail};

use super::options::KeptTypes;
use crate::analysis::hazards::OVERFLOWING;
use crate::analysis::operators::{Operator, Property};
use crate::kernels::extremes::Extremes;
use crate::onnx::{Flow, FlowNode, Graph, ScopeId, Type, ValueId};

const LARGEST_HALF: f32 = 2.0 * OVERFLOWING;
/// Half precision has every whole number up to here.
const EXACT_WHOLE_NUMBERS: i64 = 2048;
/// A model that scales its input down by more than this expects values that half precision lacks.
/// 16-bit audio stays below it.
const LARGEST_DIVISOR: f32 = 40_000.0;

pub struct HalfInterface {
    pub inputs: Vec<ValueId>,
    /// Positions among the model's outputs.
    pub outputs: Vec<usize>,
}

impl HalfInterface {
    pub fn choose(graph: &Graph, kept: &KeptTypes) -> Result<Self> {
        let main = &graph[ScopeId::MAIN];
        let ends = main.inputs.iter().chain(&main.outputs);
        let names: Vec<&str> = ends.map(|value| graph[*value].name.as_str()).collect();
        let is_kept = match kept {
            KeptTypes::All(is_kept) => vec![*is_kept; names.len()],
            KeptTypes::Named(globs) => globs.matching_names(&names, "keep_io_types")?,
        };
        let (keeps_input, keeps_output) = is_kept.split_at(main.inputs.len());

        let mut inputs = Vec::new();
        for (&input, is_kept) in main.inputs.iter().zip(keeps_input) {
            if !is_kept && graph[input].ty == Type::FLOAT && !graph[input].is_constant() {
                inputs.push(input);
            }
        }
        let outputs = (0..main.outputs.len()).filter(|index| !keeps_output[*index]);
        Ok(Self {
            inputs,
            outputs: outputs.collect(),
        })
    }

    /// Refuses an input or output that the samples overflow.
    pub fn check(&self, graph: &Graph, extremes: &BTreeMap<ValueId, Extremes>) -> Result<()> {
        let outputs = self
            .outputs
            .iter()
            .map(|index| &graph[ScopeId::MAIN].outputs[*index]);
        for value in self.inputs.iter().chain(outputs) {
            if let Some(seen) = extremes.get(value)
                && seen.reach() > LARGEST_HALF
            {
                bail!(
                    "`{}` reaches {} on the samples, beyond fp16; set `keep_io_types = true`",
                    graph[*value].name,
                    seen.reach()
                );
            }
        }
        Ok(())
    }

    /// Of the inputs that, by the way in which the model reads them, do not fit half precision.
    pub fn warnings(&self, graph: &Graph, flow: &Flow) -> Vec<String> {
        if self.inputs.is_empty() {
            return Vec::new();
        }
        let holds_ids = reaching(graph, flow, large_indices);
        let is_large = reaching(graph, flow, scaled_down);
        let mut warnings = Vec::new();
        for input in &self.inputs {
            let problem = if holds_ids[input.0] {
                "holds indices, which fp16 rounds above 2,048"
            } else if is_large[input.0] {
                "is scaled down so far that its values may pass fp16's limit of 65,504"
            } else {
                continue;
            };
            let name = &graph[*input].name;
            warnings.push(format!(
                "the input `{name}` {problem}; name it in `keep_io_types`"
            ));
        }
        warnings
    }
}

/// The values that are only moved, added or limited on their way to one that `pick` finds at a unit.
fn reaching(
    graph: &Graph,
    flow: &Flow,
    pick: fn(&Graph, &FlowNode) -> Option<ValueId>,
) -> Vec<bool> {
    let picked = flow.units.iter().filter_map(|unit| pick(graph, unit));
    flow.mark_backward(picked, |unit, _, _| {
        let operator = Operator::of_unit(graph, unit);
        operator.has_any(&[Property::Moves, Property::Adds]) || unit.op(graph) == "Clip"
    })
}

/// The indices into a long table.
fn large_indices(graph: &Graph, unit: &FlowNode) -> Option<ValueId> {
    let node = &graph[unit.node];
    let (indices, is_long) = match unit.op(graph) {
        "Gather" | "GatherND" => {
            let rows = *graph.weight(node.input(0)?)?.tensor(graph).dims.first()?;
            (node.input(1)?, rows > EXACT_WHOLE_NUMBERS)
        }
        "OneHot" => {
            let depth = *graph.constant(node.input(1)?)?.small_values()?.first()?;
            (node.input(0)?, depth > EXACT_WHOLE_NUMBERS as f32)
        }
        _ => return None,
    };
    is_long.then_some(indices)
}

/// The value that a unit divides by a huge constant, or multiplies by a tiny one.
fn scaled_down(graph: &Graph, unit: &FlowNode) -> Option<ValueId> {
    let node = &graph[unit.node];
    let entries = |index: usize| graph.small_weight(node.input(index)?);
    let (data, factors) = match node.op_type() {
        "Scaler" => (0, node.attribute("scale")?.floats.clone()),
        "Div" => (0, entries(1)?.into_iter().map(f32::recip).collect()),
        "Mul" => match entries(1) {
            Some(factors) => (0, factors),
            None => (1, entries(0)?),
        },
        _ => return None,
    };
    let is_tiny = |factor: &f32| *factor != 0.0 && factor.abs() < LARGEST_DIVISOR.recip();
    if !factors.iter().any(is_tiny) {
        return None;
    }
    node.input(data)
}
