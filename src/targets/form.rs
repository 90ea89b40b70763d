//! The things in a model that runtimes differ on.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Form {
    Opset(i64),
    IrVersion(i64),
    FourBitBlocks,
    PartialFourBitBlocks,
    EightBitBlocks,
    EightBitBlocksInFloat,
    Table,
    Int4Table,
    PartialTableBlocks,
    PackedTable,
    PackedTableWithoutZeroPoints,
    PackedTableWithZeroPoints,
    OddTableZeroPoints,
    EightBitTable,
    DynamicInt8,
    SignedIntegerConv,
    SignedActivations,
    AsymmetricCodes,
    QuantizedBias,
    ExpandedConvWeights,
    HalfResize,
    HalfCubicResize,
    HalfLargePool,
    HalfThresholdedRelu,
    RuntimeOperator,
    ControlFlow,
    FreeDimensions,
}

impl Form {
    /// Whether what is said of this form holds for `used`.
    pub(super) fn covers(self, used: Self) -> bool {
        match (self, used) {
            (Self::Opset(first), Self::Opset(version))
            | (Self::IrVersion(first), Self::IrVersion(version)) => version >= first,
            _ => self == used,
        }
    }

    /// How to do without it. It can follow the word "try".
    pub(super) fn cure(self) -> &'static str {
        match self {
            Self::Opset(_) | Self::IrVersion(_) => "an export with an older opset and IR version",
            Self::FourBitBlocks => "`int8-dynamic`",
            Self::PartialFourBitBlocks => {
                "a `block_size` that divides its input channels, or `exclude`"
            }
            Self::EightBitBlocks => "`bits = 4`, or `int8-dynamic`",
            Self::EightBitBlocksInFloat => "`accuracy_level = 4`",
            Self::Table => "`ops` without \"Gather\"",
            Self::Int4Table
            | Self::PartialTableBlocks
            | Self::PackedTable
            | Self::PackedTableWithoutZeroPoints
            | Self::PackedTableWithZeroPoints
            | Self::OddTableZeroPoints
            | Self::EightBitTable => {
                "a `target` on the `nbits` step, which then stores tables as that needs them"
            }
            Self::DynamicInt8 => "`fp16` or `int8-static`",
            Self::SignedIntegerConv => "`ops` without \"Conv\", or `weight_type = \"uint8\"`",
            Self::SignedActivations => "`activation_type = \"uint8\"`",
            Self::AsymmetricCodes => {
                "`op = \"auto\"`, or `activation_type = \"int8\"` with `symmetric = true`"
            }
            Self::QuantizedBias => "`quantize_bias = false`",
            Self::RuntimeOperator => "`op = \"auto\"` or `fp16`",
            Self::ExpandedConvWeights => "`expand = \"load\"` in `int8-weights`, or `int8-static`",
            Self::HalfResize
            | Self::HalfCubicResize
            | Self::HalfLargePool
            | Self::HalfThresholdedRelu => {
                "an `fp16` step on the fp32 export, which keeps that node in fp32"
            }
            Self::ControlFlow => "an export without them",
            Self::FreeDimensions => "an `optimize` step with `dims` or `shapes` before it",
        }
    }
}

impl fmt::Display for Form {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Opset(version) => return write!(formatter, "opset {version}"),
            Self::IrVersion(version) => return write!(formatter, "IR version {version}"),
            Self::FourBitBlocks => "4-bit MatMulNBits",
            Self::PartialFourBitBlocks => "4-bit MatMulNBits with an unfilled last block",
            Self::EightBitBlocks => "8-bit MatMulNBits",
            Self::EightBitBlocksInFloat => "8-bit MatMulNBits that computes in float",
            Self::Table => "GatherBlockQuantized",
            Self::Int4Table => "an int4 table",
            Self::PartialTableBlocks => "a table whose rows are not whole blocks",
            Self::PackedTable => "a table packed into uint8",
            Self::PackedTableWithoutZeroPoints => "a uint8 table without zero points",
            Self::PackedTableWithZeroPoints => "a uint8 table with zero points",
            Self::OddTableZeroPoints => {
                "a uint8 table with an odd number of 4-bit zero points in a row"
            }
            Self::EightBitTable => "an 8-bit table in blocks",
            Self::DynamicInt8 => "dynamic int8",
            Self::SignedIntegerConv => "ConvInteger with int8 weights",
            Self::SignedActivations => "int8 activations",
            Self::AsymmetricCodes => "uint8 codes or a zero point other than 0",
            Self::QuantizedBias => "a quantized bias",
            Self::ExpandedConvWeights => "a float Conv with quantized weights",
            Self::HalfResize => "Resize in fp16",
            Self::HalfCubicResize => "cubic Resize in fp16",
            Self::HalfLargePool => "a large average pool in fp16",
            Self::HalfThresholdedRelu => "ThresholdedRelu in fp16",
            Self::RuntimeOperator => "ONNX Runtime's own operators",
            Self::ControlFlow => "If, Loop or Scan",
            Self::FreeDimensions => "an input whose shape is not fixed",
        })
    }
}

/// How a GatherBlockQuantized has its table.
#[derive(Clone, Copy)]
pub struct TableFormat {
    /// In uint8, as MatMulNBits has it, rather than in a 4-bit type.
    pub is_packed: bool,
    pub bits: usize,
    pub block_size: usize,
    /// The values in a row, with any padding.
    pub width: usize,
    pub has_zero_points: bool,
}

impl TableFormat {
    pub fn forms(self) -> Vec<Form> {
        let mut forms = vec![Form::Table];
        if !self.width.is_multiple_of(self.block_size) {
            forms.push(Form::PartialTableBlocks);
        }
        if !self.is_packed {
            forms.push(Form::Int4Table);
            return forms;
        }
        forms.push(Form::PackedTable);
        if self.bits == 8 {
            forms.push(Form::EightBitTable);
        }
        if !self.has_zero_points {
            forms.push(Form::PackedTableWithoutZeroPoints);
            return forms;
        }
        forms.push(Form::PackedTableWithZeroPoints);
        if self.bits == 4 && self.width.div_ceil(self.block_size) % 2 == 1 {
            forms.push(Form::OddTableZeroPoints);
        }
        forms
    }
}
