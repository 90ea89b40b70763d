//! One output of a model's run.

use std::sync::Arc;

use half::{bf16, f16};
use ort::value::{DynValue, PrimitiveTensorElementType, TensorElementType};

pub struct OutputTensor {
    pub name: String,
    pub(super) value: DynValue,
    /// An output that is also an input points into the feed's memory, so the feeds must outlive it.
    _feeds: Arc<[DynValue]>,
}

impl OutputTensor {
    pub(super) fn new(name: &str, value: DynValue, feeds: &Arc<[DynValue]>) -> Self {
        Self {
            name: name.to_owned(),
            value,
            _feeds: Arc::clone(feeds),
        }
    }

    pub fn shape(&self) -> Vec<usize> {
        match self.value.dtype().tensor_shape() {
            Some(shape) => shape.iter().map(|size| *size as usize).collect(),
            None => Vec::new(),
        }
    }

    /// `None` for what is not a tensor.
    pub(super) fn element(&self) -> Option<TensorElementType> {
        self.value.dtype().tensor_type()
    }

    /// Empty unless this is a float32 tensor.
    pub fn floats(&self) -> &[f32] {
        match self.value.try_extract_tensor() {
            Ok((_, values)) => values,
            Err(_) => &[],
        }
    }

    pub fn is_real(&self) -> bool {
        use TensorElementType::*;
        matches!(self.element(), Some(Float16 | Bfloat16 | Float32 | Float64))
    }

    /// `None` for what is not a tensor of numbers.
    pub fn numbers(&self) -> Option<Vec<f64>> {
        use TensorElementType::*;
        match self.element()? {
            Float32 => self.widen::<f32>(f64::from),
            Float64 => self.widen::<f64>(f64::from),
            Float16 => self.widen::<f16>(f64::from),
            Bfloat16 => self.widen::<bf16>(f64::from),
            Bool => self.widen::<bool>(f64::from),
            Int8 => self.widen::<i8>(f64::from),
            Int16 => self.widen::<i16>(f64::from),
            Int32 => self.widen::<i32>(f64::from),
            Int64 => self.widen(|number: i64| number as f64),
            Uint8 => self.widen::<u8>(f64::from),
            Uint16 => self.widen::<u16>(f64::from),
            Uint32 => self.widen::<u32>(f64::from),
            Uint64 => self.widen(|number: u64| number as f64),
            _ => None,
        }
    }

    fn widen<T>(&self, convert: impl Fn(T) -> f64) -> Option<Vec<f64>>
    where
        T: PrimitiveTensorElementType + Copy,
    {
        let (_, values) = self.value.try_extract_tensor::<T>().ok()?;
        Some(values.iter().copied().map(convert).collect())
    }
}
