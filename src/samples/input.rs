//! What a model asks of one of its inputs.

use std::fmt;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::onnx::{DataType, declared_inputs};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct InputSpec {
    pub name: String,
    /// For messages, such as `float32`.
    pub type_name: String,
    /// The number of its element type in ONNX, or zero unless it is a tensor of numbers or strings.
    pub element: i32,
    /// Negative where any size will do. Empty for a scalar, and for an input of unstated rank.
    pub shape: Vec<i64>,
}

impl InputSpec {
    /// Counted from one. Axes at the end are the same with a batch axis and without.
    pub(super) fn fixed_size_from_end(&self, axis: usize) -> Option<usize> {
        self.fixed_size(self.shape.len().checked_sub(axis)?)
    }

    /// As an encoded canonical model declares them, so that no runtime need load it.
    pub fn all_of(model: &[u8]) -> Result<Vec<Self>> {
        let mut inputs = Vec::new();
        for input in declared_inputs(model)? {
            inputs.push(Self {
                name: input.name,
                type_name: input.element.label(),
                element: input.element.into(),
                shape: input.shape,
            });
        }
        Ok(inputs)
    }

    pub fn data_type(&self) -> DataType {
        DataType::try_from(self.element).unwrap_or(DataType::Undefined)
    }

    pub fn is_real(&self) -> bool {
        self.data_type().widens_to_float() || self.data_type() == DataType::Double
    }

    pub fn fixed_size(&self, axis: usize) -> Option<usize> {
        let size = *self.shape.get(axis)?;
        (size > 0).then_some(size as usize)
    }

    /// With one for each free axis.
    pub fn smallest_shape(&self) -> Vec<usize> {
        let sizes = self.shape.iter();
        sizes
            .map(|size| usize::try_from(*size).unwrap_or(1))
            .collect()
    }

    /// Whether it takes this shape, or a fixed batch of rows that have it.
    pub fn accepts_row(&self, shape: &[usize]) -> bool {
        match (shape.split_first(), self.fixed_size(0)) {
            (Some((1, rest)), Some(batch)) => self.accepts(&[&[batch], rest].concat()),
            _ => self.accepts(shape),
        }
    }

    pub fn is_scalar(&self) -> bool {
        self.shape.is_empty()
    }

    pub fn accepts(&self, shape: &[usize]) -> bool {
        if self.shape.is_empty() {
            return true;
        }
        let mut axes = self.shape.iter().zip(shape);
        self.shape.len() == shape.len()
            && axes.all(|(wanted, size)| *wanted < 0 || *wanted as usize == *size)
    }
}

impl fmt::Display for InputSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes: Vec<String> = self
            .shape
            .iter()
            .map(|size| match size {
                ..0 => "any".to_owned(),
                size => size.to_string(),
            })
            .collect();
        write!(f, "{}: {}[{}]", self.name, self.type_name, sizes.join(", "))
    }
}
