"""int8-static for QNN and TensorRT: placement, 16-bit codes, overrides, and codes as inputs and outputs."""

import re

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantType, quantize
from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config

from support.calibration import STATIC, Reader, calibrated, one_step, quantized_operands, two_layers
from support.graphs import case, constants, matrix, nodes, normal, op_types
from support.judge import assert_close, interface, run

IMAGE = "(float[1,4,8,8] x) => (float[1,10] y)"
TABLE = "(M x) => (M y)"
OPERANDS = {f"k{index}": normal(4, 4, 3, 3, scale=0.2, seed=index) for index in range(3)}
OPERANDS |= {f"c{index}": normal(4, scale=0.2, seed=index) for index in range(3)}
OPERANDS |= {"head": matrix(4, 10).T.copy(), "offsets": normal(10, scale=0.2), "gain": 1 + normal(64) / 9}
OPERANDS |= {"eighth": 0.125, "zero": 0.0, "one": 1.0, "six": 6.0, "root": 2**0.5}
CONV = "Conv<pads=[1,1,1,1]>"
HEAD = "g = GlobalAveragePool(o) f = Flatten(g) y = Gemm<transB=1>(f, head, offsets)"
GRAPHS = {
    "residual": (
        IMAGE,
        f"""s = {CONV}(x, k0, c0) r = Relu(s) p = MaxPool<kernel_shape=[2,2]>(r) h = {CONV}(p, k1, c1) a = Relu(h)
        e = {CONV}(a, k2, c2) j = Add(e, p) o = Relu(j) {HEAD}""",
    ),
    "gated": (
        IMAGE,
        f"""s = {CONV}(x, k0, c0) r = Clip(s, zero, six) h = {CONV}(r, k1) q = Sigmoid(h) m = Mul(r, q)
        o = HardSwish(m) {HEAD}""",
    ),
    "attention": (
        TABLE,
        """n = LayerNormalization(x, gain, b1) q = MatMul(n, w1) k = MatMul(n, w2) v = MatMul(n, w3) t = Transpose(k)
        s = MatMul(q, t) m = Mul(s, eighth) p = Softmax(m) a = MatMul(p, v) o = Add(a, b2) y = Add(o, x)""",
    ),
    "activations": (TABLE, "u = Gemm(x, w, b) t = Tanh(u) s = Sigmoid(u) y = Sub(t, s)"),
    "gelu": (TABLE, "h = MatMul(x, w1) d = Div(h, root) e = Erf(d) a = Add(e, one) g = Mul(h, a) y = Gemm(g, w2, b)"),
}
QNN = STATIC | {"target": "qnn", "weight_type": "uint8"}
TENSORRT = STATIC | {"target": "tensorrt", "activation_type": "int8", "symmetric": True, "per_channel": True}
TENSORRT |= {"quantize_bias": False}
STEPS = {
    "uint8": QNN,
    "uint16": QNN | {"activation_type": "uint16"},
    "int16": QNN | {"activation_type": "int16", "weight_type": "int16"},
    "tensorrt": TENSORRT,
    "cpu": STATIC | {"placement": "cpu", "reduce_range": True},
    "codes": QNN | {"activation_type": "uint16", "quantize_io": True},
}


def named(io, body, **keys):
    source = case(body, io, **OPERANDS | keys)
    for node in source.model.graph.node:
        node.name = node.output[0]
    return source


def samples(source):
    others = [{name: normal(*value.shape, seed=seed) for name, value in source.feeds.items()} for seed in (5, 6)]
    return [source.feeds, *others]


CASES = {name: named(*graph) for name, graph in GRAPHS.items()}
NEW = {"opset_21": named(*GRAPHS["activations"], opset=21, ir=10)}


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    return calibrated(tmp_path_factory.mktemp("accelerators"), CASES | NEW, STEPS, samples)


def assert_sound(source, result, tolerance):
    onnx.checker.check_model(result, full_check=True)
    assert interface(result) == interface(source.model)
    assert_close(run(source.model, source.feeds), run(result, source.feeds), tolerance)


def code_types(model):
    """For each node, the type of each operand that has codes."""
    return {
        node: {side: numbers[-1][0] for side, numbers in sides.items() if numbers}
        for node, sides in quantized_operands(model).items()
    }


def readers_of_codes(model):
    return {node for node, sides in code_types(model).items() if any(side.startswith("input") for side in sides)}


def are_same(expected, actual):
    """A scale may differ in its last bits, since each tool measures its own copy of the graph."""
    close = [(kind, pytest.approx(values, rel=1e-6) if kind == "float32" else values) for kind, values in expected]
    return actual == close


@pytest.mark.parametrize(("step", "activations"), [("uint8", QuantType.QUInt8), ("uint16", QuantType.QUInt16)])
@pytest.mark.parametrize("name", CASES)
def test_qnn_numbers_equal_the_reference(batch, tmp_path, name, step, activations):
    source, result = CASES[name], batch.load(name, step)
    assert_sound(source, result, 0.1)
    path = batch.project.folder / f"{name}.onnx"
    config = get_qnn_qdq_config(path, Reader(samples(source)), activation_type=activations)
    quantize(path, tmp_path / "r.onnx", config)
    expected, actual = quantized_operands(onnx.load(tmp_path / "r.onnx")), quantized_operands(result)
    assert actual.keys() == expected.keys()
    differences = [
        f"{node} {side}: {str(actual[node][side])[-90:]}, expected {str(numbers)[-90:]}"
        for node, sides in expected.items()
        for side, numbers in sides.items()
        if not are_same(numbers, actual[node][side])
    ]
    assert not differences, "\n".join(differences)


@pytest.mark.parametrize(
    ("name", "node", "step", "steps_to_one", "zero_point"),
    [
        ("activations", "s", "uint16", 65536, 0),
        ("activations", "s", "int16", 32768, 0),
        ("activations", "t", "uint16", 32768, 32768),
        ("activations", "t", "int16", 32768, 0),
        ("attention", "p", "uint8", 255, 0),
        ("attention", "p", "uint16", 65535, 0),
    ],
)
def test_qnn_gets_its_fixed_scales(batch, name, node, step, steps_to_one, zero_point):
    numbers = quantized_operands(batch.load(name, step))[node]["output 0"]
    assert numbers == [("float32", [np.float32(1 / steps_to_one)]), (step, [zero_point])]


@pytest.mark.parametrize("name", CASES)
def test_sixteen_bits_lose_almost_nothing(batch, name):
    assert_sound(CASES[name], batch.load(name, "int16"), 0.002)


@pytest.mark.parametrize(("name", "domain"), [("activations", "com.microsoft"), ("opset_21", "")])
def test_sixteen_bits_are_standard_from_opset_21(batch, name, domain):
    result = batch.load(name, "uint16")
    assert_sound((CASES | NEW)[name], result, 0.02)
    assert {node.domain for node in nodes(result) if node.op_type.endswith("Linear")} == {domain}


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("element", ["uint8", "int8", "uint16", "int16"])
def test_qnn_keeps_the_exponent_of_a_gelu_whole(tmp_path, element, symmetric):
    body = "h = MatMul(x, w) p = Pow(h, three) m = Mul(p, factor) a = Add(m, h) y = Tanh(a)"
    source = named(TABLE, body, three=3.0, factor=0.044715)
    step = QNN | {"activation_type": element, "symmetric": symmetric, "weight_type": "int8", "reduce_range": True}
    result = calibrated(tmp_path, {"m": source}, {"s": step}, samples).load("m", "s")
    assert_sound(source, result, 0.06)
    assert symmetric or "input 1" in code_types(result)["p"]


def assert_suits_tensorrt(model):
    stored = constants(model)
    pairs = [node for node in nodes(model) if node.op_type.endswith("Linear")]
    assert "QuantizeLinear" in op_types(model)
    assert {node.domain for node in nodes(model)} == {""}
    for node in pairs:
        assert stored[node.input[2]].dtype == np.int8 and not stored[node.input[2]].any(), node.name


@pytest.mark.parametrize("name", CASES)
def test_tensorrt_gets_symmetric_int8_and_float_biases(batch, name):
    result = batch.load(name, "tensorrt")
    assert_sound(CASES[name], result, 0.1)
    assert_suits_tensorrt(result)
    stored = constants(result)
    biases = [node.input[2] for node in nodes(result) if len(node.input) == 3 and not node.op_type.endswith("Linear")]
    assert {stored[bias].dtype.name for bias in biases} == {"float32"}


def test_tensorrt_has_codes_before_layers_and_on_shortcuts(batch):
    result = batch.load("residual", "tensorrt")
    assert readers_of_codes(result) == {"s", "h", "e", "j", "y"}
    assert code_types(result)["j"] == {"input 1": "int8"}
    assert readers_of_codes(batch.load("attention", "tensorrt")) == {"q", "k", "v", "s"}


def test_a_cpu_gets_codes_only_where_it_gains(batch):
    for name in CASES:
        assert_sound(CASES[name], batch.load(name, "cpu"), 0.1)
    assert readers_of_codes(batch.load("attention", "cpu")) == {"q", "k", "v"}
    assert readers_of_codes(batch.load("residual", "cpu")) == {"s", "p", "h", "e", "j", "g", "f", "y"}


@pytest.mark.parametrize(
    ("step", "note"),
    [
        ("uint16", r"0 of 10 nodes that compute stay in float"),
        ("tensorrt", r"5 of 10 nodes that compute stay in float: .*3 Relu.*"),
    ],
)
def test_a_note_counts_the_nodes_in_float(batch, step, note):
    (actual,) = batch.steps["residual", step]["notes"]
    assert re.fullmatch(note, actual)


@pytest.mark.parametrize(
    ("keys", "cure"), [({}, "symmetric = true"), (TENSORRT | {"quantize_bias": True}, "quantize_bias = false")]
)
def test_codes_that_tensorrt_refuses_fail_with_the_cure(tmp_path, keys, cure):
    batch = calibrated(tmp_path, {"m": CASES["residual"]}, {"s": STATIC | {"target": "tensorrt"} | keys})
    assert batch.steps["m", "s"]["status"] == "failed"
    assert cure in batch.failure("m", "s")


def test_the_step_that_quantize_recommends_for_tensorrt_builds(project):
    source = CASES["residual"]
    project.save(source.model, "in/model.onnx")
    advice = project.run("quantize", "--onnx_model", "in", "-o", "done", "--tensorrt", status=2).stderr
    keys = dict(re.findall(r'`(\w+) = "([\w-]+)"`', advice))
    assert keys["target"] == "tensorrt" and "`calibration`" in advice
    project.save(source.model)
    np.savez(project.folder / "calibration.npz", x=normal(32, 4, 8, 8))
    one_step(project, **keys, calibration="calibration.npz")
    assert project.build().built == {"model:s"}
    result = onnx.load(project.out / "result.onnx")
    onnx.checker.check_model(result, full_check=True)
    assert_suits_tensorrt(result)
    assert_close(run(source.model, source.feeds), run(result, source.feeds), 0.1)


def run_on_codes(model, feeds):
    """Calls a model as its metadata says."""
    metadata = {entry.key: entry.value for entry in model.metadata_props}

    def parameters(name):
        return float(metadata[f"quantization_scale.{name}"]), int(metadata[f"quantization_zero_point.{name}"])

    codes = {}
    for value in model.graph.input:
        element = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        (scale, zero_point), limits = parameters(value.name), np.iinfo(element)
        steps = np.rint(feeds[value.name] / scale) + zero_point
        codes[value.name] = steps.clip(limits.min, limits.max).astype(element)
    results = []
    for value, result in zip(model.graph.output, run(model, codes), strict=True):
        scale, zero_point = parameters(value.name)
        results.append((result.astype(np.float32) - zero_point) * scale)
    return results


def assert_takes_codes(source, result, element, tolerance):
    onnx.checker.check_model(result, full_check=True)
    expected = [[(name, (element, shape)) for name, (_, shape) in side] for side in interface(source.model)]
    assert interface(result) == expected
    assert_close(run(source.model, source.feeds), run_on_codes(result, source.feeds), tolerance)


@pytest.mark.parametrize("name", CASES)
def test_quantize_io_leaves_the_outer_conversions_to_the_caller(batch, name):
    source, result = CASES[name], batch.load(name, "codes")
    assert_takes_codes(source, result, onnx.TensorProto.UINT16, 0.05)
    assert_close(run(batch.load(name, "uint16"), source.feeds), run_on_codes(result, source.feeds), 1e-4)
    assert any(note.startswith("the input `x` is uint16") for note in batch.steps[name, "codes"]["notes"])


PORTS = {
    "output_with_a_reader": ("(M x) => (M h, M y)", "h = MatMul(x, w1) y = MatMul(h, w2)"),
    "input_with_float_readers": (TABLE, "s = Shape(x) t = Abs(x) h = MatMul(x, w) a = Add(h, t) y = Reshape(a, s)"),
    "two_inputs": ("(M x, M z) => (M y)", "h = MatMul(x, w) a = Add(h, z) y = Relu(a)"),
    "input_read_in_branches": (
        "(M x) => (M y)",
        """c = Constant<value = bool {1}>() y = If(c) <then_branch = yes () => (M p) { p = MatMul(x, w1) },
        else_branch = no () => (M q) { q = Neg(x) }>""",
    ),
    "output_twice": ("(M x) => (M y, M z)", "y = MatMul(x, w) z = Identity(y)"),
}


def test_quantize_io_on_ports_with_several_readers(tmp_path):
    cases = {name: named(*graph) for name, graph in PORTS.items()}
    step = STATIC | {"quantize_io": True, "weight_type": "uint8"}
    steps = {"ort": step, "cpu": step | {"placement": "cpu"}}
    steps["mixed"] = step | {"overrides": [{"match": ["w*"], "symmetric": True}]}
    batch = calibrated(tmp_path, cases, steps, samples)
    for name, key in batch.steps:
        assert_takes_codes(cases[name], batch.load(name, key), onnx.TensorProto.UINT8, 0.05)


def test_overrides_change_only_their_nodes_and_the_last_wins(tmp_path):
    source = named(TABLE, "h = Gemm(x, w1, b1) g = Gemm(h, w2, b2) y = Gemm(g, w3, b3)")
    overrides = [
        {"match": ["g", "y"], "activation_type": "uint16", "weight_type": "int16"},
        {"match": ["y"], "weight_type": "int8", "per_channel": True},
    ]
    step = STATIC | {"weight_type": "uint8", "overrides": overrides}
    result = calibrated(tmp_path, {"m": source}, {"s": step}, samples).load("m", "s")
    assert_sound(source, result, 0.03)
    assert {node: list(sides.values()) for node, sides in code_types(result).items()} == {
        "h": ["uint8", "uint8", "int32", "uint8"],
        "g": ["uint16", "int16", "int32", "uint16"],
        "y": ["uint16", "int8", "int32", "uint16"],
    }
    for node, sides in quantized_operands(result).items():
        data, weight, bias = (np.float32(sides[f"input {index}"][-2][1]) for index in range(3))
        assert len(weight) == (64 if node == "y" else 1)
        np.testing.assert_array_equal(bias, data * weight)


@pytest.mark.parametrize("keys", [{"reduce_range": True}, TENSORRT], ids=["ort", "tensorrt"])
def test_a_float_bias_survives_a_channel_with_faint_weights(tmp_path, keys):
    """ONNX Runtime gives a float bias 32-bit codes when it loads the model, and lets them overflow."""
    kernel, shift = OPERANDS["k0"].copy(), OPERANDS["c0"].copy()
    kernel[1], shift[1] = kernel[1] * 1e-9, 2
    body = f"h = {CONV}(x, k0, c0) o = {CONV}(h, k1, c1) {HEAD}"
    source = named(IMAGE, body, k0=kernel, c0=shift)
    step = STATIC | {"per_channel": True, "quantize_bias": False} | keys
    result = calibrated(tmp_path, {"m": source}, {"s": step}, samples).load("m", "s")
    assert "input 2" not in code_types(result)["h"]
    assert_sound(source, result, 0.05)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"activation_type": "int4"}, "uint16"),
        ({"placement": "npu"}, "tensorrt"),
        ({"smooth": 1.5}, "expected true, false or a number from 0 to 1"),
        ({"smooth": "yes"}, "expected true, false or a number from 0 to 1"),
        ({"overrides": [{"match": ["*"]}]}, "add `activation_type`, `weight_type`, `per_channel` or `symmetric`"),
        ({"overrides": [{"match": [], "symmetric": True}]}, "expected at least one pattern"),
        ({"overrides": [{"symmetric": True}]}, "`match`"),
        ({"overrides": [{"match": ["*"], "symetric": True}]}, "`symetric`"),
        (
            {"weight_type": "uint8", "overrides": [{"match": ["*"], "activation_type": "int8"}]},
            "no kernels for int8 activations with uint8 weights",
        ),
    ],
)
def test_recipe_errors(project, keys, message):
    two_layers(project)
    one_step(project, op="int8-static", calibration="calibration.npz", **keys)
    assert message in " ".join(project.build(status=2).report["errors"])


def test_an_override_that_matches_nothing_fails(tmp_path):
    step = STATIC | {"overrides": [{"match": ["absent"], "symmetric": True}]}
    batch = calibrated(tmp_path, {"m": CASES["residual"]}, {"s": step})
    assert batch.steps["m", "s"]["status"] == "failed"
    assert "absent" in batch.failure("m", "s") and "overrides" in batch.failure("m", "s")
