//! Which of the usual variants are worth making of a model, as far as its graph and the target tell.

use std::collections::BTreeMap;

use crate::onnx::{Graph, ValueId};
use crate::targets::{Form, Target};

/// With this share of its weights out of their reach, 4-bit steps leave a file nearly as it was.
const MOSTLY_UNREACHABLE: f64 = 0.9;
/// From this share of kernels on, ConvInteger decides a model's speed.
const MOSTLY_KERNELS: f64 = 0.5;

#[derive(Clone, Copy, PartialEq)]
pub enum VariantKind {
    FourBits,
    DynamicInt8,
}

/// What is known of one model, or of several that are used together. All is zero for one that was not looked at.
#[derive(Clone, Copy, Default)]
pub struct WeightCensus {
    all_bytes: u64,
    kernel_bytes: u64,
    /// Of recurrent layers and tables.
    other_unreachable_bytes: u64,
    gemms: usize,
    matmuls: usize,
}

impl WeightCensus {
    pub fn of(graph: &Graph) -> Self {
        let mut census = Self::default();
        let mut readers: BTreeMap<ValueId, &str> = BTreeMap::new();
        for node in graph.node_ids() {
            let op = graph[node].standard_op();
            census.gemms += usize::from(op == "Gemm");
            census.matmuls += usize::from(op == "MatMul");
            readers.extend(graph.weights_of(node).map(|weight| (weight.source, op)));
        }
        for (weight, op) in readers {
            let bytes = graph
                .constant(weight)
                .map_or(0, |tensor| tensor.byte_length());
            census.all_bytes += bytes;
            match op {
                "Conv" | "ConvTranspose" => census.kernel_bytes += bytes,
                "GRU" | "Gather" | "LSTM" | "RNN" => census.other_unreachable_bytes += bytes,
                _ => {}
            }
        }
        census
    }

    pub fn together(all: &[Self]) -> Self {
        Self {
            all_bytes: all.iter().map(|one| one.all_bytes).sum(),
            kernel_bytes: all.iter().map(|one| one.kernel_bytes).sum(),
            other_unreachable_bytes: all.iter().map(|one| one.other_unreachable_bytes).sum(),
            gemms: all.iter().map(|one| one.gemms).sum(),
            matmuls: all.iter().map(|one| one.matmuls).sum(),
        }
    }

    /// Whether more than a fifth of the matrix products are Gemm.
    pub fn has_many_gemms(self) -> bool {
        self.gemms * 4 > self.matmuls
    }

    /// Why such a variant would be useless. It can follow the word "since".
    pub fn objection(self, kind: VariantKind, target: Option<Target>) -> Option<String> {
        let exceeds = |bytes: u64, share: f64| bytes as f64 > share * self.all_bytes as f64;
        let forms: &[Form] = match kind {
            VariantKind::FourBits => &[Form::FourBitBlocks, Form::RuntimeOperator],
            VariantKind::DynamicInt8 => &[Form::DynamicInt8],
        };
        if let Some(target) = target.filter(|target| !forms.iter().all(|form| target.suits(*form)))
        {
            return Some(format!("{target} refuses it or runs it slowly"));
        }
        match kind {
            VariantKind::FourBits
                if exceeds(
                    self.kernel_bytes + self.other_unreachable_bytes,
                    MOSTLY_UNREACHABLE,
                ) =>
            {
                Some("it would hardly be smaller".to_owned())
            }
            VariantKind::DynamicInt8 if exceeds(self.kernel_bytes, MOSTLY_KERNELS) => {
                Some("its convolutions would be slower than in fp32".to_owned())
            }
            _ => None,
        }
    }
}
