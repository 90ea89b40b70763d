//! The order in which candidates are tried. Time goes only into those that could still win.

use anyhow::Result;

use super::layers::LayerCensus;
use super::mixing::Ranking;
use super::options::Preference;
use super::plan::{Fallback, PlainOp, Plan};
use super::routes::{Route, Routes};
use super::trials::{TrialId, Trials};
use crate::ops::judge::LARGE_MODEL_BYTES;
use crate::targets::Platform;

/// Times or sizes within this ratio are near equals.
const NEAR: f64 = 1.05;
/// Taking layers back costs time, so a plan that needs it must be ahead by this ratio.
const LEAD_TO_MIX: f64 = 1.15;
const CLEARLY_SLOWER: f64 = 1.1;
/// Timing cannot tell this ratio from 1.
const AS_QUICK: f64 = 1.02;
/// A variation is kept if it leaves at most this share of the error.
const HELPFUL: f64 = 0.95;
/// The weights that are only stored may take this share of the limit, if that is cheap, to leave room for quicker layers.
const STORAGE_SHARE: f64 = 0.7;
/// Cheap means that at most this share of the weights stays in float.
const CHEAP_SHARE: f64 = 0.04;
/// An accelerator gains little unless this share of the layers computes in integers.
const LEAST_INTEGER_SHARE: f64 = 2.0 / 3.0;
/// For that it may pass the usual limits by this factor, with a warning. A gate's limits always hold.
const ACCELERATOR_SLACK: f64 = 2.5;

pub struct Search<'a> {
    pub trials: Trials<'a>,
    pub routes: Routes,
    pub source_bytes: u64,
}

impl Search<'_> {
    /// The winner, which is good enough unless nothing that suits the target is.
    pub fn run(&mut self, preference: Preference) -> Result<TrialId> {
        match self.routes.target.platform {
            Platform::Cpu => self.by_timing(preference),
            Platform::Wasm | Platform::Webgpu | Platform::Cuda => self.by_the_table(preference),
            Platform::Tensorrt => self.for_tensorrt(preference),
            Platform::Qnn => {
                let route = self.routes.better(preference, &Plan::default()).remove(0);
                self.vary(&route.plan, &route)
            }
        }
    }

    /// The share of the limits up to which integers are better than the float plan.
    pub fn slack(&self) -> f64 {
        if self.routes.target.platform == Platform::Tensorrt && !self.trials.judge.follows_gate() {
            ACCELERATOR_SLACK
        } else {
            1.0
        }
    }

    fn by_timing(&mut self, preference: Preference) -> Result<TrialId> {
        // A large model takes much time and memory in float, so that is tried last.
        let is_deferred = preference == Preference::Speed && self.source_bytes > LARGE_MODEL_BYTES;
        let mut finalists = Vec::new();
        if !is_deferred {
            finalists.push(self.in_float(preference)?);
        }
        let in_float = finalists
            .first()
            .map_or(self.routes.safest(), |id| self.trials[*id].plan.clone());
        // A file that only stores its weights otherwise is as quick as fp32, whatever the noise says.
        let in_float_time = finalists
            .first()
            .and_then(|id| self.trials[*id].time)
            .unwrap_or(1.0);
        let slowest = self
            .trials
            .judge
            .max_latency()
            .unwrap_or(in_float_time.max(AS_QUICK));

        let mut routes = self.routes.better(preference, &in_float);
        if preference == Preference::Size && in_float_time > slowest {
            routes.extend(self.routes.better(Preference::Speed, &in_float));
        }
        let mut quickest = f64::INFINITY;
        for route in routes {
            let plan = route.plan.without(&in_float.in_float, Fallback::InFloat);
            let unmixed = self.trials.attempt(&plan)?;
            let time = self.trials.time(unmixed)?;
            let leader = self
                .best_of(&finalists, preference, slowest)
                .map(|id| &self.trials[id]);
            let leader_time = leader.and_then(|leader| leader.time).unwrap_or(1.0);
            let could_win = match (preference, leader) {
                (Preference::Size, Some(leader)) if leader_time <= slowest => {
                    time <= slowest
                        && (self.trials[unmixed].bytes as f64) * NEAR < leader.bytes as f64
                }
                _ if self.trials[unmixed].is_good() => time * NEAR < leader_time,
                _ => time * LEAD_TO_MIX < leader_time.min(quickest),
            };
            quickest = quickest.min(time);
            if could_win {
                let improved = self.improve(&plan, &route)?;
                self.trials.time(improved)?;
                finalists.push(improved);
            }
        }
        match self.best_of(&finalists, preference, slowest) {
            Some(best) => Ok(best),
            None => self.in_float(preference),
        }
    }

    /// Of those that are good enough. Where none is within `slowest`, the quickest comes nearest.
    fn best_of(
        &self,
        finalists: &[TrialId],
        preference: Preference,
        slowest: f64,
    ) -> Option<TrialId> {
        let time = |id: &TrialId| self.trials[*id].time.unwrap_or(f64::INFINITY);
        let mut good = finalists.to_vec();
        good.retain(|id| self.trials[*id].is_good());
        let quickest = good.iter().map(time).reduce(f64::min)?;
        let allowed = match preference {
            Preference::Speed => slowest.min(quickest * NEAR),
            Preference::Size => slowest,
        };
        good.retain(|id| time(id) <= allowed.max(quickest));
        good.into_iter().min_by_key(|id| self.trials[*id].bytes)
    }

    /// Each route is known to be quicker than the float plan, or is meant to be smaller.
    fn by_the_table(&mut self, preference: Preference) -> Result<TrialId> {
        let mut best = self.in_float(preference)?;
        let in_float = self.trials[best].plan.clone();
        for route in self.routes.better(preference, &in_float) {
            let plan = route.plan.without(&in_float.in_float, Fallback::InFloat);
            let trial = self.improve(&plan, &route)?;
            let is_better = preference == Preference::Speed
                || self.trials[trial].bytes < self.trials[best].bytes;
            if self.trials[trial].is_good() && is_better && self.meets_max_latency(trial)? {
                best = trial;
            }
        }
        Ok(best)
    }

    /// A gate times the result on this CPU, whatever the target.
    fn meets_max_latency(&mut self, trial: TrialId) -> Result<bool> {
        match self.trials.judge.max_latency() {
            Some(limit) => Ok(self.trials.time(trial)? <= limit),
            None => Ok(true),
        }
    }

    fn for_tensorrt(&mut self, preference: Preference) -> Result<TrialId> {
        let route = self.routes.better(preference, &Plan::default()).remove(0);
        let varied = self.vary(&route.plan, &route)?;
        if self.trials[varied].is_good() {
            return Ok(varied);
        }
        if self.trials[varied].error.is_ok() {
            let plan = self.trials[varied].plan.clone();
            let ranking = Ranking::measure(&self.trials, &plan, Fallback::OnlyStored)?;
            let all_layers = LayerCensus::of(&self.trials.builder.optimized(&plan)?.model)?.count;
            let count = ranking.layers().count();
            let most =
                count.saturating_sub((all_layers as f64 * LEAST_INTEGER_SHARE).ceil() as usize);
            for (most, allowed) in [(most, self.slack()), (count, 1.0)] {
                let mixed = ranking.fewest_for(&mut self.trials, 1.0, most)?;
                if self.trials[mixed].share_of_limit() <= allowed {
                    return Ok(mixed);
                }
            }
        }
        self.in_float(preference)
    }

    /// The best plan that computes in float. In the end, the model as it is is always good enough.
    pub fn in_float(&mut self, preference: Preference) -> Result<TrialId> {
        let is_timed = self.routes.target.platform == Platform::Cpu;
        let mut plans = self.routes.in_float();
        let mut bare = self.routes.safest();
        bare.stages.retain(|stage| stage.op != PlainOp::Optimize);
        plans.push(bare);

        let mut slow = None;
        for plan in plans {
            let trial = self.with_harmful_weights_in_float(
                &plan,
                is_timed && preference == Preference::Speed,
            )?;
            if !self.trials[trial].is_good() {
                continue;
            }
            // A rewrite can keep the runtime from a fusion of its own.
            if !is_timed || self.trials.time(trial)? <= CLEARLY_SLOWER {
                return Ok(trial);
            }
            slow = Some(trial);
        }
        match slow {
            Some(trial) => Ok(trial),
            None => self.trials.attempt(&Plan::default()),
        }
    }

    fn with_harmful_weights_in_float(&mut self, plan: &Plan, leaves_room: bool) -> Result<TrialId> {
        let unmixed = self.trials.attempt(plan)?;
        let wanted = if leaves_room { STORAGE_SHARE } else { 1.0 };
        if self.trials[unmixed].share_of_limit() <= wanted
            || !self.can_mixing_help(unmixed, Fallback::InFloat)?
        {
            return Ok(unmixed);
        }
        let ranking = Ranking::measure(&self.trials, plan, Fallback::InFloat)?;
        if leaves_room {
            let cheap = ranking.count_within(self.source_bytes as f64 * CHEAP_SHARE);
            let mixed = ranking.fewest_for(&mut self.trials, wanted, cheap)?;
            let is_helpful = self.trials[mixed].share_of_limit()
                < HELPFUL * self.trials[unmixed].share_of_limit();
            if self.trials[mixed].is_good() && is_helpful {
                return Ok(mixed);
            }
        }
        if self.trials[unmixed].is_good() {
            return Ok(unmixed);
        }
        ranking.fewest_for(&mut self.trials, 1.0, ranking.layers().count())
    }

    /// Whether the trial runs, and would be good enough with every layer taken back.
    fn can_mixing_help(&mut self, trial: TrialId, fallback: Fallback) -> Result<bool> {
        let mut plan = self.trials[trial].plan.clone();
        if self.trials[trial].error.is_err() {
            return Ok(false);
        }
        if !plan.stages.iter().any(|stage| stage.op == PlainOp::Fp16) {
            return Ok(true);
        }
        plan.stages
            .retain(|stage| stage.op.fallback() != Some(fallback));
        let without = self.trials.attempt(&plan)?;
        Ok(self.trials[without].is_good())
    }

    /// Varies a plan and then mixes it, as far as it takes to make it good enough.
    fn improve(&mut self, plan: &Plan, route: &Route) -> Result<TrialId> {
        let varied = self.vary(plan, route)?;
        if self.trials[varied].is_good() || !self.can_mixing_help(varied, Fallback::OnlyStored)? {
            return Ok(varied);
        }
        let ranking = Ranking::measure(
            &self.trials,
            &self.trials[varied].plan,
            Fallback::OnlyStored,
        )?;
        ranking.fewest_for(&mut self.trials, 1.0, ranking.layers().count())
    }

    fn vary(&mut self, plan: &Plan, route: &Route) -> Result<TrialId> {
        let mut best = self.trials.attempt(plan)?;
        for variation in &route.variations {
            if self.trials[best].is_good() || self.trials[best].error.is_err() {
                break;
            }
            let trial = self
                .trials
                .attempt(&self.trials[best].plan.varied(variation))?;
            let is_helpful =
                self.trials[trial].share_of_limit() < HELPFUL * self.trials[best].share_of_limit();
            if is_helpful || self.trials[trial].is_good() {
                best = trial;
            }
        }
        Ok(best)
    }
}
