//! `int8-static`: QuantizeLinear and DequantizeLinear pairs with ranges measured on sample data.

mod constants;
mod emit;
mod marker;
mod marks;
mod options;
mod protect;
mod ranges;
mod scopes;
#[cfg(test)]
mod tests;
mod unreliable;

use anyhow::Result;

use super::op::{Advice, Calibration, Context, Converted, Op};
use super::options::OptionError;
use super::shared::crushed;
use super::shared::folding::FoldFor;
use super::shared::pass::Pass;
use super::shared::selection::Selection;
use crate::analysis::operators::QdqRule;
use crate::onnx::{Node, Opset, Slot};

pub use options::Int8Static;

impl Op for Int8Static {
    fn advice(&self) -> Option<Advice> {
        Some(Advice {
            usual_error: Advice::EIGHT_BIT_ERROR,
            cure_for_errors: "`per_channel = true`, `ops = [\"Conv\", \"MatMul\", \"Gemm\"]`, `int8-weights`, or `qbuild rank` to find the nodes to `exclude`",
            cure_for_slowness: Some(
                "`activation_type = \"uint8\"`, or `int8-dynamic` for a model without convolutions",
            ),
            cure_for_size: "more operators in `ops`, or `int8-dynamic`",
        })
    }

    fn normalize(&mut self) -> Result<(), OptionError> {
        self.check()
    }

    fn calibration(&self) -> Calibration {
        Calibration::Required
    }

    fn changes_without_weights(&self, node: &Node) -> bool {
        matches!(
            self.rule_for(node),
            Some(QdqRule::Weighted | QdqRule::OwnRanges)
        )
    }

    fn selection(&self) -> Option<Selection<'_>> {
        Some(Selection {
            exclude: &self.exclude,
            only: &self.only,
        })
    }

    fn apply(&self, model: &[u8], context: &Context) -> Result<Converted> {
        let purpose = FoldFor::Quantizing(&|node| self.takes_weights_of(node));
        let selection = Selection::new(&self.exclude, &self.only);
        Pass::run(model, context, selection, purpose, |pass| {
            let ranges = ranges::ActivationRanges::measure(pass, self)?;
            quantize(pass, self, ranges)
        })
    }
}

/// All that follows calibration. It runs no model.
fn quantize(pass: &mut Pass, options: &Int8Static, ranges: ranges::ActivationRanges) -> Result<()> {
    let scopes = scopes::SeenScopes::of(&pass.graph, &ranges.extremes);
    scopes.warn_of_untaken(pass);

    // DequantizeLinear has an axis since opset 13.
    let opset = if options.per_channel {
        Opset::V13
    } else {
        Opset::V11
    };
    pass.graph.require_opset(opset)?;

    let protected = protect::ProtectedValues::find(pass, &ranges.extremes, &scopes)?;
    protected.warn_of_unbounded(pass);
    let nodes = scopes.select_nodes(pass, options);
    let marks = marker::mark(pass, options, nodes, ranges.chosen, protected);
    let weights = constants::store(pass, &marks)?;
    warn_of_crushed_channels(pass, &marks)?;
    let signed = options.activation_scheme().signed;
    emit::emit(&mut pass.graph, marks, weights, signed);
    Ok(())
}

fn warn_of_crushed_channels(pass: &mut Pass, marks: &marks::QdqMarks) -> Result<()> {
    let graph = &pass.graph;
    let mut weights = Vec::new();
    for constant in &marks.constants {
        if let Slot::Input(layer, 1) = constant.slot
            && let Some(axis) =
                marker::channel_axis(&graph[layer], constant.form.weight.shape(graph).len())
        {
            weights.push((constant.form, axis));
        }
    }
    crushed::warn(pass, weights, "set `per_channel = true`")
}
