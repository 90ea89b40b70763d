//! One model loaded into ONNX Runtime.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use ort::session::Session;
use ort::session::builder::GraphOptimizationLevel;
use ort::value::{DynValue, Outlet, TensorElementType};

use super::feed::to_tensor;
use super::library::Runtime;
use super::output::OutputTensor;
use super::spill::SpilledValue;
use crate::samples::{InputSpec, Sample};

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

impl Runtime {
    pub fn open_model(&self, path: &Path, purpose: Purpose) -> Result<LoadedModel> {
        let session = self.open_session(path, purpose).map_err(|error| {
            // The path is a temporary file's, which would mean nothing to the user.
            let preamble = format!("Load model from {} failed:", path.display());
            let cause = error.to_string().replace(&preamble, "");
            anyhow!(
                "ONNX Runtime {} does not load it: {}",
                self.version,
                cause.trim()
            )
        })?;
        Ok(LoadedModel {
            inputs: session.inputs().iter().map(describe_input).collect(),
            session,
        })
    }

    fn open_session(&self, path: &Path, purpose: Purpose) -> ort::Result<Session> {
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
    }
}

fn describe_input(input: &Outlet) -> InputSpec {
    let type_name = match input.dtype().tensor_type() {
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
        shape,
    }
}

impl LoadedModel {
    pub fn run(&mut self, sample: &Sample) -> Result<Vec<OutputTensor>> {
        self.resume(sample, 0, &[])
    }

    /// Runs a part of a model, whose last inputs are values that earlier parts left for the sample
    /// at `index`.
    pub fn resume(
        &mut self,
        sample: &Sample,
        index: usize,
        spilled: &[&SpilledValue],
    ) -> Result<Vec<OutputTensor>> {
        let mut feeds = Vec::new();
        let mut inputs = self.inputs.iter().zip(self.element_types());
        for (array, (input, element)) in sample.inputs.iter().zip(&mut inputs) {
            let tensor = to_tensor(array, element);
            feeds.push(tensor.with_context(|| format!("cannot feed the input {input}"))?);
        }
        for (value, (_, element)) in spilled.iter().zip(inputs) {
            feeds.push(value.get(index, element)?);
        }

        let feeds: Arc<[DynValue]> = feeds.into();
        let names = self.inputs.iter().map(|input| input.name.as_str());
        let named_feeds: Vec<(&str, &DynValue)> = names.zip(feeds.iter()).collect();
        let outputs = self
            .session
            .run(named_feeds)
            .map_err(|error| anyhow!("ONNX Runtime cannot run the model: {error}"))?;
        Ok(outputs
            .into_iter()
            .map(|(name, value)| OutputTensor::new(name, value, &feeds))
            .collect())
    }

    /// One for each input, and `None` for an input that is no tensor.
    fn element_types(&self) -> Vec<Option<TensorElementType>> {
        let inputs = self.session.inputs().iter();
        inputs.map(|input| input.dtype().tensor_type()).collect()
    }
}
