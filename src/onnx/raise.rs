//! From the editable graph back to protobuf.

use std::collections::HashSet;
use std::mem::take;

use anyhow::Result;

use super::node::canonical_domain;
use super::order::Order;
use super::proto::type_proto::Value as DeclaredType;
use super::proto::{GraphProto, NodeProto, OperatorSetIdProto, ValueInfoProto};
use super::{Graph, ModelProto, NodeId, ScopeId, Type, ValueId};

/// The first IR version in which an initializer need not be listed as an input.
const UNLISTED_INITIALIZERS: i64 = 4;

impl Graph {
    /// Whether a caller can feed another value in place of this initializer.
    pub fn is_overridable(&self, value: ValueId) -> bool {
        let is_listed = self[value].is_input && self[value].constant.is_some();
        is_listed
            && (self.model.ir_version() >= UNLISTED_INITIALIZERS
                || self.is_bound_by_position(value))
    }

    /// A subgraph's inputs are fed by the node around it. Old files list initializers after those.
    fn is_bound_by_position(&self, value: ValueId) -> bool {
        self[value].scope != ScopeId::MAIN && self.model.ir_version() >= UNLISTED_INITIALIZERS
    }

    /// For each value, whether anything still reads it.
    pub fn live_values(&self) -> Result<Vec<bool>> {
        Ok(Order::of(self)?.is_read)
    }

    /// Raises the IR version to one that has a type or feature which an edit brought in.
    pub fn require_ir_version(&mut self, version: i64) {
        // What an old file listed only because it had to must not become an optional input.
        for value in self.value_ids() {
            if self[value].constant.is_some() && !self.is_overridable(value) {
                self[value].is_input = false;
            }
        }
        self.model.ir_version = Some(self.model.ir_version().max(version));
    }

    /// The encoded canonical model.
    pub fn encode(self) -> Result<Vec<u8>> {
        Ok(prost::Message::encode_to_vec(&self.into_model()?))
    }

    pub fn into_model(mut self) -> Result<ModelProto> {
        self.require_ir_version(UNLISTED_INITIALIZERS);
        let order = Order::of(&self)?;
        self.model.graph = Some(self.raise_scope(ScopeId::MAIN, &order));
        Ok(self.model)
    }

    fn raise_scope(&mut self, id: ScopeId, order: &Order) -> GraphProto {
        let scope = take(&mut self[id]);
        let mut proto = scope.proto;
        for input in scope.inputs {
            // A listed initializer that was converted leaves the list together with its tensor.
            let is_gone = self[input].constant.is_some()
                && !order.is_read[input.0]
                && !self.is_bound_by_position(input);
            let declared = self[input]
                .declared
                .take()
                .filter(|_| self[input].is_input && !is_gone);
            proto
                .input
                .extend(declared.map(|declared| self.declare(input, declared)));
        }
        let outputs = scope.outputs.iter().zip(scope.declared_outputs);
        proto.output = outputs
            .map(|(value, declared)| self.declare(*value, declared))
            .collect();
        let mut inner = Vec::new();
        let mut initializers = scope.initializers;
        initializers.sort_by_key(|value| self[*value].origin.unwrap_or(*value));
        for value in initializers
            .into_iter()
            .filter(|value| order.is_read[value.0])
        {
            if let Some(mut tensor) = self[value].constant.take() {
                tensor.name = Some(self[value].name.clone());
                proto.initializer.push(tensor);
                inner.push(value);
            }
        }
        let mut names = HashSet::new();
        for node in &order.nodes[id.0] {
            inner.extend(self[*node].outputs.iter().flatten());
            let mut node = self.raise_node(*node, order);
            // The checker allows two nodes of one name, and ONNX Runtime does not.
            if !node.name().is_empty() && !names.insert(node.name().to_owned()) {
                node.name = Some(self.node_names.fresh(node.name()));
            }
            proto.node.push(node);
        }
        for value in inner {
            let declared = self[value].declared.take();
            proto
                .value_info
                .extend(declared.map(|declared| self.declare(value, declared)));
        }
        proto
    }

    fn raise_node(&mut self, id: NodeId, order: &Order) -> NodeProto {
        let mut node = take(&mut self[id]);
        if let Some(tensor) = node
            .output(0)
            .and_then(|output| self[output].constant.take())
        {
            node.set_tensor("value", tensor);
        }
        if self.opset(node.domain()).is_none() {
            let domain = node.proto.domain().to_owned();
            // Only ops add nodes of a domain that the model lacks: ONNX Runtime's, or standard ones to a pure ML model.
            let version = if canonical_domain(&domain) == "ai.onnx" {
                13
            } else {
                1
            };
            self.model.opset_import.push(OperatorSetIdProto {
                domain: Some(domain),
                version: Some(version),
            });
        }
        let name =
            |value: &Option<ValueId>| value.map_or(String::new(), |value| self[value].name.clone());
        let mut proto = node.proto;
        proto.input = node.inputs.iter().map(name).collect();
        proto.output = node.outputs.iter().map(name).collect();
        let slots = proto
            .attribute
            .iter_mut()
            .flat_map(|a| a.g.as_deref_mut().into_iter().chain(&mut a.graphs));
        for (slot, body) in slots.zip(node.bodies) {
            *slot = self.raise_scope(body, order);
        }
        proto
    }

    /// A declaration with the value's present name and element type.
    fn declare(&self, value: ValueId, mut declared: ValueInfoProto) -> ValueInfoProto {
        declared.name = Some(self[value].name.clone());
        // onnx cannot work out a type through an operator of ONNX Runtime, so a known one is always stated.
        if self[value].ty.element().is_some() {
            declared
                .r#type
                .get_or_insert_default()
                .value
                .get_or_insert(DeclaredType::TensorType(Default::default()));
        }
        let declared_type = declared.r#type.as_mut().and_then(|ty| ty.value.as_mut());
        if let (Some(DeclaredType::TensorType(tensor)), Type::Tensor(element)) =
            (declared_type, self[value].ty)
        {
            tensor.elem_type = Some(element.into());
        }
        declared
    }
}
