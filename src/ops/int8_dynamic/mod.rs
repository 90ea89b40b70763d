//! `int8-dynamic`: 8-bit weights, with activations quantized as the model runs.

mod emit;
mod options;
mod plan;
mod replacement;
#[cfg(test)]
mod tests;
mod warnings;

use anyhow::Result;

use super::op::{Advice, Context, Converted, Op};
use super::options::OptionError;
use super::shared::codes::{Int8Encoder, ORT_SUFFIXES, ScaleAndZeroPoint};
use super::shared::folding::FoldFor;
use super::shared::pass::{Pass, matrix_view};
use super::shared::selection::Selection;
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

    fn selection(&self) -> Option<Selection<'_>> {
        Some(Selection::new(&self.exclude, &self.only))
    }

    fn apply(&self, model: &[u8], context: &Context) -> Result<Converted> {
        let purpose = FoldFor::Quantizing(&|node| self.takes_weights_of(node));
        let selection = Selection::new(&self.exclude, &self.only);
        Pass::run(model, context, selection, purpose, |pass| {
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
