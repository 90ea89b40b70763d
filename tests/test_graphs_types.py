"""Every op finds the type of each value, whichever operator made it."""

import numpy as np
import onnx
import pytest

from support.graphs import case, matrix, nodes, normal, op_types
from support.judge import STEPS, Batch, assert_close, assert_converted, large_floats, run

QUANTIZERS = "nbits bnb4 int8-weights"


def between(body, io="(M x) => (M y)", **options):
    """`body` turns `h` into `g`, between two layers."""
    return case(f"h = MatMul(x, w1) {body} y = MatMul(g, w2)", io, **options)


def sparse():
    result = between("g = Add(h, b)")
    graph = result.model.graph
    graph.initializer.remove(next(tensor for tensor in graph.initializer if tensor.name == "b"))
    values, places = (onnx.numpy_helper.from_array(array) for array in (np.float32([2, -3]), np.int64([5, 40])))
    tensor = onnx.helper.make_sparse_tensor(values, places, [64])
    graph.node.insert(0, onnx.helper.make_node("Constant", [], ["b"], sparse_value=tensor))
    return result


def stale():
    """Declarations of values that are gone, and one without an element type."""
    result = between("g = Relu(h)", declare="M h")
    result.model.graph.value_info.append(onnx.helper.make_tensor_value_info("gone", onnx.TensorProto.INT8, [3]))
    result.model.graph.value_info.append(onnx.helper.make_empty_tensor_value_info("g"))
    return result


def stale_clash():
    """Declarations of values that are gone, under the names that the ops make up."""
    result = between("g = Relu(h)")
    for name in ["x_fp16", "x_quantized", "w1_Q4", "w1_q", "w1_absmax", "y_fp16"]:
        result.model.graph.value_info.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.BOOL, [3]))
    return result


CASES = {
    "casts": between(
        "f = Cast<to=1>(h) m = Cast<to=1>(keep) g = Mul(f, m)",
        "(M x, int64[8,1] keep) => (M y)",
        keep=[[1], [0]] * 4,
    ),
    "cast_like": between(
        "k = CastLike(three, h) d = CastLike(h, wide) e = CastLike(d, x) g = Mul(e, k)", three=3, wide=np.float64(0)
    ),
    "through_double": between("d = Cast<to=11>(h) e = Tanh(d) g = Cast<to=1>(e)"),
    "through_text": between("s = Cast<to=8>(h) g = Cast<to=1>(s)"),
    "default_fills": between(
        """s = Shape(h) z = ConstantOfShape(s) o = ConstantOfShape<value=float[1]{0.5}>(s)
        k = Constant<value_float=1.5>() l = Constant<value_floats=[0.25]>() t = Sum(h, z, o, l) g = Mul(t, k)"""
    ),
    "random": between(
        """n = RandomNormalLike<dtype=1>(h) u = RandomUniformLike(h) r = RandomNormal<shape=[8,64]>()
        v = RandomUniform<shape=[64]>() s = Sum(n, u, r, v) z = Mul(s, zero) g = Add(h, z)""",
        zero=0.0,
    ),
    "eye_one_hot_window": between(
        """e = EyeLike(h) o = OneHot(ids, size, pair) n = HannWindow(size) g = Sum(h, e, o, n)""",
        ids=list(range(8)),
        size=64,
        pair=[0.0, 2.0],
    ),
    "order_statistics": between(
        "l = Min(h, top) m = Max(l, low) c = CumSum(m, axis) s, i = TopK(c, k) g = Mul(s, top)",
        top=2.0,
        low=-1.0,
        axis=0,
        k=[64],
    ),
    "resize": case(
        'h = MatMul(x, w) s = Concat<axis=0>(one, more) y = Resize<mode="linear">(h, , s)',
        "(float[6,64] x) => (float[rows,64] y)",
        one=[4 / 3],
        more=[1.0],
    ),
    "norm_statistics": between("n, m, d = LayerNormalization(h, gain, b) g = Sum(n, m, d)", gain=1 + normal(64) / 9),
    "batch_norm": between("g = BatchNormalization(h, gain, b, b1, gain)", gain=1 + normal(64) / 9),
    "batch_norm_13": between("g = BatchNormalization(h, gain, b, b1, gain)", gain=1 + normal(64) / 9, opset=13),
    "sequences": between(
        """e = SequenceEmpty() s = SequenceInsert(e, h) t = SequenceInsert(s, x) a = SequenceAt(t, zero)
        p = SplitToSequence(a) g = ConcatFromSequence<axis=0>(p)""",
        zero=0,
    ),
    "sequence_output": case("h = MatMul(x, w) y = SequenceConstruct(h, x)", "(M x) => (seq(M) y)"),
    "sequence_map": between(
        """s = SequenceConstruct(h, x) t = SequenceMap<body=each (M i) => (M o) { o = MatMul(i, w3) }>(s)
        g = SequenceAt(t, zero)""",
        zero=0,
    ),
    "optionals": between("o = Optional(h) p = OptionalHasElement(o) e = OptionalGetElement(o) g = Where(p, e, x)"),
    "ml_scaler": between('s = ai.onnx.ml.Scaler<offset=[0.5], scale=[2.0]>(h) g = ai.onnx.ml.Normalizer<norm="L2">(s)'),
    "ml_labels": between(
        "e = ai.onnx.ml.LabelEncoder<keys_int64s=[1,2], values_floats=[0.5,2.0]>(ids) g = Mul(h, e)",
        "(M x, int64[8,1] ids) => (M y)",
        ids=[[1], [2]] * 4,
    ),
    "ml_zip_map": case(
        "h = MatMul(x, w) y = ai.onnx.ml.ZipMap<classlabels_int64s=[0,1,2]>(h)",
        "(float[8,2048] x) => (seq(map(int64, float[])) y)",
        x=normal(8, 2048) + 1,
        w=matrix(2048, 3) + 0.01,
    ),
    "ms_activations": between(
        "a = com.microsoft.Gelu(h) c = com.microsoft.BiasGelu(a, b) g = com.microsoft.FastGelu(c, b)"
    ),
    "ms_quick_gelu": between("g = com.microsoft.QuickGelu(h)"),
    "ms_fused_matmul": between(
        "g = com.microsoft.FusedMatMul<alpha=0.5>(h, w3)", spared_by=f"{QUANTIZERS} int8-dynamic"
    ),
    "ms_fused_gemm": between('g = com.microsoft.FusedGemm<activation="Relu">(h, w3, b)', spared_by="all"),
    "ms_skip_norm": between(
        "n, , , s = com.microsoft.SkipLayerNormalization(h, x, gain, b) g = Add(n, s)",
        "(float[2,4,64] x) => (float[2,4,64] y)",
        gain=1 + normal(64) / 9,
    ),
    "ms_attention": between(
        "g = com.microsoft.Attention<num_heads=4>(h, qkv, bias)",
        "(float[2,4,64] x) => (float[2,4,64] y)",
        qkv=matrix(64, 192) / 2,
        bias=normal(192) / 9,
        spared_by=QUANTIZERS,
    ),
    "ms_multi_head": between(
        "g = com.microsoft.MultiHeadAttention<num_heads=4>(h, x, h)", "(float[2,4,64] x) => (float[2,4,64] y)"
    ),
    "partly_half": between(
        "l = Cast<to=10>(h) m = MatMul(l, w) g = Cast<to=1>(m)", w=matrix(64, 64).astype(np.float16)
    ),
    "half_round_trip_read_in_branch": case(
        """l = Cast<to=10>(x) f = Cast<to=1>(l) m = MatMul(f, w1)
        y = If<then_branch=yes () => (M t) { p = MatMul(f, w2) t = Add(p, m) },
        else_branch=no () => (M e) { e = CumSum(f, zero) }>(flag)""",
        "(M x, bool flag) => (M y)",
        flag=True,
        zero=0,
    ),
    "sparse_constant": sparse(),
    "ms_rotary": between(
        "g = com.microsoft.RotaryEmbedding(h, start, cos, sin)",
        "(float[2,4,64] x) => (float[2,4,64] y)",
        start=[2],
        cos=np.cos(normal(9, 8)),
        sin=np.sin(normal(9, 8)),
    ),
    "ms_group_query": between(
        "g, k, v = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=4>(h, x, h, , , last, total)",
        "(float[1,4,64] x) => (float[1,4,64] y)",
        last=np.int32([3]),
        total=np.int32(4),
    ),
    "ms_embed_layer_norm": case(
        "e, n = com.microsoft.EmbedLayerNormalization(ids, , w1, w2, , gain, b) y = MatMul(e, w3)",
        "(int32[1,3] ids) => (float[1,3,64] y)",
        ids=np.int32([[4, 0, 9]]),
        gain=1 + normal(64) / 9,
        spared_by=QUANTIZERS,
    ),
    "wholly_half": case(
        "h = MatMul(x, w) y = Gemm<alpha=0.5>(h, w, b)",
        "(float16[8,64] x) => (float16[8,64] y)",
        w=matrix(64, 64).astype(np.float16),
        b=normal(64).astype(np.float16),
    ),
    "half_table": case(
        "e = Gather(w, ids) y = MatMul(e, w)",
        "(int64[3] ids) => (float16[3,64] y)",
        ids=[1, 5, 9],
        w=matrix(64, 64).astype(np.float16),
    ),
    "double_weights": case("y = MatMul(x, w)", "(double[8,64] x) => (double[8,64] y)", w=matrix(64, 64).astype(float)),
    "integer_weights": case(
        "y = MatMul(x, w)",
        "(int32[8,64] x) => (int32[8,64] y)",
        x=normal(8, 64, scale=9).astype(np.int32),
        w=normal(64, 64, scale=9).astype(np.int32),
    ),
    # These quantize the input itself, since rounding would magnify any change before it.
    "qdq": case(
        """q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z) v = DequantizeLinear(codes, t)
        g = MatMul(a, v) y = MatMul(g, w)""",
        x=normal(8, 64).astype(np.float16).astype(np.float32),
        s=0.03,
        z=np.uint8(128),
        t=0.004,
        codes=normal(64, 64, scale=30).astype(np.int8),
    ),
    "dynamically_quantized": case(
        """q, s, z = DynamicQuantizeLinear(x) i = MatMulInteger(q, codes, z) f = Cast<to=1>(i)
        both = Mul(s, t) g = Mul(f, both) y = MatMul(g, w)""",
        x=normal(8, 64).astype(np.float16).astype(np.float32),
        t=0.004,
        codes=normal(64, 64, scale=20).astype(np.int8),
    ),
    "declared_everywhere": between("g = Relu(h)", declare="M h, M g, float[64,64] w1"),
    "stale_declarations": stale(),
    "stale_clashing_declarations": stale_clash(),
}


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    return Batch(tmp_path_factory.mktemp("graphs"), CASES, STEPS)


@pytest.mark.parametrize("variant", STEPS)
@pytest.mark.parametrize("name", CASES)
def test_conversion(batch, name, variant):
    assert_converted(batch, name, CASES[name], variant)


def test_unknown_operator_keeps_its_float32_boundary(tmp_path):
    source = between("u = vendor.Mystery(h, b) g = Relu(u)")
    batch = Batch(tmp_path, {"m": source}, STEPS)
    for variant in ["q4", "bnb4", "fp16", "q4f16", "int8", "weights"]:
        result = batch.load("m", variant)
        onnx.checker.check_model(result, full_check=True)
        assert not large_floats(result), variant
        # Stands in for the vendor's kernel with an operator that takes only float32.
        (unknown,) = (node for node in nodes(result) if node.domain == "vendor")
        unknown.op_type, unknown.domain = "Sum", ""
        unknown.input.append("zero")
        result.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(0), "zero"))
        twin = between("u = Add(h, b) g = Relu(u)")
        assert_close(run(twin.model, twin.feeds), run(result, twin.feeds), 0.25)


def test_any_op_runs_on_the_result_of_any_other(tmp_path):
    source = case(
        "e = Gather(w, ids) h = MatMul(e, w1) a = Gemm<transB=1>(h, w2, b) r = Relu(a) y = MatMul(r, w3)",
        "(int64[8] ids) => (M y)",
        ids=list(range(8)),
    )
    firsts = {name: STEPS[name] for name in ["q4", "bnb4", "fp16", "int8", "weights"]}
    seconds = {f"{a}_{b}": step | {"from": a} for a in firsts for b, step in firsts.items()}
    batch = Batch(tmp_path, {"m": source}, firsts | seconds)
    for name in seconds:
        result = batch.load("m", name)
        onnx.checker.check_model(result, full_check=True)
        assert_close(run(source.model, source.feeds), run(result, source.feeds), 0.25)
    for name in firsts:
        assert sorted(op_types(batch.load("m", f"{name}_{name}"))) == sorted(op_types(batch.load("m", name))), name
