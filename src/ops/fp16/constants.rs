//! Which constants stay in float32, and why.

use std::collections::HashMap;

use super::precision::{HalfAnalysis, Precision};
use crate::analysis::hazards::is_out_of_range;
use crate::analysis::roles::{self, is_layer};
use crate::onnx::ValueId;
use crate::ops::shared::pass::LARGE_ELEMENTS;

/// A smaller constant that is read in float32 is stored so. A larger one is stored in half and widened.
pub const SMALL_ELEMENTS: usize = 1024;
/// Above this size a constant is a weight, whatever it feeds.
const MAX_EXACT_ELEMENTS: usize = 1 << 18;

/// How constants are read. Each list of booleans has one entry for each value of the graph.
pub struct ConstantUses<'a> {
    analysis: &'a HalfAnalysis<'a>,
    is_read_in_float32: Vec<bool>,
    /// An output of the scope that holds it.
    is_output: Vec<bool>,
    /// Read by a layer or a Gather.
    is_weight: Vec<bool>,
    /// What an untouched unit reads keeps its bits, also when it comes through an Identity or a Transpose.
    untouched: HashMap<ValueId, &'static str>,
}

impl<'a> ConstantUses<'a> {
    pub fn new(
        analysis: &'a HalfAnalysis<'a>,
        precisions: &[Precision],
        is_read_in_float32: Vec<bool>,
    ) -> Self {
        let graph = analysis.graph;
        let mut is_output = vec![false; graph.value_ids().len()];
        for scope in graph.scope_ids() {
            for &output in &graph[scope].outputs {
                if graph[output].scope == scope {
                    is_output[output.0] = true;
                }
            }
        }

        let mut is_weight = vec![false; graph.value_ids().len()];
        let mut untouched = HashMap::new();
        for (unit, precision) in analysis.flow.units.iter().zip(precisions) {
            let reads_weights = is_layer(graph, unit) || unit.op(graph) == "Gather";
            for weight in unit.inputs().filter_map(|input| graph.weight(input)) {
                if reads_weights {
                    is_weight[weight.source.0] = true;
                }
                if let Precision::Untouched(reason) = *precision {
                    untouched.insert(weight.source, reason);
                }
            }
        }
        Self {
            analysis,
            is_read_in_float32,
            is_output,
            is_weight,
            untouched,
        }
    }

    /// `None` if this float32 constant of `size` elements becomes half.
    pub fn reason_to_keep(&self, constant: ValueId, size: usize) -> Option<&'static str> {
        let analysis = self.analysis;
        let is_small = size < SMALL_ELEMENTS;
        let is_wide = analysis.hazards.wide[constant.0];
        let is_read_in_float32 = self.is_read_in_float32[constant.0];

        if let Some(reason) = self.untouched.get(&constant) {
            return Some(reason);
        }
        if is_out_of_range(analysis.magnitudes[&constant].largest) || (is_wide && is_small) {
            return Some("outside the range of fp16");
        }
        if analysis.hazards.roles.exact[constant.0] && size <= MAX_EXACT_ELEMENTS {
            return Some(roles::EXACT);
        }
        // Some exporters list every weight as an input too, which nobody means to feed.
        let is_large_weight = size >= LARGE_ELEMENTS && self.is_weight[constant.0];
        if analysis.graph.is_overridable(constant) && !is_large_weight {
            return Some("the default of an input");
        }
        let is_float32_output = self.is_output[constant.0] && is_read_in_float32;
        if is_float32_output || !analysis.has_selected_reader(constant) {
            return Some("a graph output");
        }
        if is_read_in_float32 && (is_small || is_wide) {
            return Some("read in float32");
        }
        None
    }
}
