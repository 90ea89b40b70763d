//! Mixes a plan by layer: finds the layers that do most harm for what they save, and takes back as few as will do.

use anyhow::Result;

use super::layers::{self, MixedLayer};
use super::plan::{Fallback, PlainOp, Plan};
use super::trials::{TrialId, Trials};
use crate::ops::runner::SampleShare;

/// The layers are first measured in so many groups. The worst group is then halved, again and again.
const FIRST_GROUPS: usize = 8;

/// The layers of a plan, the most harmful first.
pub struct Ranking {
    plan: Plan,
    fallback: Fallback,
    groups: Vec<Group>,
}

struct Group {
    layers: Vec<MixedLayer>,
    damage: f64,
    /// What taking them back costs, in bytes or in their worth of time.
    cost: f64,
}

struct GroupMeter<'a> {
    trials: &'a Trials<'a>,
    /// Only the stages that are being mixed, so that no other error is in the figures.
    alone: Plan,
    fallback: Fallback,
    layers: &'a [MixedLayer],
    /// What a layer costs if its weight does not tell.
    usual_cost: f64,
    counts_time: bool,
}

impl Ranking {
    pub fn measure(trials: &Trials, plan: &Plan, fallback: Fallback) -> Result<Self> {
        let layers = layers::converted_by(trials.builder, plan, fallback)?;
        let mut alone = plan.clone();
        alone
            .stages
            .retain(|stage| stage.op == PlainOp::Optimize || stage.op.fallback() == Some(fallback));
        let all_bytes: u64 = layers.iter().map(|layer| layer.weight_bytes).sum();
        let meter = GroupMeter {
            trials,
            counts_time: alone.stages.iter().any(|stage| stage.op == PlainOp::Static),
            alone,
            fallback,
            layers: &layers,
            usual_cost: all_bytes as f64 / layers.len().max(1) as f64,
        };

        let mut groups = Vec::new();
        for group in layers.chunks(layers.len().div_ceil(FIRST_GROUPS).max(1)) {
            groups.push(meter.measure(group)?);
        }
        let splits = trials
            .judge
            .affordable_trials()
            .saturating_sub(groups.len())
            / 2;
        for _ in 0..splits {
            let divisible = (0..groups.len()).filter(|index| groups[*index].layers.len() > 1);
            let Some(worst) =
                divisible.max_by(|a, b| groups[*a].damage.total_cmp(&groups[*b].damage))
            else {
                break;
            };
            let layers = groups.remove(worst).layers;
            let (first, second) = layers.split_at(layers.len() / 2);
            groups.extend([meter.measure(first)?, meter.measure(second)?]);
        }
        groups.sort_by(|a, b| (b.damage / b.cost).total_cmp(&(a.damage / a.cost)));
        Ok(Self {
            plan: plan.clone(),
            fallback,
            groups,
        })
    }

    pub fn layers(&self) -> impl Iterator<Item = &MixedLayer> {
        self.groups.iter().flat_map(|group| &group.layers)
    }

    /// How many of the most harmful layers have weights of at most `room` bytes together.
    pub fn count_within(&self, mut room: f64) -> usize {
        let mut count = 0;
        for layer in self.layers() {
            room -= layer.weight_bytes as f64;
            if room < 0.0 {
                break;
            }
            count += 1;
        }
        count
    }

    /// The plan with its `count` most harmful layers taken back.
    fn taking_back(&self, count: usize) -> Plan {
        let names = self.layers().take(count).map(|layer| &layer.name);
        self.plan.without(names, self.fallback)
    }

    /// The trial that reaches `share_of_limit` with the fewest layers taken back, up to `most`. If none does, this is
    /// the one with `most`.
    pub fn fewest_for(
        &self,
        trials: &mut Trials,
        share_of_limit: f64,
        most: usize,
    ) -> Result<TrialId> {
        // Few layers are usually enough, so the count is doubled until it is, and only then bisected.
        let mut too_few = 0;
        let mut enough = most.min(1);
        let mut best = trials.attempt(&self.taking_back(enough))?;
        while trials[best].share_of_limit() > share_of_limit {
            if enough == most {
                return Ok(best);
            }
            too_few = enough;
            enough = most.min(2 * enough);
            best = trials.attempt(&self.taking_back(enough))?;
        }
        // A finer count than this would follow the noise of the samples.
        while enough - too_few > 1 + enough / 8 {
            let middle = too_few.midpoint(enough);
            let trial = trials.attempt(&self.taking_back(middle))?;
            if trials[trial].share_of_limit() <= share_of_limit {
                (best, enough) = (trial, middle);
            } else {
                too_few = middle;
            }
        }
        Ok(best)
    }
}

impl GroupMeter<'_> {
    fn measure(&self, group: &[MixedLayer]) -> Result<Group> {
        let others = self.layers.iter().map(|layer| &layer.name);
        let others = others.filter(|name| group.iter().all(|layer| layer.name != **name));
        let plan = self.alone.without(others, self.fallback);
        let chain = self.trials.builder.build(&plan, SampleShare::ForFitting)?;
        Ok(Group {
            layers: group.to_vec(),
            damage: self.trials.judge.damage(&chain.model)?,
            cost: group
                .iter()
                .map(|layer| self.cost_of(layer))
                .sum::<f64>()
                .max(1.0),
        })
    }

    /// The convolutions of one model take about equally long, since small kernels run over large maps.
    fn cost_of(&self, layer: &MixedLayer) -> f64 {
        if layer.weight_bytes == 0 || (layer.is_convolution && self.counts_time) {
            self.usual_cost
        } else {
            layer.weight_bytes as f64
        }
    }
}
