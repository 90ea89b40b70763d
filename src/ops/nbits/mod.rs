//! `nbits`: block-wise 4-bit or 8-bit weights, run by MatMulNBits and GatherBlockQuantized.

mod block_weight;
mod budget;
mod calibrated;
mod copies;
mod find;
mod layers;
mod layerwise;
mod methods;
mod options;
mod replace;
mod residual;
mod sequential;
#[cfg(test)]
mod tests;

use anyhow::Result;
use serde_json::{Value, json};

use super::op::{Advice, Calibration, Context, Converted, Goal, Op};
use super::options::OptionError;
use super::shared::folding::FoldFor;
use super::shared::pass::Pass;
use super::shared::selection::Selection;
use crate::targets::Target;
use calibrated::calibrated_or_rounded;
pub use options::NBits;
use options::{BlockMethod, Budget};

fn rewrite(options: &NBits, model: &[u8], context: &Context) -> Result<Converted> {
    let purpose = FoldFor::Quantizing(&|node| options.takes_weights_of(node));
    let selection = Selection::new(&options.exclude, &options.only);
    Pass::run(model, context, selection, purpose, |pass| {
        quantize(pass, options)
    })
}

fn quantize(pass: &mut Pass, options: &NBits) -> Result<()> {
    let uses = find::weight_uses(pass, options)?;
    let calibrated = methods::calibrated_weights(pass, &uses, options.method)?;
    let initializers = pass.convert_weights(
        uses.iter().map(|weight_use| weight_use.blocks),
        |blocks| blocks.weight,
        |pass, blocks| {
            let tensors = calibrated_or_rounded(pass, &calibrated, *blocks)?;
            Ok(blocks.with_suffixes(tensors))
        },
    )?;
    replace::require_opset(&mut pass.graph, &uses)?;
    replace::nodes(
        &mut pass.graph,
        pass.tensors,
        pass.target,
        &uses,
        &initializers,
    )
}

impl Op for NBits {
    fn advice(&self) -> Option<Advice> {
        Some(Advice {
            usual_error: if self.bits == 4 {
                Advice::FOUR_BIT_ERROR
            } else {
                Advice::EIGHT_BIT_ERROR
            },
            cure_for_errors: "`method = \"gptq\"`, a smaller `block_size`, or a `budget`",
            cure_for_slowness: Some("`accuracy_level = 4`, or `int8-dynamic`"),
            cure_for_size: "more operators in `ops`, or an int8 op, which takes more kinds of layers",
        })
    }

    fn apply(&self, model: &[u8], context: &Context) -> Result<Converted> {
        match self.budget {
            None => rewrite(self, model, context),
            Some(budget) => budget::meet(budget, self, model, context, rewrite),
        }
    }

    fn alternatives(&self) -> Vec<Value> {
        vec![
            json!({ "method": "gptq" }),
            json!({ "symmetric": false }),
            json!({ "block_size": 16 }),
        ]
    }

    fn adapts_to(&self, _: Target) -> bool {
        true
    }

    fn normalize(&mut self) -> Result<(), OptionError> {
        self.check()
    }

    fn calibration(&self) -> Calibration {
        if self.method == BlockMethod::Rtn && self.budget.is_none() {
            Calibration::Unused
        } else {
            Calibration::Required
        }
    }

    fn goal(&self) -> Option<Goal> {
        match self.budget? {
            Budget::Bytes(_) => Some(Goal::Size),
            Budget::Gate => Some(Goal::Gate),
        }
    }

    fn selection(&self) -> Option<Selection<'_>> {
        Some(Selection::new(&self.exclude, &self.only))
    }
}
