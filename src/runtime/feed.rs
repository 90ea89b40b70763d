//! Turns numbers into a tensor of the type that an input wants.

use anyhow::{Context, Result, bail};
use bytemuck::NoUninit;
use half::{bf16, f16};

use super::tensor::Tensor;
use crate::onnx::DataType;
use crate::samples::Number;

/// A tensor whose content is still to come.
pub struct Feed<'a> {
    pub name: &'a str,
    pub element: DataType,
    pub shape: &'a [usize],
}

impl Feed<'_> {
    pub fn with_numbers(&self, numbers: impl Iterator<Item = Number>) -> Result<Tensor> {
        use DataType::*;
        match self.element {
            Float => self.cast(numbers, |number| Some(unless_nan(number)? as f32)),
            Double => self.cast(numbers, unless_nan),
            Float16 => self.cast(numbers, |number| unless_nan(number).map(f16::from_f64)),
            Bfloat16 => self.cast(numbers, |number| unless_nan(number).map(bf16::from_f64)),
            Bool => self.cast(numbers, |number| Some(unless_nan(number)? != 0.0)),
            Int8 => self.cast(numbers, Number::whole::<i8>),
            Int16 => self.cast(numbers, Number::whole::<i16>),
            Int32 => self.cast(numbers, Number::whole::<i32>),
            Int64 => self.cast(numbers, Number::whole::<i64>),
            Uint8 => self.cast(numbers, Number::whole::<u8>),
            Uint16 => self.cast(numbers, Number::whole::<u16>),
            Uint32 => self.cast(numbers, Number::whole::<u32>),
            Uint64 => self.cast(numbers, Number::whole::<u64>),
            _ => bail!("only tensors of numbers can come from sample data"),
        }
    }

    pub fn with_reals(&self, reals: &[f64]) -> Result<Tensor> {
        self.with_numbers(reals.iter().copied().map(Number::Real))
    }

    /// `convert` gives `None` for a number that the input cannot take.
    fn cast<T: NoUninit>(
        &self,
        numbers: impl Iterator<Item = Number>,
        convert: impl Fn(Number) -> Option<T>,
    ) -> Result<Tensor> {
        let mut values = Vec::with_capacity(self.shape.iter().product());
        for number in numbers {
            let value = convert(number);
            values.push(value.with_context(|| format!("a sample holds {}", number.real()))?);
        }
        let shape = self.shape.to_vec();
        Ok(Tensor::new(self.name, self.element, shape, &values))
    }
}

fn unless_nan(number: Number) -> Option<f64> {
    let real = number.real();
    if real.is_nan() { None } else { Some(real) }
}
