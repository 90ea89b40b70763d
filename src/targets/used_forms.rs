//! Finds which forms a finished model has.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::form::{Form, TableFormat};
use crate::analysis::operators::is_large_pool;
use crate::onnx::{DataType, Graph, Interface, MICROSOFT, Node, STANDARD, Through, ValueId};

#[derive(Serialize, Deserialize)]
pub struct UsedForms(Vec<UsedForm>);

#[derive(Serialize, Deserialize)]
pub struct UsedForm {
    pub form: Form,
    /// The first node or input that has it.
    pub example: Option<String>,
}

impl UsedForms {
    /// They are cached. Raise this whenever a model's forms change.
    pub const VERSION: u32 = 2;

    /// Of an encoded canonical model.
    pub fn of(model: &[u8]) -> Result<Self> {
        Self::of_decoded(&Graph::decode(model)?, model)
    }

    pub(super) fn of_decoded(graph: &Graph, model: &[u8]) -> Result<Self> {
        let mut examples = BTreeMap::new();
        examples.insert(Form::IrVersion(graph.ir_version()), None);
        if let Some(opset) = graph.opset(STANDARD) {
            examples.insert(Form::Opset(opset), None);
        }
        let mut inputs = Interface::of(model)?.inputs.into_iter();
        if let Some(input) = inputs.find(|input| !input.has_fixed_shape()) {
            examples.insert(Form::FreeDimensions, Some(input.name));
        }
        for node in graph.node_ids() {
            for form in forms_of(graph, &graph[node]) {
                examples
                    .entry(form)
                    .or_insert_with(|| Some(graph.label(node).to_owned()));
            }
        }
        let used = examples
            .into_iter()
            .map(|(form, example)| UsedForm { form, example });
        Ok(Self(used.collect()))
    }

    pub fn without(mut self, other: &Self) -> Self {
        self.0
            .retain(|used| other.iter().all(|other| other.form != used.form));
        self
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &UsedForm> {
        self.0.iter()
    }
}

fn forms_of(graph: &Graph, node: &Node) -> Vec<Form> {
    let element = |value: Option<ValueId>| graph[value?].ty.element();
    let mut forms = Vec::new();
    if node.domain() == MICROSOFT {
        forms.push(Form::RuntimeOperator);
    } else if node.domain() != STANDARD {
        return forms;
    }
    match node.op_type() {
        "MatMulNBits" => forms.extend(block_forms(node)),
        "GatherBlockQuantized" => match table_format(graph, node) {
            Some(format) => forms.extend(format.forms()),
            None => forms.push(Form::Table),
        },
        "DynamicQuantizeLinear" | "DynamicQuantizeMatMul" | "DynamicQuantizeLSTM" => {
            forms.push(Form::DynamicInt8)
        }
        "ConvInteger" if element(node.input(1)) == Some(DataType::Int8) => {
            forms.push(Form::SignedIntegerConv)
        }
        "QuantizeLinear" if element(node.output(0)) == Some(DataType::Int8) => {
            forms.push(Form::SignedActivations)
        }
        "DequantizeLinear" => match element(node.input(0)) {
            Some(DataType::Int32) => forms.push(Form::QuantizedBias),
            Some(DataType::Uint8 | DataType::Uint16) => forms.push(Form::AsymmetricCodes),
            _ if has_offset(graph, node) => forms.push(Form::AsymmetricCodes),
            _ => {}
        },
        "Conv" if is_dequantized(graph, node.input(1)) && !is_dequantized(graph, node.input(0)) => {
            forms.push(Form::ExpandedConvWeights);
        }
        "If" | "Loop" | "Scan" => forms.push(Form::ControlFlow),
        _ if element(node.input(0)) == Some(DataType::Float16) => forms.extend(half_forms(node)),
        _ => {}
    }
    forms
}

fn block_forms(node: &Node) -> Vec<Form> {
    if node.int("bits") == Some(8) {
        if node.int("accuracy_level") == Some(4) {
            return vec![Form::EightBitBlocks];
        }
        return vec![Form::EightBitBlocks, Form::EightBitBlocksInFloat];
    }
    let (channels, block_size) = (
        node.int("K").unwrap_or(0),
        node.int("block_size").unwrap_or(1),
    );
    if channels.checked_rem(block_size) == Some(0) {
        vec![Form::FourBitBlocks]
    } else {
        vec![Form::FourBitBlocks, Form::PartialFourBitBlocks]
    }
}

fn table_format(graph: &Graph, node: &Node) -> Option<TableFormat> {
    let mut codes = node.input(0)?;
    // A table that an output layer shares reaches the lookup through a Reshape to whole rows.
    if let Some(reshape) = graph.producer(codes)
        && reshape.standard_op() == "Reshape"
    {
        codes = reshape.input(0)?;
    }
    let tensor = graph.constant(codes)?;
    let is_packed = tensor.element() == DataType::Uint8;
    let bits = if node.int("bits") == Some(8) { 8 } else { 4 };
    let row_length: usize = tensor.shape().get(1..)?.iter().product();
    Some(TableFormat {
        is_packed,
        bits,
        block_size: node.int("block_size").unwrap_or(128).max(1) as usize,
        width: if is_packed {
            row_length * 8 / bits
        } else {
            row_length
        },
        has_zero_points: node.input(3).is_some(),
    })
}

fn half_forms(node: &Node) -> Vec<Form> {
    match node.standard_op() {
        "Resize" if node.text("mode") == Some(b"cubic") => {
            vec![Form::HalfResize, Form::HalfCubicResize]
        }
        "Resize" => vec![Form::HalfResize],
        "ThresholdedRelu" => vec![Form::HalfThresholdedRelu],
        _ if is_large_pool(node) => vec![Form::HalfLargePool],
        _ => Vec::new(),
    }
}

fn has_offset(graph: &Graph, dequantize: &Node) -> bool {
    let zero_points = dequantize.input(2).and_then(|value| graph.constant(value));
    let values = zero_points.and_then(|tensor| tensor.small_ints());
    values.is_some_and(|values| values.iter().any(|value| *value != 0))
}

fn is_dequantized(graph: &Graph, value: Option<ValueId>) -> bool {
    let producer =
        value.and_then(|value| graph.producer(graph.origin(value, Through::Casts).value));
    producer.is_some_and(|node| node.op_type() == "DequantizeLinear")
}
