//! `int8-static`: QuantizeLinear and DequantizeLinear pairs with ranges measured on sample data.

mod constants;
mod correction;
mod emit;
mod interface;
mod marker;
mod marks;
mod nodes;
mod operands;
mod options;
mod placement;
mod protect;
mod quantize;
mod ranges;
mod report;
mod scopes;
#[cfg(test)]
mod tests;
mod unreliable;

use anyhow::Result;
use serde_json::{Value, json};

use super::op::{Advice, Calibration, Context, Converted, Op};
use super::options::OptionError;
use super::shared::folding::FoldFor;
use super::shared::pass::Pass;
use super::shared::selection::Selection;
use crate::analysis::operators::QdqRule;
use crate::onnx::Node;
use crate::targets::Target;

pub use options::Int8Static;
pub use placement::{is_layer, reads_probabilities};

impl Op for Int8Static {
    fn advice(&self) -> Option<Advice> {
        Some(Advice {
            usual_error: Advice::EIGHT_BIT_ERROR,
            cure_for_errors: "`op = \"auto\"`, `per_channel = true` with `smooth = true`, or `qbuild rank` to find options and the nodes to `exclude`",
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

    fn adapts_to(&self, target: Target) -> bool {
        target.platform.is_accelerator()
    }

    fn alternatives(&self) -> Vec<Value> {
        vec![
            json!({ "per_channel": true, "reduce_range": true }),
            json!({ "placement": "cpu" }),
            json!({ "smooth": 0.5 }),
            json!({ "smooth": true }),
            json!({ "method": "percentile" }),
            json!({ "bias_correction": true }),
        ]
    }

    fn changes_without_weights(&self, node: &Node) -> bool {
        matches!(
            self.rule_for(node),
            Some(QdqRule::Weighted | QdqRule::OwnRanges)
        )
    }

    fn selection(&self) -> Option<Selection<'_>> {
        Some(Selection::new(&self.exclude, &self.only))
    }

    fn apply(&self, model: &[u8], context: &Context) -> Result<Converted> {
        let options = self.for_target(context.target);
        let purpose = FoldFor::Quantizing(&|node| options.takes_weights_of(node));
        let selection = Selection::new(&options.exclude, &options.only);
        Pass::run(model, context, selection, purpose, |pass| {
            let ranges = ranges::ActivationRanges::measure(pass, &options)?;
            quantize::quantize(pass, &options, ranges)
        })
    }
}
