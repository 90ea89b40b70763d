//! The editable form of a model. Nodes and values of all scopes are numbered in one space, so an op loops over
//! nodes and never resolves a name. It replaces a node by adding another that produces the same value:
//! `into_model` then drops what nothing reads, and puts the rest in order.

use std::collections::{HashMap, HashSet};
use std::ops::{Index, IndexMut};

use super::ids::{NodeId, ScopeId, ValueId};
use super::node::canonical_domain;
use super::proto::{GraphProto, ValueInfoProto};
use super::{DataType, ModelProto, Node, TensorProto, Type};

macro_rules! id {
    ($id:ident, $field:ident, $item:ty) => {
        impl Index<$id> for Graph {
            type Output = $item;
            fn index(&self, id: $id) -> &$item {
                &self.$field[id.0]
            }
        }

        impl IndexMut<$id> for Graph {
            fn index_mut(&mut self, id: $id) -> &mut $item {
                &mut self.$field[id.0]
            }
        }
    };
}

id!(ScopeId, scopes, Scope);
id!(NodeId, nodes, Node);
id!(ValueId, values, Value);

/// The main graph or a subgraph.
#[derive(Clone, Default)]
pub struct Scope {
    /// The fields of the graph that editing leaves alone.
    pub(super) proto: GraphProto,
    pub inputs: Vec<ValueId>,
    pub outputs: Vec<ValueId>,
    pub(super) declared_outputs: Vec<ValueInfoProto>,
    pub(super) initializers: Vec<ValueId>,
    /// The nodes that the file had, in its order.
    pub(super) nodes: Vec<NodeId>,
}

#[derive(Clone, Default)]
pub struct Value {
    pub name: String,
    pub ty: Type,
    pub scope: ScopeId,
    pub producer: Option<NodeId>,
    /// The tensor of an initializer or a Constant node.
    pub(super) constant: Option<TensorProto>,
    pub is_input: bool,
    /// The value that a new initializer was made from, whose place in the file it takes.
    pub(super) origin: Option<ValueId>,
    /// What the file says of an input or inner value. It is written back, but only an input's is believed.
    pub(super) declared: Option<ValueInfoProto>,
}

#[derive(Clone, Default)]
pub struct Graph {
    /// The model without its graph and functions.
    pub(super) model: ModelProto,
    pub(super) scopes: Vec<Scope>,
    pub(super) nodes: Vec<Node>,
    pub(super) values: Vec<Value>,
    /// Nodes that nothing read even before editing. They stay.
    pub(super) unread: HashSet<NodeId>,
    /// Likewise the optional inputs that nothing read.
    pub(super) idle_inputs: Vec<ValueId>,
    pub(super) value_names: Names,
    pub(super) node_names: Names,
}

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

    pub fn opset(&self, domain: &str) -> Option<i64> {
        let imports = self.model.opset_import.iter();
        imports
            .filter(|import| canonical_domain(import.domain()) == domain)
            .map(|import| import.version())
            .max()
    }

    /// The tensor of an initializer or a Constant node.
    pub fn constant(&self, value: ValueId) -> Option<&TensorProto> {
        self[value].constant.as_ref()
    }

    /// Gives an initializer or a Constant node another tensor. It is no longer an input's default.
    pub fn replace_constant(&mut self, value: ValueId, tensor: TensorProto) {
        self[value].constant = Some(tensor);
        self[value].is_input = false;
    }

    /// The tensor of a constant that no caller can override.
    pub fn fixed_constant(&self, value: ValueId) -> Option<&TensorProto> {
        if self.is_overridable(value) {
            return None;
        }
        self.constant(value)
    }

    pub(super) fn declaration(&self, value: ValueId) -> Option<ValueInfoProto> {
        self[value].declared.clone()
    }

    pub fn producer(&self, value: ValueId) -> Option<&Node> {
        self[value].producer.map(|node| &self[node])
    }

    /// The name by which users know a node: its own, or else that of its first output.
    pub fn label(&self, node: NodeId) -> &str {
        match self[node].outputs.iter().flatten().next() {
            Some(output) if self[node].name().is_empty() => &self[*output].name,
            _ => self[node].name(),
        }
    }

    /// A new tensor value called `name`, or the nearest free name. A node must be added to produce it.
    pub fn add_value(&mut self, scope: ScopeId, name: &str, element: DataType) -> ValueId {
        let name = self.value_names.fresh(name);
        self.values.push(Value {
            name,
            ty: Type::Tensor(element),
            scope,
            ..Value::default()
        });
        ValueId(self.values.len() - 1)
    }

    pub fn add_initializer(&mut self, scope: ScopeId, name: &str, tensor: TensorProto) -> ValueId {
        let value = self.add_value(scope, name, tensor.element());
        self[value].constant = Some(tensor);
        self[scope].initializers.push(value);
        value
    }

    /// Adds an initializer beside the value that it derives from, and named after it.
    pub fn derive_initializer(
        &mut self,
        from: ValueId,
        suffix: &str,
        tensor: TensorProto,
    ) -> ValueId {
        let value = self.add_initializer(
            self[from].scope,
            &format!("{}{suffix}", self[from].name),
            tensor,
        );
        self[value].origin = Some(from);
        value
    }

    /// A constant of another scope as a copy in `scope`. Any other value stays what it is.
    pub fn constant_in(&mut self, scope: ScopeId, value: ValueId) -> ValueId {
        match self[value]
            .constant
            .clone()
            .filter(|_| self[value].scope != scope)
        {
            Some(tensor) => self.add_initializer(scope, &self[value].name.clone(), tensor),
            None => value,
        }
    }

    /// Makes `node` the producer of `outputs`, in place of any earlier one.
    pub fn add_node<O: Into<Option<ValueId>>>(
        &mut self,
        mut node: Node,
        outputs: impl IntoIterator<Item = O>,
    ) -> NodeId {
        node.outputs = outputs.into_iter().map(Into::into).collect();
        node.proto.name = node.proto.name.map(|name| self.node_names.fresh(&name));
        let id = NodeId(self.nodes.len());
        for output in node.outputs.iter().flatten() {
            node.scope = self[*output].scope;
            let value = &mut self[*output];
            (value.producer, value.constant, value.is_input) = (Some(id), None, false);
        }
        self.nodes.push(node);
        id
    }

    /// Adds a node with one new output.
    pub fn emit(&mut self, scope: ScopeId, node: Node, name: &str, element: DataType) -> ValueId {
        let value = self.add_value(scope, name, element);
        self.add_node(node, [value]);
        value
    }

    /// Gives a value's name to another, which takes its place as a graph output, and renames it with `suffix`.
    pub fn hand_over_name(&mut self, from: ValueId, to: ValueId, suffix: &str) {
        let renamed = self
            .value_names
            .fresh(&format!("{}{suffix}", self.values[from.0].name));
        self[to].name = std::mem::replace(&mut self[from].name, renamed);
    }

    /// Removes a node with one input and one output, which the producer of its input then writes directly.
    /// Nothing else may read that input.
    pub fn bypass(&mut self, node: NodeId) {
        let Some((input, output)) = self[node].input(0).zip(self[node].output(0)) else {
            return;
        };
        if let Some(producer) = self[input].producer.take() {
            self[producer]
                .outputs
                .iter_mut()
                .filter(|slot| **slot == Some(input))
                .for_each(|slot| *slot = Some(output));
            self[output].producer = Some(producer);
            self[node].inputs.clear();
        }
    }

    /// Whether a node still produces its outputs, and has not been replaced.
    pub fn is_current(&self, node: NodeId) -> bool {
        self[node]
            .outputs
            .iter()
            .flatten()
            .all(|output| self[*output].producer == Some(node))
    }
}

/// Hands out names that no scope has used.
#[derive(Clone, Default)]
pub(super) struct Names {
    /// Each name in use, with the last suffix that was tried on it.
    taken: HashMap<String, usize>,
}

impl Names {
    pub fn reserve(&mut self, name: &str) {
        self.taken.entry(name.to_owned()).or_default();
    }

    pub fn fresh(&mut self, wanted: &str) -> String {
        let mut name = wanted.to_owned();
        while self.taken.contains_key(&name) {
            let suffix = self.taken.entry(wanted.to_owned()).or_default();
            *suffix += 1;
            name = format!("{wanted}_{suffix}");
        }
        self.reserve(&name);
        name
    }
}
