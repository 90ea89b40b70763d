//! Builds small models for tests.
//!
//! ```text
//! let mut builder = GraphBuilder::new();
//! builder.input("x", DataType::Float, "batch, 4");
//! builder.weight("w", &[8, 4]);
//! builder.node("Gemm", &["x", "w"], &["y"]).named("layer").int("transB", 1);
//! builder.output("y", DataType::Float, "batch, 8");
//! let graph = builder.graph();
//! ```
//!
//! A shape is written as its sizes with commas between them: numbers, names, or `?` for an unknown size.
//! The empty text is a scalar, and `*` leaves even the rank open.

#![allow(dead_code, reason = "each test uses only a part of the builder")]

use std::path::Path;

use prost::Message;

use super::graph::Graph;
use super::ids::{NodeId, ValueId};
use super::proto::attribute_proto::AttributeType;
use super::proto::tensor_shape_proto::{Dimension, dimension};
use super::proto::{
    AttributeProto, DataType, FunctionProto, GraphProto, ModelProto, NodeProto, OperatorSetIdProto,
    StringStringEntryProto, TensorProto, TensorShapeProto, TypeProto, ValueInfoProto, type_proto,
};

/// The domain of the functions that `GraphBuilder::function` defines.
pub const LOCAL_DOMAIN: &str = "local";

/// A model, a subgraph or a function body in the making. It checks nothing, so it can build bad models too.
#[derive(Clone)]
pub struct GraphBuilder {
    model: ModelProto,
    graph: GraphProto,
}

impl GraphBuilder {
    /// An empty graph at opset 17 and IR version 8.
    pub fn new() -> Self {
        let mut builder = Self {
            model: ModelProto::default(),
            graph: GraphProto {
                name: Some("graph".to_owned()),
                ..GraphProto::default()
            },
        };
        builder.ir_version(8).opset(17);
        builder
    }

    pub fn ir_version(&mut self, version: i64) -> &mut Self {
        self.model.ir_version = Some(version);
        self
    }

    /// Sets the version of the standard operators.
    pub fn opset(&mut self, version: i64) -> &mut Self {
        self.import("", version)
    }

    /// Sets the version of a domain's operators.
    pub fn import(&mut self, domain: &str, version: i64) -> &mut Self {
        let imports = &mut self.model.opset_import;
        imports.retain(|import| import.domain() != domain);
        imports.push(OperatorSetIdProto {
            domain: Some(domain.to_owned()),
            version: Some(version),
        });
        self
    }

    pub fn metadata(&mut self, key: &str, value: &str) -> &mut Self {
        self.model.metadata_props.push(StringStringEntryProto {
            key: Some(key.to_owned()),
            value: Some(value.to_owned()),
        });
        self
    }

    pub fn input(&mut self, name: &str, element: DataType, shape: &str) -> &mut Self {
        self.graph.input.push(declaration(name, element, shape));
        self
    }

    pub fn output(&mut self, name: &str, element: DataType, shape: &str) -> &mut Self {
        self.graph.output.push(declaration(name, element, shape));
        self
    }

    pub fn value_info(&mut self, name: &str, element: DataType, shape: &str) -> &mut Self {
        let declared = declaration(name, element, shape);
        self.graph.value_info.push(declared);
        self
    }

    pub fn initializer(&mut self, name: &str, mut tensor: TensorProto) -> &mut Self {
        tensor.name = Some(name.to_owned());
        self.graph.initializer.push(tensor);
        self
    }

    /// A float32 initializer that holds `seeded_values(name, ..)`.
    pub fn weight(&mut self, name: &str, dims: &[usize]) -> &mut Self {
        self.floats(name, dims, &seeded_values(name, dims.iter().product()))
    }

    /// A float32 initializer.
    pub fn floats(&mut self, name: &str, dims: &[usize], values: &[f32]) -> &mut Self {
        let bytes = DataType::Float.encode(values);
        self.initializer(name, TensorProto::inline(DataType::Float, dims, bytes))
    }

    /// An int64 initializer with one axis.
    pub fn ints(&mut self, name: &str, values: &[i64]) -> &mut Self {
        self.initializer(name, TensorProto::from_ints(values))
    }

    /// An int64 scalar initializer.
    pub fn int(&mut self, name: &str, value: i64) -> &mut Self {
        self.initializer(name, TensorProto::from_int(value))
    }

    /// Adds an unnamed standard node. An empty name leaves an optional input or output out.
    pub fn node(&mut self, op: &str, inputs: &[&str], outputs: &[&str]) -> NodeBuilder<'_> {
        let index = self.graph.node.len();
        self.graph.node.push(NodeProto {
            op_type: Some(op.to_owned()),
            input: inputs.iter().map(ToString::to_string).collect(),
            output: outputs.iter().map(ToString::to_string).collect(),
            ..NodeProto::default()
        });
        NodeBuilder(&mut self.graph.node[index])
    }

    /// Defines a function in `LOCAL_DOMAIN` from the inputs, nodes and outputs of `body`.
    pub fn function(&mut self, name: &str, body: &Self) -> &mut Self {
        let names =
            |ports: &[ValueInfoProto]| ports.iter().map(|port| port.name().into()).collect();
        self.model.functions.push(FunctionProto {
            name: Some(name.to_owned()),
            domain: Some(LOCAL_DOMAIN.to_owned()),
            input: names(&body.graph.input),
            output: names(&body.graph.output),
            node: body.graph.node.clone(),
            opset_import: body.model.opset_import.clone(),
            ..FunctionProto::default()
        });
        self.import(LOCAL_DOMAIN, 1)
    }

    /// The model, with all tensors inline. For large ones as pieces, `write` it and read the file.
    pub fn model(&self) -> ModelProto {
        ModelProto {
            graph: Some(self.graph.clone()),
            ..self.model.clone()
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        self.model().encode_to_vec()
    }

    pub fn graph(&self) -> Graph {
        Graph::decode(&self.encode()).expect("the test's model is valid")
    }

    pub fn write(&self, path: &Path) {
        fs_err::write(path, self.encode()).expect("the test's folder is writable");
    }
}

/// Adds to the node that `GraphBuilder::node` has just made.
pub struct NodeBuilder<'a>(&'a mut NodeProto);

impl NodeBuilder<'_> {
    pub fn named(self, name: &str) -> Self {
        self.0.name = Some(name.to_owned());
        self
    }

    /// The model must `import` the domain too.
    pub fn domain(self, domain: &str) -> Self {
        self.0.domain = Some(domain.to_owned());
        self
    }

    pub fn int(mut self, name: &str, value: i64) -> Self {
        self.add(name, AttributeType::Int).i = Some(value);
        self
    }

    pub fn ints(mut self, name: &str, values: &[i64]) -> Self {
        self.add(name, AttributeType::Ints).ints = values.to_vec();
        self
    }

    pub fn float(mut self, name: &str, value: f32) -> Self {
        self.add(name, AttributeType::Float).f = Some(value);
        self
    }

    pub fn floats(mut self, name: &str, values: &[f32]) -> Self {
        self.add(name, AttributeType::Floats).floats = values.to_vec();
        self
    }

    pub fn text(mut self, name: &str, value: &str) -> Self {
        self.add(name, AttributeType::String).s = Some(value.into());
        self
    }

    pub fn tensor(mut self, name: &str, value: TensorProto) -> Self {
        self.add(name, AttributeType::Tensor).t = Some(Box::new(value));
        self
    }

    pub fn subgraph(mut self, name: &str, body: &GraphBuilder) -> Self {
        self.add(name, AttributeType::Graph).g = Some(Box::new(body.graph.clone()));
        self
    }

    /// In a function's body, an attribute that takes the value of the caller's attribute `given`.
    pub fn reference(mut self, name: &str, given: &str) -> Self {
        self.add(name, AttributeType::Undefined).ref_attr_name = Some(given.to_owned());
        self
    }

    fn add(&mut self, name: &str, kind: AttributeType) -> &mut AttributeProto {
        let index = self.0.attribute.len();
        self.0.attribute.push(AttributeProto {
            name: Some(name.to_owned()),
            r#type: Some(kind.into()),
            ..AttributeProto::default()
        });
        &mut self.0.attribute[index]
    }
}

/// Look-ups for the assertions of tests.
impl Graph {
    pub fn value_named(&self, name: &str) -> ValueId {
        let found = self.value_ids().find(|value| self[*value].name == name);
        found.unwrap_or_else(|| panic!("no value is called `{name}`"))
    }

    /// The node that now produces the value called `name`.
    pub fn node_producing(&self, name: &str) -> NodeId {
        let producer = self[self.value_named(name)].producer;
        producer.unwrap_or_else(|| panic!("no node produces `{name}`"))
    }
}

/// The operators of a model's main graph, in order.
pub fn op_types(model: &ModelProto) -> Vec<&str> {
    let nodes = model.graph.iter().flat_map(|graph| &graph.node);
    nodes.map(NodeProto::op_type).collect()
}

/// Values spread evenly from -1 to 1, always the same for one `seed`.
pub fn seeded_values(seed: &str, count: usize) -> Vec<f32> {
    let mut bytes = vec![0; count * 4];
    let mut stream = blake3::Hasher::new().update(seed.as_bytes()).finalize_xof();
    stream.fill(&mut bytes);
    let words = bytes.as_chunks().0.iter();
    words
        .map(|word| i32::from_le_bytes(*word) as f32 / i32::MAX as f32)
        .collect()
}

fn declaration(name: &str, element: DataType, shape: &str) -> ValueInfoProto {
    let tensor = type_proto::Tensor {
        elem_type: Some(element.into()),
        shape: parse_shape(shape),
    };
    ValueInfoProto {
        name: Some(name.to_owned()),
        r#type: Some(TypeProto {
            value: Some(type_proto::Value::TensorType(tensor)),
            denotation: None,
        }),
        ..ValueInfoProto::default()
    }
}

fn parse_shape(text: &str) -> Option<TensorShapeProto> {
    if text == "*" {
        return None;
    }
    let mut shape = TensorShapeProto::default();
    for size in text.split_terminator(',').map(str::trim) {
        let value = match size.parse() {
            Ok(number) => Some(dimension::Value::DimValue(number)),
            Err(_) if size == "?" => None,
            Err(_) => Some(dimension::Value::DimParam(size.to_owned())),
        };
        shape.dim.push(Dimension {
            value,
            denotation: None,
        });
    }
    Some(shape)
}
