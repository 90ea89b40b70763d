//! Applies an op to a model that a test has built, with its large tensors in memory storage.

use anyhow::Result;
use prost::Message;
use rayon::ThreadPoolBuilder;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::onnx::builder::{GraphBuilder, op_types};
use crate::onnx::{DataType, Graph, ModelProto, Node, TensorProto, map_tensors};
use crate::ops::coverage::Coverage;
use crate::ops::op::{Context, Converted, Op, from_options};
use crate::tensors::{Evaluator, MemoryStorage};

/// The result of one op.
pub struct Trial {
    pub graph: Graph,
    pub coverage: Coverage,
    /// The bytes that the op added to the storage.
    pub bytes_stored: usize,
    model: ModelProto,
}

/// An op with these options, as a recipe would give them.
pub fn configured<T: Op + DeserializeOwned>(options: Value) -> T {
    from_options(options).unwrap()
}

impl Trial {
    pub fn of<T: Op + DeserializeOwned>(builder: &GraphBuilder, options: Value) -> Self {
        let op: T = configured(options);
        Self::run(builder, |model, context| op.apply(model, context)).unwrap()
    }

    /// The whole message with which an op fails.
    pub fn error_of<T: Op + DeserializeOwned>(builder: &GraphBuilder, options: Value) -> String {
        let op: T = configured(options);
        let result = Self::run(builder, |model, context| op.apply(model, context));
        format!("{:#}", result.err().expect("the op fails"))
    }

    pub fn run(
        builder: &GraphBuilder,
        apply: impl FnOnce(&[u8], &Context) -> Result<Converted>,
    ) -> Result<Self> {
        let storage = MemoryStorage::default();
        let pool = ThreadPoolBuilder::new().num_threads(2).build()?;
        let tensors = Evaluator::new(&storage, &pool);
        let model = map_tensors(&builder.encode(), |tensor| {
            let bytes = tensor.raw_data.take().unwrap_or_default();
            let stored = tensors.store(tensor.element(), &tensor.shape(), &bytes)?;
            tensor.raw_data = stored.raw_data;
            tensor.pieces = stored.pieces;
            Ok(())
        })?;
        let source_bytes = storage.bytes_stored();
        let converted = apply(&model, &Context::plain(tensors))?;
        Ok(Self {
            graph: Graph::decode(&converted.model)?,
            coverage: converted.coverage.expect("the op converts weights"),
            bytes_stored: storage.bytes_stored() - source_bytes,
            model: ModelProto::decode(&converted.model[..])?,
        })
    }

    /// The operators of the main graph in order, with spaces between them.
    pub fn ops(&self) -> String {
        op_types(&self.model).join(" ")
    }

    pub fn count(&self, op: &str) -> usize {
        let ops = op_types(&self.model);
        ops.into_iter().filter(|other| *other == op).count()
    }

    pub fn has_value(&self, name: &str) -> bool {
        let mut values = self.graph.value_ids();
        values.any(|value| self.graph[value].name == name)
    }

    pub fn element(&self, name: &str) -> DataType {
        let value = self.graph.value_named(name);
        self.graph[value].ty.element().expect("it is a tensor")
    }

    pub fn tensor(&self, name: &str) -> &TensorProto {
        let value = self.graph.value_named(name);
        self.graph.constant(value).expect("it is a constant")
    }

    pub fn producer(&self, name: &str) -> &Node {
        &self.graph[self.graph.node_producing(name)]
    }

    /// The names of what the producer of a value reads.
    pub fn inputs_for(&self, name: &str) -> Vec<&str> {
        let inputs = self.producer(name).inputs.iter().flatten();
        inputs.map(|input| &self.graph[*input].name[..]).collect()
    }

    /// Why a large weight stayed in float, if it did.
    pub fn reason(&self, weight: &str) -> Option<&str> {
        let kept = self.coverage.kept.iter().find(|kept| kept.name == weight)?;
        Some(&kept.reason)
    }
}

/// `x`, a MatMul `first` with `w1`, a Relu, a MatMul `second` with `w2`, and `y`. Both weights
/// are too large to stay in the graph, even as 8-bit codes.
pub fn two_layers() -> GraphBuilder {
    let mut builder = GraphBuilder::new();
    builder.input("x", DataType::Float, "batch, 128");
    builder.weight("w1", &[128, 96]).weight("w2", &[96, 128]);
    builder.node("MatMul", &["x", "w1"], &["a"]).named("first");
    builder.node("Relu", &["a"], &["b"]);
    builder.node("MatMul", &["b", "w2"], &["y"]).named("second");
    builder.output("y", DataType::Float, "batch, 128");
    builder
}

/// A MatMul whose weight `w` holds one value that is not finite.
pub fn broken_layer(broken: f32) -> GraphBuilder {
    let mut values = vec![0.5; 64 * 64];
    values[70] = broken;
    let mut builder = GraphBuilder::new();
    builder.input("x", DataType::Float, "batch, 64");
    builder.floats("w", &[64, 64], &values);
    builder.node("MatMul", &["x", "w"], &["y"]);
    builder.output("y", DataType::Float, "batch, 64");
    builder
}
