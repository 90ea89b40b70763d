//! The type of a value.

use super::proto::type_proto::Value as Declared;
use super::proto::{DataType, TypeProto};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Type {
    /// The result of an unknown operator, a map, or another type that no op changes.
    #[default]
    Unknown,
    Tensor(DataType),
    Sequence(DataType),
    Optional(DataType),
    OptionalSequence(DataType),
}

impl Type {
    pub const FLOAT: Self = Self::Tensor(DataType::Float);

    pub(super) fn declared(proto: Option<&TypeProto>) -> Self {
        match proto.and_then(|proto| proto.value.as_ref()) {
            Some(Declared::TensorType(tensor)) => Self::numbered(tensor.elem_type().into()),
            Some(Declared::SequenceType(sequence)) => {
                Self::declared(sequence.elem_type.as_deref()).in_sequence()
            }
            Some(Declared::OptionalType(optional)) => {
                Self::declared(optional.elem_type.as_deref()).in_optional()
            }
            _ => Self::Unknown,
        }
    }

    /// The element type, if this is a plain tensor.
    pub fn element(self) -> Option<DataType> {
        if let Self::Tensor(element) = self {
            Some(element)
        } else {
            None
        }
    }

    /// A tensor of the element type that has this number in the schema.
    pub(super) fn numbered(number: i64) -> Self {
        match i32::try_from(number).map(DataType::try_from) {
            Ok(Ok(element)) if element != DataType::Undefined => Self::Tensor(element),
            _ => Self::Unknown,
        }
    }

    pub(super) fn in_sequence(self) -> Self {
        self.element().map_or(Self::Unknown, Self::Sequence)
    }

    pub(super) fn in_optional(self) -> Self {
        match self {
            Self::Tensor(element) => Self::Optional(element),
            Self::Sequence(element) => Self::OptionalSequence(element),
            _ => Self::Unknown,
        }
    }

    pub(super) fn sequence_item(self) -> Self {
        if let Self::Sequence(element) = self {
            Self::Tensor(element)
        } else {
            Self::Unknown
        }
    }

    pub(super) fn optional_content(self) -> Self {
        match self {
            Self::Optional(element) => Self::Tensor(element),
            Self::OptionalSequence(element) => Self::Sequence(element),
            other => other,
        }
    }
}
