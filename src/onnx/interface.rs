//! A model's inputs and outputs, in words.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::proto::tensor_shape_proto::dimension::Value as Dimension;
use super::proto::type_proto::Value as Declared;
use super::proto::{TypeProto, ValueInfoProto};
use super::{DataType, ModelProto};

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

impl Interface {
    /// Of an encoded canonical model.
    pub fn of_encoded(encoded: &[u8]) -> anyhow::Result<Self> {
        Ok(Self::of(&prost::Message::decode(encoded)?))
    }

    /// Leaves out inputs that have a default.
    pub fn of(model: &ModelProto) -> Self {
        let Some(graph) = &model.graph else {
            return Self::default();
        };
        let defaults: HashSet<&str> = graph
            .initializer
            .iter()
            .map(|tensor| tensor.name())
            .collect();
        let port = |value: &ValueInfoProto| Port {
            name: value.name().to_owned(),
            ty: describe(value.r#type.as_ref()),
        };
        let inputs = graph
            .input
            .iter()
            .filter(|input| !defaults.contains(input.name()));
        Self {
            inputs: inputs.map(port).collect(),
            outputs: graph.output.iter().map(port).collect(),
        }
    }
}

/// The size of one axis of an input or output, if it is a number. A negative `axis` counts from the end.
pub fn fixed_size(value: &ValueInfoProto, axis: isize) -> Option<i64> {
    let Declared::TensorType(tensor) = value.r#type.as_ref()?.value.as_ref()? else {
        return None;
    };
    let sizes = &tensor.shape.as_ref()?.dim;
    match sizes
        .get(if axis < 0 {
            sizes.len().checked_add_signed(axis)?
        } else {
            axis as usize
        })?
        .value
    {
        Some(Dimension::DimValue(size @ 1..)) => Some(size),
        _ => None,
    }
}

fn describe(ty: Option<&TypeProto>) -> String {
    match ty.and_then(|ty| ty.value.as_ref()) {
        Some(Declared::TensorType(tensor)) => {
            let element = DataType::try_from(tensor.elem_type())
                .unwrap_or(DataType::Undefined)
                .label();
            let Some(shape) = &tensor.shape else {
                return element;
            };
            let sizes = shape.dim.iter().map(|size| match &size.value {
                Some(Dimension::DimValue(number)) => number.to_string(),
                Some(Dimension::DimParam(name)) => name.clone(),
                None => "?".to_owned(),
            });
            format!("{element}[{}]", sizes.collect::<Vec<_>>().join(", "))
        }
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
