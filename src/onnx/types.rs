//! Works out each value's type from the operators' rules. Files often carry stale or no `value_info`.

use super::proto::TypeProto;
use super::proto::type_proto::Value as Declared;
use super::{DataType, Flow, FlowNode, Graph, Node, Rule, Signature, ValueId};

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

    fn numbered(number: i64) -> Self {
        let element = i32::try_from(number)
            .ok()
            .and_then(|number| DataType::try_from(number).ok());
        element
            .filter(|element| *element != DataType::Undefined)
            .map_or(Self::Unknown, Self::Tensor)
    }

    fn in_sequence(self) -> Self {
        self.element().map_or(Self::Unknown, Self::Sequence)
    }

    fn in_optional(self) -> Self {
        match self {
            Self::Tensor(element) => Self::Optional(element),
            Self::Sequence(element) => Self::OptionalSequence(element),
            _ => Self::Unknown,
        }
    }

    fn sequence_item(self) -> Self {
        if let Self::Sequence(element) = self {
            Self::Tensor(element)
        } else {
            Self::Unknown
        }
    }

    fn optional_content(self) -> Self {
        match self {
            Self::Optional(element) => Self::Tensor(element),
            Self::OptionalSequence(element) => Self::Sequence(element),
            other => other,
        }
    }
}

pub fn infer(graph: &mut Graph) {
    Flow::of(graph).settle(|_, unit| {
        let mut changed = Vec::new();
        for (value, ty) in if unit.is_link {
            across_link(graph, unit)
        } else {
            of_node(graph, &graph[unit.node])
        } {
            if graph[value].ty == Type::Unknown && ty != Type::Unknown {
                graph[value].ty = ty;
                changed.push(value);
            }
        }
        changed
    });
}

fn across_link(graph: &Graph, link: &FlowNode) -> Vec<(ValueId, Type)> {
    // A loop may take an optional and return its content, so the body's result comes first.
    let ty = link
        .inputs()
        .map(|value| graph[value].ty)
        .find(|ty| *ty != Type::Unknown)
        .unwrap_or_default();
    link.writes.iter().map(|value| (*value, ty)).collect()
}

/// What a node's rules say of its outputs, and of inputs that come from unknown operators.
fn of_node(graph: &Graph, node: &Node) -> Vec<(ValueId, Type)> {
    let Some(signature) = Signature::of(graph, node) else {
        return Vec::new();
    };
    let inputs = || {
        node.inputs
            .iter()
            .enumerate()
            .filter_map(|(index, value)| Some((signature.input(index), (*value)?)))
    };
    let by_rule = |rule: Rule| match rule {
        Rule::Fixed(element) => Type::Tensor(element),
        Rule::Variable { .. } => {
            let bound = inputs()
                .filter(|(other, _)| *other == rule)
                .map(|(_, value)| graph[value].ty);
            { bound }
                .find(|ty| *ty != Type::Unknown)
                .unwrap_or_default()
        }
        Rule::Any => Type::Unknown,
    };
    let unknown_inputs = inputs().filter(|(_, value)| graph[*value].ty == Type::Unknown);
    let mut found: Vec<(ValueId, Type)> = unknown_inputs
        .map(|(rule, value)| (value, by_rule(rule)))
        .collect();
    for (index, output) in node.outputs.iter().enumerate() {
        let ty = match by_rule(signature.output(index)) {
            Type::Unknown => by_attribute(graph, node, index).unwrap_or_default(),
            ty => ty,
        };
        found.extend(output.map(|output| (output, ty)));
    }
    found
}

/// The type of an output that no input's type variable settles.
fn by_attribute(graph: &Graph, node: &Node, index: usize) -> Option<Type> {
    use DataType::{Float, Int32, Int64, String, Uint8, Uint32};
    let input = |index| node.input(index).map(|value| graph[value].ty);
    let named = |name| {
        node.int(name)
            .filter(|number| *number != 0)
            .map(Type::numbered)
    };
    let has = |name| node.attribute(name).is_some();
    let tensor_in = |name| Some(Type::Tensor(node.attribute(name)?.t.as_ref()?.element()));
    let either = |condition, yes, no| Type::Tensor(if condition { yes } else { no });
    Some(match node.op_type() {
        "Cast" | "BitCast" | "DequantizeWithOrder" => named("to")?,
        "Constant" => match (
            &graph[node.output(0)?].constant,
            node.attribute("sparse_value"),
        ) {
            (Some(tensor), _) => Type::Tensor(tensor.element()),
            (None, Some(sparse)) => {
                Type::Tensor(sparse.sparse_tensor.as_ref()?.values.as_ref()?.element())
            }
            (None, None) => Type::Tensor(String),
        },
        "ConstantOfShape" => tensor_in("value").unwrap_or(Type::FLOAT),
        "RandomNormal" | "RandomUniform" | "DequantizeBFP" | "GemmFloat8" => {
            named("dtype").unwrap_or(Type::FLOAT)
        }
        "RandomNormalLike" | "RandomUniformLike" | "EyeLike" | "Bernoulli" => {
            named("dtype").or(input(0))?
        }
        "Multinomial" => named("dtype").unwrap_or(Type::Tensor(Int32)),
        "BlackmanWindow" | "HammingWindow" | "HannWindow" | "MelWeightMatrix" => {
            named("output_datatype").unwrap_or(Type::FLOAT)
        }
        "QuantizeLinear" if node.input(2).is_none() => {
            named("output_dtype").unwrap_or(Type::Tensor(Uint8))
        }
        "DequantizeLinear" => named("output_dtype").or(input(1))?,
        "DequantizePacked" | "GatherPacked" => named("output_dtype")?,
        "Pack" => named("output_type")?,
        "LayerNormalization" | "SimplifiedLayerNormalization" if index > 0 => {
            named("stash_type").unwrap_or(Type::FLOAT)
        }
        "GridSample"
        | "LinearAttention"
        | "MultiHeadAttention"
        | "DecoderMaskedMultiHeadAttention"
        | "GroupQueryAttention" => input(0)?,
        "QGemm" if node.input(8).is_none() => Type::FLOAT,
        "MurmurHash3" => either(node.int("positive") == Some(0), Int32, Uint32),
        "SequenceEmpty" => named("dtype").unwrap_or(Type::FLOAT).in_sequence(),
        "SequenceConstruct" | "SplitToSequence" => input(0)?.in_sequence(),
        "SequenceAt" | "ConcatFromSequence" => input(0)?.sequence_item(),
        "SequenceMap" => graph[*graph[*node.bodies.first()?].outputs.get(index)?]
            .ty
            .in_sequence(),
        "Optional" => input(0)
            .or_else(|| Some(Type::declared(node.attribute("type")?.tp.as_deref())))?
            .in_optional(),
        "OptionalGetElement" => input(0)?.optional_content(),
        "LinearClassifier" | "SVMClassifier" | "TreeEnsembleClassifier" => {
            either(has("classlabels_strings"), String, Int64)
        }
        "CategoryMapper" => either(input(0)?.element()? == String, Int64, String),
        "LabelEncoder" if has("values_floats") => Type::FLOAT,
        "LabelEncoder" if has("values_int64s") || has("values_strings") => {
            either(has("values_int64s"), Int64, String)
        }
        "LabelEncoder" => tensor_in("values_tensor")?,
        "CastMap" => match node.text("cast_to") {
            Some(b"TO_STRING") => Type::Tensor(String),
            cast_to => either(cast_to == Some(b"TO_INT64"), Int64, Float),
        },
        _ => return None,
    })
}
