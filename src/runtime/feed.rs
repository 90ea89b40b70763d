//! Turns an array of sample data into a tensor of the type that an input wants.

use std::fmt::Debug;

use anyhow::{Context, Result, bail};
use half::{bf16, f16};
use ort::value::{DynValue, PrimitiveTensorElementType, Tensor, TensorElementType};

use crate::samples::{Array, Number};

/// `wanted` is `None` for an input that is no tensor.
pub fn to_tensor(array: &Array, wanted: Option<TensorElementType>) -> Result<DynValue> {
    use TensorElementType::*;
    match wanted {
        Some(Float32) => cast(array, |number| Some(unless_nan(number)? as f32)),
        Some(Float64) => cast(array, unless_nan),
        Some(Float16) => cast(array, |number| unless_nan(number).map(f16::from_f64)),
        Some(Bfloat16) => cast(array, |number| unless_nan(number).map(bf16::from_f64)),
        Some(Bool) => cast(array, |number| Some(unless_nan(number)? != 0.0)),
        Some(Int8) => cast(array, Number::whole::<i8>),
        Some(Int16) => cast(array, Number::whole::<i16>),
        Some(Int32) => cast(array, Number::whole::<i32>),
        Some(Int64) => cast(array, Number::whole::<i64>),
        Some(Uint8) => cast(array, Number::whole::<u8>),
        Some(Uint16) => cast(array, Number::whole::<u16>),
        Some(Uint32) => cast(array, Number::whole::<u32>),
        Some(Uint64) => cast(array, Number::whole::<u64>),
        _ => bail!("only tensors of numbers can come from sample data"),
    }
}

fn unless_nan(number: Number) -> Option<f64> {
    let real = number.real();
    if real.is_nan() { None } else { Some(real) }
}

/// `convert` gives `None` for a number that the input cannot take.
fn cast<T>(array: &Array, convert: impl Fn(Number) -> Option<T>) -> Result<DynValue>
where
    T: PrimitiveTensorElementType + Debug + Clone + 'static,
{
    let mut values = Vec::with_capacity(array.numbers().len());
    for number in array.numbers() {
        values.push(convert(number).with_context(|| format!("a sample holds {}", number.real()))?);
    }
    Ok(Tensor::from_array((array.shape.clone(), values))?.into_dyn())
}
