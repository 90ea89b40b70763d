//! A model's inputs and outputs, in words.

use std::collections::HashSet;
use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::encoded::{initializer_names, read_encoded_outline};
use super::proto::tensor_shape_proto::dimension::Value as Dimension;
use super::proto::type_proto::{self, Value as Declared};
use super::proto::{DataType, TypeProto, ValueInfoProto};
use super::read::read_without_weights;

/// Inputs that have a default are left out.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Interface {
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Port {
    pub name: String,
    /// Such as `float32[batch, 3]`.
    #[serde(rename = "type")]
    pub ty: String,
}

impl Port {
    pub fn with_shape(name: &str, element: DataType, shape: &[usize]) -> Self {
        Self {
            name: name.to_owned(),
            ty: format!("{}{shape:?}", element.label()),
        }
    }

    /// Such as `float32`.
    pub fn element_type(&self) -> &str {
        self.ty.split('[').next().unwrap_or_default()
    }

    /// Whether the size of an axis is declared as a number.
    pub fn has_fixed_size(&self, axis: usize) -> bool {
        let size = self.sizes().and_then(|mut sizes| sizes.nth(axis));
        size.is_some_and(is_fixed)
    }

    pub fn rank(&self) -> Option<usize> {
        Some(self.sizes()?.count())
    }

    pub fn has_fixed_shape(&self) -> bool {
        self.sizes().is_some_and(|mut sizes| sizes.all(is_fixed))
    }

    /// `None` if not even the rank is declared.
    fn sizes(&self) -> Option<impl Iterator<Item = &str>> {
        let (_, sizes) = self.ty.split_once('[')?;
        Some(sizes.trim_end_matches(']').split_terminator(", "))
    }

    fn of(value: &ValueInfoProto) -> Self {
        Self {
            name: value.name().to_owned(),
            ty: describe(value.r#type.as_ref()),
        }
    }
}

impl Interface {
    pub fn of_file(path: &Path) -> Result<Self> {
        Self::of(&read_without_weights(path)?)
    }

    /// Of an encoded canonical model.
    pub fn of(encoded: &[u8]) -> Result<Self> {
        let outline = read_encoded_outline(encoded)?;
        let Some(graph) = &outline.graph else {
            return Ok(Self::default());
        };
        let inputs = required_inputs(&graph.input, encoded);
        Ok(Self {
            inputs: inputs.map(Port::of).collect(),
            outputs: graph.output.iter().map(Port::of).collect(),
        })
    }
}

pub struct DeclaredTensor {
    pub name: String,
    /// `Undefined` for what is no tensor.
    pub element: DataType,
    /// Negative where any size will do.
    pub shape: Vec<i64>,
}

/// The inputs of an encoded canonical model that have no default.
pub fn declared_inputs(encoded: &[u8]) -> Result<Vec<DeclaredTensor>> {
    let graph = read_encoded_outline(encoded)?.graph.unwrap_or_default();
    let mut inputs = Vec::new();
    for value in required_inputs(&graph.input, encoded) {
        let mut input = DeclaredTensor {
            name: value.name().to_owned(),
            element: DataType::Undefined,
            shape: Vec::new(),
        };
        if let Some(Declared::TensorType(tensor)) =
            value.r#type.as_ref().and_then(|ty| ty.value.as_ref())
        {
            input.element = DataType::try_from(tensor.elem_type()).unwrap_or(DataType::Undefined);
            let rank = tensor.shape.as_ref().map_or(0, |shape| shape.dim.len());
            let sizes = (0..rank).map(|axis| fixed_size(value, axis as isize).unwrap_or(-1));
            input.shape = sizes.collect();
        }
        inputs.push(input);
    }
    Ok(inputs)
}

fn required_inputs<'a>(
    inputs: &'a [ValueInfoProto],
    encoded: &[u8],
) -> impl Iterator<Item = &'a ValueInfoProto> {
    let mut required: HashSet<&str> = inputs.iter().map(ValueInfoProto::name).collect();
    for name in initializer_names(encoded) {
        required.remove(name);
    }
    inputs
        .iter()
        .filter(move |input| required.contains(input.name()))
}

/// The size of one axis of an input or output, if it is a number. A negative `axis` counts from the end.
pub fn fixed_size(value: &ValueInfoProto, axis: isize) -> Option<i64> {
    let Declared::TensorType(tensor) = value.r#type.as_ref()?.value.as_ref()? else {
        return None;
    };
    let sizes = &tensor.shape.as_ref()?.dim;
    let position = if axis < 0 {
        sizes.len().checked_add_signed(axis)?
    } else {
        axis as usize
    };
    match sizes.get(position)?.value {
        Some(Dimension::DimValue(size @ 1..)) => Some(size),
        _ => None,
    }
}

fn is_fixed(size: &str) -> bool {
    size.parse::<u64>().is_ok_and(|number| number > 0)
}

fn describe(ty: Option<&TypeProto>) -> String {
    match ty.and_then(|ty| ty.value.as_ref()) {
        Some(Declared::TensorType(tensor)) => describe_tensor(tensor),
        Some(Declared::SequenceType(sequence)) => {
            format!("sequence of {}", describe(sequence.elem_type.as_deref()))
        }
        Some(Declared::OptionalType(optional)) => {
            format!("optional {}", describe(optional.elem_type.as_deref()))
        }
        Some(Declared::MapType(map)) => format!("map to {}", describe(map.value_type.as_deref())),
        _ => "unknown".to_owned(),
    }
}

fn describe_tensor(tensor: &type_proto::Tensor) -> String {
    let element = DataType::try_from(tensor.elem_type()).unwrap_or(DataType::Undefined);
    let Some(shape) = &tensor.shape else {
        return element.label();
    };
    let mut sizes = Vec::new();
    for size in &shape.dim {
        sizes.push(match &size.value {
            Some(Dimension::DimValue(number)) => number.to_string(),
            Some(Dimension::DimParam(name)) => name.clone(),
            None => "?".to_owned(),
        });
    }
    format!("{}[{}]", element.label(), sizes.join(", "))
}
