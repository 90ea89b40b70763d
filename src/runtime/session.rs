//! One model in ONNX Runtime. Only a worker gets here, since a bad model can crash the runtime.

use std::fmt::Debug;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use bytemuck::{NoUninit, Pod};
use half::{bf16, f16};
use ort::session::Session;
use ort::session::builder::GraphOptimizationLevel;
use ort::value::{DynValue, Outlet, PrimitiveTensorElementType, TensorElementType};

use super::library::Runtime;
use super::protocol::{Carried, Purpose, Reading, Summary};
use super::tensor::Tensor;
use crate::kernels::channels::ChannelSummary;
use crate::kernels::extremes::Extremes;
use crate::kernels::histogram;
use crate::onnx::DataType;
use crate::samples::InputSpec;

pub struct ModelSession {
    session: Session,
    /// Those of the last run.
    feeds: Vec<(String, DynValue)>,
}

impl ModelSession {
    pub fn open(runtime: &Runtime, path: &Path, purpose: Purpose) -> Result<Self> {
        let session = open_session(runtime, path, purpose).map_err(|error| {
            // The path is a temporary file's, which would mean nothing to the user.
            let preamble = format!("Load model from {} failed:", path.display());
            let cause = error.to_string().replace(&preamble, "");
            anyhow!(
                "ONNX Runtime {} does not load it: {}",
                runtime.version,
                cause.trim()
            )
        })?;
        Ok(Self {
            session,
            feeds: Vec::new(),
        })
    }

    pub fn inputs(&self) -> Vec<InputSpec> {
        self.session.inputs().iter().map(describe_input).collect()
    }

    /// An input that gets no feed keeps its last.
    pub fn set_feeds(&mut self, feeds: Vec<Tensor>) -> Result<()> {
        for feed in feeds {
            let value = to_value(&feed)?;
            self.set_feed(feed.name, value);
        }
        Ok(())
    }

    fn set_feed(&mut self, input: String, value: DynValue) {
        self.feeds.retain(|(name, _)| *name != input);
        self.feeds.push((input, value));
    }

    /// An output that is also an input points into the feed's memory, so it must go before the feeds do.
    pub fn run(&mut self) -> Result<Vec<(String, DynValue)>> {
        let feeds = self
            .feeds
            .iter()
            .map(|(name, value)| (name.as_str(), value));
        let outputs = self
            .session
            .run(Vec::from_iter(feeds))
            .map_err(|error| anyhow!("ONNX Runtime cannot run the model: {error}"))?;
        let outputs = outputs.into_iter();
        Ok(outputs
            .map(|(name, value)| (name.to_owned(), value))
            .collect())
    }

    pub fn run_and_read(
        &mut self,
        readings: &[Reading],
        carried: &[Carried],
    ) -> Result<Vec<Tensor>> {
        let outputs = self.run()?;
        let mut tensors = Vec::new();
        if readings.is_empty() {
            for (name, value) in outputs {
                tensors.push(to_tensor(&name, &value)?);
            }
            return Ok(tensors);
        }
        for reading in readings {
            let output = outputs.get(reading.output);
            let (name, value) = output.context("the model has too few outputs")?;
            tensors.push(summarize(name, value, reading.summary)?);
        }
        for (position, (_, value)) in outputs.into_iter().enumerate() {
            if let Some(carried) = carried.iter().find(|carried| carried.output == position) {
                self.set_feed(carried.input.clone(), value);
            }
        }
        Ok(tensors)
    }
}

fn open_session(runtime: &Runtime, path: &Path, purpose: Purpose) -> ort::Result<Session> {
    let builder = Session::builder(&runtime.environment)?.with_intra_op_spinning(false)?;
    let mut builder = match purpose {
        Purpose::Deploy(threads) => builder.with_intra_threads(threads)?,
        Purpose::Unoptimized(threads) => builder
            .with_intra_threads(threads)?
            .with_optimization_level(GraphOptimizationLevel::Disable)?,
        Purpose::ObservePacked => builder
            .with_intra_threads(1)?
            .with_optimization_level(GraphOptimizationLevel::Disable)?,
        // Packing would copy the weights, which are otherwise only mapped.
        Purpose::Observe => builder
            .with_intra_threads(1)?
            .with_optimization_level(GraphOptimizationLevel::Disable)?
            .with_prepacking(false)?
            .with_memory_pattern(false)?,
    };
    builder.commit_from_file(path)
}

fn describe_input(input: &Outlet) -> InputSpec {
    let element = input.dtype().tensor_type();
    let type_name = match element {
        Some(element) => format!("{element:?}").to_lowercase(),
        None => "non-tensor".to_owned(),
    };
    let shape = match input.dtype().tensor_shape() {
        Some(shape) => shape.to_vec(),
        None => Vec::new(),
    };
    InputSpec {
        name: input.name().to_owned(),
        type_name,
        element: data_type(element).into(),
        shape,
    }
}

fn data_type(element: Option<TensorElementType>) -> DataType {
    use TensorElementType::*;
    match element {
        Some(Float32) => DataType::Float,
        Some(Float64) => DataType::Double,
        Some(Float16) => DataType::Float16,
        Some(Bfloat16) => DataType::Bfloat16,
        Some(Bool) => DataType::Bool,
        Some(String) => DataType::String,
        Some(Int8) => DataType::Int8,
        Some(Int16) => DataType::Int16,
        Some(Int32) => DataType::Int32,
        Some(Int64) => DataType::Int64,
        Some(Uint8) => DataType::Uint8,
        Some(Uint16) => DataType::Uint16,
        Some(Uint32) => DataType::Uint32,
        Some(Uint64) => DataType::Uint64,
        _ => DataType::Undefined,
    }
}

fn to_value(tensor: &Tensor) -> Result<DynValue> {
    fn value_of<T>(tensor: &Tensor, elements: Vec<T>) -> Result<DynValue>
    where
        T: PrimitiveTensorElementType + Debug + Clone + 'static,
    {
        Ok(ort::value::Tensor::from_array((tensor.shape.clone(), elements))?.into_dyn())
    }
    fn copy<T: PrimitiveTensorElementType + Debug + Pod>(tensor: &Tensor) -> Result<DynValue> {
        value_of(tensor, tensor.elements::<T>().to_vec())
    }

    use DataType::*;
    match tensor.element {
        Float => copy::<f32>(tensor),
        Double => copy::<f64>(tensor),
        Float16 => copy::<f16>(tensor),
        Bfloat16 => copy::<bf16>(tensor),
        Int8 => copy::<i8>(tensor),
        Int16 => copy::<i16>(tensor),
        Int32 => copy::<i32>(tensor),
        Int64 => copy::<i64>(tensor),
        Uint8 => copy::<u8>(tensor),
        Uint16 => copy::<u16>(tensor),
        Uint32 => copy::<u32>(tensor),
        Uint64 => copy::<u64>(tensor),
        Bool => {
            let flags = tensor.elements::<u8>().iter().map(|byte| *byte != 0);
            value_of(tensor, flags.collect())
        }
        String => {
            let array = (tensor.shape.clone(), tensor.strings.as_slice());
            Ok(ort::value::Tensor::from_string_array(array)?.into_dyn())
        }
        _ => bail!("only tensors of numbers or strings can be fed"),
    }
}

fn to_tensor(name: &str, value: &DynValue) -> Result<Tensor> {
    fn copy<T>(name: &str, element: DataType, value: &DynValue) -> Result<Tensor>
    where
        T: PrimitiveTensorElementType + NoUninit,
    {
        let (shape, elements) = value.try_extract_tensor::<T>()?;
        let shape = shape.iter().map(|size| *size as usize).collect();
        Ok(Tensor::new(name, element, shape, elements))
    }

    use DataType::*;
    let element = data_type(value.dtype().tensor_type());
    let copy = match element {
        Float => copy::<f32>,
        Double => copy::<f64>,
        Float16 => copy::<f16>,
        Bfloat16 => copy::<bf16>,
        Bool => copy::<bool>,
        Int8 => copy::<i8>,
        Int16 => copy::<i16>,
        Int32 => copy::<i32>,
        Int64 => copy::<i64>,
        Uint8 => copy::<u8>,
        Uint16 => copy::<u16>,
        Uint32 => copy::<u32>,
        Uint64 => copy::<u64>,
        _ => return Ok(Tensor::opaque(name)),
    };
    copy(name, element, value)
}

fn summarize(name: &str, value: &DynValue, summary: Summary) -> Result<Tensor> {
    let floats = || anyhow::Ok(value.try_extract_tensor::<f32>()?.1);
    match summary {
        Summary::Whole => to_tensor(name, value),
        Summary::Position(position) => Ok(to_tensor(name, value)?.at_position(position)),
        Summary::Extremes => {
            let mut extremes = Extremes::default();
            extremes.add(floats()?);
            let ends = extremes.as_values();
            Ok(Tensor::new(name, DataType::Float, vec![ends.len()], &ends))
        }
        Summary::Histogram { reach } => {
            let mut counts = vec![0; histogram::BINS];
            histogram::add(&mut counts, reach, floats()?);
            let shape = vec![counts.len()];
            Ok(Tensor::new(name, DataType::Uint64, shape, &counts))
        }
        Summary::Channels { are_first } => {
            let (shape, values) = value.try_extract_tensor::<f32>()?;
            let axis = if are_first {
                1
            } else {
                shape.len().saturating_sub(1)
            };
            let mut numbers = Vec::new();
            if !values.is_empty() && axis < shape.len() {
                let run: i64 = shape[axis + 1..].iter().product();
                let channels = ChannelSummary::of(values, shape[axis] as usize, run as usize);
                numbers.extend(channels.into_iter().flat_map(ChannelSummary::to_numbers));
            }
            Ok(Tensor::new(
                name,
                DataType::Double,
                vec![numbers.len()],
                &numbers,
            ))
        }
    }
}
