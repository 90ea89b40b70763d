//! A node of the editable graph, and its attributes.

use std::collections::HashMap;
use std::sync::Arc;

use prost::Message;

use super::ids::{ScopeId, ValueId};
use super::proto::attribute_proto::AttributeType;
use super::proto::{AttributeProto, DataType, GraphProto, NodeProto, TensorProto};

/// The domain of ONNX's own operators.
pub const STANDARD: &str = "ai.onnx";
/// The domain of ONNX Runtime's operators.
pub const MICROSOFT: &str = "com.microsoft";

#[derive(Clone, Default)]
pub struct Node {
    pub(super) name: Option<Box<str>>,
    /// The operator and its attributes: all but the name, the inputs, the outputs and the content of subgraphs.
    /// Nodes that are alike in these share one copy, until one of them changes.
    operation: Arc<NodeProto>,
    /// `None` is an optional slot left empty.
    pub inputs: Vec<Option<ValueId>>,
    pub outputs: Vec<Option<ValueId>>,
    pub scope: ScopeId,
    /// Subgraphs, in the order of their attributes.
    pub bodies: Box<[ScopeId]>,
}

impl Node {
    pub fn new<I: Into<Option<ValueId>>>(op: &str, inputs: impl IntoIterator<Item = I>) -> Self {
        let mut node = Self::unconnected(NodeProto {
            op_type: Some(op.to_owned()),
            ..NodeProto::default()
        });
        node.inputs = inputs.into_iter().map(Into::into).collect();
        node
    }

    pub fn microsoft<I: Into<Option<ValueId>>>(
        op: &str,
        inputs: impl IntoIterator<Item = I>,
    ) -> Self {
        let mut node = Self::new(op, inputs);
        node.operation_mut().domain = Some(MICROSOFT.to_owned());
        node
    }

    /// A node with the name, operator and attributes of `proto`, and as yet no inputs, outputs or bodies.
    pub(super) fn unconnected(mut proto: NodeProto) -> Self {
        proto.input = Vec::new();
        proto.output = Vec::new();
        Self {
            name: proto.name.take().map(String::into_boxed_str),
            operation: Arc::new(proto),
            inputs: Vec::new(),
            outputs: Vec::new(),
            scope: ScopeId::MAIN,
            bodies: Box::default(),
        }
    }

    /// The reverse of `unconnected`.
    pub(super) fn to_proto(&self) -> NodeProto {
        let mut proto = NodeProto::clone(&self.operation);
        proto.name = self.name.as_deref().map(str::to_owned);
        proto
    }

    pub fn cast(input: ValueId, to: DataType) -> Self {
        Self::new("Cast", [input]).with_int("to", to as i64)
    }

    pub fn transpose(input: ValueId, order: &[i64]) -> Self {
        Self::new("Transpose", [input]).with_ints("perm", order)
    }

    pub fn name(&self) -> &str {
        self.name.as_deref().unwrap_or_default()
    }

    pub fn op_type(&self) -> &str {
        self.operation.op_type()
    }

    pub fn domain(&self) -> &str {
        canonical_domain(self.operation.domain())
    }

    /// The operator if ONNX itself defines it, and otherwise an empty string.
    pub fn standard_op(&self) -> &str {
        if self.domain() == STANDARD {
            self.op_type()
        } else {
            ""
        }
    }

    /// The operator if ONNX Runtime's own domain defines it, and otherwise an empty string.
    pub fn microsoft_op(&self) -> &str {
        if self.domain() == MICROSOFT {
            self.op_type()
        } else {
            ""
        }
    }

    pub fn input(&self, index: usize) -> Option<ValueId> {
        self.inputs.get(index).copied().flatten()
    }

    pub fn output(&self, index: usize) -> Option<ValueId> {
        self.outputs.get(index).copied().flatten()
    }

    pub fn attribute(&self, name: &str) -> Option<&AttributeProto> {
        self.operation
            .attribute
            .iter()
            .find(|attribute| attribute.name() == name)
    }

    pub fn int(&self, name: &str) -> Option<i64> {
        self.attribute(name).map(AttributeProto::i)
    }

    /// Whether an integer attribute is given, and is not zero.
    pub fn is_set(&self, name: &str) -> bool {
        self.int(name).is_some_and(|flag| flag != 0)
    }

    pub fn ints(&self, name: &str) -> Option<&[i64]> {
        Some(&self.attribute(name)?.ints)
    }

    /// The subgraph that an attribute holds, such as `then_branch`.
    pub fn body(&self, name: &str) -> Option<ScopeId> {
        let mut index = 0;
        for attribute in &self.operation.attribute {
            if attribute.name() == name && attribute.g.is_some() {
                return self.bodies.get(index).copied();
            }
            index += usize::from(attribute.g.is_some()) + attribute.graphs.len();
        }
        None
    }

    pub fn float(&self, name: &str) -> Option<f32> {
        self.attribute(name).map(AttributeProto::f)
    }

    pub fn text(&self, name: &str) -> Option<&[u8]> {
        self.attribute(name).map(AttributeProto::s)
    }

    pub fn take_attribute(&mut self, name: &str) -> Option<AttributeProto> {
        let attributes = &self.operation.attribute;
        let index = attributes.iter().position(|found| found.name() == name)?;
        Some(self.operation_mut().attribute.remove(index))
    }

    /// An empty name leaves the node unnamed.
    pub fn named(mut self, name: impl Into<String>) -> Self {
        let name: String = name.into();
        self.name = if name.is_empty() {
            None
        } else {
            Some(name.into())
        };
        self
    }

    /// Names this node after the one that it stands in for. The stand-in of an unnamed node has no name either.
    pub fn named_after(self, original: &Self, suffix: &str) -> Self {
        if original.name().is_empty() {
            self
        } else {
            self.named([original.name(), suffix].concat())
        }
    }

    pub fn with_attributes_of(mut self, original: &Self) -> Self {
        self.operation_mut().attribute = original.operation.attribute.clone();
        self
    }

    pub fn with_int(mut self, name: &str, value: i64) -> Self {
        self.set_int(name, value);
        self
    }

    pub fn with_ints(mut self, name: &str, values: &[i64]) -> Self {
        self.set_ints(name, values);
        self
    }

    pub fn set_ints(&mut self, name: &str, values: &[i64]) {
        self.set(name, AttributeType::Ints).ints = values.to_vec();
    }

    pub fn set_int(&mut self, name: &str, value: i64) {
        self.set(name, AttributeType::Int).i = Some(value);
    }

    pub fn set_float(&mut self, name: &str, value: f32) {
        self.set(name, AttributeType::Float).f = Some(value);
    }

    pub fn set_text(&mut self, name: &str, value: &str) {
        self.set(name, AttributeType::String).s = Some(value.into());
    }

    pub fn set_tensor(&mut self, name: &str, value: TensorProto) {
        self.set(name, AttributeType::Tensor).t = Some(Box::new(value));
    }

    pub(super) fn set_op_type(&mut self, op: &str) {
        self.operation_mut().op_type = Some(op.to_owned());
    }

    /// Puts an empty attribute last, in place of any of that name.
    fn set(&mut self, name: &str, kind: AttributeType) -> &mut AttributeProto {
        self.take_attribute(name);
        let attributes = &mut self.operation_mut().attribute;
        let index = attributes.len();
        // Attributes are large, and most nodes have one.
        attributes.reserve_exact(1);
        attributes.push(AttributeProto {
            name: Some(name.to_owned()),
            r#type: Some(kind.into()),
            ..AttributeProto::default()
        });
        &mut attributes[index]
    }

    fn operation_mut(&mut self) -> &mut NodeProto {
        Arc::make_mut(&mut self.operation)
    }
}

/// The operations that recent nodes had, by their encoded form. Even a huge graph has few different ones.
#[derive(Clone, Default)]
pub struct OperationPool(HashMap<Vec<u8>, Arc<NodeProto>>);

impl OperationPool {
    const MAX_ENTRIES: usize = 4096;
    /// A larger operation holds a tensor or a stack trace, and is seldom repeated.
    const MAX_ENTRY_BYTES: usize = 256;

    /// Lets `node` share its operation with an earlier node that has the same.
    pub fn share(&mut self, node: &mut Node) {
        if node.operation.encoded_len() > Self::MAX_ENTRY_BYTES {
            node.operation_mut().attribute.shrink_to_fit();
            return;
        }
        if self.0.len() == Self::MAX_ENTRIES {
            self.0.clear();
        }
        let entry = self.0.entry(node.operation.encode_to_vec());
        node.operation = entry.or_insert_with(|| node.operation.clone()).clone();
    }
}

/// The subgraphs that a node's attributes hold, in order.
pub fn subgraphs_mut(node: &mut NodeProto) -> impl Iterator<Item = &mut GraphProto> {
    node.attribute.iter_mut().flat_map(|attribute| {
        let single = attribute.g.as_deref_mut();
        single.into_iter().chain(&mut attribute.graphs)
    })
}

/// The default domain has two spellings.
pub fn canonical_domain(domain: &str) -> &str {
    if domain.is_empty() { STANDARD } else { domain }
}
