//! Values that a recipe gives an input in every sample.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::array::Array;
use super::input::InputSpec;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a number, a boolean or a list of them")]
pub enum ConstantValue {
    Flag(bool),
    Number(f64),
    List(Vec<ConstantValue>),
}

impl ConstantValue {
    /// A list runs along the input's last free axis, and a single number fills a fixed shape.
    pub(super) fn array_for(&self, input: &InputSpec) -> Result<Array> {
        let mut numbers = Vec::new();
        self.collect(&mut numbers);
        let mut shape = input.smallest_shape();
        let smallest: usize = shape.iter().product();
        if !matches!(self, Self::List(_)) {
            numbers = vec![numbers[0]; smallest];
        } else if let Some(axis) = input.shape.iter().rposition(|size| *size < 0) {
            shape[axis] = numbers.len() / smallest.max(1);
        }
        ensure!(
            numbers.len() == shape.iter().product::<usize>(),
            "`values` has {} numbers for the input {input}",
            numbers.len()
        );
        Ok(Array::from_doubles(shape, &numbers))
    }

    fn collect(&self, numbers: &mut Vec<f64>) {
        match self {
            Self::Flag(flag) => numbers.push(f64::from(*flag)),
            Self::Number(number) => numbers.push(*number),
            Self::List(items) => {
                for item in items {
                    item.collect(numbers);
                }
            }
        }
    }
}
