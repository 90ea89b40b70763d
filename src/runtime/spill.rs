//! Tensors that wait on disk between the run of one part of a model and that of the next.

use std::fmt::Debug;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use bytemuck::Pod;
use half::f16;
use ort::value::{DynValue, PrimitiveTensorElementType, Tensor, TensorElementType};
use tempfile::TempDir;

use super::output::OutputTensor;
use crate::samples::InputSpec;

/// One value of a model, with a file for each sample: the rank, the shape, then the elements.
pub struct SpilledValue(pub TempDir);

impl SpilledValue {
    pub fn put(&self, sample: usize, output: &OutputTensor) -> Result<()> {
        let value = &output.value;
        let elements = match value.dtype().tensor_type() {
            Some(TensorElementType::Float32) => bytes_of::<f32>(value)?,
            Some(TensorElementType::Float16) => bytes_of::<f16>(value)?,
            Some(TensorElementType::Int32) => bytes_of::<i32>(value)?,
            Some(TensorElementType::Int64) => bytes_of::<i64>(value)?,
            _ => bytes_of::<bool>(value)?,
        };
        let shape = output.shape();
        let rank_and_shape = [&[shape.len()], &shape[..]].concat();
        let mut file = fs_err::File::create(self.path_of(sample))?;
        file.write_all(bytemuck::cast_slice(&rank_and_shape))?;
        Ok(file.write_all(elements)?)
    }

    /// The sample's tensor, to be fed to `input`.
    pub(super) fn get(
        &self,
        sample: usize,
        input: &InputSpec,
        element: Option<TensorElementType>,
    ) -> Result<DynValue> {
        let bytes = fs_err::read(self.path_of(sample))?;
        let mut rest = &bytes[..];
        let mut shape = Vec::new();
        for _ in 0..take_size(&mut rest)? {
            shape.push(take_size(&mut rest)?);
        }
        match element {
            Some(TensorElementType::Float32) => tensor_of::<f32>(shape, rest),
            Some(TensorElementType::Float16) => tensor_of::<f16>(shape, rest),
            Some(TensorElementType::Int32) => tensor_of::<i32>(shape, rest),
            Some(TensorElementType::Int64) => tensor_of::<i64>(shape, rest),
            Some(TensorElementType::Bool) => {
                let flags: Vec<bool> = rest.iter().map(|byte| *byte != 0).collect();
                Ok(Tensor::from_array((shape, flags))?.into_dyn())
            }
            _ => bail!("the value {input} cannot wait on disk"),
        }
    }

    fn path_of(&self, sample: usize) -> PathBuf {
        self.0.path().join(sample.to_string())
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
