//! Applies the steps of a plan exactly as a recipe would, so that the printed steps give the same bytes.

use std::cell::RefCell;
use std::collections::HashMap;

use anyhow::Result;
use serde_json::json;

use super::options::Auto;
use super::plan::{PlainOp, Plan, Stage};
use crate::digest::Digest;
use crate::onnx::Graph;
use crate::ops::coverage::Coverage;
use crate::ops::op::{Calibration, Context};
use crate::ops::remarks::PlainStep;
use crate::ops::runner::SampleShare;
use crate::ops::shared::folding::FoldPlan;
use crate::ops::shared::selection::{Globs, Selection, pattern_for};
use crate::targets::Target;

pub struct ChainBuilder<'a> {
    options: &'a Auto,
    pub model: &'a [u8],
    pub context: &'a Context<'a>,
    pub target: Target,
    /// The results of `optimize`, with which every plan begins, by its options.
    optimized: RefCell<HashMap<Digest, Chain>>,
}

/// A model, and the steps that made it. A step that converts nothing is left out.
#[derive(Clone)]
pub struct Chain {
    pub model: Vec<u8>,
    pub steps: Vec<PlainStep>,
    pub coverage: Option<Coverage>,
    pub notes: Vec<String>,
}

impl<'a> ChainBuilder<'a> {
    /// Fails if one of the user's patterns matches nothing.
    pub fn new(
        options: &'a Auto,
        model: &'a [u8],
        context: &'a Context<'a>,
        target: Target,
    ) -> Result<Self> {
        let graph = Graph::decode(model)?;
        Selection::new(&options.exclude, &options.only)
            .vetoes(&graph, &FoldPlan::of(&graph).aliases(&graph))?;
        Ok(Self {
            options,
            model,
            context,
            target,
            optimized: RefCell::default(),
        })
    }

    pub fn build(&self, plan: &Plan, share: SampleShare) -> Result<Chain> {
        let mut chain = self.optimized(plan)?;
        for stage in plan.varied_stages() {
            if stage.op != PlainOp::Optimize {
                let kept_layers = plan.layers_kept_from(stage.op);
                self.apply(&mut chain, stage, &kept_layers, share)?;
            }
        }
        Ok(chain)
    }

    /// What the converting steps of a plan start from.
    pub fn optimized(&self, plan: &Plan) -> Result<Chain> {
        let mut chain = Chain {
            model: self.model.to_vec(),
            steps: Vec::new(),
            coverage: None,
            notes: Vec::new(),
        };
        let Some(stage) = plan
            .stages
            .first()
            .filter(|stage| stage.op == PlainOp::Optimize)
        else {
            return Ok(chain);
        };
        let key = Digest::of_json(&stage.options)?;
        if let Some(known) = self.optimized.borrow().get(&key) {
            return Ok(known.clone());
        }
        self.apply(&mut chain, stage.clone(), &[], SampleShare::All)?;
        self.optimized.borrow_mut().insert(key, chain.clone());
        Ok(chain)
    }

    /// The stage with `exclude` and `only` as they apply to this model, whose earlier steps may have replaced the nodes
    /// that a pattern meant. `None` if nothing is left of `only`.
    pub fn with_selection(
        &self,
        mut stage: Stage,
        model: &[u8],
        kept_layers: &[&String],
    ) -> Result<Option<Stage>> {
        let mut exclude: Globs = self.options.exclude.clone();
        exclude.extend(kept_layers.iter().map(|name| pattern_for(name)));
        if exclude.is_empty() && self.options.only.is_empty() {
            return Ok(Some(stage));
        }
        let graph = Graph::decode(model)?;
        let aliases = FoldPlan::of(&graph).aliases(&graph);
        let exclude = exclude.matching_in(&graph, &aliases)?;
        let only = self.options.only.matching_in(&graph, &aliases)?;
        if only.is_empty() && !self.options.only.is_empty() {
            return Ok(None);
        }
        for (key, patterns) in [("exclude", exclude), ("only", only)] {
            if !patterns.is_empty() {
                stage.options.insert(key.to_owned(), json!(patterns));
            }
        }
        Ok(Some(stage))
    }

    fn apply(
        &self,
        chain: &mut Chain,
        stage: Stage,
        kept_layers: &[&String],
        share: SampleShare,
    ) -> Result<()> {
        let Some(stage) = self.with_selection(stage, &chain.model, kept_layers)? else {
            return Ok(());
        };
        let op = stage.op.configure(&stage.options)?;
        let runner = match self.context.runner {
            Some(runner) if op.calibration() != Calibration::Unused => {
                Some(runner.starting_from(&chain.model, share))
            }
            _ => None,
        };
        // The other ops are given options that say all that they need to know.
        let needs_target = stage.op == PlainOp::NBits;
        let context = Context {
            runner: runner.as_deref(),
            judge: None,
            target: needs_target.then_some(self.target),
            progress: &|_, _| (),
            ..*self.context
        };
        let converted = op.apply(&chain.model, &context)?;
        let converts_nothing = converted
            .coverage
            .as_ref()
            .is_some_and(|coverage| coverage.converted == 0);
        if let Some(coverage) = converted.coverage {
            chain.coverage = Some(match chain.coverage.take() {
                Some(earlier) => earlier.followed_by(coverage),
                None => coverage,
            });
        }
        if converts_nothing || converted.model == chain.model {
            return Ok(());
        }
        chain.model = converted.model;
        // What `optimize` left is mostly what the plan told it to.
        if stage.op != PlainOp::Optimize {
            chain.notes.extend(converted.remarks.notes);
        }
        chain.steps.push(PlainStep {
            op: stage.op.name().to_owned(),
            options: stage.options,
            needs_calibration: runner.is_some(),
            needs_target,
        });
        Ok(())
    }
}

impl Chain {
    /// Such as "optimize + int8-dynamic (smooth = 0.5)".
    pub fn describe(&self, plan: &Plan) -> String {
        let mut text = Vec::from_iter(self.steps.iter().map(|step| step.op.as_str())).join(" + ");
        if text.is_empty() {
            return "the model as it is".to_owned();
        }
        let details = plan.details();
        if !details.is_empty() {
            text += &format!(" ({})", details.join(", "));
        }
        text
    }
}
