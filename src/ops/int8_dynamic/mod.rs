//! `int8-dynamic`: 8-bit weights, with activations quantized as the model runs.

mod emit;
mod options;
mod plan;
mod replacement;
#[cfg(test)]
mod tests;

use anyhow::Result;

use super::op::{Context, Converted, Op};
use super::options::OptionError;
use super::shared::codes::{Int8Encoder, ORT_SUFFIXES, ScaleAndZeroPoint};
use super::shared::pass::{Pass, is_any_float, matrix_view};
use super::shared::selection::Selection;
use crate::onnx::Opset;

pub use options::Int8Dynamic;

const ENCODER: Int8Encoder = Int8Encoder {
    suffixes: ORT_SUFFIXES,
    view: matrix_view,
    fit: ScaleAndZeroPoint::fit,
};

impl Op for Int8Dynamic {
    fn normalize(&mut self) -> Result<(), OptionError> {
        self.check_and_complete()
    }

    fn selection(&self) -> Option<Selection<'_>> {
        Some(Selection {
            exclude: &self.exclude,
            only: &self.only,
        })
    }

    fn apply(&self, model: &[u8], context: &Context) -> Result<Converted> {
        let mut pass = Pass::new(model, context, &self.exclude, &self.only)?;
        let replacements = plan::plan(&mut pass, self)?;
        if !replacements.is_empty() {
            pass.graph.require_opset(Opset::V11)?;
        }
        let inputs = replacements.iter().flat_map(|node| &node.weights);
        let weights = ENCODER.store(&mut pass, inputs.map(|input| input.form))?;
        emit::emit(&mut pass.graph, replacements, weights);
        pass.finish(is_any_float)
    }
}
