"""What half precision ruins stays in float32, at the cost of few Casts. Judged in true fp16."""

import numpy as np
import onnx
import pytest

from support.graphs import case, constants, matrix, normal, op_types
from support.judge import STEPS, Batch, assert_close, large_floats, run, run_in_true_fp16

LOWEST = float(np.finfo(np.float32).min)
NUMBERS = {"one": 1.0, "two": 2.0, "half": 0.5, "minus_half": -0.5, "zero": 0.0, "last": [-1], "first": [0]}

# Each turns `h` into `n`.
NORMS = {
    "rms_pow": "p = Pow(h, two) m = ReduceMean<axes=[-1]>(p) e = Add(m, eps) r = Sqrt(e) n = Div(h, r)",
    "rms_mul": "p = Mul(h, h) m = ReduceMean<axes=[-1]>(p) e = Add(m, eps) r = Sqrt(e) i = Reciprocal(r) n = Mul(h, i)",
    "rms_one_over": """p = Pow(h, two) m = ReduceMean<axes=[-1]>(p) e = Add(m, eps) r = Sqrt(e) i = Div(one, r)
        n = Mul(i, h)""",
    "rms_negative_power": """p = Pow(h, two) m = ReduceMean<axes=[-1]>(p) e = Add(m, eps)
        i = Pow(e, minus_half) n = Mul(h, i)""",
    "rms_between_casts": """f = Cast<to=1>(h) p = Pow(f, whole_two) m = ReduceMean<axes=[-1]>(p)
        e = Add(m, eps) r = Sqrt(e)
        d = Div(f, r) n = Cast<to=1>(d)""",
    "rms_copies": """c = Identity(h) p = Mul(h, c) m = ReduceMean<axes=[-1]>(p) e = Add(m, eps) r = Sqrt(e)
        n = Div(h, r)""",
    "layer": """u = ReduceMean<axes=[-1]>(h) d = Sub(h, u) p = Pow(d, two) m = ReduceMean<axes=[-1]>(p) e = Add(m, eps)
        r = Sqrt(e) n = Div(d, r)""",
    "layer_two_differences": """u = ReduceMean<axes=[-1]>(h) d = Sub(h, u) c = Sub(h, u) p = Mul(d, c)
        m = ReduceMean<axes=[-1]>(p) e = Add(m, eps) r = Sqrt(e) n = Div(d, r)""",
    "layer_tensorflow": """u = ReduceMean<axes=[-1]>(h) d = Sub(h, u) p = Mul(d, d) m = ReduceMean<axes=[-1]>(p)
        e = Add(m, eps) r = Sqrt(e) i = Reciprocal(r) g = Mul(i, gain) a = Mul(h, g) c = Mul(u, g) n = Sub(a, c)""",
    "layer_two_moments": """u = ReduceMean<axes=[-1]>(h) p = Mul(h, h) m = ReduceMean<axes=[-1]>(p) q = Mul(u, u)
        v = Sub(m, q) k = Max(v, zero) e = Add(k, eps) r = Sqrt(e) d = Sub(h, u) n = Div(d, r)""",
    "l2_reduce": "r = ReduceL2<axes=[-1]>(h) c = Clip(r, eps) s = Shape(h) e = Expand(c, s) n = Div(h, e)",
    "l2_sum_square": "p = ReduceSumSquare<axes=[-1]>(h) e = Max(p, eps) r = Sqrt(e) n = Div(h, r)",
    "l2_abs_pow": "a = Abs(h) p = Pow(a, two) s = ReduceSum(p, last) r = Pow(s, half) e = Add(r, eps) n = Div(h, e)",
    "l2_einsum": """p = Einsum<equation="ij,ij->i">(h, h) u = Unsqueeze(p, last) e = Add(u, eps) r = Sqrt(e)
        n = Div(h, r)""",
    "l1": "a = Abs(h) s = ReduceSum(a, last) e = Add(s, eps) d = Div(h, e) n = Mul(d, gain)",
}
# Each turns the scores `s` into `masked`, and hides the keys whose `keep` is 0.
MASKS = {
    "constant": "masked = Add(s, causal)",
    "scaled_input": "k = Cast<to=1>(keep) i = Sub(one, k) m = Mul(i, fill) masked = Add(s, m)",
    "where": "k = Cast<to=9>(keep) masked = Where(k, s, fill)",
    "where_then_add": "k = Cast<to=9>(keep) m = Where(k, zero, fill) masked = Add(s, m)",
    "two_masks": "k = Cast<to=9>(keep) m = Where(k, zero, fill) a = Add(s, causal) masked = Add(a, m)",
    "float_input": "masked = Add(s, given)",
    "filled_shape": "z = Shape(s) f = ConstantOfShape<value=float[1]{FILL}>(z) m = Trilu(f, step) masked = Add(s, m)",
    "blend": "k = Cast<to=1>(keep) a = Mul(s, k) i = Sub(one, k) m = Mul(i, fill) masked = Add(a, m)",
    "floored": "a = Add(s, causal) masked = Max(a, fill)",
    "sliced_buffer": "m = Slice(causal, first, eight) masked = Add(s, m)",
}


def norm(body, size):
    """The first row is zero, which only the epsilon saves."""
    x = normal(8, 64)
    x[0] = 0
    operands = {"eps": 1e-12, "whole_two": 2, "gain": 1 + normal(64) / 9}
    return case(f"h = MatMul(x, w1) {body} y = MatMul(n, w2)", x=x, w1=matrix(64, 64) * size, **NUMBERS, **operands)


def attention(body, fill, visible=5):
    causal = np.triu(np.full((8, 8), fill, np.float32), 1)
    return case(
        f"""q = MatMul(x, w1) t = Transpose(x) p = MatMul(q, t) s = Mul(p, small) {body.replace("FILL", repr(fill))}
        weights = Softmax(masked) o = MatMul(weights, x) y = MatMul(o, w2)""",
        "(M x, int64[1,8] keep, float[8,8] given) => (M y)",
        keep=[[1] * visible + [0] * (8 - visible)],
        given=causal,
        causal=causal,
        fill=fill,
        small=0.125,
        step=1,
        eight=[8],
        **NUMBERS,
    )


def positioned(body, **arrays):
    """`body` makes `angles` from `places`, which are past the integers that a half holds."""
    return case(
        f"{body} c = Cos(angles) s = Sin(angles) h = MatMul(x, w) a = Mul(h, c) y = Add(a, s)",
        "(M x, int64[8,1] places) => (M y)",
        places=np.arange(9001, 9009).reshape(8, 1),
        rates=np.logspace(0, -4, 64, dtype=np.float32).reshape(1, 64),
        **NUMBERS,
        **arrays,
    )


def pooled(body):
    """Sums over many frames pass the largest half, though their means do not."""
    return case(
        f"h = MatMul(x, w) r = Relu(h) k = Cast<to=1>(keep) {body}",
        "(float[3001,64] x, int64[3001,1] keep) => (float[1,64] y)",
        w=matrix(64, 64) * 100,
        keep=np.ones((3001, 1), np.int64),
        eps=1e-9,
        **NUMBERS,
    )


def log_mel(body, loudness):
    return case(
        f"re = MatMul(x, w1) im = MatMul(x, w2) a = Mul(re, re) c = Mul(im, im) p = Add(a, c) {body} y = MatMul(l, w3)",
        x=normal(8, 64, scale=loudness),
        bank=np.abs(matrix(64, 64)),
        eps=1e-10,
    )


def lengths(body, **arrays):
    io = "(M x, int64[4] n) => (M y, int64[4] frames)"
    return case(f"y = MatMul(x, w) f = Cast<to=1>(n) {body}", io, n=[2049, 4099, 70001, 480003], **NUMBERS, **arrays)


CASES = {
    **{
        f"{name}_{label}": norm(body, size)
        for name, body in NORMS.items()
        for label, size in [("large", 2000), ("small", 2e-3)]
    },
    **{
        f"mask_{name}_{label}": attention(body, fill)
        for name, body in MASKS.items()
        for label, fill in [("lowest", LOWEST), ("billion", -1e9), ("thousands", -1e4)]
    },
    # A row whose keys are all hidden: in float32 its scores are uniform, not NaN.
    **{
        f"mask_{name}_hides_all": attention(MASKS[name], LOWEST, visible=0)
        for name in ("scaled_input", "where", "blend")
    },
    "mask_input_of_fused_attention": case(
        "q = MatMul(x, w1) a = Attention(q, x, x, given) y = MatMul(a, w2)",
        "(float[1,1,8,64] x, float[8,8] given) => (float[1,1,8,64] y)",
        opset=23,
        ir=11,
        given=np.triu(np.full((8, 8), -1e9, np.float32), 1),
    ),
    "mask_before_pooling": case(
        "h = MatMul(x, w) k = Cast<to=9>(keep) m = Where(k, h, fill) p = ReduceMax<axes=[0]>(m) y = MatMul(p, w1)",
        "(M x, int64[8,1] keep) => (float[1,64] y)",
        keep=[[1], [0]] * 4,
        fill=-1e9,
    ),
    "scores_scaled_after_the_product": case(
        "q = MatMul(x, w) t = Transpose(q) p = MatMul(q, t) s = Div(p, eight) a = Softmax(s) y = MatMul(a, x)",
        w=matrix(64, 64) * 15,
        eight=8.0,
    ),
    "instance_statistics": case(
        """h = MatMul(x, w) u = ReduceMean<axes=[0]>(h) d = Sub(h, u) a = Abs(d) p = Mul(a, a)
        v = ReduceMean<axes=[0]>(p) s = Sqrt(v) y = Div(d, s)""",
        w=matrix(64, 64) * 500,
    ),
    "snake": case(
        """h = MatMul(x, w) a = Mul(h, rate) s = Sin(a) p = Pow(s, two) e = Add(rate, eps) i = Reciprocal(e)
        m = Mul(i, p) y = Add(h, m)""",
        rate=np.abs(normal(64)) * (np.arange(64) > 0).astype(np.float32),
        eps=1e-9,
        two=2.0,
    ),
    "floors_beside_ordinary_values": case(
        "h = MatMul(x, w) r = Relu(h) e = Add(r, floors) y = Log(e)", floors=np.float32([1.0, 1e-10] * 32)
    ),
    "mask_infinite": attention(MASKS["where"], -np.inf),
    "rotary_mul": positioned("p = Cast<to=1>(places) angles = Mul(p, rates)"),
    "rotary_matmul": positioned("p = Cast<to=1>(places) angles = MatMul(p, rates)"),
    "rotary_einsum": positioned('p = Cast<to=1>(places) angles = Einsum<equation="ik,kj->ij">(p, rates)'),
    "rotary_computed_rates": positioned(
        "p = Cast<to=1>(places) e = Pow(base, powers) r = Reciprocal(e) angles = Mul(p, r)",
        base=1e6,
        powers=np.linspace(0, 1, 64, dtype=np.float32),
    ),
    "positions_from_range": positioned(
        "r = Range(start, end, one) p = Unsqueeze(r, last) angles = Mul(p, rates)", start=5001.0, end=5009.0
    ),
    "positions_from_table": positioned(
        "i = Squeeze(places) angles = Gather(table, i)", table=normal(9010, 1, scale=900)
    ),
    "time_step_input": case(
        "a = Mul(t, rates) s = Sin(a) y = MatMul(s, w)",
        "(float[8,1] t) => (M y)",
        t=normal(8, 1, scale=500),
        rates=np.logspace(0, -4, 64, dtype=np.float32),
    ),
    "lengths_floor": lengths("a = Sub(f, one) d = Div(a, two) l = Floor(d) e = Add(l, one) frames = Cast<to=7>(e)"),
    "lengths_truncated": lengths("d = Mul(f, ratio) frames = Cast<to=7>(d)", ratio=1 / 3),
    "lengths_share_a_constant": lengths(
        "g = Mul(y, ratio) d = Mul(f, ratio) c = Ceil(d) frames = Cast<to=7>(c)", ratio=0.1
    ),
    "lengths_make_a_mask": case(
        "h = MatMul(x, w) f = Cast<to=1>(n) k = Less(steps, f) y = Where(k, h, zero)",
        "(M x, int64[1] n) => (M y)",
        n=[4101],
        steps=np.arange(4097, 4105, dtype=np.float32).reshape(8, 1),
        zero=0.0,
    ),
    "resize_scales": case(
        'h = MatMul(x, w) s = Div(new, old) y = Resize<mode="nearest">(h, , s)',
        "(float[6,64] x) => (float[rows,64] y)",
        new=[8.0, 1.0],
        old=[6.0, 1.0],
    ),
    "mean_pooling": pooled(
        "m = Mul(r, k) s = ReduceSum(m, first) c = ReduceSum(k, first) n = Clip(c, eps) y = Div(s, n)"
    ),
    "mean_pooling_by_inverse": pooled(
        "s = ReduceSum(r, first) c = ReduceSum(k, first) i = Reciprocal(c) y = Mul(s, i)"
    ),
    "mean_pooling_by_matmul": pooled("t = Transpose(k) s = MatMul(t, r) c = ReduceSum(k, first) y = Div(s, c)"),
    **{
        f"log_mel_{name}_{label}": log_mel(body, loudness)
        for name, body in [
            ("offset", "m = MatMul(p, bank) e = Add(m, eps) l = Log(e)"),
            ("floor", "m = MatMul(p, bank) e = Clip(m, eps) l = Log(e)"),
            ("magnitude", "r = Sqrt(p) m = MatMul(r, bank) e = Max(m, eps) l = Log(e)"),
        ]
        for label, loudness in [("loud", 300), ("quiet", 1e-4)]
    },
    **{
        f"phase_of_a_faint_signal_{name}": case(
            f"re = MatMul(x, w1) im = MatMul(x, w2) {ratio} a = Atan(r) y = MatMul(a, w3)",
            x=np.sign(normal(8, 64)) * np.float32(2**-20),
            w1=np.abs(matrix(64, 64)) * np.eye(64, dtype=np.float32) / 64 + np.eye(64, dtype=np.float32) / 256,
            w2=np.eye(64, dtype=np.float32) / 128,
        )
        for name, ratio in [("quotient", "r = Div(im, re)"), ("inverse", "i = Reciprocal(re) r = Mul(im, i)")]
    },
    **{
        f"logarithm_of_{name}": case(
            f"h = MatMul(x, w) {body}", w=matrix(64, 64) * gain, one=1.0, low=1e-5, high=1 - 1e-5, least=1e-5 - 1
        )
        for name, gain, body in [
            ("probabilities", 5, "p = Softmax(h) y = Log(p)"),
            ("odds", 3, "p = Sigmoid(h) q = Sub(one, p) a = Max(p, low) c = Max(q, low) r = Div(a, c) y = Log(r)"),
            ("a_complement", 5, "p = Sigmoid(h) c = Clip(p, low, high) q = Sub(one, c) y = Log(q)"),
            ("both_sides", 3, "t = Tanh(h) c = Clip(t, least, high) y = Atanh(c)"),
        ]
    },
    "vocoder_phase": case(
        """h = MatMul(x, w) f = Sigmoid(h) c = CumSum(f, axis) p = Mul(c, turns) y = Sin(p)""",
        x=np.zeros((8, 64), np.float32),
        axis=1,
        turns=1884.9556,
    ),
    "batch_norm_of_tiny_variance": case(
        "h = MatMul(x, w) y = BatchNormalization<epsilon=1e-12>(h, gain, zeros, zeros, variance)",
        w=matrix(64, 64) * np.float32([1, 1e-4] * 32),
        gain=np.ones(64, np.float32),
        zeros=np.zeros(64, np.float32),
        variance=np.float32([1, 1e-8] * 32),
    ),
    "softmax_spelled_out": case(
        "h = MatMul(x, w) e = Exp(h) s = ReduceSum(e, last) y = Div(e, s)", w=matrix(64, 64) * 5, last=[-1]
    ),
    "softplus_spelled_out": case(
        "h = MatMul(x, w) e = Exp(h) a = Add(e, one) y = Log(a)", w=matrix(64, 64) * 5, one=1.0
    ),
    "gelu_cube": case(
        """h = MatMul(x, w) c = Pow(h, three) k = Mul(c, small) a = Add(h, k) t = Tanh(a) p = Add(t, one)
        y = Mul(h, p)""",
        w=matrix(64, 64) * 50,
        three=3.0,
        small=0.044715,
        one=1.0,
    ),
    "batch_norm_of_large_variance": case(
        "h = MatMul(x, w) y = BatchNormalization(h, gain, b, b, variance)",
        w=matrix(64, 64) * 1000,
        gain=np.ones(64, np.float32),
        variance=np.full(64, 1e6, np.float32),
    ),
    "weights_above_ten_thousand": case("h = MatMul(x, w) y = Add(h, big)", big=normal(64) * 1000 + 30000),
    "huge_factor_undone": case("h = MatMul(x, w) a = Mul(h, big) r = Relu(a) y = Div(r, big)", big=32768.0),
    "sixteen_bit_audio": case(
        "f = Cast<to=1>(x) a = Div(f, big) y = MatMul(a, w)",
        "(int32[8,64] x) => (M y)",
        x=normal(8, 64, scale=9000).astype(np.int32),
        big=32768.0,
    ),
}


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    return Batch(tmp_path_factory.mktemp("fp16"), CASES, {"fp16": STEPS["fp16"]})


@pytest.mark.parametrize("name", CASES)
def test_result_is_right_in_true_fp16(batch, name):
    source, result = CASES[name], batch.load(name, "fp16")
    onnx.checker.check_model(result, full_check=True)
    expected = run(source.model, source.feeds)
    assert_close(expected, run(result, source.feeds), 0.01)
    assert_close(expected, run_in_true_fp16(result, source.feeds), 0.01)
    assert not {weight for weight in large_floats(result) if weight.startswith("w")}


def transformer(layers):
    """Attention and an MLP, with spelled-out norms and one mask for all layers."""
    layer = """p# = Pow(h#, two) m# = ReduceMean<axes=[-1]>(p#) e# = Add(m#, eps) r# = Sqrt(e#) n# = Div(h#, r#)
        g# = Mul(n#, b#) q# = MatMul(g#, w1#) t# = Transpose(g#) s# = MatMul(q#, t#) a# = Add(s#, mask) o# = Softmax(a#)
        v# = MatMul(o#, g#) u# = MatMul(v#, w2#) l# = Relu(u#) d# = MatMul(l#, w3#) f# = MatMul(d#, w4#)"""
    body = " ".join(f"{layer.replace('#', str(i))} h{i + 1} = Add(h{i}, f{i})" for i in range(layers))
    return case(
        f"k = Cast<to=1>(keep) i = Sub(one, k) mask = Mul(i, fill) {body}",
        f"(M h0, int64[1,8] keep) => (M h{layers})",
        keep=[[1] * 6 + [0] * 2],
        fill=LOWEST,
        eps=1e-6,
        **NUMBERS,
    )


def test_plain_models_need_casts_only_at_their_boundary(tmp_path):
    models = {
        "mlp": case("h = MatMul(x, w1) a = Add(h, b) r = Relu(a) s = Softmax(r) y = Gemm(s, w2, b)"),
        "fused_norm": case("h = MatMul(x, w1) n = LayerNormalization<epsilon=1e-12>(h, b1, b2) y = MatMul(n, w2)"),
        "gelu": case(
            "h = MatMul(x, w1) d = Div(h, two) e = Erf(d) a = Add(e, one) m = Mul(h, a) y = MatMul(m, w2)", **NUMBERS
        ),
        "gated": case(
            "h = MatMul(x, w1) s = Sigmoid(h) g = Mul(h, s) u = MatMul(x, w2) m = Mul(g, u) y = MatMul(m, w3)"
        ),
        "moves": case(
            "h = MatMul(x, w1) s = Shape(h) t = Transpose(h) r = Reshape(t, s) y = Clip(r, zero, two)", **NUMBERS
        ),
        "loop": case(
            """y = Loop<body=g (int64 i, bool go, M s) => (bool more, M t) { more = Identity(go)
            t = MatMul(s, w) }>(n, , x)""",
            n=2,
        ),
    }
    batch = Batch(tmp_path, models, {name: STEPS[name] for name in ("fp16", "fp16_io", "q4", "q4f16")})
    for step, expected in [("fp16", 2), ("q4f16", 2), ("fp16_io", 0)]:
        casts = {name: op_types(batch.load(name, step)).count("Cast") for name in models}
        assert casts == dict.fromkeys(models, expected), step
    assert all(array.dtype != np.float32 for array in constants(batch.load("mlp", "q4f16")).values())


def test_a_transformer_halves_in_size_with_few_casts(tmp_path):
    source = transformer(layers=4)
    batch = Batch(tmp_path, {"m": source}, {"fp16": STEPS["fp16"]})
    result = batch.load("m", "fp16")
    assert_close(run(source.model, source.feeds), run_in_true_fp16(result, source.feeds), 0.01)
    # Into and out of each norm and each masked Softmax, and three at the boundary.
    assert op_types(result).count("Cast") <= 4 * 4 + 3
    assert result.ByteSize() < 0.52 * source.model.ByteSize()
