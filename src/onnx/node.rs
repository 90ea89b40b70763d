//! A node of the editable graph, and its attributes.

use super::proto::attribute_proto::AttributeType;
use super::proto::{AttributeProto, NodeProto};
use super::{DataType, ScopeId, TensorProto, ValueId};

pub const MICROSOFT: &str = "com.microsoft";

#[derive(Clone, Default)]
pub struct Node {
    /// Everything but inputs, outputs and the content of subgraphs.
    pub(super) proto: NodeProto,
    /// `None` is an optional slot left empty.
    pub inputs: Vec<Option<ValueId>>,
    pub outputs: Vec<Option<ValueId>>,
    pub scope: ScopeId,
    /// Subgraphs, in the order of their attributes.
    pub bodies: Vec<ScopeId>,
}

impl Node {
    pub fn new<I: Into<Option<ValueId>>>(op: &str, inputs: impl IntoIterator<Item = I>) -> Self {
        let proto = NodeProto {
            op_type: Some(op.to_owned()),
            ..NodeProto::default()
        };
        Self {
            proto,
            inputs: inputs.into_iter().map(Into::into).collect(),
            ..Self::default()
        }
    }

    pub fn microsoft<I: Into<Option<ValueId>>>(
        op: &str,
        inputs: impl IntoIterator<Item = I>,
    ) -> Self {
        let mut node = Self::new(op, inputs);
        node.proto.domain = Some(MICROSOFT.to_owned());
        node
    }

    pub fn cast(input: ValueId, to: DataType) -> Self {
        Self::new("Cast", [input]).with_int("to", to as i64)
    }

    pub fn name(&self) -> &str {
        self.proto.name()
    }

    pub fn op_type(&self) -> &str {
        self.proto.op_type()
    }

    pub fn domain(&self) -> &str {
        canonical_domain(self.proto.domain())
    }

    /// The operator if ONNX itself defines it, and otherwise an empty string.
    pub fn standard_op(&self) -> &str {
        if self.domain() == "ai.onnx" {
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
        self.proto
            .attribute
            .iter()
            .find(|attribute| attribute.name() == name)
    }

    pub fn int(&self, name: &str) -> Option<i64> {
        self.attribute(name).map(AttributeProto::i)
    }

    pub fn ints(&self, name: &str) -> Option<&[i64]> {
        Some(&self.attribute(name)?.ints)
    }

    /// The subgraph that an attribute holds, such as `then_branch`.
    pub fn body(&self, name: &str) -> Option<ScopeId> {
        let mut index = 0;
        for attribute in &self.proto.attribute {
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
        let index = self
            .proto
            .attribute
            .iter()
            .position(|attribute| attribute.name() == name)?;
        Some(self.proto.attribute.remove(index))
    }

    /// An empty name leaves the node unnamed.
    pub fn named(mut self, name: impl Into<String>) -> Self {
        self.proto.name = Some(name.into()).filter(|name| !name.is_empty());
        self
    }

    /// Names this node after the one that it stands in for. The stand-in of an unnamed node has no name either.
    pub fn named_after(self, original: &Self, suffix: &str) -> Self {
        if original.name().is_empty() {
            self
        } else {
            self.named(format!("{}{suffix}", original.name()))
        }
    }

    pub fn with_attributes_of(mut self, original: &Self) -> Self {
        self.proto.attribute = original.proto.attribute.clone();
        self
    }

    pub fn with_int(mut self, name: &str, value: i64) -> Self {
        self.set_int(name, value);
        self
    }

    pub fn with_ints(mut self, name: &str, values: &[i64]) -> Self {
        self.set(name, AttributeType::Ints).ints = values.to_vec();
        self
    }

    pub fn set_int(&mut self, name: &str, value: i64) {
        self.set(name, AttributeType::Int).i = Some(value);
    }

    pub fn set_text(&mut self, name: &str, value: &str) {
        self.set(name, AttributeType::String).s = Some(value.into());
    }

    pub fn set_tensor(&mut self, name: &str, value: TensorProto) {
        self.set(name, AttributeType::Tensor).t = Some(Box::new(value));
    }

    fn set(&mut self, name: &str, kind: AttributeType) -> &mut AttributeProto {
        self.take_attribute(name);
        let attributes = &mut self.proto.attribute;
        let index = attributes.len();
        // Attributes are large, and most nodes have one.
        attributes.reserve_exact(1);
        attributes.push(AttributeProto {
            name: Some(name.to_owned()),
            r#type: Some(kind.into()),
            ..Default::default()
        });
        &mut attributes[index]
    }
}

/// The default domain has two spellings.
pub fn canonical_domain(domain: &str) -> &str {
    if domain.is_empty() { "ai.onnx" } else { domain }
}
