//! `int8-dynamic`: 8-bit weights, with activations quantized as the model runs.

mod emit;
mod options;
mod plan;
mod replacement;
#[cfg(test)]
mod tests;
mod warnings;

use anyhow::Result;
use serde_json::{Value, json};

use super::op::{Advice, Calibration, Context, Converted, Op};
use super::options::OptionError;
use super::shared::codes::{Int8Encoder, ORT_SUFFIXES, ScaleAndZeroPoint};
use super::shared::folding::FoldFor;
use super::shared::layers::{Layer, Layout};
use super::shared::pass::Pass;
use super::shared::selection::Selection;
use super::shared::smoothing::{self, AddedNode, LayerInputs};
use super::shared::views::matrix_view;
use crate::onnx::Opset;

pub use options::Int8Dynamic;

const ENCODER: Int8Encoder = Int8Encoder {
    suffixes: ORT_SUFFIXES,
    view: matrix_view,
    fit: ScaleAndZeroPoint::fit,
};

impl Op for Int8Dynamic {
    fn advice(&self) -> Option<Advice> {
        Some(Advice {
            usual_error: Advice::EIGHT_BIT_ERROR,
            cure_for_errors: "`per_channel = true` with `reduce_range = true`, or `qbuild rank` to find the nodes to `exclude`",
            cure_for_slowness: Some(
                "`ops` without \"Conv\", or `int8-static` for a model of convolutions",
            ),
            cure_for_size: "more operators in `ops`, or `fp16`",
        })
    }

    fn normalize(&mut self) -> Result<(), OptionError> {
        self.check_and_complete()
    }

    fn calibration(&self) -> Calibration {
        if self.smooth.is_off() {
            Calibration::Unused
        } else {
            Calibration::Required
        }
    }

    fn alternatives(&self) -> Vec<Value> {
        vec![
            json!({ "per_channel": true, "reduce_range": true }),
            json!({ "ops": ["MatMul", "Gemm", "Gather", "Transpose", "LSTM", "Attention"] }),
            json!({ "weight_type": "uint8", "symmetric": false, "reduce_range": false }),
            json!({ "smooth": 0.5 }),
            json!({ "smooth": true }),
        ]
    }

    fn selection(&self) -> Option<Selection<'_>> {
        Some(Selection::new(&self.exclude, &self.only))
    }

    fn apply(&self, model: &[u8], context: &Context) -> Result<Converted> {
        let purpose = FoldFor::Quantizing(&|node| self.takes_weights_of(node));
        let selection = Selection::new(&self.exclude, &self.only);
        Pass::run(model, context, selection, purpose, |pass| {
            if let Some(strength) = self.smooth.strength() {
                smooth_products(pass, self, strength)?;
            }
            let replacements = plan::plan(pass, self)?;
            if !replacements.is_empty() {
                pass.graph.require_opset(Opset::V11)?;
            }
            let inputs = replacements.iter().flat_map(|node| &node.weights);
            let weights = ENCODER.store(pass, inputs.map(|input| input.form))?;
            warnings::warn(pass, &replacements)?;
            emit::emit(&mut pass.graph, replacements, weights);
            Ok(())
        })
    }
}

fn smooth_products(pass: &mut Pass, options: &Int8Dynamic, strength: f64) -> Result<()> {
    let mut inputs = LayerInputs::measure(pass)?;
    let mut layers = Layer::all(&pass.graph);
    layers.retain(|layer| {
        layer.layout == Layout::ChannelsLast
            && pass.veto(layer.node).is_none()
            && options.takes_weights_of(&pass.graph[layer.node])
    });
    smoothing::smooth(pass, &mut inputs, layers, |_| strength, |_| AddedNode::Slow)
}
