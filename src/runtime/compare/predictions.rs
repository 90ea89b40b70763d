//! An output as rows of class scores.

use crate::kernels::distance::argmax;
use crate::runtime::tensor::Tensor;

/// Whole numbers are classes already, one to a row.
pub struct Predictions {
    pub shape: Vec<usize>,
    pub values: Vec<f64>,
    pub is_real: bool,
    /// The length of a row.
    pub width: usize,
}

impl Predictions {
    pub fn of(output: &Tensor) -> Self {
        Self::new(output.shape.clone(), output.numbers(), output.is_real())
    }

    pub fn new(shape: Vec<usize>, values: Vec<f64>, is_real: bool) -> Self {
        Self {
            width: if is_real { class_count(&shape) } else { 1 },
            shape,
            values,
            is_real,
        }
    }

    pub fn has_classes(&self) -> bool {
        !self.is_real || self.width > 1
    }

    pub fn rows(&self) -> impl ExactSizeIterator<Item = &[f64]> {
        self.values.chunks_exact(self.width)
    }

    pub fn class_of(&self, row: &[f64]) -> f64 {
        if self.is_real {
            argmax(row) as f64
        } else {
            row[0]
        }
    }

    /// How many rows predict the class that `classes` has for them.
    pub fn count_matches(&self, classes: &[f64]) -> usize {
        let pairs = self.rows().zip(classes);
        pairs
            .filter(|(row, class)| self.class_of(row) == **class)
            .count()
    }
}

/// The size of the last axis that is neither the batch nor of size one. Convolutional classifiers
/// end in [batch, classes, 1, 1].
fn class_count(shape: &[usize]) -> usize {
    let without_batch = if shape.len() > 1 { &shape[1..] } else { shape };
    match without_batch.iter().rfind(|size| **size != 1) {
        None | Some(0) => 1,
        Some(size) => *size,
    }
}
