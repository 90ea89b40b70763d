//! The options of an `nbits` step. Their doc comments go into the recipe's schema.

use std::collections::BTreeSet;

use bytesize::ByteSize;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::onnx::Node;
use crate::ops::options::{OptionError, check_block_size};
use crate::ops::shared::selection::Globs;

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct NBits {
    /// 4 or 8.
    #[schemars(extend("enum" = [4, 8]))]
    pub(super) bits: usize,
    /// How many weights share a scale: 16, 32, 64, 128 or 256.
    #[schemars(extend("enum" = [16, 32, 64, 128, 256]))]
    pub(super) block_size: usize,
    /// Stores no zero points.
    pub(super) symmetric: bool,
    /// The lowest precision to compute in: 1 is fp32, 2 fp16, 3 bf16, 4 int8. 0 leaves it to the runtime.
    pub(super) accuracy_level: u8,
    /// The operators whose weights are quantized.
    pub(super) ops: BTreeSet<BlockOperator>,
    /// How codes are chosen.
    pub(super) method: BlockMethod,
    /// Whether a lookup reads the blocks of an output layer that has the same values. Unless this is set, it does so
    /// if `ops` has "Gather".
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) share_tables: Option<bool>,
    /// Other values for some weights. Where several match, the last wins.
    pub(super) overrides: Vec<Override>,
    /// Picks 4 bits, 8 bits or float for each weight, to meet a size such as "120 MB", or the step's gate: "verify".
    pub(super) budget: Option<Budget>,
    /// How many calibration samples a budget measures each weight on.
    pub(super) budget_samples: usize,
    pub(super) exclude: Globs,
    pub(super) only: Globs,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Override {
    #[serde(rename = "match")]
    pub patterns: Globs,
    pub bits: Option<usize>,
    pub block_size: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accuracy_level: Option<u8>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum BlockOperator {
    MatMul,
    Gemm,
    /// Those with a kernel of one.
    Conv,
    Gather,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum BlockMethod {
    /// Round to nearest.
    Rtn,
    /// Search for the scales that suit the input channels which matter most.
    Imatrix,
    /// The same, and let channels make up for each other's rounding.
    Gptq,
    /// Fit each layer to the fp32 model's outputs, from the inputs that the quantized layers before it give.
    Sequential,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "Value", into = "Value")]
#[schemars(with = "Value", extend("type" = ["string", "integer"]))]
pub enum Budget {
    Bytes(u64),
    Gate,
}

impl Default for NBits {
    fn default() -> Self {
        Self {
            bits: 4,
            block_size: 32,
            symmetric: true,
            accuracy_level: 0,
            ops: [BlockOperator::MatMul].into(),
            method: BlockMethod::Rtn,
            share_tables: None,
            overrides: Vec::new(),
            budget: None,
            budget_samples: 4,
            exclude: Globs::default(),
            only: Globs::default(),
        }
    }
}

impl NBits {
    pub(super) fn with_method(&self, method: BlockMethod) -> Self {
        Self {
            method,
            ..self.clone()
        }
    }

    pub(super) fn takes_weights_of(&self, node: &Node) -> bool {
        let operator = match node.standard_op() {
            "MatMul" => BlockOperator::MatMul,
            "Gemm" => BlockOperator::Gemm,
            "Conv" => BlockOperator::Conv,
            "Gather" if self.share_tables == Some(true) => return true,
            "Gather" => BlockOperator::Gather,
            _ => return false,
        };
        self.ops.contains(&operator)
    }

    pub(super) fn check(&self) -> Result<(), OptionError> {
        check_accuracy_level(self.accuracy_level)?;
        if self.ops.is_empty() {
            return Err(OptionError::at("ops", "expected at least one operator"));
        }
        if self.budget_samples == 0 {
            return Err(OptionError::at("budget_samples", "expected at least 1"));
        }
        for (index, entry) in self.overrides.iter().enumerate() {
            entry
                .check()
                .map_err(|error| error.inside("overrides", index))?;
        }
        check_bits(self.bits)?;
        check_block_size(self.block_size)
    }
}

impl Override {
    fn check(&self) -> Result<(), OptionError> {
        if self.patterns.is_empty() {
            return Err(OptionError::at("match", "expected at least one pattern"));
        }
        if self.bits.is_none() && self.block_size.is_none() && self.accuracy_level.is_none() {
            return Err(OptionError::at(
                "match",
                "add `bits` or `block_size`, or an `accuracy_level`",
            ));
        }
        if let Some(bits) = self.bits {
            check_bits(bits)?;
        }
        if let Some(level) = self.accuracy_level {
            check_accuracy_level(level)?;
        }
        if let Some(size) = self.block_size {
            check_block_size(size)?;
        }
        Ok(())
    }
}

fn check_accuracy_level(level: u8) -> Result<(), OptionError> {
    OptionError::unless(level <= 4, "accuracy_level", "expected 0, 1, 2, 3 or 4")
}

fn check_bits(bits: usize) -> Result<(), OptionError> {
    OptionError::unless(matches!(bits, 4 | 8), "bits", "expected 4 or 8")
}

impl TryFrom<Value> for Budget {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        if value == "verify" {
            return Ok(Self::Gate);
        }
        if let Some(bytes) = value.as_u64() {
            return Ok(Self::Bytes(bytes));
        }
        if let Some(text) = value.as_str()
            && let Ok(size) = text.parse::<ByteSize>()
        {
            return Ok(Self::Bytes(size.as_u64()));
        }
        Err("expected a size such as \"120 MB\", or \"verify\"")
    }
}

impl From<Budget> for Value {
    fn from(budget: Budget) -> Self {
        match budget {
            Budget::Bytes(bytes) => bytes.into(),
            Budget::Gate => "verify".into(),
        }
    }
}
