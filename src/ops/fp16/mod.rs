//! `fp16`: half precision wherever it is safe, and float32 wherever it is not.

mod checks;
mod constants;
mod emit;
mod interface;
mod options;
mod plan;
mod precision;
mod slot_set;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use anyhow::Result;

use super::op::{Advice, Calibration, Context, Converted, Op};
use super::shared::folding::FoldFor;
use super::shared::observe;
use super::shared::pass::Pass;
use super::shared::selection::Selection;
use crate::analysis::hazards::Hazards;
use crate::onnx::Flow;

pub use options::Fp16;

impl Op for Fp16 {
    fn advice(&self) -> Option<Advice> {
        Some(Advice {
            usual_error: Advice::HALF_ERROR,
            cure_for_errors: "`calibration` with samples that are like real inputs, or `qbuild rank` to find the nodes to `exclude`",
            cure_for_slowness: None,
            cure_for_size: "fewer `keep_ops`",
        })
    }

    fn calibration(&self) -> Calibration {
        Calibration::Optional
    }

    fn selection(&self) -> Option<Selection<'_>> {
        Some(Selection::new(&self.exclude, &self.only))
    }

    fn apply(&self, model: &[u8], context: &Context) -> Result<Converted> {
        let selection = Selection::new(&self.exclude, &self.only);
        Pass::run(model, context, selection, FoldFor::Halving, |pass| {
            checks::check_opset(&pass.graph)?;
            checks::check_keep_ops(&pass.graph, &self.keep_ops)?;
            let (plan, warnings) = make_plan(pass, self)?;
            for warning in warnings {
                pass.warn(warning);
            }
            emit::emit(pass, plan)?;
            Ok(())
        })
    }
}

/// The plan, with its warnings. The analyses take more memory than the plan, and end here, before the graph grows.
fn make_plan(pass: &Pass, options: &Fp16) -> Result<(plan::HalfPlan, Vec<String>)> {
    let graph = &pass.graph;
    let flow = Flow::of(graph);
    let vetoes: Vec<Option<&'static str>> = flow
        .units
        .iter()
        .map(|unit| options.veto(pass, unit.node))
        .collect();

    let magnitudes = observe::constant_magnitudes(pass)?;
    checks::check_constants(graph, &flow, &vetoes, &magnitudes)?;
    let extremes = match pass.runner {
        Some(_) => observe::extremes(pass)?,
        None => BTreeMap::new(),
    };
    let interface = interface::HalfInterface::choose(graph, &options.keep_io_types)?;
    interface.check(graph, &extremes)?;

    let hazards = Hazards::find(graph, &flow, &magnitudes, &extremes);
    let analysis = precision::HalfAnalysis {
        graph,
        flow: &flow,
        vetoes: &vetoes,
        magnitudes: &magnitudes,
        hazards: &hazards,
    };
    let plan = plan::HalfPlan::new(&analysis, &interface);
    Ok((plan, interface.warnings(graph, &flow)))
}
