//! `int8-weights`: symmetric int8 weights with one scale for each output channel. All arithmetic stays in float.

mod options;
mod plan;
#[cfg(test)]
mod tests;

use anyhow::Result;

use super::op::{Advice, Context, Converted, Op};
use super::options::OptionError;
use super::shared::codes::{Int8Encoder, Int8Form, QuantizedValue, ScaleAndZeroPoint};
use super::shared::folding::FoldFor;
use super::shared::pass::Pass;
use super::shared::selection::Selection;
use super::shared::views::first_axis_as_rows;
use crate::kernels::int8::weight_only_scale;
use crate::onnx::{DataType, Graph, Node, OLDEST_OPSET, Opset, STANDARD};
use options::Expansion;
pub use options::Int8Weights;

const ENCODER: Int8Encoder = Int8Encoder {
    suffixes: ["_q", "_scale", "_zp"],
    view: first_axis_as_rows,
    fit: |_, range| ScaleAndZeroPoint {
        scale: weight_only_scale(range.low, range.high),
        zero_point: 0,
    },
};

impl Op for Int8Weights {
    fn advice(&self) -> Option<Advice> {
        Some(Advice {
            usual_error: Advice::EIGHT_BIT_ERROR,
            cure_for_errors: "`qbuild rank` to find the nodes to `exclude`",
            cure_for_slowness: None,
            cure_for_size: if self.takes_every_kind() {
                "more operators in `ops`, or `fp16`"
            } else {
                "`expand = \"load\"`, which takes every kind of weight"
            },
        })
    }

    fn normalize(&mut self) -> Result<(), OptionError> {
        self.check()
    }

    fn selection(&self) -> Option<Selection<'_>> {
        Some(Selection::new(&self.exclude, &self.only))
    }

    fn apply(&self, model: &[u8], context: &Context) -> Result<Converted> {
        let purpose = FoldFor::Quantizing(&|node| self.takes_weights_of(node));
        let selection = Selection::new(&self.exclude, &self.only);
        Pass::run(model, context, selection, purpose, |pass| {
            let forms = plan::forms(pass, self)?;
            // In older opsets a Mul does not broadcast the scales, so those are refused either way.
            let broadcasts = pass.graph.opset(STANDARD) >= Some(OLDEST_OPSET);
            if !forms.is_empty() && (self.expand == Expansion::Run || !broadcasts) {
                pass.graph.require_opset(Opset::V13)?;
            }
            for (form, quantized) in ENCODER.store(pass, forms)? {
                expand(&mut pass.graph, form, quantized, self.expand);
            }
            Ok(())
        })
    }
}

/// The last of the new nodes takes the constant's place, so its readers stay as they are.
fn expand(graph: &mut Graph, form: Int8Form, quantized: QuantizedValue, when: Expansion) {
    let constant = form.weight.source;
    let (scope, name) = (
        graph[constant].scope,
        format!("{}_dq", graph[constant].name),
    );
    let axis = form.granularity.axis().unwrap_or_default();
    let mut last = match when {
        Expansion::Run => {
            Node::new("DequantizeLinear", quantized.values()).with_int("axis", axis as i64)
        }
        // A runtime folds these two, while it leaves a DequantizeLinear for its integer kernels.
        Expansion::Load => {
            let shape = form.weight.shape(graph);
            let mut scale_shape = vec![1; shape.len() - axis];
            scale_shape[0] = shape[axis];
            if let Some(scales) = graph.constant(quantized.scale) {
                graph.replace_constant(quantized.scale, scales.reshaped(&scale_shape));
            }
            let cast = Node::cast(quantized.codes, DataType::Float);
            let steps = graph.emit(scope, cast, &format!("{name}_steps"), DataType::Float);
            Node::new("Mul", [steps, quantized.scale])
        }
    };
    if form.weight.element != DataType::Float {
        let floats = graph.emit(scope, last, &format!("{name}_fp32"), DataType::Float);
        last = Node::cast(floats, form.weight.element);
    }
    graph.add_node(last.named(name), [constant]);
}
