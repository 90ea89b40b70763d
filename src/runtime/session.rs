//! One model loaded into ONNX Runtime.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use half::{bf16, f16};
use ort::session::Session;
use ort::session::builder::GraphOptimizationLevel;
use ort::value::{DynValue, PrimitiveTensorElementType, Tensor, TensorElementType, ValueType};

use super::npy::{Array, Number};
use super::{Runtime, Sample, SpilledValue};

#[derive(Clone, Copy)]
pub enum Purpose {
    /// As users run it, on this many threads.
    Deploy(usize),
    /// Node by node on one thread, so that inner values exist and do not depend on the thread count.
    Observe,
}

pub struct LoadedModel {
    session: Session,
    pub inputs: Vec<InputSpec>,
}

#[derive(Clone)]
pub struct InputSpec {
    pub name: String,
    pub(super) element: Option<TensorElementType>,
    /// Negative where any size will do. Empty for a scalar, and for an input of unstated rank.
    pub(super) shape: Vec<i64>,
}

pub struct OutputTensor {
    pub name: String,
    pub(super) value: DynValue,
    /// An output that is also an input points into the feed's memory.
    _feeds: Arc<[(String, DynValue)]>,
}

impl Runtime {
    pub fn open_model(&self, path: &Path, purpose: Purpose) -> Result<LoadedModel> {
        let open = || -> ort::Result<Session> {
            let builder = Session::builder(&self.environment)?.with_intra_op_spinning(false)?;
            let mut builder = match purpose {
                Purpose::Deploy(threads) => builder.with_intra_threads(threads)?,
                // Packing would copy the weights, which are otherwise only mapped.
                Purpose::Observe => builder
                    .with_intra_threads(1)?
                    .with_optimization_level(GraphOptimizationLevel::Disable)?
                    .with_prepacking(false)?
                    .with_memory_pattern(false)?,
            };
            builder.commit_from_file(path)
        };
        let session = open().map_err(|error| {
            let cause = error
                .to_string()
                .replace(&format!("Load model from {} failed:", path.display()), "");
            anyhow!(
                "ONNX Runtime {} does not load it: {}",
                self.version,
                cause.trim()
            )
        })?;
        let spec = |input: &ort::value::Outlet| {
            let ty: &ValueType = input.dtype();
            InputSpec {
                name: input.name().to_owned(),
                element: ty.tensor_type(),
                shape: ty.tensor_shape().map_or(Vec::new(), |shape| shape.to_vec()),
            }
        };
        Ok(LoadedModel {
            inputs: session.inputs().iter().map(spec).collect(),
            session,
        })
    }
}

impl LoadedModel {
    pub fn run(&mut self, sample: &Sample) -> Result<Vec<OutputTensor>> {
        self.resume(sample, 0, &[])
    }

    /// Runs a part of a model, whose last inputs are values that earlier parts left for the sample at `index`.
    pub fn resume(
        &mut self,
        sample: &Sample,
        index: usize,
        relays: &[&SpilledValue],
    ) -> Result<Vec<OutputTensor>> {
        let feed = |(input, array): (&InputSpec, &Array)| {
            Ok((
                input.name.clone(),
                input
                    .tensor(array)
                    .with_context(|| format!("cannot feed the input {input}"))?,
            ))
        };
        let relayed = self.inputs[sample.inputs.len()..].iter().zip(relays);
        let relayed =
            relayed.map(|(input, relay)| Ok((input.name.clone(), relay.get(index, input)?)));
        let feeds = self
            .inputs
            .iter()
            .zip(&sample.inputs)
            .map(feed)
            .chain(relayed)
            .collect::<Result<Arc<[_]>>>()?;
        let views: Vec<(&str, &DynValue)> = feeds
            .iter()
            .map(|(name, value)| (name.as_str(), value))
            .collect();
        let outputs = self
            .session
            .run(views)
            .map_err(|error| anyhow!("ONNX Runtime cannot run the model: {error}"))?;
        Ok(outputs
            .into_iter()
            .map(|(name, value)| OutputTensor {
                name: name.to_owned(),
                value,
                _feeds: feeds.clone(),
            })
            .collect())
    }
}

impl InputSpec {
    pub fn is_scalar(&self) -> bool {
        self.shape.is_empty()
    }

    pub fn accepts(&self, shape: &[usize]) -> bool {
        let fits = |(wanted, size): (&i64, &usize)| *wanted < 0 || *wanted as usize == *size;
        self.shape.is_empty()
            || self.shape.len() == shape.len() && self.shape.iter().zip(shape).all(fits)
    }

    fn tensor(&self, array: &Array) -> Result<DynValue> {
        use TensorElementType::*;
        let real = |number: Number| Some(number.real()).filter(|real| !real.is_nan());
        match self.element {
            Some(Float32) => cast(array, |number| Some(real(number)? as f32)),
            Some(Float64) => cast(array, real),
            Some(Float16) => cast(array, |number| real(number).map(f16::from_f64)),
            Some(Bfloat16) => cast(array, |number| real(number).map(bf16::from_f64)),
            Some(Bool) => cast(array, |number| Some(real(number)? != 0.0)),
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
}

fn cast<T>(array: &Array, convert: impl Fn(Number) -> Option<T>) -> Result<DynValue>
where
    T: PrimitiveTensorElementType + fmt::Debug + Clone + 'static,
{
    let mut values = Vec::with_capacity(array.bytes.len() / array.element.size);
    for number in array.numbers() {
        values.push(convert(number).with_context(|| format!("a sample holds {}", number.real()))?);
    }
    Ok(Tensor::from_array((array.shape.clone(), values))?.into_dyn())
}

impl fmt::Display for InputSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes: Vec<String> = self
            .shape
            .iter()
            .map(|size| {
                if *size < 0 {
                    "any".to_owned()
                } else {
                    size.to_string()
                }
            })
            .collect();
        let element = self.element.map_or("non-tensor".to_owned(), |element| {
            format!("{element:?}").to_lowercase()
        });
        write!(f, "{}: {element}[{}]", self.name, sizes.join(", "))
    }
}

impl OutputTensor {
    pub fn shape(&self) -> Vec<usize> {
        self.value
            .dtype()
            .tensor_shape()
            .map_or(Vec::new(), |shape| {
                shape.iter().map(|size| *size as usize).collect()
            })
    }

    /// Empty unless this is a float32 tensor.
    pub fn floats(&self) -> &[f32] {
        self.value
            .try_extract_tensor()
            .map_or(&[], |(_, values)| values)
    }

    pub fn is_real(&self) -> bool {
        use TensorElementType::*;
        matches!(
            self.value.dtype().tensor_type(),
            Some(Float16 | Bfloat16 | Float32 | Float64)
        )
    }

    /// `None` for what is not a tensor of numbers.
    pub fn numbers(&self) -> Option<Vec<f64>> {
        use TensorElementType::*;
        match self.value.dtype().tensor_type()? {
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

    fn widen<T: PrimitiveTensorElementType + Copy>(
        &self,
        convert: impl Fn(T) -> f64,
    ) -> Option<Vec<f64>> {
        Some(
            self.value
                .try_extract_tensor::<T>()
                .ok()?
                .1
                .iter()
                .copied()
                .map(convert)
                .collect(),
        )
    }
}
