//! Searches for the precisions that meet a budget, by converting the model in several ways.

use anyhow::{Context as _, Result, ensure};

use super::damage::DamageMeter;
use super::groups::{WeightGroup, weight_groups};
use super::knapsack::{ByPrecision, GroupCosts, Knapsack, WeightPrecision};
use crate::ops::nbits::find;
use crate::ops::nbits::options::{Budget, NBits, Override};
use crate::ops::op::{Context, Converted};
use crate::ops::runner::ModelRunner;
use crate::ops::shared::folding::FoldFor;
use crate::ops::shared::pass::Pass;
use crate::ops::shared::selection::Globs;
use crate::ops::shared::selection::Selection;
use crate::spelling;
use crate::targets::Form;

/// Four more bits make the steps 16 times finer, and damage goes by their square.
const DAMAGE_LEFT_AT_8_BITS: f64 = 1.0 / 256.0;
/// Sizes are estimated by the weights alone, and corrected by a look at the real file.
const CORRECTIONS: usize = 6;

/// Converts a model as these options say, whatever their budget.
pub type ConvertModel = fn(&NBits, &[u8], &Context) -> Result<Converted>;

pub fn meet(
    budget: Budget,
    options: &NBits,
    model: &[u8],
    context: &Context,
    convert: ConvertModel,
) -> Result<Converted> {
    let runner = context.runner.context("the step has no `calibration`")?;
    let smallest = convert(options, model, context)?;
    let least_bytes = runner.published_bytes(&smallest.model)?;
    if let Budget::Bytes(limit) = budget {
        ensure!(
            least_bytes <= limit,
            "its budget is {limit} bytes, and with every weight at {} bits it has {least_bytes}; raise `budget`, \
             add to `ops`, or take a larger `block_size`",
            options.bits
        );
    }

    let search = PrecisionSearch {
        options,
        model,
        context,
        runner,
        convert,
        groups: find_groups(options, model, context)?,
    };
    let knapsack = Knapsack::new(&search.measure_costs()?);
    let precisions = match budget {
        Budget::Bytes(limit) => search.largest_within(&knapsack, least_bytes, limit)?,
        Budget::Gate => search.smallest_passing(&knapsack)?,
    };

    let chosen = search.options_for(&precisions);
    let mut converted = search.convert_with(&chosen)?;
    if let Some(coverage) = &mut converted.coverage {
        coverage.choice = Some(recipe_lines(&chosen));
        // Poor samples bear on the choice even for a weight that ends up in float.
        coverage.warnings = smallest.coverage.unwrap_or_default().warnings;
    }
    Ok(converted)
}

fn find_groups(options: &NBits, model: &[u8], context: &Context) -> Result<Vec<WeightGroup>> {
    let purpose = FoldFor::Quantizing(&|node| options.takes_weights_of(node));
    let selection = Selection::new(&options.exclude, &options.only);
    let mut pass = Pass::open(model, context, selection, purpose)?;
    let uses = find::weight_uses(&mut pass, options)?;
    Ok(weight_groups(&pass.graph, &uses))
}

/// Converting again costs little: rounded weights are expressions, and calibrated ones are cached.
struct PrecisionSearch<'a> {
    options: &'a NBits,
    model: &'a [u8],
    context: &'a Context<'a>,
    runner: &'a dyn ModelRunner,
    convert: ConvertModel,
    groups: Vec<WeightGroup>,
}

impl PrecisionSearch<'_> {
    /// Converts each group alone, and measures the damage.
    fn measure_costs(&self) -> Result<Vec<GroupCosts>> {
        // A choice that gains nothing is never made.
        let target = self.context.target;
        let lacks_8_bits = target.is_some_and(|target| !target.can_run(Form::EightBitBlocks));
        let share_at_8_bits = if self.options.bits == 8 || lacks_8_bits {
            1.0
        } else {
            DAMAGE_LEFT_AT_8_BITS
        };
        let mut meter = DamageMeter::new(self.runner, self.model, self.options.budget_samples);
        let mut costs = Vec::new();
        for group in &self.groups {
            let mut alone = self.options.clone();
            alone.only = Globs::default();
            alone.only.extend(group.patterns.clone());
            let damage = meter.damage_of(&self.convert_with(&alone)?.model)?;
            costs.push(GroupCosts {
                bytes: group.bytes,
                damage: ByPrecision {
                    base: damage,
                    eight_bits: damage * share_at_8_bits,
                    float: 0.0,
                },
            });
            (self.context.progress)(costs.len() as u64, self.groups.len() as u64);
        }
        Ok(costs)
    }

    /// The precisions of the largest file found that has at most `limit` bytes.
    fn largest_within(
        &self,
        knapsack: &Knapsack,
        least_bytes: u64,
        limit: u64,
    ) -> Result<Vec<WeightPrecision>> {
        // The sums below must not overflow, however large the budget.
        let limit = limit.min(u64::MAX / 4) as i64;
        let slack = limit / 50;
        let mut room = limit - least_bytes as i64;
        let mut best = knapsack.after_upgrades(0);
        let mut best_bytes = 0;
        for _ in 0..CORRECTIONS {
            let allocation = knapsack.fill(room, slack);
            let candidate = self.model_for(&allocation.precisions)?;
            let bytes = self.runner.published_bytes(&candidate)? as i64;
            room = allocation.bytes + limit - bytes;
            if bytes > limit || bytes < best_bytes {
                continue;
            }
            best = allocation.precisions;
            if bytes == best_bytes {
                break;
            }
            best_bytes = bytes;
        }
        Ok(best)
    }

    /// The fewest upgrades with which the gate passes, by bisection. If it never does, the gate will say why.
    fn smallest_passing(&self, knapsack: &Knapsack) -> Result<Vec<WeightPrecision>> {
        let mut low = 0;
        let mut high = knapsack.upgrade_count();
        while low < high {
            let middle = low.midpoint(high);
            let candidate = self.model_for(&knapsack.after_upgrades(middle))?;
            if self.runner.passes_gate(&candidate)? {
                high = middle;
            } else {
                low = middle + 1;
            }
        }
        Ok(knapsack.after_upgrades(low))
    }

    /// The options that a recipe would state for these precisions.
    fn options_for(&self, precisions: &[WeightPrecision]) -> NBits {
        let mut options = self.options.clone();
        let mut eight_bits = Globs::default();
        for (group, precision) in self.groups.iter().zip(precisions) {
            match precision {
                WeightPrecision::Base => {}
                WeightPrecision::EightBits => eight_bits.extend(group.patterns.clone()),
                WeightPrecision::Float => options.exclude.extend(group.patterns.clone()),
            }
        }
        if options.bits != 8 && !eight_bits.is_empty() {
            options.overrides.push(Override {
                patterns: eight_bits,
                bits: Some(8),
                block_size: None,
            });
        }
        options
    }

    fn model_for(&self, precisions: &[WeightPrecision]) -> Result<Vec<u8>> {
        Ok(self.convert_with(&self.options_for(precisions))?.model)
    }

    fn convert_with(&self, options: &NBits) -> Result<Converted> {
        // The progress that is shown is the search's own.
        let quiet = Context {
            progress: &|_, _| (),
            ..*self.context
        };
        (self.convert)(options, self.model, &quiet)
    }
}

/// The `overrides` and `exclude` of these options, as a recipe states them.
fn recipe_lines(options: &NBits) -> String {
    let mut overrides = String::new();
    for entry in &options.overrides {
        let mut keys = Vec::new();
        if let Some(bits) = entry.bits {
            keys.push(format!("bits = {bits}"));
        }
        if let Some(size) = entry.block_size {
            keys.push(format!("block_size = {size}"));
        }
        let patterns = spelling::list(entry.patterns.patterns(), "    ");
        keys.push(format!("match = {patterns}"));
        overrides += &format!("    {{ {} }},\n", keys.join(", "));
    }
    let exclude = spelling::list(options.exclude.patterns(), "");
    format!("overrides = [\n{overrides}]\nexclude = {exclude}\n").replace("[\n]", "[]")
}
