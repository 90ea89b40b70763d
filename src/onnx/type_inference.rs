//! Works out each value's type from the operators' rules. Files often carry stale or no `value_info`.

use super::flow::{Flow, FlowNode};
use super::graph::Graph;
use super::ids::ValueId;
use super::node::Node;
use super::proto::DataType;
use super::signature::{Rule, Signature};
use super::types::Type;

pub fn infer_types(graph: &mut Graph) {
    Flow::of(graph).settle(|_, unit| apply_rules(graph, unit));
}

/// Gives types to the values around `unit` that have none, and returns those values.
fn apply_rules(graph: &mut Graph, unit: &FlowNode) -> Vec<ValueId> {
    let found = if unit.is_link {
        across_link(graph, unit)
    } else {
        of_node(graph, &graph[unit.node])
    };
    let mut changed = Vec::new();
    for (value, ty) in found {
        if graph[value].ty == Type::Unknown && ty != Type::Unknown {
            graph[value].ty = ty;
            changed.push(value);
        }
    }
    changed
}

fn across_link(graph: &Graph, link: &FlowNode) -> Vec<(ValueId, Type)> {
    // A loop may take an optional and return its content, so the body's result comes first.
    let mut types = link.inputs().map(|value| graph[value].ty);
    let ty = types.find(|ty| *ty != Type::Unknown).unwrap_or_default();
    link.writes.iter().map(|value| (*value, ty)).collect()
}

/// What a node's rules say of its outputs, and of inputs that come from unknown operators.
fn of_node(graph: &Graph, node: &Node) -> Vec<(ValueId, Type)> {
    let mut found = Vec::new();
    let Some(signature) = Signature::of(graph, node) else {
        return found;
    };
    for (index, input) in node.inputs.iter().enumerate() {
        if let Some(input) = *input
            && graph[input].ty == Type::Unknown
        {
            found.push((
                input,
                by_rule(graph, node, signature, signature.input(index)),
            ));
        }
    }
    for (index, output) in node.outputs.iter().enumerate() {
        let Some(output) = *output else {
            continue;
        };
        if graph[output].ty != Type::Unknown {
            continue;
        }
        let ty = match by_rule(graph, node, signature, signature.output(index)) {
            Type::Unknown => by_attribute(graph, node, index).unwrap_or_default(),
            ty => ty,
        };
        found.push((output, ty));
    }
    found
}

/// A fixed type, or that of the first input with the same type variable whose type is known.
fn by_rule(graph: &Graph, node: &Node, signature: &Signature, rule: Rule) -> Type {
    match rule {
        Rule::Fixed(element) => Type::Tensor(element),
        Rule::Any => Type::Unknown,
        Rule::Variable { .. } => (0..node.inputs.len())
            .filter(|index| signature.input(*index) == rule)
            .filter_map(|index| node.input(index))
            .map(|input| graph[input].ty)
            .find(|ty| *ty != Type::Unknown)
            .unwrap_or_default(),
    }
}

/// The type of an output that no input's type variable settles.
fn by_attribute(graph: &Graph, node: &Node, index: usize) -> Option<Type> {
    use DataType::{Float, Int32, Int64, String, Uint8, Uint32};
    let input = |index| node.input(index).map(|value| graph[value].ty);
    let named = |name| type_in_attribute(node, name);
    let has = |name| node.attribute(name).is_some();
    let tensor_in = |name| Some(Type::Tensor(node.attribute(name)?.t.as_ref()?.element()));
    let either = |condition, yes, no| Type::Tensor(if condition { yes } else { no });
    Some(match node.op_type() {
        "Cast" | "BitCast" | "DequantizeWithOrder" => named("to")?,
        "Constant" => Type::Tensor(constant_element(graph, node)?),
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
        "SequenceMap" => {
            let body = &graph[*node.bodies.first()?];
            graph[*body.outputs.get(index)?].ty.in_sequence()
        }
        "Optional" => match input(0) {
            Some(content) => content.in_optional(),
            None => Type::declared(node.attribute("type")?.tp.as_deref()).in_optional(),
        },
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

/// The type that an attribute such as `to` or `dtype` names. Zero stands for the operator's default.
fn type_in_attribute(node: &Node, name: &str) -> Option<Type> {
    match node.int(name)? {
        0 => None,
        number => Some(Type::numbered(number)),
    }
}

fn constant_element(graph: &Graph, node: &Node) -> Option<DataType> {
    if let Some(tensor) = graph.constant(node.output(0)?) {
        return Some(tensor.element());
    }
    match node.attribute("sparse_value") {
        Some(sparse) => Some(sparse.sparse_tensor.as_ref()?.values.as_ref()?.element()),
        None => Some(DataType::String),
    }
}
