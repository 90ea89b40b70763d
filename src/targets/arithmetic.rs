//! What a finished model computes in, and so on which platforms it is worth picking.

use anyhow::Result;

use super::target::{Platform, Target};
use super::used_forms::UsedForms;
use crate::onnx::{DataType, Graph};

pub struct Arithmetic {
    forms: UsedForms,
    has_half: bool,
    has_integers: bool,
    /// It rests on operators that are slower than fp32's nearly everywhere.
    is_slow: bool,
    pub has_four_bits: bool,
}

impl Arithmetic {
    /// Of an encoded canonical model.
    pub fn of(model: &[u8]) -> Result<Self> {
        let graph = Graph::decode(model)?;
        let count = |ops: &[&str]| {
            let nodes = graph.node_ids();
            nodes
                .filter(|node| ops.contains(&graph[*node].op_type()))
                .count()
        };
        let mut elements = graph.value_ids().map(|value| graph[value].ty.element());
        Ok(Self {
            forms: UsedForms::of_decoded(&graph, model)?,
            has_half: elements.any(|element| element == Some(DataType::Float16)),
            has_integers: count(&[
                "QuantizeLinear",
                "DynamicQuantizeLinear",
                "DynamicQuantizeMatMul",
            ]) > 0,
            is_slow: count(&["MatMulBnb4"]) > 0
                || count(&["ConvInteger"]) > count(&["MatMulInteger"]),
            has_four_bits: count(&["MatMulNBits", "MatMulBnb4"]) > 0,
        })
    }

    /// In the platform's newest runtime.
    pub fn suits(&self, platform: Platform) -> bool {
        let is_native = match platform {
            Platform::Cpu | Platform::Wasm => !self.has_half,
            Platform::Webgpu | Platform::Cuda => !self.has_integers,
            // These need a file that was made for them.
            Platform::Tensorrt | Platform::Qnn => false,
        };
        let newest = Target {
            platform,
            version: Some(platform.newest_version()),
        };
        let warnings = newest.check(&self.forms);
        is_native && !self.is_slow && warnings.is_ok_and(|warnings| warnings.is_empty())
    }

    /// Whether it computes in the narrower type that the platform is quick with.
    pub fn is_quick_on(&self, platform: Platform) -> bool {
        match platform {
            Platform::Webgpu | Platform::Cuda => self.has_half,
            _ => self.has_integers,
        }
    }
}
