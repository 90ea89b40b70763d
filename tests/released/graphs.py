"""The graphs and steps whose bytes digests.json records.

Every value comes from a hash, since numpy may change its generators. No result may depend on the CPU.
"""

import hashlib
import itertools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from numpy.typing import NDArray

from support.graphs import case, list_initializers

Array = NDArray[Any]
Models = dict[str, onnx.ModelProto]
Steps = dict[str, dict[str, Any]]


@dataclass
class Suite:
    """One build, which runs each step on each model."""

    models: Models
    steps: Steps
    # For each model, the arrays of samples/MODEL.npz.
    samples: dict[str, dict[str, Array]] = field(default_factory=dict)


def hashed_bytes(shape: tuple[int, ...], seed: str, width: int) -> bytes:
    return hashlib.shake_128(f"{seed}{shape}".encode()).digest(width * math.prod(shape))


def noise(*shape: int, seed: str = "") -> Array:
    """Products of two uniform numbers, so that blocks and channels differ in range. All are below 0.28."""
    factors = np.frombuffer(hashed_bytes(shape, seed, 2), np.int8).astype(np.float32)
    values = (factors[0::2] + np.float32(0.37)) * (factors[1::2] + np.float32(0.61)) / np.float32(60013)
    return values.reshape(shape)


def eighths(*shape: int, seed: str = "") -> Array:
    """Few enough bits that short sums of products are exact in float32, in any order."""
    codes = np.frombuffer(hashed_bytes(shape, seed, 1), np.int8) // 16
    return codes.reshape(shape).astype(np.float32) / np.float32(8)


def one_live_channel(channels: int) -> Array:
    """With one channel in each sample, every sum in a matrix product has one term."""
    return np.eye(channels, dtype=np.float32) * np.arange(1, channels + 1, dtype=np.float32)


def model(body: str, io: str = "(M x) => (M y)", **options: Any) -> onnx.ModelProto:
    """As support.graphs.case, but the default matrices and vectors come from the hash too."""
    matrices = {name: noise(64, 64, seed=name) for name in re.findall(r"\bw\d*\b", body)}
    vectors = {name: noise(64, seed=name) for name in re.findall(r"\bb\d*\b", body)}
    result: onnx.ModelProto = case(body, io, **matrices | vectors | options).model
    return result


def product(rows: int, columns: int) -> onnx.ModelProto:
    return model("y = MatMul(x, w)", f"(float[n,{rows}] x) => (float[n,{columns}] y)", w=noise(rows, columns), x=0.0)


def gemm(trans_a: int, trans_b: int, terms: str = "alpha=1.0", bias: tuple[int, ...] | None = (80,)) -> onnx.ModelProto:
    operands = "x, w" if bias is None else "x, w, c"
    return model(
        f"y = Gemm<transA={trans_a}, transB={trans_b}, {terms}>({operands})",
        f"(float[{'64,8' if trans_a else '8,64'}] x) => (float[8,80] y)",
        w=noise(80, 64) if trans_b else noise(64, 80),
        c=noise(*bias or ()),
    )


def conv(attributes: str, x: list[int], kernel: list[int], y: list[int], op: str = "Conv") -> onnx.ModelProto:
    return model(f"y = {op}<{attributes}>(x, w, b)", f"(float{x} x) => (float{y} y)", w=noise(*kernel), b=noise(y[1]))


def recurrent(op: str, gates: int, direction: str, directions: int) -> onnx.ModelProto:
    return model(
        f'y = {op}<hidden_size=32, direction="{direction}">(x, w, r, b)',
        f"(float[5,2,64] x) => (float[5,{directions},2,32] y)",
        w=noise(directions, 32 * gates, 64),
        r=noise(directions, 32 * gates, 32),
        b=noise(directions, 64 * gates),
    )


def narrow_model(element: str, dtype: Any) -> onnx.ModelProto:
    return model(
        "e = Gather(w1, ids) h = MatMul(e, w) y = Gemm<transB=1>(h, w2, b)",
        f"(int64[8] ids) => ({element}[8,64] y)",
        b=noise(64).astype(dtype),
        **{name: noise(64, 64, seed=name).astype(dtype) for name in ("w", "w1", "w2")},
    )


def with_listed_initializers() -> onnx.ModelProto:
    result = model("h = MatMul(x, w1) a = Add(h, b) y = MatMul(a, w2)")
    list_initializers(result)
    return result


def with_float_data() -> onnx.ModelProto:
    """The weight is in the typed field rather than in raw_data, and the model has texts of its own."""
    result = model("y = MatMul(x, w)")
    values = noise(64, 64).ravel().tolist()
    result.graph.initializer[0].CopyFrom(onnx.helper.make_tensor("w", onnx.TensorProto.FLOAT, [64, 64], values))
    result.producer_name = "a test"
    result.doc_string = "One layer."
    onnx.helper.set_model_props(result, {"size": "1", "kept": "yes"})
    return result


def awkward_values() -> Array:
    """Columns that are zero, constant, of one sign, too small for a normal half, and full of ties."""
    weight = noise(64, 64)
    weight[:, 0] = 0
    weight[:, 1] = 0.25
    weight[:, 2] = np.abs(weight[:, 2])
    weight[:, 3] = -np.abs(weight[:, 3])
    weight[:, 4] *= np.float32(1e-6)
    weight[:, 5] = np.arange(-32, 32) / 4
    weight[:32, 6] = -0.0
    weight[:2, 7] = [0.5, -0.5]
    return weight


IDS = "(int64[8] ids) => (M y)"
FLAG = "(M x, bool flag) => (M y)"
SEQUENCE = "(float[2,4,64] x) => (float[2,4,64] y)"


def weight_forms() -> Models:
    return {
        "constant_nodes": model("w = Constant() b = Constant() h = MatMul(x, w) y = Add(h, b)"),
        "behind_identity": model("u = Identity(w) v = Identity(u) y = MatMul(x, v)"),
        "behind_transpose": model("v = Transpose(w) y = MatMul(x, v)", w=noise(64, 64)),
        "behind_cast": model("v = Cast<to=1>(w) y = MatMul(x, v)", w=noise(64, 64).astype(np.float16)),
        "behind_split": model("u, v = Split<axis=1>(w) h = MatMul(x, u) y = MatMul(h, v)", w=noise(64, 128)),
        "behind_norm": model("n = ReduceL2<axes=[0]>(w) d = Div(w, n) v = Mul(d, b) y = MatMul(x, v)"),
        "fake_quantized": model("q = QuantizeLinear(w, s) v = DequantizeLinear(q, s) y = MatMul(x, v)", s=0.002),
        "shared": model("h = MatMul(x, w) y = MatMul(h, w)"),
        "shared_both_ways": model("h = MatMul(x, w) v = Transpose(w) y = MatMul(h, v)"),
        "shared_with_reduction": model("h = MatMul(x, w) m = ReduceMax<axes=[0]>(w) y = Add(h, m)"),
        "equal_weights": model("h = MatMul(x, w1) y = MatMul(h, w2)", w1=noise(64, 64), w2=noise(64, 64)),
        "listed_initializers": with_listed_initializers(),
        "float_data": with_float_data(),
        "awkward_values": model("y = MatMul(x, w)", w=awkward_values()),
        "fp16_source": narrow_model("float16", np.float16),
        "bf16_source": narrow_model("bfloat16", ml_dtypes.bfloat16),
        "table": model("e = Gather(w, ids) h = MatMul(e, w1) y = Add(h, e)", IDS, w=noise(101, 64)),
        "table_by_column": model("e = Gather<axis=1>(w, ids) t = Transpose(e) y = MatMul(t, w1)", IDS),
        "tied_embedding": model("e = Gather(w, ids) v = Transpose(w) y = MatMul(e, v)", IDS),
        "tied_through_gemm": model("e = Gather(w, ids) y = Gemm<transB=1>(e, w)", IDS),
        "tied_by_copy": model("e = Gather(w, ids) y = MatMul(e, w1)", IDS, w=noise(64, 64), w1=noise(64, 64).T.copy()),
        "ragged": product(101, 45),
        "one_row": product(1, 4100),
        "one_column": product(4100, 1),
        "tiny": product(3, 5),
        "vector": model("y = MatMul(x, b)", "(M x) => (float[8] y)"),
        "batched": model("y = MatMul(x, w)", "(float[3,5,64] x) => (float[3,5,40] y)", w=noise(3, 64, 40)),
        "leading_ones": model("y = MatMul(x, w)", "(M x) => (float[1,1,8,80] y)", w=noise(1, 1, 64, 80)),
        "left": model("y = MatMul(w, x)", "(float[64,5] x) => (float[80,5] y)", w=noise(80, 64)),
        "left_of_batch": model("y = MatMul(w, x)", "(float[2,64,5] x) => (float[2,80,5] y)", w=noise(80, 64)),
        "filter_bank": model(
            "m = MatMul(w, x) y = Log(m)", "(float[64,5] x) => (float[80,5] y)", w=np.abs(noise(80, 64))
        ),
    }


def layer_kinds() -> Models:
    return {
        **{f"gemm_{a}{b}": gemm(a, b) for a, b in itertools.product((0, 1), repeat=2)},
        "gemm_scaled": gemm(0, 1, "alpha=0.5, beta=2.0", bias=(8, 1)),
        "gemm_without_bias": gemm(0, 0, "alpha=-2.0", bias=None),
        "gemm_left": model("y = Gemm<transA=1, transB=1>(w, x)", "(M x) => (float[64,8] y)"),
        "conv_1d": conv("pads=[1,1], strides=[2]", [2, 32, 10], [48, 32, 3], [2, 48, 5]),
        "conv_2d": conv('auto_pad="SAME_UPPER"', [1, 16, 6, 6], [32, 16, 3, 3], [1, 32, 6, 6]),
        "conv_3d": conv("dilations=[1,1,2]", [1, 8, 4, 4, 6], [24, 8, 3, 3, 3], [1, 24, 2, 2, 2]),
        "conv_pointwise_1d": conv("kernel_shape=[1]", [2, 64, 10], [80, 64, 1], [2, 80, 10]),
        "conv_pointwise_2d": conv("group=1", [1, 70, 3, 3], [65, 70, 1, 1], [1, 65, 3, 3]),
        "conv_depthwise": conv("group=64", [1, 64, 9, 9], [64, 1, 8, 8], [1, 64, 2, 2]),
        "conv_transpose": conv("strides=[2,2]", [1, 64, 3, 3], [64, 16, 2, 2], [1, 16, 6, 6], op="ConvTranspose"),
        "lstm": recurrent("LSTM", 4, "forward", 1),
        "lstm_both_ways": recurrent("LSTM", 4, "bidirectional", 2),
        "gru": recurrent("GRU", 3, "reverse", 1),
        "fused_attention": model(
            "y = com.microsoft.Attention<num_heads=4>(x, w, b)", SEQUENCE, w=noise(64, 192), b=noise(192)
        ),
        "multi_head_attention": model(
            "h = MatMul(x, w) g = com.microsoft.MultiHeadAttention<num_heads=4>(h, x, h) y = MatMul(g, w1)", SEQUENCE
        ),
        "fused_embedding": model(
            "e, n = com.microsoft.EmbedLayerNormalization(ids, , w1, w2, , b1, b2) y = MatMul(e, w3)",
            "(int32[1,3] ids) => (float[1,3,64] y)",
        ),
        "fused_norms": model(
            """h = MatMul(x, w) n = LayerNormalization(h, b1, b2) g = com.microsoft.BiasGelu(n, b3)
            s = com.microsoft.SkipLayerNormalization(g, x, b1, b2) y = MatMul(s, w1)""",
            SEQUENCE,
        ),
        "unknown_operator": model("h = MatMul(x, w) g = vendor.Mystery(h, w2) y = MatMul(g, w1)"),
    }


def fragile_arithmetic() -> Models:
    """What fp16 and int8 must leave in float32."""
    return {
        "decoder": model(
            """[pick] e = Gather(table, ids) [wide] h = MatMul(e, wide) [narrow] g = Gemm<transB=1>(h, narrow, bias)
            p = Pow(g, two) m = ReduceMean<axes=[-1]>(p) a = Add(m, eps) r = Sqrt(a) n = Div(g, r)
            t = Transpose(n) s = MatMul(n, t) k = Add(s, mask) o = Softmax<axis=1>(k) v = MatMul(o, n)
            u = Unsqueeze<axes=[0,1]>(v) [conv] c = Conv(u, kernel) f = Reshape(c, steps)
            [cell] y = LSTM<hidden_size=16>(f, gates, loops)""",
            "(int64[8] ids) => (float[64,1,1,16] y)",
            opset=12,
            table=noise(50, 301),
            wide=noise(301, 259),
            narrow=noise(70, 259),
            bias=noise(70),
            two=2.0,
            eps=1e-6,
            mask=np.triu(np.full((8, 8), -1e9, np.float32), 1),
            kernel=noise(64, 1, 8, 9),
            steps=[64, 1, 62],
            gates=noise(1, 64, 62),
            loops=noise(1, 64, 16),
        ),
        "padding_mask": model(
            """f = Cast<to=1>(keep) i = Sub(one, f) m = Mul(i, lowest) h = MatMul(x, w) a = Add(h, m)
            s = Softmax(a) y = MatMul(s, w1)""",
            "(M x, int64[8,64] keep) => (M y)",
            one=1.0,
            lowest=np.finfo(np.float32).min,
        ),
        "rotary_positions": model(
            """f = Cast<to=1>(places) a = Mul(f, b) s = Sin(a) c = Cos(a) h = MatMul(x, w)
            p = Mul(h, s) q = Mul(h, c) y = Add(p, q)""",
            "(M x, int64[8,1] places) => (M y)",
        ),
        "lengths": model(
            """f = Cast<to=1>(length) d = Div(f, two) l = Floor(d) n = Cast<to=7>(l)
            h = MatMul(x, w) y = CumSum(h, zero)""",
            "(M x, int64[1] length) => (M y, int64[1] n)",
            two=2.0,
            zero=0,
        ),
        "spelled_out_softmax": model("h = MatMul(x, w) e = Exp(h) s = ReduceSum(e) d = Div(e, s) y = MatMul(d, w1)"),
        "huge_weight": model("h = MatMul(x, w) t = Tanh(h) y = MatMul(t, w1)", w=noise(64, 64) * np.float32(1e6)),
        "sequence": model(
            "h = MatMul(x, w) s = SequenceConstruct(h, x) g = SequenceAt(s, zero) y = MatMul(g, w1)", zero=0
        ),
    }


def scopes_and_opsets() -> Models:
    image = "(float[2,3,5,64] x) => (float[n,c,rows,columns] y)"
    old = """h = MatMul(x, w) c = Clip<min=-0.5>(h) p = Pad<pads=[0,0,1,0,0,0,0,0]>(c) s = Softmax<axis=2>(p)
        u = Unsqueeze<axes=[0]>(s) r = ReduceSum<axes=[0], keepdims=0>(u) """
    return {
        "branches": model(
            """h = MatMul(x, w1) y = If<then_branch=yes () => (M t) { p = MatMul(h, w2) t = Add(p, x) },
            else_branch=no () => (M e) <float[64,64] w3> { p = MatMul(h, w3) e = MatMul(p, w1) }>(flag)""",
            FLAG,
        ),
        "nested_loops": model(
            """h = MatMul(x, w1) y = Loop<body=outer (int64 i, bool go, M s) => (bool more, M next) {
                more = Identity(go)
                next = If<then_branch=yes () => (M t) {
                    t = Loop<body=inner (int64 j, bool on, M u) => (bool still, M v) <float[64,64] w3> {
                        still = Identity(on) p = MatMul(u, w3) v = Add(p, h)
                    }>(two, , s)
                }, else_branch=no () => (M e) { w2 = Constant() e = MatMul(s, w2) }>(flag)
            }>(two, , x)""",
            FLAG,
            two=2,
        ),
        "scan": model(
            """y, z = Scan<num_scan_inputs=1, body=each (M s, M row) => (M next, M seen) {
                p = MatMul(s, w) next = Add(p, row) seen = Tanh(next) }>(x, rows)""",
            "(M x, float[3,8,64] rows) => (M y, float[3,8,64] z)",
        ),
        "merged_decoder": model(
            """y = If<then_branch=yes () => (M t) { p = Gather(w, ids) h = Tanh(p) v = Transpose(w) t = MatMul(h, v) },
            else_branch=no () => (M e) { e = Gather(w, ids) }>(flag)""",
            "(int64[8] ids, bool flag) => (M y)",
        ),
        "functions": model(
            "h = local.Block(x, w1) y = local.Layer(h, w2)",
            functions=[
                "Layer (a, m) => (c) { p = MatMul(a, m) c = Relu(p) }",
                "Block (a, m) => (c) { p = local.Layer(a, m) c = Add(p, a) }",
            ],
        ),
        "taken_names": model(
            """w_Q4 = MatMul(x, w) w_scale = Relu(w_Q4) x_quantized = Neg(w_scale) w_quantized = Abs(x_quantized)
            y_fp16 = Tanh(w_quantized) y = MatMul(y_fp16, w1)"""
        ),
        "opset_7": model(old + "y = Upsample<scales=[1.0,1.0,2.0,1.5]>(r)", image, opset=7, ir=3),
        "opset_9": model(old + "y = Slice<starts=[1], ends=[2]>(r)", image, opset=9, ir=4),
        "opset_10": model(old + "y = Resize(r, grow)", image, opset=10, ir=5, grow=[1.0, 1.0, 1.5, 2.0]),
        "opset_11": model("h = MatMul(x, w) a, c = Split<axis=2, split=[2,3]>(h) y = Dropout(c)", image, opset=11),
        "opset_21": model("h = MatMul(x, w) g = Gelu(h) y = Gemm(g, w1, b)", opset=21, ir=10),
    }


EVERY_LAYER = ["MatMul", "Gemm", "Conv", "Gather"]
COMMON_STEPS: Steps = {
    "q4": {"op": "nbits"},
    "q4_all": {"op": "nbits", "ops": EVERY_LAYER},
    "q8_all_asymmetric": {"op": "nbits", "bits": 8, "symmetric": False, "ops": EVERY_LAYER},
    "bnb4": {"op": "bnb4"},
    "fp16": {"op": "fp16"},
    "int8": {"op": "int8-dynamic"},
    "int8_channels": {"op": "int8-dynamic", "per_channel": True, "reduce_range": True},
    "weights": {"op": "int8-weights"},
}
FURTHER_STEPS: Steps = {
    "q4_asymmetric": {"op": "nbits", "symmetric": False, "block_size": 16, "accuracy_level": 4, "ops": EVERY_LAYER},
    "q8": {"op": "nbits", "bits": 8, "block_size": 128},
    "fp4": {"op": "bnb4", "quant_type": "fp4", "block_size": 16},
    "fp16_io": {"op": "fp16", "keep_io_types": False},
    "uint8": {"op": "int8-dynamic", "weight_type": "uint8"},
    "int8_activations": {"op": "int8-dynamic", "weight_type": "auto", "activation_matmuls": True},
    "q4_then_fp16": {"op": "fp16", "from": "q4"},
    "fp16_then_q4": {"op": "nbits", "from": "fp16"},
    "int8_then_fp16": {"op": "fp16", "from": "int8"},
    "q4_then_int8": {"op": "int8-dynamic", "from": "q4"},
    "metadata": {"op": "metadata", "set": {"size": 3}},
    "copy": {"op": "copy"},
}


def shapes() -> Suite:
    models = weight_forms() | layer_kinds() | fragile_arithmetic() | scopes_and_opsets()
    return Suite(models, COMMON_STEPS | FURTHER_STEPS)


def options() -> Suite:
    """The keys that name nodes, and the layouts of files."""
    overrides = [{"match": ["wide"], "bits": 8}, {"match": ["narrow"], "block_size": 256}]
    external = {"external_data": True}
    steps: Steps = {
        "q4_mixed": {"op": "nbits", "ops": EVERY_LAYER, "overrides": overrides, "exclude": ["pick"]},
        "q4_only": {"op": "nbits", "ops": EVERY_LAYER, "only": ["table"], "block_size": 64},
        "bnb4_wide_blocks": {"op": "bnb4", "block_size": 256},
        "fp16_exclude": {"op": "fp16", "exclude": ["wide"]},
        "fp16_keep_ops": {"op": "fp16", "keep_ops": ["Gemm", "LSTM"]},
        "int8_exclude": {"op": "int8-dynamic", "exclude": ["conv"], "symmetric": False},
        "uint8_symmetric": {"op": "int8-dynamic", "weight_type": "uint8", "symmetric": True, "per_channel": True},
        "int8_matmul": {"op": "int8-dynamic", "ops": ["MatMul"]},
        "weights_largest": {"op": "int8-weights", "min_elements": 20000},
        "metadata_cleared": {"op": "metadata", "clear": True, "set": {"rate": 0.5, "on": True, "name": "ü"}},
        "copy_external": {"op": "copy", **external},
        "copy_chunks": {"op": "copy", "chunk_size": "100 kB", **external},
        "q4_external": {"op": "nbits", "data_file": "{model}.q4_external.weights", **external},
        "fp16_chunks": {"op": "fp16", "chunk_size": "50 kB", **external},
    }
    return Suite({"decoder": fragile_arithmetic()["decoder"]}, steps)


def large() -> Suite:
    """Each weight has over four million elements, which the cache keeps as several pieces."""
    models = {
        "tall": product(32801, 129),
        "wide": product(131, 32303),
        "transposed": model(
            "v = Transpose(w) y = MatMul(x, v)", "(float[1,2081] x) => (float[1,2027] y)", w=noise(2027, 2081)
        ),
        "tied_table": model(
            "e = Gather(w, ids) y = Gemm<transB=1>(e, w)",
            "(int64[8] ids) => (float[8,22003] y)",
            w=noise(22003, 192),
        ),
    }
    steps: Steps = {
        "q4_then_fp16": {"op": "fp16", "from": "q4"},
        "fp16_then_q4": {"op": "nbits", "from": "fp16", "external_data": True},
    }
    return Suite(models, COMMON_STEPS | steps)


CALIBRATION = {"calibration": "samples/{model}.npz"}


def static() -> Suite:
    """Weights and samples are eighths, and the graphs are shallow, so that every activation is exact."""
    row = "(float[1,64] x) => (float[1,64] y)"
    square = eighths(64, 64)
    models = {
        "classifier": model(
            """c = Conv(x, kernel, shift) r = Relu(c) p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
            f = Flatten(p) g = Gemm(f, dense, bias) y = Add(g, bias)""",
            "(float[1,3,8,8] x) => (float[1,10] y)",
            kernel=eighths(4, 3, 3, 3),
            shift=eighths(4),
            dense=eighths(36, 10),
            bias=eighths(10),
        ),
        "residual": model(
            "h = MatMul(x, w) c = Clip(h, low, high) a = Add(c, x) y = Gemm<transB=1>(a, w, b)",
            row,
            w=square,
            b=eighths(64),
            low=0.0,
            high=6.0,
        ),
        "joined": model(
            "w = Constant() h = MatMul(x, w) j = Concat<axis=0>(h, x) t = Transpose(j) y = MatMul(j, t)",
            "(float[1,64] x) => (float[2,2] y)",
            w=square,
        ),
        "masked": model(
            "h = MatMul(x, w) a = Add(h, mask) y = Relu(a)",
            row,
            w=square,
            mask=np.where(np.arange(64) % 3, 0, -1e9).astype(np.float32),
        ),
        "opset_9": model("h = MatMul(x, w) y = Clip<min=0.0>(h)", row, opset=9, ir=4, w=square),
        "branch": model(
            """h = MatMul(x, w) y = If<then_branch=yes () => (float[1,64] t) { t = MatMul(h, w) },
            else_branch=no () => (float[1,64] e) { e = Neg(h) }>(always)""",
            row,
            w=square,
            always=True,
        ),
        "overflowing": model(
            "h = MatMul(x, w) g = Mul(h, gain) s = Mul(g, gain) y = Relu(s)", row, w=square, gain=128.0
        ),
    }
    samples = {name: {"x": eighths(24, 64, seed="samples")} for name in models}
    samples["classifier"] = {"x": eighths(24, 3, 8, 8)}
    step = {"op": "int8-static", **CALIBRATION}
    steps: Steps = {
        "minmax": step,
        "percentile": step | {"method": "percentile", "percentile": 99.0, "per_channel": True},
        "entropy": step | {"method": "entropy", "reduce_range": True},
        "signed": step | {"activation_type": "int8", "per_channel": True},
        "unsigned": step | {"weight_type": "uint8", "ops": ["MatMul", "Gemm", "Conv"]},
        "fp16": {"op": "fp16", **CALIBRATION},
        "smooth": step | {"smooth": 0.5, "per_channel": True, "bias_correction": True},
        "smooth_dynamic": {"op": "int8-dynamic", "smooth": 0.5, **CALIBRATION},
        "tensorrt": step
        | {"placement": "tensorrt", "activation_type": "int8", "symmetric": True, "quantize_bias": False},
        "qnn": step | {"placement": "qnn", "activation_type": "uint16", "weight_type": "uint8", "quantize_io": True},
    }
    return Suite(models, steps, samples)


def rewrites() -> Suite:
    """Each rewrite of `optimize`, and the steps that usually follow it."""
    norm = "m = ReduceMean<axes=[-1]>(x) d = Sub(x, m) s = Mul(d, d) v = ReduceMean<axes=[-1]>(s) p = Add(v, epsilon)"
    models = {
        "layer_norm": model(f"{norm} r = Sqrt(p) q = Div(d, r) n = Mul(q, b) y = MatMul(n, w)", opset=13, epsilon=1e-5),
        "gelu": model(
            "h = MatMul(x, w) z = Div(h, root) f = Erf(z) a = Add(f, one) o = Mul(h, a) y = Mul(o, half)",
            root=2**0.5,
            one=1.0,
            half=0.5,
        ),
        "batch_norm": model(
            "c = Conv(x, kernel) y = BatchNormalization(c, b, b1, b2, variance)",
            "(float[1,8,5,5] x) => (float[1,64,3,3] y)",
            kernel=noise(64, 8, 3, 3),
            variance=1 + noise(64),
        ),
        "pointwise": model(
            "c = Conv(x, kernel, b) y = ConvTranspose(c, wider)",
            "(float[1,64,5] x) => (float[1,32,7] y)",
            kernel=noise(64, 64, 1),
            wider=noise(64, 32, 3),
        ),
        "tied": model(
            "e = Gather(table, ids) y = MatMul(e, head)",
            "(int64[2] ids) => (float[2,100] y)",
            table=noise(100, 64),
            head=noise(100, 64).T,
        ),
        "computed": model("v = Add(w, w1) u = Transpose(v) y = MatMul(x, u)"),
    }
    steps: Steps = {
        "optimize": {"op": "optimize"},
        "optimize_q4": {"op": "nbits", "from": "optimize"},
        "load": {"op": "int8-weights", "expand": "load"},
        "auto": {"op": "auto"},
        "auto_tensorrt": {"op": "auto", "target": "tensorrt"},
    }
    return Suite(models, steps)


def calibrated() -> Suite:
    """Every layer reads the model's input, whose samples have one live channel each."""
    row = "(float[1,70] x) => (float[1,50] y)"
    models = {
        "matmul": model("y = MatMul(x, w)", row, w=noise(70, 50)),
        "gemm": model("y = Gemm<transB=1>(x, w, b)", row, w=noise(50, 70), b=noise(50)),
        "one_input": model(
            "h = MatMul(x, w) v = Transpose(w1) g = MatMul(x, v) y = Add(h, g)", row, w=noise(70, 50), w1=noise(50, 70)
        ),
        "pointwise": model("y = Conv(x, w)", "(float[1,70,1] x) => (float[1,50,1] y)", w=noise(50, 70, 1)),
        "many_blocks": model("y = MatMul(x, w)", "(float[1,300] x) => (float[1,133] y)", w=noise(300, 133)),
    }
    samples = {name: {"x": one_live_channel(70)} for name in models}
    samples["pointwise"] = {"x": one_live_channel(70)[:, :, None]}
    samples["many_blocks"] = {"x": one_live_channel(300)}
    steps: Steps = {}
    for method in ("imatrix", "gptq", "sequential"):
        step = {"op": "nbits", "method": method, "ops": EVERY_LAYER, **CALIBRATION}
        steps[method] = step
        steps[f"{method}_asymmetric"] = step | {"symmetric": False, "block_size": 16}
        steps[f"{method}_8"] = step | {"bits": 8, "block_size": 64}
    return Suite(models, steps, samples)


SUITES: dict[str, Callable[[], Suite]] = {
    suite.__name__: suite for suite in (shapes, options, large, static, rewrites, calibrated)
}
