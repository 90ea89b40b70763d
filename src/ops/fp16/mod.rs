//! `fp16`: half precision wherever it is safe, and float32 wherever it is not.

mod apply;
mod narrow;
mod plan;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::op::{Calibration, Context, Converted, Op};
use super::shared::hazards::{Hazards, OVERFLOWING};
use super::shared::observe;
use super::shared::pass::Pass;
use super::shared::selection::{Globs, Selection};
use crate::onnx::{DataType, Flow, Graph, ScopeId, Signature};
use crate::suggest;

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Fp16 {
    /// Keeps the model's inputs and outputs in float32.
    keep_io_types: bool,
    /// Operators that stay in float32, besides those that must.
    keep_ops: BTreeSet<String>,
    exclude: Globs,
    only: Globs,
}

impl Default for Fp16 {
    fn default() -> Self {
        Self {
            keep_io_types: true,
            keep_ops: BTreeSet::new(),
            exclude: Globs::default(),
            only: Globs::default(),
        }
    }
}

impl Op for Fp16 {
    fn calibration(&self) -> Calibration {
        Calibration::Optional
    }

    fn selection(&self) -> Option<Selection<'_>> {
        Some(Selection {
            exclude: &self.exclude,
            only: &self.only,
        })
    }

    fn apply(&self, model: &[u8], context: &Context) -> Result<Converted> {
        let mut pass = Pass::new(model, context, &self.exclude, &self.only)?;
        self.check(&pass.graph)?;
        let flow = Flow::of(&pass.graph);
        let veto = |node| {
            pass.veto(node).or(self
                .keep_ops
                .contains(pass.graph[node].op_type())
                .then_some("in `keep_ops`"))
        };
        let vetoes: Vec<Option<&'static str>> =
            flow.units.iter().map(|unit| veto(unit.node)).collect();
        // Converting comes first because it measures each constant on the way, and the plan needs those sizes.
        let constants = narrow::narrow_constants(&pass, &flow, &vetoes)?;
        let seen = if pass.runner.is_some() {
            observe::extremes(&pass)?
        } else {
            BTreeMap::new()
        };
        let main = &pass.graph[ScopeId::MAIN];
        let overflows = |port: &&_| {
            !self.keep_io_types
                && seen
                    .get(*port)
                    .is_some_and(|seen| seen.reach() > 2.0 * OVERFLOWING)
        };
        if let Some(port) = main.inputs.iter().chain(&main.outputs).find(overflows) {
            bail!(
                "`{}` reaches {} on the samples, beyond fp16; set `keep_io_types = true`",
                pass.graph[*port].name,
                seen[port].reach()
            );
        }
        let magnitudes = constants
            .iter()
            .map(|(value, narrowed)| (*value, narrowed.magnitude))
            .collect();
        let hazards = Hazards::find(&pass.graph, &flow, &magnitudes, &seen);
        let plan = plan::Plan::new(
            &pass.graph,
            &flow,
            &constants,
            &hazards,
            &vetoes,
            self.keep_io_types,
        );
        apply::apply(&mut pass, &plan, constants);
        pass.finish(|element| matches!(element, DataType::Float | DataType::Double))
    }
}

impl Fp16 {
    fn check(&self, graph: &Graph) -> Result<()> {
        let opset = graph.opset("ai.onnx").unwrap_or(i64::MAX);
        ensure!(
            opset >= 6,
            "the model has opset {opset}, whose Cast no runtime runs; export it with opset 7 or newer"
        );
        let used = graph.node_ids().map(|node| graph[node].op_type());
        let known: BTreeSet<&str> = used
            .chain(Signature::operators().map(|op| op as &str))
            .collect();
        match self.keep_ops.iter().find(|op| !known.contains(op.as_str())) {
            Some(op) => {
                let hint =
                    suggest::nearest(op, known).map(|name| format!("; did you mean `{name}`?"));
                bail!(
                    "`keep_ops` names `{op}`, which is no operator{}",
                    hint.unwrap_or_default()
                )
            }
            None => Ok(()),
        }
    }
}
