//! From the editable graph back to protobuf.

use std::mem::take;

use anyhow::Result;

use super::encoded::{GraphEncoder, GraphSink};
use super::graph::{Graph, UNLISTED_INITIALIZERS};
use super::ids::{NodeId, ScopeId, ValueId};
use super::names::Names;
use super::node::{STANDARD, subgraphs_mut};
use super::order::Order;
use super::proto::type_proto::{self, Value as Declared};
use super::proto::{NodeProto, OperatorSetIdProto, ValueInfoProto};

/// The opset of standard nodes that an op adds to a model of `ai.onnx.ml` nodes only.
pub const IMPLIED_OPSET: i64 = 13;

impl Graph {
    /// The encoded canonical model.
    pub fn encode(mut self) -> Result<Vec<u8>> {
        let main: GraphEncoder = self.raise_main()?;
        let model = take(&mut self.model);
        drop(self);
        Ok(main.into_model(&model))
    }

    /// The model that `encode` encodes. It takes many times the memory.
    #[cfg(test)]
    pub fn into_model(mut self) -> Result<super::proto::ModelProto> {
        self.model.graph = Some(self.raise_main()?);
        Ok(self.model)
    }

    fn raise_main<S: GraphSink>(&mut self) -> Result<S> {
        // No value is named from here on, and the output can use the room.
        self.value_names = Names::default();
        self.require_ir_version(UNLISTED_INITIALIZERS);
        let order = Order::of(self)?;
        Ok(self.raise_scope(ScopeId::MAIN, &order))
    }

    /// Writes a scope, and uses up its constants and declarations.
    fn raise_scope<S: GraphSink>(&mut self, id: ScopeId, order: &Order) -> S {
        let mut scope = take(&mut self[id]);
        for input in scope.inputs {
            if let Some(declared) = self.take_declaration(input)
                && self.is_still_input(input, order)
            {
                scope.proto.input.push(self.updated(input, declared));
            }
        }
        for (output, declared) in scope.outputs.into_iter().zip(scope.declared_outputs) {
            scope.proto.output.push(self.updated(output, declared));
        }
        let mut sink = S::starting_from(scope.proto);

        scope
            .initializers
            .sort_by_key(|initializer| initializer.place);
        for initializer in scope.initializers {
            let value = initializer.value;
            if order.is_read[value.0]
                && let Some(mut tensor) = self[value].take_constant()
            {
                tensor.name = Some(self[value].name.clone());
                sink.push_initializer(tensor);
                self.raise_value_info(value, &mut sink);
            }
        }

        let mut written_names = Names::default();
        for node in &order.nodes[id.0] {
            let mut proto = self.raise_node(*node, order);
            // The checker allows two nodes of one name, and ONNX Runtime does not.
            if !proto.name().is_empty() && !written_names.reserve(proto.name()) {
                proto.name = Some(self.node_names.fresh(proto.name()));
            }
            sink.push_node(proto);
            for output in take(&mut self[*node].outputs).into_iter().flatten() {
                self.raise_value_info(output, &mut sink);
            }
        }
        sink
    }

    /// A listed initializer that was converted leaves the main graph's inputs together with its tensor.
    /// A subgraph keeps it, since the node around it feeds its inputs by position.
    fn is_still_input(&self, input: ValueId, order: &Order) -> bool {
        let value = &self[input];
        let is_gone =
            value.is_constant() && !order.is_read[input.0] && value.scope == ScopeId::MAIN;
        value.is_input && !is_gone
    }

    fn raise_node(&mut self, id: NodeId, order: &Order) -> NodeProto {
        let constant = self[id]
            .output(0)
            .and_then(|output| self[output].take_constant());
        let mut proto = match constant {
            Some(tensor) => {
                let mut node = self[id].clone();
                node.set_tensor("value", tensor);
                node.to_proto()
            }
            None => self[id].to_proto(),
        };
        if self.opset(self[id].domain()).is_none() {
            // Only ops add nodes of a domain that the model lacks: ONNX Runtime's, or the standard one.
            let is_standard = self[id].domain() == STANDARD;
            self.model.opset_import.push(OperatorSetIdProto {
                domain: Some(proto.domain().to_owned()),
                version: Some(if is_standard { IMPLIED_OPSET } else { 1 }),
            });
        }
        proto.input = self.names_of(&self[id].inputs);
        proto.output = self.names_of(&self[id].outputs);
        let bodies = take(&mut self[id].bodies);
        for (subgraph, body) in subgraphs_mut(&mut proto).zip(bodies) {
            *subgraph = self.raise_scope(body, order);
        }
        proto
    }

    fn names_of(&self, slots: &[Option<ValueId>]) -> Vec<String> {
        let name = |slot: &Option<ValueId>| match slot {
            Some(value) => self[*value].name.clone(),
            None => String::new(),
        };
        slots.iter().map(name).collect()
    }

    fn raise_value_info(&mut self, value: ValueId, sink: &mut impl GraphSink) {
        if let Some(declared) = self.take_declaration(value) {
            sink.push_value_info(self.updated(value, declared));
        }
    }

    /// A declaration with the value's present name and element type.
    fn updated(&self, value: ValueId, mut declared: ValueInfoProto) -> ValueInfoProto {
        declared.name = Some(self[value].name.clone());
        let Some(element) = self[value].ty.element() else {
            return declared;
        };
        // onnx cannot work out a type through an operator of ONNX Runtime, so a known one is always stated.
        let ty = declared.r#type.get_or_insert_default();
        let unstated = Declared::TensorType(type_proto::Tensor::default());
        if let Declared::TensorType(tensor) = ty.value.get_or_insert(unstated) {
            tensor.elem_type = Some(element.into());
        }
        declared
    }
}
