//! The one table of what operators do.
//!
//! The analyses decide by these rows, so a changed row can change an op's bytes, and then its version must rise.
//! A few rows fit an operator's name better than its work, such as `GemmaRotaryEmbedding` among the layers.

use super::property::Property::*;
use super::property::QdqRule::*;
use super::property::RangeRule::{
    self, Clip, Copy, Exponential, Fill, Greatest, Inverse, Join, Least, Part, Power, Product,
    Quotient, Root, RunningTotal, StoredNorm, Total, TotalOfSquares,
};
use crate::onnx::{FlowNode, Graph, MICROSOFT, Node, STANDARD};

pub use super::property::{Property, QdqRule};

const ML: &str = "ai.onnx.ml";

/// An operator, to ask what it does.
#[derive(Clone, Copy)]
pub struct Operator<'a> {
    name: &'a str,
    /// `None` if the table has no row for it.
    row: Option<&'static [Property]>,
}

impl<'a> Operator<'a> {
    pub fn of(node: &'a Node) -> Self {
        Self::new(node.domain(), node.op_type())
    }

    /// A link, by which control flow passes a value on, counts as an Identity.
    pub fn of_unit(graph: &'a Graph, unit: &FlowNode) -> Self {
        if unit.is_link {
            Self::standard("Identity")
        } else {
            Self::of(&graph[unit.node])
        }
    }

    /// An operator of ONNX's own domain.
    pub fn standard(name: &'a str) -> Self {
        Self::new(STANDARD, name)
    }

    fn new(domain: &str, name: &'a str) -> Self {
        let row = match domain {
            STANDARD => standard_row(name),
            ML => ml_row(name),
            MICROSOFT => microsoft_row(name),
            _ => None,
        };
        Self { name, row }
    }

    pub fn has(self, property: Property) -> bool {
        match self.row {
            Some(row) => row.contains(&property),
            None => guess_for_unknown_operator(self.name, property),
        }
    }

    pub fn has_any(self, properties: &[Property]) -> bool {
        properties.iter().any(|property| self.has(*property))
    }

    pub fn range_rule(self) -> RangeRule {
        for property in self.row.unwrap_or_default() {
            if let Scales(rule) = property {
                return *rule;
            }
        }
        if self.has(Bounds) {
            RangeRule::Bounded
        } else if self.has(Layer) {
            RangeRule::Layer
        } else if self.has_any(&[Moves, Arithmetic]) {
            Join
        } else {
            RangeRule::Unknown
        }
    }

    /// `None` if static quantization leaves the operator in float.
    pub fn qdq_rule(self) -> Option<QdqRule> {
        self.row?.iter().find_map(|property| match property {
            Qdq(rule) => Some(*rule),
            _ => None,
        })
    }
}

/// Whether a node averages so many values that their sum loses its last terms in half precision.
pub fn is_large_pool(node: &Node) -> bool {
    const MAX_TERMS: f64 = 256.0;
    match node.standard_op() {
        "GlobalAveragePool" => true,
        "AveragePool" => {
            let sizes = node.ints("kernel_shape").unwrap_or_default();
            sizes.iter().map(|size| *size as f64).product::<f64>() > MAX_TERMS
        }
        _ => false,
    }
}

/// Vendors name their fused operators after the standard ones, so the name tells roughly what one does.
/// No operator that ONNX or ONNX Runtime defines gets a property from here.
fn guess_for_unknown_operator(name: &str, property: Property) -> bool {
    const LAYER_WORDS: &[&str] = &[
        "MatMul",
        "Gemm",
        "Conv",
        "Einsum",
        "Attention",
        "LSTM",
        "GRU",
        "RNN",
        "MoE",
    ];
    match property {
        Layer => LAYER_WORDS.iter().any(|word| name.contains(word)),
        Bounds => {
            let namesake = standard_row(name).or(microsoft_row(name));
            name.contains("Norm")
                || name.contains("Attention")
                || namesake.is_some_and(|row| row.contains(&Bounds))
        }
        _ => false,
    }
}

fn standard_row(name: &str) -> Option<&'static [Property]> {
    let row: &[Property] = match name {
        "ConstantOfShape" => &[Moves, Scales(Fill)],
        "Compress" | "DepthToSpace" | "Dropout" | "GatherND" | "ReverseSequence"
        | "SpaceToDepth" | "Trilu" => &[Moves],
        "Concat" => &[Moves, Qdq(OwnRanges)],
        "Flatten" => &[Moves, Scales(Copy), Qdq(KeepsRange)],
        "GatherElements" => &[Moves, Qdq(KeepsRange)],
        "Pad" | "Split" | "Where" => &[Moves, Qdq(Special)],
        "CastLike" => &[Moves, Casts, Scales(Copy)],
        "Cast" => &[Moves, Casts, PassesWeight, Scales(Copy)],
        "Expand" | "Tile" => &[Moves, TakesShape, Scales(Copy)],
        "Reshape" => &[Moves, TakesShape, Scales(Copy), Qdq(KeepsRange)],
        "Slice" => &[Moves, TakesShape, Scales(Part), Qdq(KeepsRange)],
        "Gather" => &[Moves, WeightAt(0), Qdq(KeepsRange)],
        "Identity" => &[Moves, PassesWeight, Scales(Copy)],
        "Transpose" => &[Moves, PassesWeight, Scales(Copy), Qdq(KeepsRange)],
        "Squeeze" | "Unsqueeze" => &[Moves, Scales(Copy), Qdq(KeepsRange)],
        "Shape" | "Size" => &[ReadsOnlyShape],
        "Mean" | "ReduceMax" | "ReduceMin" => &[Arithmetic],
        "Sub" | "Sum" => &[Arithmetic, Adds, Adjusts],
        "Add" => &[Arithmetic, Adds, Adjusts, Qdq(OwnRanges)],
        "Max" => &[Arithmetic, Adjusts, Scales(Greatest)],
        "Min" => &[Arithmetic, Adjusts, Scales(Least)],
        "Clip" => &[Arithmetic, Adjusts, Scales(Clip), Qdq(Special)],
        "Mul" => &[Arithmetic, Adjusts, Scales(Product), Qdq(OwnRanges)],
        "Div" => &[
            Arithmetic,
            Adjusts,
            InfiniteAtZero(1),
            NeedsRange,
            Scales(Quotient),
        ],
        "Mod" => &[Arithmetic, AmplifiesErrors],
        "Reciprocal" => &[Arithmetic, InfiniteAtZero(0), NeedsRange, Scales(Inverse)],
        "Abs" | "Neg" => &[Arithmetic, Scales(Copy)],
        "ReduceProd" | "ReduceSum" => &[Arithmetic, Scales(Total)],
        "CumSum" => &[
            Arithmetic,
            Scales(RunningTotal),
            NeedsFloat32,
            Qdq(OwnRanges),
        ],
        "ReduceMean" => &[Arithmetic, NeedsRange],
        "Equal" | "Greater" | "GreaterOrEqual" | "Less" | "LessOrEqual" => &[Compares],
        "LogSoftmax" => &[TakesScores],
        "Softmax" => &[TakesScores, Bounds, Qdq(OwnRanges)],
        "DynamicQuantizeLinear" => &[GivesCounts],
        "Ceil" | "Floor" | "Round" => &[GivesCounts, AmplifiesErrors],
        "Range" => &[GivesCounts, AmplifiesErrors, NeedsFloat32],
        "CausalConvWithState"
        | "ConvInteger"
        | "DeformConv"
        | "Einsum"
        | "GRUUnit"
        | "GroupedMatMul"
        | "MatMulInteger"
        | "QLinearConv"
        | "QLinearMatMul" => &[Layer],
        "Gemm" | "MatMul" => &[Layer, WeightAt(0), WeightAt(1), Qdq(Weighted)],
        "Conv" | "ConvTranspose" => &[Layer, WeightAt(1), Qdq(Weighted)],
        "GRU" | "LSTM" | "RNN" => &[Layer, WeightAt(1), WeightAt(2), Bounds],
        "Attention" => &[Layer, Bounds, MaskAt(3)],
        "DisentangledAttention_TRT" | "LinearAttention" => &[Layer, Bounds],
        "Tan" => &[AmplifiesErrors],
        "Cos" | "Sin" => &[AmplifiesErrors, Bounds],
        "OneHot" => &[AmplifiesErrors, NeedsFloat32],
        "Upsample" => &[ExactParameters, Scales(Part), FaultyInHalf],
        "Resize" => &[ExactParameters, Scales(Part), FaultyInHalf, Qdq(KeepsRange)],
        "DequantizeLinear" | "QuantizeLinear" => &[ExactParameters, NeedsFloat32],
        "GridSample" | "RoiAlign" => &[ExactParameters, CoordinatesAt(1), NeedsFloat32],
        "NonMaxSuppression" => &[CoordinatesAt(0)],
        "ThresholdedRelu" => &[FaultyInHalf],
        "Log" => &[InfiniteAtZero(0), Bounds],
        "Atanh" => &[InfiniteAtOne],
        "Celu" | "Elu" | "Gelu" | "HardSwish" | "Mish" | "Selu" | "Softplus" => &[Scales(Part)],
        "Atan" => &[Bounds, TakesRatio],
        "GroupNormalization"
        | "HardSigmoid"
        | "Hardmax"
        | "RMSNormalization"
        | "RandomNormal"
        | "Sign"
        | "SimplifiedLayerNormalization"
        | "Softsign"
        | "StringNormalizer" => &[Bounds],
        "BatchNormalization" => &[Scales(StoredNorm), Qdq(Weighted)],
        "InstanceNormalization" | "LayerNormalization" => &[Bounds, Qdq(Weighted)],
        "Erf" | "Tanh" => &[Bounds, Saturates],
        "Sigmoid" => &[Bounds, Saturates, Qdq(OwnRanges)],
        "LpNormalization" | "MeanVarianceNormalization" => &[Bounds, NeedsFloat32],
        "RandomNormalLike" => &[Bounds, InheritsType],
        "AveragePool" => &[Scales(Part), Qdq(KeepsRange)],
        "GlobalAveragePool" => &[Scales(Part), Qdq(OwnRanges)],
        "Relu" => &[Scales(Part), Qdq(Special)],
        "Pow" => &[Scales(Power), NeedsRange],
        "Sqrt" => &[Scales(Root), NeedsRange],
        "Exp" => &[Scales(Exponential)],
        "ReduceL1" => &[Scales(Total)],
        "ReduceSumSquare" => &[Scales(TotalOfSquares)],
        "CumProd" | "GlobalLpPool" | "LpPool" | "ReduceL2" => &[Scales(Total), NeedsFloat32],
        "AffineGrid" | "BitCast" | "DFT" | "Det" | "Multinomial" | "ReduceLogSum"
        | "ReduceLogSumExp" | "STFT" => &[NeedsFloat32],
        "Scatter" | "ScatterElements" | "ScatterND" => &[ReducesOnlyFloat32, Scales(Join)],
        "Bernoulli" | "EyeLike" | "RandomUniformLike" => &[InheritsType],
        "ArgMax" => &[Qdq(OwnRanges)],
        "LeakyRelu" => &[Scales(Part), Qdq(OwnRanges)],
        "GlobalMaxPool" => &[Scales(Part)],
        "MaxPool" | "TopK" => &[Scales(Part), Qdq(KeepsRange)],
        _ => return None,
    };
    Some(row)
}

fn ml_row(name: &str) -> Option<&'static [Property]> {
    let row: &[Property] = match name {
        "Normalizer" => &[Bounds],
        "TreeEnsemble" => &[NeedsFloat32],
        _ => return None,
    };
    Some(row)
}

fn microsoft_row(name: &str) -> Option<&'static [Property]> {
    let row: &[Property] = match name {
        "AttnLSTM"
        | "CausalConvWithState"
        | "ConvStateReplay"
        | "ConvTransposeWithDynamicPads"
        | "DynamicQuantizeLSTM"
        | "DynamicQuantizeMatMul"
        | "FusedConv"
        | "FusedGemm"
        | "FusedMatMul"
        | "FusedMatMulActivation"
        | "GemmFastGelu"
        | "GemmFloat8"
        | "GemmaRotaryEmbedding"
        | "MatMulBlockQuantizedFp4Weight"
        | "MatMulBlockQuantizedFp8Weight"
        | "MatMulBnb4"
        | "MatMulFpQ4"
        | "MatMulInteger16"
        | "MatMulIntegerToFloat"
        | "MatMulNBits"
        | "MatMulNBitsMlp"
        | "MatMulNBitsQLoRA"
        | "MatMulNBitsQkv"
        | "MatMulPacked"
        | "MoE"
        | "MoEGroupRouter"
        | "MoEPacked"
        | "NhwcConv"
        | "NhwcFusedConv"
        | "QGemm"
        | "QLinearConv"
        | "QMoE"
        | "QOrderedMatMul"
        | "SparseToDenseMatMul"
        | "TransposeMatMul"
        | "VarlenCausalConvWithState"
        | "WordConvEmbedding" => &[Layer],
        "Attention" => &[Layer, WeightAt(1), Bounds, MaskAt(5)],
        "DecoderMaskedMultiHeadAttention" => &[Layer, Bounds, MaskAt(4)],
        "DecoderMaskedSelfAttention" | "MultiHeadAttention" | "PackedAttention" => {
            &[Layer, Bounds, MaskAt(5)]
        }
        "PackedMultiHeadAttention" => &[Layer, Bounds, MaskAt(6)],
        "GroupQueryAttention" => &[Layer, Bounds, MaskAt(10)],
        "LongformerAttention" => &[Layer, Bounds, MaskAt(3)],
        "DecoderAttention"
        | "DynamicSparseAttention"
        | "LinearAttention"
        | "LinearAttentionGate"
        | "PackedSparseAttentionIndexer"
        | "PackedSparseAttentionIndexerMerge"
        | "PagedAttention"
        | "QAttention"
        | "QOrderedAttention"
        | "QOrderedLongformerAttention"
        | "SparseAttention"
        | "SparseAttentionIndexer"
        | "SparsePagedAttention" => &[Layer, Bounds],
        "EmbedLayerNormalization" => &[WeightAt(2), WeightAt(3), WeightAt(4), Bounds],
        "BiasSoftmax"
        | "BranchwiseRMSNorm"
        | "GatedRMSNorm"
        | "GroupNorm"
        | "QEmbedLayerNormalization"
        | "QOrderedLayerNormalization"
        | "RMSNormRotary"
        | "SkipGroupNorm"
        | "SkipLayerNormalization"
        | "SkipSimplifiedLayerNormalization" => &[Bounds],
        "DequantizeLinear" | "GridSample" | "QuantizeLinear" | "Range" => &[NeedsFloat32],
        _ => return None,
    };
    Some(row)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The domain and name of each operator that ONNX or ONNX Runtime defines.
    fn known_operators() -> impl Iterator<Item = (&'static str, &'static str)> {
        let lines = include_str!("../onnx/signatures.txt").lines();
        lines.filter(|line| !line.starts_with('#')).map(|line| {
            let mut words = line.split_whitespace();
            (words.next().unwrap(), words.next().unwrap())
        })
    }

    #[test]
    fn no_known_operator_is_guessed_at() {
        assert!(known_operators().count() > 300);
        for (domain, name) in known_operators() {
            let operator = Operator::new(domain, name);
            let is_guessed = operator.row.is_none() && operator.has_any(&[Layer, Bounds]);
            assert!(!is_guessed, "{domain} {name} needs a row");
        }
    }

    #[test]
    fn every_name_in_the_table_is_a_known_operator() {
        let source = include_str!("operators.rs");
        let start = source.find("fn standard_row").unwrap();
        let end = source.find("#[cfg(test)]").unwrap();
        let quoted = source[start..end].split('"').skip(1).step_by(2);
        for name in quoted {
            assert!(known_operators().any(|(_, known)| known == name), "{name}");
        }
    }

    #[test]
    fn a_name_means_another_operator_in_another_domain() {
        assert!(Operator::new(MICROSOFT, "Attention").has(WeightAt(1)));
        assert!(!Operator::standard("Attention").has(WeightAt(1)));
        assert!(Operator::standard("Pad").has(Moves));
        assert!(!Operator::new(MICROSOFT, "Pad").has(Moves));
    }

    #[test]
    fn an_unknown_operator_is_judged_by_its_name() {
        let vendor = |name| Operator::new("vendor", name);
        assert!(vendor("FastMatMul").has(Layer));
        assert!(!vendor("FastMatMul").has(Bounds));
        assert!(vendor("FastLayerNorm").has(Bounds));
        assert!(vendor("Softmax").has(Bounds));
        assert!(!vendor("Reshape").has_any(&[Moves, Layer, Bounds]));
    }
}
