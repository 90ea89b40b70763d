//! Builds and measures candidates, and keeps the list of all that were tried.

use anyhow::Result;

use super::chain::{Chain, ChainBuilder};
use super::plan::Plan;
use crate::onnx::OpsetRefused;
use crate::ops::judge::{Judge, Refusal};
use crate::ops::remarks::LimitedFigure;
use crate::ops::runner::{SampleShare, required_runner};
use crate::targets::UsedForms;

/// A position in the list of trials.
#[derive(Clone, Copy, PartialEq)]
pub struct TrialId(pub usize);

pub struct Trial {
    pub plan: Plan,
    pub description: String,
    /// `None` if it could not be made.
    pub chain: Option<Chain>,
    pub bytes: u64,
    pub error: Result<LimitedFigure, Refusal>,
    pub time: Option<f64>,
}

pub struct Trials<'a> {
    pub builder: &'a ChainBuilder<'a>,
    pub judge: &'a dyn Judge,
    /// Of the model that the step starts from.
    pub given_forms: UsedForms,
    pub all: Vec<Trial>,
}

impl Trial {
    /// 1 where it stops being good enough.
    pub fn share_of_limit(&self) -> f64 {
        self.error
            .as_ref()
            .map_or(f64::INFINITY, |error| error.share_of_limit)
    }

    pub fn is_good(&self) -> bool {
        self.share_of_limit() <= 1.0
    }
}

impl std::ops::Index<TrialId> for Trials<'_> {
    type Output = Trial;

    fn index(&self, id: TrialId) -> &Trial {
        &self.all[id.0]
    }
}

impl Trials<'_> {
    pub fn ids(&self) -> impl Iterator<Item = TrialId> + use<> {
        (0..self.all.len()).map(TrialId)
    }

    pub fn attempt(&mut self, plan: &Plan) -> Result<TrialId> {
        self.attempt_on(plan, SampleShare::ForFitting)
    }

    /// A plan that gives the bytes of an earlier one is that trial.
    pub fn attempt_on(&mut self, plan: &Plan, share: SampleShare) -> Result<TrialId> {
        let chain = match self.builder.build(plan, share) {
            Err(error) if error.is::<OpsetRefused>() => {
                let ops = Vec::from_iter(plan.stages.iter().map(|stage| stage.op.name()));
                return Ok(self.add(Trial {
                    plan: plan.clone(),
                    description: ops.join(" + "),
                    chain: None,
                    bytes: 0,
                    error: Err(format!("{error:#}")),
                    time: None,
                }));
            }
            chain => chain?,
        };
        let is_same = |id: &TrialId| {
            self[*id]
                .chain
                .as_ref()
                .is_some_and(|earlier| earlier.model == chain.model)
        };
        if let Some(earlier) = self.ids().find(is_same) {
            return Ok(earlier);
        }
        let runner = required_runner(self.builder.context.runner)?;
        let error = match self.misfit(&chain.model)? {
            Some(misfit) => Err(misfit),
            None => self.judge.error(&chain.model)?,
        };
        Ok(self.add(Trial {
            plan: plan.clone(),
            description: chain.describe(plan),
            bytes: runner.published_bytes(&chain.model)?,
            chain: Some(chain),
            error,
            time: None,
        }))
    }

    /// Infinite for a candidate that does not run.
    pub fn time(&mut self, id: TrialId) -> Result<f64> {
        let trial = &mut self.all[id.0];
        if let (None, Some(chain), Ok(_)) = (trial.time, &trial.chain, &trial.error) {
            trial.time = Some(self.judge.time(&chain.model)?);
        }
        Ok(trial.time.unwrap_or(f64::INFINITY))
    }

    fn add(&mut self, trial: Trial) -> TrialId {
        self.all.push(trial);
        // How many trials there will be is not known, so the bar only nears its end.
        let count = self.all.len() as u64;
        (self.builder.context.progress)(count, count + 4);
        TrialId(self.all.len() - 1)
    }

    /// What the target has against a form that the steps brought in.
    fn misfit(&self, model: &[u8]) -> Result<Option<Refusal>> {
        let added = UsedForms::of(model)?.without(&self.given_forms);
        Ok(match self.builder.target.check(&added) {
            Ok(warnings) => warnings.into_iter().next(),
            Err(error) => Some(error.to_string()),
        })
    }
}
