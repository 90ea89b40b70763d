//! Searches for the precisions that meet a budget, by converting the model in several ways.

use anyhow::{Result, ensure};

use super::damage::DamageMeter;
use super::groups::{WeightGroup, weight_groups};
use super::knapsack::{ByPrecision, GroupCosts, Knapsack, WeightPrecision};
use crate::digest::Digest;
use crate::onnx::Graph;
use crate::ops::nbits::block_weight::BlockLayout;
use crate::ops::nbits::find::{self, WeightReader, WeightUse};
use crate::ops::nbits::methods::calibrated_weights;
use crate::ops::nbits::options::{BlockMethod, Budget, NBits, Override};
use crate::ops::nbits::replace;
use crate::ops::op::{Context, Converted};
use crate::ops::runner::{ModelRunner, required_runner};
use crate::ops::shared::folding::FoldFor;
use crate::ops::shared::pass::Pass;
use crate::ops::shared::selection::Globs;
use crate::ops::shared::selection::Selection;
use crate::spelling;
use crate::targets::{Form, Target};

/// Four more bits make the steps 16 times finer, and damage goes by their square.
const DAMAGE_LEFT_AT_8_BITS: f64 = 1.0 / 256.0;
/// Sizes are estimated by the weights alone, and corrected by a look at the real file.
const CORRECTIONS: usize = 6;
/// Raise this when the same model, options and samples would give other damages.
const DAMAGE_VERSION: u32 = 3;
/// The `accuracy_level` at which products are computed in int8.
const INTEGER_ACCURACY: u8 = 4;

/// Converts a model as these options say, whatever their budget.
pub type ConvertModel = fn(&NBits, &[u8], &Context) -> Result<Converted>;

pub fn meet(
    budget: Budget,
    options: &NBits,
    model: &[u8],
    context: &Context,
    convert: ConvertModel,
) -> Result<Converted> {
    let runner = required_runner(context.runner)?;
    // Sizes do not depend on the method.
    let rounded = options.with_method(BlockMethod::Rtn);
    let least_bytes = runner.published_bytes(&convert(&rounded, model, context)?.model)?;
    if let Budget::Bytes(limit) = budget {
        ensure!(
            least_bytes <= limit,
            "its budget is {limit} bytes, and with every weight at {} bits it has {least_bytes}; raise `budget`, \
             add to `ops`, or take a larger `block_size`",
            options.bits
        );
    }

    let purpose = FoldFor::Quantizing(&|node| options.takes_weights_of(node));
    let selection = Selection::new(&options.exclude, &options.only);
    let mut pass = Pass::open(model, context, selection, purpose)?;
    let uses = find::weight_uses(&mut pass, options)?;
    let search = PrecisionSearch {
        options,
        model,
        context,
        runner,
        convert,
        groups: weight_groups(&pass.graph, &uses),
        eight_bits: EightBits::of(options, context.target),
    };
    let knapsack = Knapsack::new(&search.measure_costs(&mut pass, &uses)?);
    let precisions = match budget {
        Budget::Bytes(limit) => search.largest_within(&knapsack, least_bytes, limit)?,
        Budget::Gate => search.smallest_passing(&knapsack)?,
    };

    let chosen = search.options_for(&precisions);
    let mut converted = convert(&chosen, model, context)?;
    if let Some(coverage) = &mut converted.coverage {
        coverage.choice = Some(recipe_lines(&chosen));
        // Poor samples bear on the choice even for a weight that ends up in float.
        for warning in pass.warnings() {
            if !coverage.warnings.contains(warning) {
                coverage.warnings.push(warning.clone());
            }
        }
    }
    Ok(converted)
}

/// How the target runs products of 8 bits at speed.
#[derive(Clone, Copy, PartialEq)]
enum EightBits {
    AsTheStepStates,
    /// Only with an `accuracy_level` of 4.
    InIntegers,
    Never,
}

impl EightBits {
    fn of(options: &NBits, target: Option<Target>) -> Self {
        match target {
            _ if options.bits == 8 => Self::Never,
            None => Self::AsTheStepStates,
            Some(target) if !target.can_run(Form::EightBitBlocks) => Self::Never,
            Some(target) if target.suits(Form::EightBitBlocksInFloat) => Self::AsTheStepStates,
            Some(_) => match options.accuracy_level {
                0 => Self::InIntegers,
                INTEGER_ACCURACY => Self::AsTheStepStates,
                _ => Self::Never,
            },
        }
    }
}

/// Converting again costs little: rounded weights are expressions, and calibrated ones are cached.
struct PrecisionSearch<'a> {
    options: &'a NBits,
    model: &'a [u8],
    context: &'a Context<'a>,
    runner: &'a dyn ModelRunner,
    convert: ConvertModel,
    groups: Vec<WeightGroup>,
    eight_bits: EightBits,
}

impl PrecisionSearch<'_> {
    fn measure_costs(&self, pass: &mut Pass, uses: &[WeightUse]) -> Result<Vec<GroupCosts>> {
        let calibrated = calibrated_weights(pass, uses, self.trial_method())?;
        replace::require_opset(&mut pass.graph, uses)?;
        let meter = DamageMeter {
            pass,
            runner: self.runner,
            uses,
            groups: &self.groups,
            calibrated,
            samples: self.options.budget_samples,
        };
        let without_budget = NBits {
            budget: None,
            ..self.options.with_method(self.trial_method())
        };
        let settings = Digest::of_json(&(without_budget, self.context.target))?;
        let question = format!("damages {DAMAGE_VERSION} {settings}");
        let answers = self.runner.remember(&[question], &mut |_| {
            Ok(vec![serde_json::to_vec(&meter.damages()?)?])
        })?;
        let damages: Vec<f64> = serde_json::from_slice(&answers[0])?;

        let mut costs = Vec::new();
        for (group, damage) in self.groups.iter().zip(damages) {
            let mut readers = group.uses.iter().map(|position| &uses[*position]);
            costs.push(GroupCosts {
                bytes: group.bytes,
                damage: ByPrecision {
                    base: damage,
                    eight_bits: damage * DAMAGE_LEFT_AT_8_BITS,
                    float: 0.0,
                },
                may_have_eight_bits: readers
                    .all(|reader| self.may_have_eight_bits(&pass.graph, reader)),
            });
        }
        Ok(costs)
    }

    /// Under `sequential` every weight depends on all before it, so the method nearest to it stands in.
    fn trial_method(&self) -> BlockMethod {
        match self.options.method {
            BlockMethod::Sequential => BlockMethod::Gptq,
            method => method,
        }
    }

    fn may_have_eight_bits(&self, graph: &Graph, weight_use: &WeightUse) -> bool {
        match (&weight_use.reader, self.context.target) {
            (WeightReader::Product(_), Some(target))
                if !target.suits(Form::EightBitBlocksInFloat) =>
            {
                // An override may state another level than the step's.
                match self.eight_bits {
                    EightBits::AsTheStepStates => weight_use.accuracy_level == INTEGER_ACCURACY,
                    EightBits::InIntegers => {
                        matches!(weight_use.accuracy_level, 0 | INTEGER_ACCURACY)
                    }
                    EightBits::Never => false,
                }
            }
            (WeightReader::Product(_), _) => self.eight_bits != EightBits::Never,
            (WeightReader::Lookup(_), None) => self.options.bits != 8,
            (WeightReader::Lookup(_), Some(target)) => {
                let mut blocks = weight_use.blocks;
                blocks.weight = weight_use.reader.matrix();
                blocks.layout = BlockLayout::Product;
                blocks.format.bits = 8;
                let forms = blocks.table_format(graph, Some(target)).forms();
                self.options.bits != 8 && target.warning_count(&forms).is_some()
            }
        }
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
            let candidate = self.model_for(&allocation.precisions, BlockMethod::Rtn)?;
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
            let candidate =
                self.model_for(&knapsack.after_upgrades(middle), self.trial_method())?;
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
        if !eight_bits.is_empty() {
            options.overrides.push(Override {
                patterns: eight_bits,
                bits: Some(8),
                block_size: None,
                accuracy_level: (self.eight_bits == EightBits::InIntegers)
                    .then_some(INTEGER_ACCURACY),
            });
        }
        options
    }

    fn model_for(&self, precisions: &[WeightPrecision], method: BlockMethod) -> Result<Vec<u8>> {
        let options = self.options_for(precisions).with_method(method);
        // The progress that is shown is the search's own.
        let quiet = Context {
            progress: &|_, _| (),
            ..*self.context
        };
        Ok((self.convert)(&options, self.model, &quiet)?.model)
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
        if let Some(level) = entry.accuracy_level {
            keys.push(format!("accuracy_level = {level}"));
        }
        let patterns = spelling::list(entry.patterns.patterns(), "    ");
        keys.push(format!("match = {patterns}"));
        overrides += &format!("    {{ {} }},\n", keys.join(", "));
    }
    let exclude = spelling::list(options.exclude.patterns(), "");
    format!("overrides = [\n{overrides}]\nexclude = {exclude}\n").replace("[\n]", "[]")
}
