//! The editable form of a model. Nodes and values of all scopes are numbered in one space, so an op loops over
//! nodes and never resolves a name. It replaces a node by adding another that produces the same value:
//! writing the graph then drops what nothing reads, and puts the rest in order.

use std::collections::{HashMap, HashSet};
use std::ops::{Index, IndexMut};

use prost::Message;

use super::constant::CompactTensor;
use super::ids::{NodeId, ScopeId, ValueId};
use super::names::Names;
use super::node::{Node, OperationPool, canonical_domain};
use super::origins::KnownOrigins;
use super::proto::{DataType, GraphProto, ModelProto, TensorProto, ValueInfoProto};
use super::types::Type;

/// The first IR version in which an initializer need not be listed as an input.
pub const UNLISTED_INITIALIZERS: i64 = 4;

#[derive(Clone, Default)]
pub struct Graph {
    /// The model without its graph and functions.
    pub(super) model: ModelProto,
    pub(super) scopes: Vec<Scope>,
    pub(super) nodes: Vec<Node>,
    pub(super) values: Vec<Value>,
    /// What the file says of inputs and inner values, each as an encoded `ValueInfoProto`.
    /// It is written back, but only an input's is believed.
    declarations: HashMap<ValueId, Box<[u8]>>,
    /// Nodes that nothing read even before editing. They stay.
    pub(super) unread: HashSet<NodeId>,
    /// Likewise the optional inputs that nothing read.
    pub(super) idle_inputs: Vec<ValueId>,
    pub(super) value_names: Names,
    pub(super) node_names: Names,
    operations: OperationPool,
    /// Edits of nodes and values go through `IndexMut`, which keeps this true.
    pub(super) origins: KnownOrigins,
}

/// The main graph or a subgraph.
#[derive(Clone, Default)]
pub struct Scope {
    /// The fields of the graph that editing leaves alone.
    pub(super) proto: GraphProto,
    pub inputs: Vec<ValueId>,
    pub outputs: Vec<ValueId>,
    pub(super) declared_outputs: Vec<ValueInfoProto>,
    pub(super) initializers: Vec<Initializer>,
    /// The nodes that the file had, in its order.
    pub(super) nodes: Vec<NodeId>,
}

#[derive(Clone, Copy)]
pub(super) struct Initializer {
    pub value: ValueId,
    /// The value whose place in the file it takes: the one that it was made from, or else itself.
    pub place: ValueId,
}

#[derive(Clone, Default)]
pub struct Value {
    pub name: String,
    pub ty: Type,
    pub scope: ScopeId,
    pub producer: Option<NodeId>,
    /// The tensor of an initializer or a Constant node.
    constant: Option<Box<CompactTensor>>,
    pub is_input: bool,
}

impl Value {
    pub(super) fn new(name: String, scope: ScopeId) -> Self {
        Self {
            name,
            scope,
            ..Self::default()
        }
    }

    /// Cheaper than `Graph::constant`, which has to decode the tensor.
    pub fn is_constant(&self) -> bool {
        self.constant.is_some()
    }

    pub(super) fn set_constant(&mut self, tensor: TensorProto) {
        self.constant = Some(Box::new(CompactTensor::new(tensor)));
    }

    pub(super) fn take_constant(&mut self) -> Option<TensorProto> {
        Some(self.constant.take()?.into_tensor())
    }
}

macro_rules! index_by {
    ($id:ty, $field:ident, $item:ty) => {
        impl Index<$id> for Graph {
            type Output = $item;

            fn index(&self, id: $id) -> &$item {
                &self.$field[id.0]
            }
        }
    };
}

index_by!(ScopeId, scopes, Scope);
index_by!(NodeId, nodes, Node);
index_by!(ValueId, values, Value);

impl IndexMut<ScopeId> for Graph {
    fn index_mut(&mut self, id: ScopeId) -> &mut Scope {
        &mut self.scopes[id.0]
    }
}

impl IndexMut<NodeId> for Graph {
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        let node = &mut self.nodes[id.0];
        for output in node.outputs.iter().flatten() {
            self.origins.before_edit(*output);
        }
        node
    }
}

impl IndexMut<ValueId> for Graph {
    fn index_mut(&mut self, id: ValueId) -> &mut Value {
        self.origins.before_edit(id);
        &mut self.values[id.0]
    }
}

/// Looking at the graph.
impl Graph {
    pub fn node_ids(&self) -> impl Iterator<Item = NodeId> + use<> {
        (0..self.nodes.len()).map(NodeId)
    }

    pub fn value_ids(&self) -> impl ExactSizeIterator<Item = ValueId> + use<> {
        (0..self.values.len()).map(ValueId)
    }

    pub fn scope_ids(&self) -> impl Iterator<Item = ScopeId> + use<> {
        (0..self.scopes.len()).map(ScopeId)
    }

    pub fn ir_version(&self) -> i64 {
        self.model.ir_version()
    }

    pub fn opset(&self, domain: &str) -> Option<i64> {
        let imports = self.model.opset_import.iter();
        imports
            .filter(|import| canonical_domain(import.domain()) == domain)
            .map(|import| import.version())
            .max()
    }

    /// The tensor of an initializer or a Constant node.
    pub fn constant(&self, value: ValueId) -> Option<&TensorProto> {
        Some(self[value].constant.as_ref()?.get())
    }

    /// Zero for a value that is no constant.
    pub fn constant_bytes(&self, value: ValueId) -> u64 {
        self.constant(value).map_or(0, TensorProto::byte_length)
    }

    /// The tensor of a constant that no caller can override.
    pub fn fixed_constant(&self, value: ValueId) -> Option<&TensorProto> {
        if self.is_overridable(value) {
            return None;
        }
        self.constant(value)
    }

    /// The number in a fixed constant of one element, which broadcasts no vector to a higher rank.
    pub fn scalar(&self, value: ValueId) -> Option<f32> {
        let tensor = self.fixed_constant(value)?;
        if tensor.element_count() != 1 || tensor.dims.len() > 1 {
            return None;
        }
        tensor.small_values()?.pop()
    }

    /// Whether a caller can feed another value in place of this initializer.
    pub fn is_overridable(&self, value: ValueId) -> bool {
        let is_listed = self[value].is_input && self[value].is_constant();
        is_listed && self.model.ir_version() >= UNLISTED_INITIALIZERS
    }

    pub fn producer(&self, value: ValueId) -> Option<&Node> {
        self[value].producer.map(|node| &self[node])
    }

    /// The producer of a value, if it is this standard operator.
    pub fn producer_of_kind(&self, value: ValueId, op: &str) -> Option<&Node> {
        self.producer(value).filter(|node| node.standard_op() == op)
    }

    /// The name by which users know a node: its own, or else that of its first output.
    pub fn label(&self, node: NodeId) -> &str {
        match self[node].outputs.iter().flatten().next() {
            Some(output) if self[node].name().is_empty() => &self[*output].name,
            _ => self[node].name(),
        }
    }

    /// Whether a node still produces its outputs, and has not been replaced.
    pub fn is_current(&self, node: NodeId) -> bool {
        let mut outputs = self[node].outputs.iter().flatten();
        outputs.all(|output| self[*output].producer == Some(node))
    }

    pub(super) fn declaration(&self, value: ValueId) -> Option<ValueInfoProto> {
        ValueInfoProto::decode(&**self.declarations.get(&value)?).ok()
    }
}

/// Editing the graph.
impl Graph {
    /// A new tensor value called `name`, or the nearest free name. A node must be added to produce it.
    pub fn add_value(&mut self, scope: ScopeId, name: &str, element: DataType) -> ValueId {
        let mut value = Value::new(self.value_names.fresh(name), scope);
        value.ty = Type::Tensor(element);
        self.values.push(value);
        ValueId(self.values.len() - 1)
    }

    pub fn add_initializer(&mut self, scope: ScopeId, name: &str, tensor: TensorProto) -> ValueId {
        let value = self.add_value(scope, name, tensor.element());
        self.make_initializer(value, value, tensor);
        value
    }

    /// Adds an initializer beside the value that it derives from, and named after it.
    pub fn derive_initializer(
        &mut self,
        from: ValueId,
        suffix: &str,
        tensor: TensorProto,
    ) -> ValueId {
        // A weight that has been converted is seldom looked at again. This is no edit.
        if let Some(source) = &mut self.values[from.0].constant {
            source.compact();
        }
        let name = [&self[from].name, suffix].concat();
        let value = self.add_value(self[from].scope, &name, tensor.element());
        self.make_initializer(value, from, tensor);
        value
    }

    pub(super) fn make_initializer(&mut self, value: ValueId, place: ValueId, tensor: TensorProto) {
        self[value].set_constant(tensor);
        let scope = self[value].scope;
        self[scope].initializers.push(Initializer { value, place });
    }

    /// Gives an initializer or a Constant node another tensor. It is no longer an input's default.
    pub fn replace_constant(&mut self, value: ValueId, tensor: TensorProto) {
        self[value].set_constant(tensor);
        self[value].is_input = false;
    }

    /// Has a node read a new constant at this input, which it need not have had.
    pub fn set_constant_input(
        &mut self,
        node: NodeId,
        index: usize,
        suffix: &str,
        tensor: TensorProto,
    ) -> ValueId {
        let name = [self.label(node), suffix].concat();
        let constant = self.add_initializer(self[node].scope, &name, tensor);
        let inputs = &mut self[node].inputs;
        inputs.resize(inputs.len().max(index + 1), None);
        inputs[index] = Some(constant);
        constant
    }

    /// A constant of another scope as a copy in `scope`. Any other value stays what it is.
    pub fn constant_in(&mut self, scope: ScopeId, value: ValueId) -> ValueId {
        if self[value].scope == scope {
            return value;
        }
        let Some(tensor) = self.constant(value).cloned() else {
            return value;
        };
        let name = self[value].name.clone();
        self.add_initializer(scope, &name, tensor)
    }

    /// Makes `node` the producer of `outputs`, in place of any earlier one.
    pub fn add_node<O: Into<Option<ValueId>>>(
        &mut self,
        mut node: Node,
        outputs: impl IntoIterator<Item = O>,
    ) -> NodeId {
        node.outputs = outputs.into_iter().map(Into::into).collect();
        if let Some(name) = &node.name {
            node.name = Some(self.node_names.fresh(name).into());
        }
        let id = NodeId(self.nodes.len());
        for output in node.outputs.iter().flatten() {
            let value = &mut self[*output];
            node.scope = value.scope;
            value.producer = Some(id);
            value.constant = None;
            value.is_input = false;
        }
        self.push_node(node);
        id
    }

    pub(super) fn push_node(&mut self, mut node: Node) {
        self.operations.share(&mut node);
        self.nodes.push(node);
    }

    /// Adds a node with one new output.
    pub fn emit(&mut self, scope: ScopeId, node: Node, name: &str, element: DataType) -> ValueId {
        let value = self.add_value(scope, name, element);
        self.add_node(node, [value]);
        value
    }

    /// Gives a value's name to another, which takes its place as a graph output, and renames it with `suffix`.
    pub fn hand_over_name(&mut self, from: ValueId, to: ValueId, suffix: &str) {
        let wanted = [&self[from].name, suffix].concat();
        let renamed = self.value_names.fresh(&wanted);
        self[to].name = std::mem::replace(&mut self[from].name, renamed);
    }

    /// Gives a node's name to the one that replaces it.
    pub fn hand_over_node_name(&mut self, from: NodeId, to: NodeId) {
        self[to].name = self[from].name.take();
    }

    /// Removes a node with one input and one output, which the producer of its input then writes directly.
    /// Nothing else may read that input.
    pub fn bypass(&mut self, node: NodeId) {
        let (Some(input), Some(output)) = (self[node].input(0), self[node].output(0)) else {
            return;
        };
        let Some(producer) = self[input].producer.take() else {
            return;
        };
        for slot in &mut self[producer].outputs {
            if *slot == Some(input) {
                *slot = Some(output);
            }
        }
        self[output].producer = Some(producer);
        self[node].inputs.clear();
    }

    /// Raises the IR version to one that has a type or feature which an edit brought in.
    pub fn require_ir_version(&mut self, version: i64) {
        // What an old file listed only because it had to must not become an optional input.
        if self.model.ir_version() < UNLISTED_INITIALIZERS {
            for value in &mut self.values {
                if value.is_constant() {
                    value.is_input = false;
                }
            }
        }
        self.model.ir_version = Some(self.model.ir_version().max(version));
    }

    pub(super) fn is_declared(&self, value: ValueId) -> bool {
        self.declarations.contains_key(&value)
    }

    pub(super) fn declare(&mut self, value: ValueId, declared: &ValueInfoProto) {
        self.declarations
            .insert(value, declared.encode_to_vec().into());
    }

    /// Says of an inner value what the file says of an output, unless it says something already.
    pub fn declare_like_output(&mut self, value: ValueId, scope: ScopeId, position: usize) {
        if !self.is_declared(value) {
            let declared = self[scope].declared_outputs[position].clone();
            self.declare(value, &declared);
        }
    }

    /// For a value whose shape has changed.
    pub fn forget_shape(&mut self, value: ValueId) {
        self.declarations.remove(&value);
    }

    pub(super) fn take_declaration(&mut self, value: ValueId) -> Option<ValueInfoProto> {
        let declared = self.declaration(value)?;
        self.declarations.remove(&value);
        Some(declared)
    }
}
