//! Turns numbers into a tensor of the type that an input wants.

use anyhow::{Context, Result, bail};
use bytemuck::NoUninit;
use half::{bf16, f16};

use super::tensor::Tensor;
use crate::onnx::DataType;
use crate::samples::{Array, InputSpec, Number};

/// A tensor whose content is still to come.
pub struct Feed<'a> {
    pub name: &'a str,
    pub element: DataType,
    pub shape: &'a [usize],
}

impl<'a> Feed<'a> {
    pub fn of(input: &'a InputSpec, shape: &'a [usize]) -> Self {
        Self {
            name: &input.name,
            element: input.data_type(),
            shape,
        }
    }

    pub fn from_array(input: &InputSpec, array: &Array) -> Result<Tensor> {
        let tensor = if array.dtype.is_string() {
            let strings = array.strings();
            strings.map(|strings| Tensor::of_strings(&input.name, array.shape.clone(), strings))
        } else {
            Feed::of(input, &array.shape).with_numbers(array.numbers())
        };
        tensor.with_context(|| format!("cannot feed the input {input}"))
    }

    pub fn with_ints(&self, ints: impl IntoIterator<Item = i64>) -> Result<Tensor> {
        self.with_numbers(ints.into_iter().map(|int| Number::Whole(int.into())))
    }

    pub fn filled_with(&self, int: i64) -> Result<Tensor> {
        self.with_ints(std::iter::repeat_n(int, self.shape.iter().product()))
    }

    fn with_numbers(&self, numbers: impl Iterator<Item = Number>) -> Result<Tensor> {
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
            _ => bail!("only tensors of numbers or strings can come from sample data"),
        }
    }

    pub fn with_reals(&self, reals: &[f64]) -> Result<Tensor> {
        self.with_numbers(reals.iter().copied().map(Number::Real))
    }

    /// For what a model has put out. A NaN in that is the next model's to deal with, not a fault of the samples.
    pub fn with_computed(&self, reals: &[f64]) -> Tensor {
        let shape = self.shape.to_vec();
        if self.element == DataType::Float16 {
            let halves = Vec::from_iter(reals.iter().copied().map(f16::from_f64));
            return Tensor::new(self.name, self.element, shape, &halves);
        }
        let floats = Vec::from_iter(reals.iter().map(|real| *real as f32));
        Tensor::new(self.name, DataType::Float, shape, &floats)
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
