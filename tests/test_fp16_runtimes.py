"""fp16 where a runtime's own ways matter: its fusions, its kernels, operators with bodies, and half inputs."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from support.calibration import calibrated, one_step
from support.graphs import case, matrix, nodes, normal
from support.judge import STEPS, Batch, assert_close, interface, large_floats, run, run_in_true_fp16

LOAD = "import sys, onnxruntime; onnxruntime.InferenceSession(sys.argv[1])"


def convert(folder, built, **keys):
    batch = Batch(folder, {"m": built}, {"fp16": STEPS["fp16"] | keys})
    onnx.checker.check_model(batch.path("m", "fp16"), full_check=True)
    return batch


def element_read_by(model, operator):
    graph = onnx.shape_inference.infer_shapes(model).graph
    (node,) = (node for node in graph.node if node.op_type == operator)
    (read,) = (value for value in [*graph.value_info, *graph.input] if value.name == node.input[0])
    return read.type.tensor_type.elem_type


@pytest.mark.parametrize("between", ["u = Identity(t)", "u = Cast<to=1>(t)"])
def test_a_transpose_before_a_float32_product_does_not_crash_the_runtime(tmp_path, between):
    # Reduced from Kokoro's sine generator.
    built = case(
        f"h = MatMul(x, w) s = Sin(h) t = Transpose<perm=[1,0,2]>(s) {between} [mix] y = MatMul(u, v)",
        "(float[n,1,64] x) => (float[1,n,1] y)",
        x=normal(8, 1, 64),
        v=matrix(64, 1),
    )
    batch = convert(tmp_path, built, exclude=["mix"])
    assert element_read_by(batch.load("m", "fp16"), "Transpose") == TensorProto.FLOAT
    subprocess.run([sys.executable, "-c", LOAD, batch.path("m", "fp16")], check=True)


@pytest.mark.parametrize(
    "node",
    [
        'Resize<mode="linear">(h, , scales)',
        "GlobalAveragePool(h)",
        "AveragePool<kernel_shape=[32,32]>(h)",
        "ThresholdedRelu(h)",
    ],
)
def test_kernels_that_are_faulty_in_half_get_float32(tmp_path, node):
    io = "(float[1,4,32,32] x) => (float[1,4,a,b] y)"
    built = case(f"h = Conv(x, k) r = {node} y = Conv(r, k)", io, k=normal(4, 4, 1, 1), scales=[1.0, 1.0, 2.0, 2.0])
    result = convert(tmp_path, built).load("m", "fp16")
    assert element_read_by(result, node.split("<")[0].split("(")[0]) == TensorProto.FLOAT


def test_boxes_that_are_moved_apart_by_class_keep_their_bits(tmp_path):
    corners = np.abs(normal(1, 8, 2, scale=3)) + 20 * np.arange(8, dtype=np.float32).reshape(1, 8, 1) // 2
    built = case(
        """boxes = MatMul(x, eye) c = Cast<to=1>(classes) offsets = Mul(c, apart) moved = Add(boxes, offsets)
        y = NonMaxSuppression(moved, scores, most, overlap)""",
        "(float[1,8,4] x, int64[1,8,1] classes, float[1,1,8] scores) => (int64[n,3] y)",
        x=np.concatenate([corners, corners + 6], 2),
        classes=np.full((1, 8, 1), 79),
        eye=np.eye(4, dtype=np.float32),
        apart=7680.0,
        most=[8],
        overlap=[0.5],
    )
    result = convert(tmp_path, built).load("m", "fp16")
    (added,) = (node for node in onnx.shape_inference.infer_shapes(result).graph.value_info if node.name == "moved")
    assert added.type.tensor_type.elem_type == element_read_by(result, "Add") == TensorProto.FLOAT
    assert_close(run(built.model, built.feeds), run(result, built.feeds), 0)


def test_an_infinite_bias_is_no_broken_weight(tmp_path):
    built = case(
        "q = MatMul(x, w) y = com.microsoft.MultiHeadAttention<num_heads=1>(q, x, x, , , causal)",
        "(float[1,8,64] x) => (float[1,8,64] y)",
        causal=np.triu(np.full((1, 1, 8, 8), -np.inf, np.float32), 1),
    )
    result = convert(tmp_path, built).load("m", "fp16")
    assert_close(run(built.model, built.feeds), run(result, built.feeds), 0.005)


def test_the_body_of_a_search_keeps_its_types_and_names(tmp_path):
    table = normal(64, 64)
    decoder = case(
        """x = Gather(table, input_ids)
        mixed, present_0 = com.microsoft.Attention<num_heads=4, unidirectional=1>(x, qkv, bias, attention_mask, past_0)
        s = Add(x, mixed) logits = MatMul(s, head)""",
        """(int32[b,n] input_ids, int32[b,n] position_ids, int32[b,all] attention_mask, float[2,b,4,old,16] past_0)
        => (float[b,n,64] logits, float[2,b,4,all,16] present_0)""",
        table=table,
        qkv=matrix(64, 192) / 8,
        bias=normal(192, scale=0.1),
        head=np.roll(table, 1, 0).T / 8,
    )
    built = case(
        "y = com.microsoft.GreedySearch<eos_token_id=63, pad_token_id=63>(prompt, longest, shortest, penalty)",
        "(int32[1,3] prompt, int32[1] longest, int32[1] shortest, float[1] penalty) => (int32[1,10] y)",
        prompt=np.int32([[3, 4, 5]]),
        longest=np.int32([10]),
        shortest=np.int32([1]),
        penalty=[1.0],
    )
    built.model.graph.node[0].attribute.append(helper.make_attribute("decoder", decoder.model.graph))
    result = convert(tmp_path, built).load("m", "fp16")
    assert not large_floats(result)
    assert run(result, built.feeds)[0].tolist() == [list(range(3, 13))]


# `s` passes the largest half, and the norm brings it back.
OVERFLOW = """i# = MatMul(IN, big) r# = Relu(i#) s# = MatMul(r#, big) OUT = LayerNormalization(s#, b)"""


def overflow(source, result):
    return OVERFLOW.replace("IN", source).replace("OUT", result).replace("#", f"_{result}")


NESTED = {
    "if": f"""y = If(flag) <then_branch = t() => (M a) {{ {overflow("x", "a")} }},
        else_branch = e() => (M c) {{ c = MatMul(x, w) }}>""",
    "loop": f"""y = Loop(rounds, flag, x) <body = l(int64 n, bool go, M v) => (bool on, M a)
        {{ on = Identity(go) {overflow("v", "a")} }}>""",
    "scan": f"""u = Unsqueeze(x, first) z = Scan(u) <num_scan_inputs = 1, scan_output_axes = [0],
        body = s(M v) => (M a) {{ {overflow("v", "a")} }}> y = Squeeze(z, first)""",
    "if_in_loop": f"""y = Loop(rounds, flag, x) <body = l(int64 n, bool go, M v) => (bool on, M o) {{ on = Identity(go)
        o = If(go) <then_branch = t() => (M a) {{ {overflow("v", "a")} }}, else_branch = e() => (M c) {{ c = Neg(v) }}>
        }}>""",
}


@pytest.mark.parametrize("name", NESTED)
def test_calibration_sees_inside_subgraphs(tmp_path, name):
    built = case(NESTED[name], "(M x, bool flag) => (M y)", flag=True, rounds=2, first=[0], big=matrix(64, 64) * 400)
    steps = {"blind": STEPS["fp16"], "fp16": STEPS["fp16"] | {"calibration": "samples/{model}"}}
    batch = calibrated(tmp_path, {"m": built}, steps)
    assert not np.isfinite(run_in_true_fp16(batch.load("m", "blind"), built.feeds)[0]).all()
    assert_close(run(built.model, built.feeds), run_in_true_fp16(batch.load("m", "fp16"), built.feeds), 0.01)
    assert batch.steps["m", "fp16"]["warnings"] == []


def test_globs_pick_the_inputs_and_outputs_that_stay(tmp_path):
    built = case("y = MatMul(x, w) present = MatMul(past, w)", "(M x, M past) => (M y, M present)")
    result = convert(tmp_path, built, keep_io_types=["x", "y*"]).load("m", "fp16")
    halves = [name for side in interface(result) for name, (element, _) in side if element == TensorProto.FLOAT16]
    assert halves == ["past", "present"]
    assert len([node for node in nodes(result) if node.op_type == "Cast"]) == 2


def test_a_glob_that_names_no_input_or_output_is_refused(project):
    project.save(case("logits = MatMul(x, w)", "(M x) => (M logits)").model)
    one_step(project, op="fp16", keep_io_types=["logit"])
    assert "`logit` matches no input or output; did you mean `logits`?" in project.build(status=1).stderr


@pytest.mark.parametrize(
    ("body", "warning"),
    [
        ("i = Cast<to=6>(x) g = Gather(long, i) y = ReduceSum<keepdims=0>(g, last)", "holds indices"),
        ("i = Cast<to=6>(x) g = Gather(short, i) y = ReduceSum<keepdims=0>(g, last)", None),
        ("s = ai.onnx.ml.Scaler<offset=[0.0], scale=[1e-6]>(x) y = MatMul(s, w)", "is scaled down"),
        ("s = Div(x, million) y = MatMul(s, w)", "is scaled down"),
        ("s = Div(x, pcm) y = MatMul(s, w)", None),
    ],
)
def test_an_input_that_half_precision_cannot_hold_gets_a_warning(tmp_path, body, warning):
    built = case(body, long=normal(5000, 8), short=normal(100, 8), last=[-1], million=1e6, pcm=32768.0)
    batch = Batch(tmp_path, {"m": built}, {name: STEPS[name] for name in ("fp16", "fp16_io")})
    about_x = {name: [w for w in batch.steps["m", name]["warnings"] if "`x`" in w] for name in ("fp16", "fp16_io")}
    assert not about_x["fp16"]
    assert [warning in text for text in about_x["fp16_io"]] == ([True] if warning else [])
