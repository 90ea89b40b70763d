//! The shape of each operator's outputs. A rule gives `None` where even the rank is unknown.

use super::dim::{Dim, broadcast};
use super::operands::{Operands, all_axes, distinct_positions};
use super::{layout, windows};

/// Operators whose outputs all have the shape of the first input.
#[rustfmt::skip]
const SHAPE_KEEPING: &[&str] = &[
    "Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Bernoulli", "BitwiseNot", "Cast", "CastLike", "Ceil",
    "Celu", "Clip", "Cos", "Cosh", "CumSum", "DequantizeLinear", "Dropout", "Elu", "Erf", "Exp", "EyeLike", "Floor",
    "Gelu", "GroupNormalization", "HardSigmoid", "HardSwish", "Hardmax", "Identity", "InstanceNormalization", "IsInf",
    "IsNaN", "LRN", "LeakyRelu", "Log", "LogSoftmax", "LpNormalization", "MeanVarianceNormalization", "Mish", "Neg",
    "Not", "PRelu", "QuantizeLinear", "RMSNormalization", "RandomNormalLike", "RandomUniformLike", "Reciprocal",
    "Relu", "ReverseSequence", "RotaryEmbedding", "Round", "Scatter", "ScatterElements", "ScatterND", "Selu",
    "Shrink", "Sigmoid", "Sign", "Sin", "Sinh", "Softmax", "Softplus", "Softsign", "Sqrt", "Swish", "Tan", "Tanh",
    "ThresholdedRelu", "Trilu",
];

/// Operators that broadcast all their inputs against each other.
#[rustfmt::skip]
const BROADCASTING: &[&str] = &[
    "Add", "And", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Div", "Equal", "Greater", "GreaterOrEqual",
    "Less", "LessOrEqual", "Max", "Mean", "Min", "Mod", "Mul", "Or", "Pow", "Sub", "Sum", "Where", "Xor",
];

pub fn output_shape(operands: &Operands, output: usize) -> Option<Vec<Dim>> {
    if !operands.node.microsoft_op().is_empty() {
        return microsoft_shape(operands, output);
    }
    let like_input = |input| operands.shape(input).map(<[Dim]>::to_vec);
    match operands.node.standard_op() {
        "MatMul" | "MatMulInteger" => matmul(operands.shape(0)?, operands.shape(1)?),
        "QLinearMatMul" => matmul(operands.shape(0)?, operands.shape(3)?),
        "Gemm" => gemm(operands),
        "Einsum" => einsum(operands),
        "LSTM" | "GRU" | "RNN" => recurrent(operands, output),

        "Conv" | "ConvInteger" => windows::conv(operands, 1),
        "QLinearConv" => windows::conv(operands, 3),
        "ConvTranspose" => windows::conv_transpose(operands),
        "MaxPool" | "AveragePool" | "LpPool" => windows::pool(operands),
        "GlobalMaxPool" | "GlobalAveragePool" | "GlobalLpPool" => windows::global_pool(operands),
        "Resize" | "Upsample" => windows::resize(operands),

        "Reshape" => layout::reshape(operands),
        "Flatten" => layout::flatten(operands),
        "Squeeze" => layout::squeeze(operands),
        "Unsqueeze" => layout::unsqueeze(operands),
        "Transpose" => layout::transpose(operands),
        "Concat" => layout::concat(operands),
        "Split" => layout::split(operands, output),
        "Slice" => layout::slice(operands),
        "Gather" => layout::gather(operands),
        "GatherElements" => like_input(1),
        "GatherND" => layout::gather_nd(operands),
        "Expand" => Some(broadcast(operands.shape(0)?, &operands.vector(1)?)),
        "Tile" => layout::tile(operands),
        "Pad" => layout::pad(operands),
        "DepthToSpace" => layout::depth_to_space(operands),
        "SpaceToDepth" => layout::space_to_depth(operands),

        "ReduceL1" | "ReduceL2" | "ReduceLogSum" | "ReduceLogSumExp" | "ReduceMax"
        | "ReduceMean" | "ReduceMin" | "ReduceProd" | "ReduceSum" | "ReduceSumSquare" => {
            reduce(operands)
        }
        "ArgMax" | "ArgMin" => reduce_axes(operands, &[operands.node.int("axis").unwrap_or(0)]),
        "TopK" => top_k(operands),

        "BatchNormalization" if output > 0 => like_input(3),
        "LayerNormalization" | "SimplifiedLayerNormalization" if output > 0 => {
            norm_statistics(operands)
        }
        "DynamicQuantizeLinear" if output > 0 => Some(Vec::new()),
        "BatchNormalization"
        | "LayerNormalization"
        | "SimplifiedLayerNormalization"
        | "DynamicQuantizeLinear" => like_input(0),

        "Shape" => {
            let length = selected_sizes(operands).map(|sizes| sizes.len() as i64);
            Some(vec![length.into()])
        }
        "Size" => Some(Vec::new()),
        "ConstantOfShape" => operands.vector(0),
        "Range" => Some(vec![range_length(operands).unwrap_or(Dim::Unknown)]),
        "NonZero" => match operands.shape(0)?.len() {
            0 => Some(vec![Dim::Unknown; 2]),
            rank => Some(vec![Dim::Fixed(rank as i64), Dim::Unknown]),
        },
        "If" => either_branch(operands, output),

        op if SHAPE_KEEPING.contains(&op) => like_input(0),
        op if BROADCASTING.contains(&op) => elementwise(operands),
        _ => None,
    }
}

fn microsoft_shape(operands: &Operands, output: usize) -> Option<Vec<Dim>> {
    if output > 0 {
        return None;
    }
    let mut result = operands.shape(0)?.to_vec();
    match operands.node.op_type() {
        "MatMulNBits" => *result.last_mut()? = Dim::Fixed(operands.node.int("N")?),
        "BiasGelu"
        | "DequantizeLinear"
        | "FastGelu"
        | "Gelu"
        | "QuantizeLinear"
        | "QuickGelu"
        | "RotaryEmbedding"
        | "SkipLayerNormalization"
        | "SkipSimplifiedLayerNormalization" => {}
        _ => return None,
    }
    Some(result)
}

fn elementwise(operands: &Operands) -> Option<Vec<Dim>> {
    let mut result = Vec::new();
    for input in 0..operands.node.inputs.len() {
        result = broadcast(&result, operands.shape(input)?);
    }
    Some(result)
}

fn matmul(left: &[Dim], right: &[Dim]) -> Option<Vec<Dim>> {
    // An operand with one axis is a vector, and adds no axis to the result.
    match (left, right) {
        ([], _) | (_, []) => None,
        ([outer @ .., _], [_]) => Some(outer.to_vec()),
        ([_], [batch @ .., _, columns]) => Some([batch, std::slice::from_ref(columns)].concat()),
        ([left_batch @ .., rows, _], [right_batch @ .., _, columns]) => {
            let mut result = broadcast(left_batch, right_batch);
            result.extend([rows.clone(), columns.clone()]);
            Some(result)
        }
    }
}

fn gemm(operands: &Operands) -> Option<Vec<Dim>> {
    // From opset 29 on, the first operand may have any rank.
    if operands.opset >= 29 && operands.shape(0)?.len() != 2 {
        return None;
    }
    let size = |input, axis: usize| match operands.shape(input) {
        Some(shape) if shape.len() == 2 => shape[axis].clone(),
        _ => Dim::Unknown,
    };
    let rows = size(0, usize::from(operands.flag("transA", false)));
    let columns = size(1, usize::from(!operands.flag("transB", false)));
    Some(vec![rows, columns])
}

/// Only equations that spell out their result and have no ellipsis.
fn einsum(operands: &Operands) -> Option<Vec<Dim>> {
    let equation = str::from_utf8(operands.node.text("equation")?).ok()?;
    let equation = equation.replace(' ', "");
    let (terms, letters) = equation.split_once("->")?;
    if equation.contains('.') {
        return None;
    }
    let mut result = Vec::new();
    for letter in letters.bytes() {
        let mut size = vec![Dim::Fixed(1)];
        for (input, term) in terms.split(',').enumerate() {
            if let Some(axis) = term.bytes().position(|other| other == letter) {
                size = broadcast(&size, operands.shape(input)?.get(axis..=axis)?);
            }
        }
        result.append(&mut size);
    }
    Some(result)
}

fn recurrent(operands: &Operands, output: usize) -> Option<Vec<Dim>> {
    let unknown = vec![Dim::Unknown; 3];
    let [first, second, _] = operands.shape(0).unwrap_or(&unknown) else {
        return None;
    };
    let (first, second) = (first.clone(), second.clone());
    let is_bidirectional = operands.node.text("direction") == Some(b"bidirectional");
    let directions = Dim::Fixed(if is_bidirectional { 2 } else { 1 });
    let hidden = Dim::from(operands.node.int("hidden_size"));
    let is_batch_first = operands.flag("layout", false);
    Some(match (output, is_batch_first) {
        (0, false) => vec![first, directions, second, hidden],
        (0, true) => vec![first, second, directions, hidden],
        (_, false) => vec![directions, second, hidden],
        (_, true) => vec![first, directions, hidden],
    })
}

fn reduce(operands: &Operands) -> Option<Vec<Dim>> {
    let input = operands.shape(0)?;
    let Some(axes) = operands.list("axes", 1) else {
        if operands.flag("keepdims", true) {
            return Some(vec![Dim::Unknown; input.len()]);
        }
        return None;
    };
    let axes = axes.or(Vec::new());
    if axes.is_empty() && !operands.flag("noop_with_empty_axes", false) {
        return reduce_axes(operands, &all_axes(input.len()));
    }
    reduce_axes(operands, &axes)
}

fn reduce_axes(operands: &Operands, axes: &[i64]) -> Option<Vec<Dim>> {
    let mut result = operands.shape(0)?.to_vec();
    let axes = distinct_positions(axes, result.len())?;
    if !operands.flag("keepdims", true) {
        return Some(layout::without_axes(&result, &axes));
    }
    for axis in axes {
        result[axis] = Dim::Fixed(1);
    }
    Some(result)
}

fn top_k(operands: &Operands) -> Option<Vec<Dim>> {
    let mut result = operands.shape(0)?.to_vec();
    let axis = operands.axis(-1, result.len())?;
    result[axis] = match operands.scalar(1) {
        Some(count) => count.clone(),
        None => operands.node.int("k").into(),
    };
    Some(result)
}

fn norm_statistics(operands: &Operands) -> Option<Vec<Dim>> {
    let mut result = operands.shape(0)?.to_vec();
    let axis = operands.axis(-1, result.len())?;
    result[axis..].fill(Dim::Fixed(1));
    Some(result)
}

/// The sizes that a Shape node returns.
pub fn selected_sizes<'a>(operands: &'a Operands) -> Option<&'a [Dim]> {
    let input = operands.shape(0)?;
    let rank = input.len() as i64;
    let clamp = |axis: i64| (if axis < 0 { axis + rank } else { axis }).clamp(0, rank) as usize;
    let start = clamp(operands.node.int("start").unwrap_or(0));
    let end = clamp(operands.node.int("end").unwrap_or(rank));
    Some(input.get(start..end).unwrap_or_default())
}

fn range_length(operands: &Operands) -> Option<Dim> {
    let distance = operands.scalar(1)?.minus(operands.scalar(0)?);
    let step = operands.scalar(2)?.fixed()?;
    match distance {
        Dim::Fixed(distance) if step != 0 => {
            if distance.signum() != step.signum() {
                return Some(Dim::Fixed(0));
            }
            let length = distance.unsigned_abs().div_ceil(step.unsigned_abs());
            Some(i64::try_from(length).ok().into())
        }
        Dim::Symbol(_) if step == 1 => Some(distance),
        _ => None,
    }
}

fn either_branch(operands: &Operands, output: usize) -> Option<Vec<Dim>> {
    let result_of = |attribute| {
        let branch = operands.node.body(attribute)?;
        let result = operands.graph[branch].outputs.get(output)?;
        Some(operands.known.get(result)?.shape.clone())
    };
    match operands.scalar(0).and_then(Dim::fixed) {
        Some(0) => return result_of("else_branch"),
        Some(_) => return result_of("then_branch"),
        None => {}
    }
    let when_true = result_of("then_branch")?;
    let when_false = result_of("else_branch")?;
    if when_true.len() != when_false.len() {
        return None;
    }
    let pairs = when_true.iter().zip(&when_false);
    Some(pairs.map(|(left, right)| left.either(right)).collect())
}
