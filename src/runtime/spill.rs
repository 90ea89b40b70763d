//! Tensors that wait on disk between the run of one part of a model and that of the next.

use std::fmt::Debug;
use std::io::Write;

use anyhow::{Context, Result, bail};
use bytemuck::Pod;
use half::f16;
use ort::value::{DynValue, PrimitiveTensorElementType, Tensor, TensorElementType as Element};
use tempfile::TempDir;

use super::OutputTensor;
use super::session::InputSpec;

/// One value of a model, with a file for each sample: the rank, the shape, then the elements.
pub struct SpilledValue(pub TempDir);

impl SpilledValue {
    pub fn put(&self, sample: usize, output: &OutputTensor) -> Result<()> {
        fn raw<T: PrimitiveTensorElementType + Pod>(value: &DynValue) -> Result<&[u8]> {
            Ok(bytemuck::cast_slice(value.try_extract_tensor::<T>()?.1))
        }
        let (value, shape) = (&output.value, output.shape());
        let elements = match value.dtype().tensor_type() {
            Some(Element::Float32) => raw::<f32>(value)?,
            Some(Element::Float16) => raw::<f16>(value)?,
            Some(Element::Int32) => raw::<i32>(value)?,
            Some(Element::Int64) => raw::<i64>(value)?,
            _ => bytemuck::cast_slice(value.try_extract_tensor::<bool>()?.1),
        };
        let mut file = fs_err::File::create(self.0.path().join(sample.to_string()))?;
        file.write_all(bytemuck::cast_slice(&[&[shape.len()], &shape[..]].concat()))?;
        Ok(file.write_all(elements)?)
    }

    pub(super) fn get(&self, sample: usize, input: &InputSpec) -> Result<DynValue> {
        fn tensor<T>(shape: Vec<usize>, elements: &[u8]) -> Result<DynValue>
        where
            T: PrimitiveTensorElementType + Pod + Debug,
        {
            Ok(
                Tensor::from_array((shape, bytemuck::pod_collect_to_vec::<u8, T>(elements)))?
                    .into_dyn(),
            )
        }
        let bytes = fs_err::read(self.0.path().join(sample.to_string()))?;
        let mut words = bytes
            .as_chunks()
            .0
            .iter()
            .map(|word| usize::from_ne_bytes(*word));
        let rank = words.next().context("a temporary file is cut short")?;
        let shape: Vec<usize> = words.take(rank).collect();
        let elements = &bytes[(1 + shape.len()) * size_of::<usize>()..];
        match input.element {
            Some(Element::Float32) => tensor::<f32>(shape, elements),
            Some(Element::Float16) => tensor::<f16>(shape, elements),
            Some(Element::Int32) => tensor::<i32>(shape, elements),
            Some(Element::Int64) => tensor::<i64>(shape, elements),
            Some(Element::Bool) => Ok(Tensor::from_array((
                shape,
                Vec::from_iter(elements.iter().map(|flag| *flag != 0)),
            ))?
            .into_dyn()),
            _ => bail!("the value {input} cannot wait on disk"),
        }
    }
}
