//! From protobuf to the editable graph: resolves each name in its scope, and inlines model-local functions.

use std::collections::HashMap;
use std::mem::take;
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};

use prost::Message;

use super::graph::{Scope, Value};
use super::node::canonical_domain;
use super::proto::{AttributeProto, FunctionProto, GraphProto, NodeProto};
use super::{DataType, Graph, ModelProto, Node, NodeId, ScopeId, TensorProto, Type, ValueId};

const MAX_NESTING: usize = 100;
/// Bounds what inlining may add: functions that call each other can grow exponentially.
const MAX_INLINED_NODES: usize = 2_000_000;
const MAX_INLINED_BYTES: usize = 256 << 20;

/// The names of one graph or function body. `None` is an optional function input that the caller left out.
type Frame = HashMap<String, Option<ValueId>>;

/// The function call whose body is being inlined.
struct Call {
    prefix: String,
    attributes: Vec<AttributeProto>,
}

#[derive(Default)]
struct Lowering {
    graph: Graph,
    functions: HashMap<(String, String, String), Rc<FunctionProto>>,
    frames: Vec<Frame>,
    inlined_nodes: usize,
    inlined_bytes: usize,
}

impl Graph {
    /// Resolves names, inlines the model's functions and works out types.
    pub fn new(model: ModelProto) -> Result<Self> {
        let mut graph = lower(model)?;
        super::order::reject_cycles(&graph)?;
        super::types::infer(&mut graph);
        Ok(graph)
    }

    /// Reads an encoded canonical model.
    pub fn decode(encoded: &[u8]) -> Result<Self> {
        Self::new(prost::Message::decode(encoded)?)
    }
}

fn lower(mut model: ModelProto) -> Result<Graph> {
    let main = model.graph.take().context("the model has no graph")?;
    let mut lowering = Lowering::default();
    for function in take(&mut model.functions) {
        let key = (
            canonical_domain(function.domain()).into(),
            function.name().into(),
            function.overload().into(),
        );
        lowering.functions.insert(key, Rc::new(function));
    }
    lowering.graph.model = model;
    reserve_names(&mut lowering.graph, &main);
    lowering.scope(main, None)?;
    let mut graph = lowering.graph;
    mark_unread(&mut graph);
    Ok(graph)
}

fn reserve_names(graph: &mut Graph, proto: &GraphProto) {
    let sparse = proto
        .sparse_initializer
        .iter()
        .flat_map(|sparse| &sparse.values);
    let tensors = proto
        .initializer
        .iter()
        .chain(sparse)
        .map(TensorProto::name);
    let outputs = proto
        .node
        .iter()
        .flat_map(|node| &node.output)
        .map(String::as_str);
    for name in proto
        .input
        .iter()
        .map(|input| input.name())
        .chain(tensors)
        .chain(outputs)
    {
        graph.value_names.reserve(name);
    }
    for node in &proto.node {
        graph.node_names.reserve(node.name());
        for attribute in &node.attribute {
            attribute
                .g
                .as_deref()
                .into_iter()
                .chain(&attribute.graphs)
                .for_each(|body| reserve_names(graph, body));
        }
    }
}

fn mark_unread(graph: &mut Graph) {
    let mut is_read = vec![false; graph.values.len()];
    let inputs = graph
        .nodes
        .iter()
        .flat_map(|node| node.inputs.iter().flatten());
    for value in inputs.chain(graph.scopes.iter().flat_map(|scope| &scope.outputs)) {
        is_read[value.0] = true;
    }
    let is_unread = |node: &Node| {
        node.standard_op() != "Constant" && !node.outputs.iter().flatten().any(|v| is_read[v.0])
    };
    graph.idle_inputs = graph
        .value_ids()
        .filter(|value| graph.is_overridable(*value) && !is_read[value.0])
        .collect();
    graph.unread = graph
        .node_ids()
        .filter(|node| is_unread(&graph[*node]))
        .collect();
}

impl Lowering {
    fn scope(&mut self, mut proto: GraphProto, call: Option<&Call>) -> Result<ScopeId> {
        let scope = ScopeId(self.graph.scopes.len());
        self.graph.scopes.push(Scope::default());
        self.enter(Frame::new())?;
        for input in take(&mut proto.input) {
            let value = self.define(input.name(), scope, call)?;
            self.graph[scope].inputs.push(value);
            let value = &mut self.graph[value];
            (value.ty, value.is_input) = (Type::declared(input.r#type.as_ref()), true);
            value.declared = Some(input);
        }
        for tensor in take(&mut proto.initializer) {
            let value = self.define_initializer(&tensor, scope, call)?;
            self.graph[value].constant = Some(tensor);
            self.graph[scope].initializers.push(value);
        }
        for tensor in proto
            .sparse_initializer
            .iter_mut()
            .flat_map(|sparse| &mut sparse.values)
        {
            let value = self.define_initializer(tensor, scope, call)?;
            tensor.name = Some(self.graph[value].name.clone());
        }
        self.nodes(take(&mut proto.node), scope, call)?;
        for declared in take(&mut proto.value_info) {
            if let Some(value) = self.local(declared.name()) {
                self.graph[value].declared.get_or_insert(declared);
            }
        }
        for output in take(&mut proto.output) {
            let value = self.resolve(output.name()).ok().flatten();
            let value = value.with_context(|| {
                format!("nothing produces the graph output `{}`", output.name())
            })?;
            self.graph[scope].outputs.push(value);
            self.graph[scope].declared_outputs.push(output);
        }
        self.frames.pop();
        self.graph[scope].proto = proto;
        Ok(scope)
    }

    /// Defines all outputs first, because some converters write nodes out of order.
    fn nodes(&mut self, nodes: Vec<NodeProto>, scope: ScopeId, call: Option<&Call>) -> Result<()> {
        let bound = self
            .frames
            .last()
            .filter(|_| call.is_some())
            .cloned()
            .unwrap_or_default();
        for name in nodes
            .iter()
            .flat_map(|node| &node.output)
            .filter(|name| !name.is_empty())
        {
            // A function's results are bound to its caller's outputs already.
            if !bound.contains_key(name) {
                self.define(name, scope, call)?;
            }
        }
        nodes
            .into_iter()
            .try_for_each(|node| self.node(node, scope, call))
    }

    fn node(&mut self, mut proto: NodeProto, scope: ScopeId, call: Option<&Call>) -> Result<()> {
        let resolve = |names: &[String]| {
            names
                .iter()
                .map(|name| self.resolve(name))
                .collect::<Result<Vec<_>>>()
        };
        let inputs = resolve(&proto.input)
            .with_context(|| format!("{} node `{}`", proto.op_type(), proto.name()))?;
        let outputs = resolve(&proto.output)?;
        (proto.input, proto.output) = (Vec::new(), Vec::new());
        if let Some(call) = call {
            proto.attribute = take(&mut proto.attribute)
                .into_iter()
                .filter_map(|a| call.substitute(a))
                .collect();
            let name = proto.name.take().filter(|name| !name.is_empty());
            proto.name = name.map(|name| {
                self.graph
                    .node_names
                    .fresh(&format!("{}/{name}", call.prefix))
            });
        }
        let mut node = Node {
            proto,
            inputs,
            outputs,
            scope,
            bodies: Vec::new(),
        };
        if !self.functions.is_empty() {
            let key = (
                node.domain().to_owned(),
                node.op_type().to_owned(),
                node.proto.overload().to_owned(),
            );
            if let Some(function) = self.functions.get(&key).cloned() {
                return self.inline(&function, node);
            }
        }
        for attribute in &mut node.proto.attribute {
            for body in attribute
                .g
                .as_deref_mut()
                .into_iter()
                .chain(&mut attribute.graphs)
            {
                node.bodies.push(self.scope(take(body), call)?);
            }
        }
        self.push(node)
    }

    fn push(&mut self, mut node: Node) -> Result<()> {
        let id = NodeId(self.graph.nodes.len());
        for output in node.outputs.iter().flatten() {
            let value = &mut self.graph[*output];
            let is_new =
                value.producer.replace(id).is_none() && !value.is_input && value.constant.is_none();
            ensure!(
                is_new && value.scope == node.scope,
                "the value `{}` is defined twice",
                value.name
            );
        }
        if let ("Constant", Some(output)) = (node.standard_op(), node.output(0)) {
            self.graph[output].constant = take_constant(&mut node);
        }
        self.graph[node.scope].nodes.push(id);
        self.graph.nodes.push(node);
        Ok(())
    }

    fn inline(&mut self, function: &FunctionProto, caller: Node) -> Result<()> {
        self.inlined_nodes += function.node.len() + 1;
        self.inlined_bytes +=
            function.encoded_len() + caller.proto.encoded_len() * function.node.len();
        ensure!(
            self.inlined_bytes <= MAX_INLINED_BYTES,
            "its functions expand to more than 256 MiB"
        );
        ensure!(
            self.inlined_nodes <= MAX_INLINED_NODES,
            "its functions expand to more than {MAX_INLINED_NODES} nodes"
        );
        for import in &function.opset_import {
            if self
                .graph
                .opset(canonical_domain(import.domain()))
                .is_none()
            {
                self.graph.model.opset_import.push(import.clone());
            }
        }
        let mut frame: Frame = function
            .input
            .iter()
            .enumerate()
            .map(|(i, name)| (name.clone(), caller.input(i)))
            .collect();
        for (name, output) in function
            .output
            .iter()
            .zip(&caller.outputs)
            .filter_map(|(name, out)| Some((name, (*out)?)))
        {
            // A result that is also an input, or is returned twice, needs a node of its own.
            if let Some(known) = frame.get(name) {
                self.push(Node {
                    outputs: vec![Some(output)],
                    scope: caller.scope,
                    ..Node::new("Identity", [*known])
                })?;
            } else {
                frame.insert(name.clone(), Some(output));
            }
        }
        let prefix = if caller.name().is_empty() {
            function.name()
        } else {
            caller.name()
        }
        .to_owned();
        let attributes = caller
            .proto
            .attribute
            .iter()
            .chain(&function.attribute_proto)
            .cloned()
            .collect();
        self.enter(frame)?;
        self.nodes(
            function.node.clone(),
            caller.scope,
            Some(&Call { prefix, attributes }),
        )?;
        self.frames.pop();
        match caller
            .outputs
            .iter()
            .flatten()
            .find(|output| self.graph[**output].producer.is_none())
        {
            Some(output) => bail!(
                "the function `{}` does not produce `{}`",
                function.name(),
                self.graph[*output].name
            ),
            None => Ok(()),
        }
    }

    fn enter(&mut self, frame: Frame) -> Result<()> {
        ensure!(
            self.frames.len() < MAX_NESTING,
            "its functions call each other in a cycle, or over {MAX_NESTING} deep"
        );
        self.frames.push(frame);
        Ok(())
    }

    fn define(&mut self, name: &str, scope: ScopeId, call: Option<&Call>) -> Result<ValueId> {
        let id = ValueId(self.graph.values.len());
        let is_new = self
            .frames
            .last_mut()
            .is_some_and(|frame| frame.insert(name.to_owned(), Some(id)).is_none());
        ensure!(is_new, "the value `{name}` is defined twice");
        let name = match call {
            Some(call) => self
                .graph
                .value_names
                .fresh(&format!("{}/{name}", call.prefix)),
            None => name.to_owned(),
        };
        self.graph.values.push(Value {
            name,
            scope,
            ..Value::default()
        });
        Ok(id)
    }

    /// An initializer may share its name with an input, whose default it then is.
    fn define_initializer(
        &mut self,
        tensor: &TensorProto,
        scope: ScopeId,
        call: Option<&Call>,
    ) -> Result<ValueId> {
        let value = match self.local(tensor.name()) {
            Some(input) if self.graph[input].is_input && self.graph[input].constant.is_none() => {
                input
            }
            _ => self.define(tensor.name(), scope, call)?,
        };
        self.graph[value].ty = Type::Tensor(tensor.element());
        Ok(value)
    }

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
}

impl Call {
    /// Replaces a reference to one of the function's attributes. One that is not given drops out.
    fn substitute(&self, attribute: AttributeProto) -> Option<AttributeProto> {
        if attribute.ref_attr_name().is_empty() {
            return Some(attribute);
        }
        let given = self
            .attributes
            .iter()
            .find(|given| given.name() == attribute.ref_attr_name())?;
        Some(AttributeProto {
            name: attribute.name,
            ..given.clone()
        })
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
    let attribute = names
        .into_iter()
        .find_map(|name| node.take_attribute(name))?;
    Some(match attribute.name() {
        "value_float" => TensorProto::scalar(DataType::Float, attribute.f()),
        "value_floats" => TensorProto::from_floats(&attribute.floats),
        "value_int" => TensorProto {
            dims: Vec::new(),
            ..TensorProto::from_ints(&[attribute.i()])
        },
        "value_ints" => TensorProto::from_ints(&attribute.ints),
        _ => *attribute.t?,
    })
}
