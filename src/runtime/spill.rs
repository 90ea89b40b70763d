//! Tensors that wait on disk for a later run: of the model's next part, or of a model to compare with.

use std::fmt::Debug;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use bytemuck::Pod;
use half::{bf16, f16};
use ort::value::{DynValue, PrimitiveTensorElementType, Tensor, TensorElementType};
use tempfile::TempDir;

use super::output::OutputTensor;

/// One value of a model, with a file for each sample: the rank, the shape, then the elements.
pub struct SpilledValue(pub TempDir);

impl SpilledValue {
    pub fn put(&self, sample: usize, output: &OutputTensor) -> Result<()> {
        let codec = ElementCodec::of(output.element())?;
        let shape = output.shape();
        let rank_and_shape = [&[shape.len()], &shape[..]].concat();
        let mut file = fs_err::File::create(self.path_of(sample))?;
        file.write_all(bytemuck::cast_slice(&rank_and_shape))?;
        Ok(file.write_all((codec.bytes_of)(&output.value)?)?)
    }

    pub(super) fn get(
        &self,
        sample: usize,
        element: Option<TensorElementType>,
    ) -> Result<DynValue> {
        let bytes = fs_err::read(self.path_of(sample))?;
        let mut rest = &bytes[..];
        let mut shape = Vec::new();
        for _ in 0..take_size(&mut rest)? {
            shape.push(take_size(&mut rest)?);
        }
        (ElementCodec::of(element)?.tensor_of)(shape, rest)
    }

    fn path_of(&self, sample: usize) -> PathBuf {
        self.0.path().join(sample.to_string())
    }
}

/// One output of a model, for each sample.
pub struct SpilledOutput {
    pub name: String,
    pub is_real: bool,
    element: Option<TensorElementType>,
    samples: SpilledValue,
}

impl SpilledOutput {
    /// Whether an output is a tensor of numbers.
    pub fn can_hold(output: &OutputTensor) -> bool {
        ElementCodec::of(output.element()).is_ok()
    }

    /// For outputs like this one. It has no sample yet.
    pub fn like(output: &OutputTensor, samples: SpilledValue) -> Self {
        Self {
            name: output.name.clone(),
            is_real: output.is_real(),
            element: output.element(),
            samples,
        }
    }

    pub fn put(&self, sample: usize, output: &OutputTensor) -> Result<()> {
        self.samples.put(sample, output)
    }

    pub fn get(&self, sample: usize) -> Result<OutputTensor> {
        let value = self.samples.get(sample, self.element)?;
        Ok(OutputTensor::new(&self.name, value, &Arc::default()))
    }
}

/// How the elements of one type become bytes, and come back.
struct ElementCodec {
    bytes_of: fn(&DynValue) -> Result<&[u8]>,
    tensor_of: fn(Vec<usize>, &[u8]) -> Result<DynValue>,
}

impl ElementCodec {
    fn of(element: Option<TensorElementType>) -> Result<Self> {
        use TensorElementType::*;
        Ok(match element {
            Some(Float32) => Self::plain::<f32>(),
            Some(Float64) => Self::plain::<f64>(),
            Some(Float16) => Self::plain::<f16>(),
            Some(Bfloat16) => Self::plain::<bf16>(),
            Some(Int8) => Self::plain::<i8>(),
            Some(Int16) => Self::plain::<i16>(),
            Some(Int32) => Self::plain::<i32>(),
            Some(Int64) => Self::plain::<i64>(),
            Some(Uint8) => Self::plain::<u8>(),
            Some(Uint16) => Self::plain::<u16>(),
            Some(Uint32) => Self::plain::<u32>(),
            Some(Uint64) => Self::plain::<u64>(),
            Some(Bool) => Self {
                bytes_of: bytes_of::<bool>,
                tensor_of: flags_of,
            },
            _ => bail!("only tensors of numbers can wait on disk"),
        })
    }

    fn plain<T: PrimitiveTensorElementType + Pod + Debug>() -> Self {
        Self {
            bytes_of: bytes_of::<T>,
            tensor_of: tensor_of::<T>,
        }
    }
}

fn take_size(bytes: &mut &[u8]) -> Result<usize> {
    let (size, rest) = bytes
        .split_first_chunk()
        .context("a temporary file is cut short")?;
    *bytes = rest;
    Ok(usize::from_ne_bytes(*size))
}

fn bytes_of<T>(tensor: &DynValue) -> Result<&[u8]>
where
    T: PrimitiveTensorElementType + bytemuck::NoUninit,
{
    let (_, elements) = tensor.try_extract_tensor::<T>()?;
    Ok(bytemuck::cast_slice(elements))
}

fn tensor_of<T>(shape: Vec<usize>, bytes: &[u8]) -> Result<DynValue>
where
    T: PrimitiveTensorElementType + Pod + Debug,
{
    let elements: Vec<T> = bytemuck::pod_collect_to_vec(bytes);
    Ok(Tensor::from_array((shape, elements))?.into_dyn())
}

fn flags_of(shape: Vec<usize>, bytes: &[u8]) -> Result<DynValue> {
    let flags: Vec<bool> = bytes.iter().map(|byte| *byte != 0).collect();
    Ok(Tensor::from_array((shape, flags))?.into_dyn())
}
