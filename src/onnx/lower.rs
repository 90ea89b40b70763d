//! From protobuf to the editable graph: resolves each name in its scope, and inlines model-local functions.

use std::collections::HashMap;
use std::mem::take;

use anyhow::{Context, Result, ensure};
use prost::Message;

use super::encoded::{EncodedGraph, EncodedModel, contents, text, texts};
use super::functions::{FunctionCall, LocalFunctions};
use super::graph::{Graph, Scope, Value};
use super::ids::{NodeId, ScopeId, ValueId};
use super::node::{Node, canonical_domain, subgraphs_mut};
use super::order::reject_cycles;
use super::proto::{DataType, NodeProto, TensorProto, ValueInfoProto};
use super::schema::number;
use super::type_inference::infer_types;
use super::types::Type;

const MAX_NESTING: usize = 100;

impl Graph {
    /// Reads an encoded canonical model: resolves names, inlines its functions and works out types.
    pub fn decode(encoded: &[u8]) -> Result<Self> {
        let mut graph = lower(encoded)?;
        mark_unread(&mut graph);
        reject_cycles(&graph)?;
        infer_types(&mut graph);
        Ok(graph)
    }
}

fn lower(encoded: &[u8]) -> Result<Graph> {
    let mut model = EncodedModel::split(encoded)?;
    let main = model.graph.context("the model has no graph")?;
    let mut lowering = Lowering {
        graph: Graph::default(),
        functions: LocalFunctions::new(take(&mut model.rest.functions)),
        frames: Vec::new(),
    };
    lowering.graph.model = model.rest;
    reserve_names(&mut lowering.graph, &main);
    lowering.scope(&main, None)?;
    Ok(lowering.graph)
}

/// Reserves the names of all scopes first, so that an inlined function takes none that comes later in the file.
fn reserve_names(graph: &mut Graph, main: &[u8]) {
    let mut scopes = vec![main];
    while let Some(scope) = scopes.pop() {
        for input in contents(scope, number::GRAPH_INPUT) {
            graph
                .value_names
                .reserve(text(input, number::VALUE_INFO_NAME));
        }
        let sparse = contents(scope, number::GRAPH_SPARSE_INITIALIZER)
            .flat_map(|sparse| contents(sparse, number::SPARSE_TENSOR_VALUES));
        for tensor in contents(scope, number::GRAPH_INITIALIZER).chain(sparse) {
            graph.value_names.reserve(text(tensor, number::TENSOR_NAME));
        }
        for node in contents(scope, number::GRAPH_NODE) {
            graph.node_names.reserve(text(node, number::NODE_NAME));
            for output in texts(node, number::NODE_OUTPUT) {
                graph.value_names.reserve(output);
            }
            for attribute in contents(node, number::NODE_ATTRIBUTE) {
                scopes.extend(contents(attribute, number::ATTRIBUTE_GRAPH));
                scopes.extend(contents(attribute, number::ATTRIBUTE_GRAPHS));
            }
        }
    }
}

/// Notes what the file has no use for itself, so that writing can tell it from what an edit left behind.
fn mark_unread(graph: &mut Graph) {
    let mut is_read = vec![false; graph.values.len()];
    for (_, value) in graph.reads() {
        is_read[value.0] = true;
    }
    for value in graph.value_ids() {
        if graph.is_overridable(value) && !is_read[value.0] {
            graph.idle_inputs.push(value);
        }
    }
    for id in graph.node_ids() {
        let node = &graph[id];
        let has_reader = node.outputs.iter().flatten().any(|value| is_read[value.0]);
        if !has_reader && node.standard_op() != "Constant" {
            graph.unread.insert(id);
        }
    }
}

/// The names of one graph or function body. `None` is an optional function input that the caller left out.
type Frame = HashMap<String, Option<ValueId>>;

/// Where new nodes and values go.
#[derive(Clone, Copy)]
struct Destination<'a> {
    scope: ScopeId,
    /// The call whose body is being inlined.
    call: Option<&'a FunctionCall>,
}

struct Lowering {
    graph: Graph,
    functions: LocalFunctions,
    /// The innermost is last.
    frames: Vec<Frame>,
}

impl Lowering {
    fn scope(&mut self, encoded: &[u8], call: Option<&FunctionCall>) -> Result<ScopeId> {
        let mut parts = EncodedGraph::split(encoded)?;
        let scope = ScopeId(self.graph.scopes.len());
        let destination = Destination { scope, call };
        self.graph.scopes.push(Scope::default());
        self.enter(Frame::new())?;

        for input in take(&mut parts.rest.input) {
            let value = self.define(input.name(), destination)?;
            self.graph[scope].inputs.push(value);
            self.graph[value].ty = Type::declared(input.r#type.as_ref());
            self.graph[value].is_input = true;
            self.graph.declare(value, &input);
        }
        for tensor in parts.initializers {
            let tensor = TensorProto::decode(tensor)?;
            let value = self.define_initializer(&tensor, destination)?;
            self.graph.make_initializer(value, value, tensor);
        }
        for sparse in &mut parts.rest.sparse_initializer {
            if let Some(tensor) = &mut sparse.values {
                let value = self.define_initializer(tensor, destination)?;
                tensor.name = Some(self.graph[value].name.clone());
            }
        }
        self.nodes(&parts.nodes, destination)?;
        for declared in parts.value_infos {
            let declared = ValueInfoProto::decode(declared)?;
            if let Some(value) = self.local(declared.name())
                && !self.graph.is_declared(value)
            {
                self.graph.declare(value, &declared);
            }
        }
        for output in take(&mut parts.rest.output) {
            let value = self.resolve(output.name()).ok().flatten();
            let value = value.with_context(|| {
                format!("nothing produces the graph output `{}`", output.name())
            })?;
            self.graph[scope].outputs.push(value);
            self.graph[scope].declared_outputs.push(output);
        }

        self.frames.pop();
        self.graph[scope].proto = parts.rest;
        Ok(scope)
    }

    /// Defines all outputs first, because some converters write nodes out of order.
    fn nodes(&mut self, nodes: &[&[u8]], destination: Destination) -> Result<()> {
        // A function's results are bound to its caller's outputs already.
        let bound = match self.frames.last() {
            Some(frame) if destination.call.is_some() => frame.clone(),
            _ => Frame::new(),
        };
        for node in nodes {
            for name in texts(node, number::NODE_OUTPUT) {
                if !name.is_empty() && !bound.contains_key(name) {
                    self.define(name, destination)?;
                }
            }
        }
        for node in nodes {
            self.node(NodeProto::decode(*node)?, destination)?;
        }
        Ok(())
    }

    fn node(&mut self, mut proto: NodeProto, destination: Destination) -> Result<()> {
        let inputs = self
            .resolve_all(take(&mut proto.input))
            .with_context(|| format!("{} node `{}`", proto.op_type(), proto.name()))?;
        let outputs = self.resolve_all(take(&mut proto.output))?;
        if let Some(call) = destination.call {
            self.adapt_to_call(&mut proto, call);
        }
        if let Some(call) = self.functions.call_by(&proto)? {
            return self.inline(&call, &inputs, &outputs, destination.scope);
        }
        let mut bodies = Vec::new();
        for body in subgraphs_mut(&mut proto) {
            let encoded = take(body).encode_to_vec();
            bodies.push(self.scope(&encoded, destination.call)?);
        }
        let mut node = Node::unconnected(proto);
        node.inputs = inputs;
        node.outputs = outputs;
        node.bodies = bodies.into();
        self.push(node, destination.scope)
    }

    /// Gives a node of a function's body the caller's attributes, and a name of its own.
    fn adapt_to_call(&mut self, node: &mut NodeProto, call: &FunctionCall) {
        node.attribute = take(&mut node.attribute)
            .into_iter()
            .filter_map(|attribute| call.substitute(attribute))
            .collect();
        node.name = match node.name() {
            "" => None,
            name => Some(self.graph.node_names.fresh(&call.inlined_name(name))),
        };
    }

    fn push(&mut self, mut node: Node, scope: ScopeId) -> Result<()> {
        let id = NodeId(self.graph.nodes.len());
        for output in node.outputs.iter().flatten() {
            let value = &mut self.graph[*output];
            let is_new = value.producer.is_none() && !value.is_input && !value.is_constant();
            ensure!(
                is_new && value.scope == scope,
                "the value `{}` is defined twice",
                value.name
            );
            value.producer = Some(id);
        }
        if node.standard_op() == "Constant"
            && let Some(output) = node.output(0)
            && let Some(tensor) = take_constant(&mut node)
        {
            self.graph[output].ty = Type::Tensor(tensor.element());
            self.graph[output].set_constant(tensor);
        }
        node.scope = scope;
        self.graph[scope].nodes.push(id);
        self.graph.push_node(node);
        Ok(())
    }

    fn inline(
        &mut self,
        call: &FunctionCall,
        inputs: &[Option<ValueId>],
        outputs: &[Option<ValueId>],
        scope: ScopeId,
    ) -> Result<()> {
        let function = &call.function;
        for import in &function.opset_import {
            let domain = canonical_domain(import.domain());
            if self.graph.opset(domain).is_none() {
                self.graph.model.opset_import.push(import.clone());
            }
        }

        let mut frame = Frame::new();
        for (index, name) in function.input.iter().enumerate() {
            frame.insert(name.clone(), inputs.get(index).copied().flatten());
        }
        for (name, output) in function.output.iter().zip(outputs) {
            if output.is_none() {
                continue;
            }
            // A result that is also an input, or is returned twice, needs a node of its own.
            if let Some(known) = frame.get(name) {
                let mut copy = Node::new("Identity", [*known]);
                copy.outputs = vec![*output];
                self.push(copy, scope)?;
            } else {
                frame.insert(name.clone(), *output);
            }
        }

        let body: Vec<Vec<u8>> = function.node.iter().map(Message::encode_to_vec).collect();
        let body: Vec<&[u8]> = body.iter().map(Vec::as_slice).collect();
        self.enter(frame)?;
        self.nodes(
            &body,
            Destination {
                scope,
                call: Some(call),
            },
        )?;
        self.frames.pop();

        for output in outputs.iter().flatten() {
            ensure!(
                self.graph[*output].producer.is_some(),
                "the function `{}` does not produce `{}`",
                function.name(),
                self.graph[*output].name
            );
        }
        Ok(())
    }

    fn enter(&mut self, frame: Frame) -> Result<()> {
        ensure!(
            self.frames.len() < MAX_NESTING,
            "its functions call each other in a cycle, or over {MAX_NESTING} deep"
        );
        self.frames.push(frame);
        Ok(())
    }

    fn define(&mut self, name: &str, destination: Destination) -> Result<ValueId> {
        let id = ValueId(self.graph.values.len());
        let frame = self.frames.last_mut().context("no scope is open")?;
        let earlier = frame.insert(name.to_owned(), Some(id));
        ensure!(earlier.is_none(), "the value `{name}` is defined twice");
        let name = match destination.call {
            Some(call) => self.graph.value_names.fresh(&call.inlined_name(name)),
            None => name.to_owned(),
        };
        self.graph.values.push(Value::new(name, destination.scope));
        Ok(id)
    }

    /// An initializer may share its name with an input, whose default it then is.
    fn define_initializer(
        &mut self,
        tensor: &TensorProto,
        destination: Destination,
    ) -> Result<ValueId> {
        let value = match self.local(tensor.name()) {
            Some(input) if self.graph[input].is_input && !self.graph[input].is_constant() => input,
            _ => self.define(tensor.name(), destination)?,
        };
        self.graph[value].ty = Type::Tensor(tensor.element());
        Ok(value)
    }

    /// The value of that name in the innermost frame.
    fn local(&self, name: &str) -> Option<ValueId> {
        *self.frames.last()?.get(name)?
    }

    fn resolve(&self, name: &str) -> Result<Option<ValueId>> {
        if name.is_empty() {
            return Ok(None);
        }
        let found = self.frames.iter().rev().find_map(|frame| frame.get(name));
        found
            .copied()
            .with_context(|| format!("it reads `{name}`, which nothing produces"))
    }

    fn resolve_all(&self, names: Vec<String>) -> Result<Vec<Option<ValueId>>> {
        // `collect` would leave room for four, in each of the graph's nodes.
        let mut values = Vec::with_capacity(names.len());
        for name in names {
            values.push(self.resolve(&name)?);
        }
        Ok(values)
    }
}

/// Moves a numeric Constant's value out of the node, as a tensor.
fn take_constant(node: &mut Node) -> Option<TensorProto> {
    let names = [
        "value",
        "value_float",
        "value_floats",
        "value_int",
        "value_ints",
    ];
    let name = names
        .into_iter()
        .find(|name| node.attribute(name).is_some())?;
    let attribute = node.take_attribute(name)?;
    Some(match name {
        "value_float" => TensorProto::scalar(DataType::Float, attribute.f()),
        "value_floats" => TensorProto::from_floats(&attribute.floats),
        "value_int" => TensorProto::from_int(attribute.i()),
        "value_ints" => TensorProto::from_ints(&attribute.ints),
        _ => *attribute.t?,
    })
}
