//! `nbits`: block-wise 4-bit or 8-bit weights, run by MatMulNBits and GatherBlockQuantized.

mod budget;
mod calibrate;
mod emit;
mod knapsack;
mod pack;
mod sites;

use std::collections::BTreeSet;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::op::{Calibration, Context, Converted, Goal, Op};
use super::options::OptionError;
use super::shared::pass::{Pass, is_any_float};
use super::shared::selection::{Globs, Selection};
use budget::Budget;
use pack::Packer;

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct NBits {
    /// 4 or 8.
    #[schemars(extend("enum" = [4, 8]))]
    bits: usize,
    /// How many weights share a scale: 16, 32, 64, 128 or 256.
    #[schemars(extend("enum" = [16, 32, 64, 128, 256]))]
    block_size: usize,
    /// Stores no zero points.
    symmetric: bool,
    /// The lowest precision to compute in: 1 is fp32, 2 fp16, 3 bf16, 4 int8. 0 leaves it to the runtime.
    accuracy_level: u8,
    /// The operators whose weights are quantized.
    ops: BTreeSet<Target>,
    /// How codes are chosen.
    method: Method,
    /// Other values for some weights. Where several match, the last wins.
    overrides: Vec<Override>,
    /// Picks 4 bits, 8 bits or float for each weight, to meet a size such as "120 MB", or the step's gate: "verify".
    budget: Option<Budget>,
    /// How many calibration samples a budget measures each weight on.
    budget_samples: usize,
    exclude: Globs,
    only: Globs,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Override {
    #[serde(rename = "match")]
    patterns: Globs,
    bits: Option<usize>,
    block_size: Option<usize>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
enum Target {
    MatMul,
    Gemm,
    /// Those with a kernel of one.
    Conv,
    Gather,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Method {
    /// Round to nearest.
    Rtn,
    /// Search for the scales that suit the input channels which matter most.
    Imatrix,
    /// The same, and let channels make up for each other's rounding.
    Gptq,
}

impl Default for NBits {
    fn default() -> Self {
        Self {
            bits: 4,
            block_size: 32,
            symmetric: true,
            accuracy_level: 0,
            ops: [Target::MatMul].into(),
            method: Method::Rtn,
            overrides: Vec::new(),
            budget: None,
            budget_samples: 4,
            exclude: Globs::default(),
            only: Globs::default(),
        }
    }
}

impl Op for NBits {
    fn normalize(&mut self) -> Result<(), OptionError> {
        OptionError::unless(
            self.accuracy_level <= 4,
            "accuracy_level",
            "expected 0, 1, 2, 3 or 4",
        )?;
        OptionError::unless(
            !self.ops.is_empty(),
            "ops",
            "expected at least one operator",
        )?;
        OptionError::unless(
            self.budget_samples > 0,
            "budget_samples",
            "expected at least 1",
        )?;
        for (index, entry) in self.overrides.iter().enumerate() {
            let check = || {
                OptionError::unless(
                    !entry.patterns.is_empty(),
                    "match",
                    "expected at least one pattern",
                )?;
                OptionError::unless(
                    entry.bits.or(entry.block_size).is_some(),
                    "match",
                    "add `bits` or `block_size`",
                )?;
                entry
                    .bits
                    .map_or(Ok(()), check_bits)
                    .and(entry.block_size.map_or(Ok(()), check_block_size))
            };
            let within = |path| [vec!["overrides".to_owned(), index.to_string()], path].concat();
            check().map_err(|error| OptionError {
                path: within(error.path),
                ..error
            })?;
        }
        check_bits(self.bits).and(check_block_size(self.block_size))
    }

    fn calibration(&self) -> Calibration {
        if self.method == Method::Rtn && self.budget.is_none() {
            Calibration::Unused
        } else {
            Calibration::Required
        }
    }

    fn goal(&self) -> Option<Goal> {
        self.budget.map(|budget| {
            if budget == Budget::Gate {
                Goal::Gate
            } else {
                Goal::Size
            }
        })
    }

    fn selection(&self) -> Option<Selection<'_>> {
        Some(Selection {
            exclude: &self.exclude,
            only: &self.only,
        })
    }

    fn apply(&self, model: &[u8], context: &Context) -> Result<Converted> {
        match self.budget {
            Some(budget) => budget.meet(self, model, context),
            None => self.convert(model, context, &mut Packer::default()),
        }
    }
}

impl NBits {
    fn convert(&self, model: &[u8], context: &Context, packer: &mut Packer) -> Result<Converted> {
        let mut pass = Pass::new(model, context, &self.exclude, &self.only)?;
        let sites = sites::find(&mut pass, self)?;
        packer.pack(&mut pass, &sites, self.method)?;
        emit::emit(&mut pass, &sites, packer, self.accuracy_level)?;
        pass.finish(is_any_float)
    }
}

fn check_bits(bits: usize) -> Result<(), OptionError> {
    OptionError::unless(matches!(bits, 4 | 8), "bits", "expected 4 or 8")
}

pub(super) fn check_block_size(size: usize) -> Result<(), OptionError> {
    OptionError::unless(
        matches!(size, 16 | 32 | 64 | 128 | 256),
        "block_size",
        "expected 16, 32, 64, 128 or 256",
    )
}
