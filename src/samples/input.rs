//! What a model asks of one of its inputs.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct InputSpec {
    pub name: String,
    /// For messages, such as `float32`.
    pub type_name: String,
    /// The number of its element type in ONNX, or zero unless it is a tensor of numbers.
    pub element: i32,
    /// Negative where any size will do. Empty for a scalar, and for an input of unstated rank.
    pub shape: Vec<i64>,
}

impl InputSpec {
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
