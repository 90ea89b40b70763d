"""Weights that the graph computes from stored tensors."""

import json

import numpy as np
import onnx
import pytest

from support.graphs import case, constants, matrix, nodes, normal, op_types
from support.judge import STEPS, Batch, assert_close, assert_faithful, feeds_for, interface, recipe, run, tensor_bytes

STATIC = {"op": "int8-static", "calibration": "{model}.npz", "reduce_range": True}
ALL_STEPS = STEPS | {"static": STATIC}
# The share of its float32 bytes that a weight keeps.
SHARES = {"q4": 0.2, "q8_gemm": 0.35, "bnb4": 0.2, "fp16": 0.53, "fp16_io": 0.53, "q4f16": 0.2}
INT8_SHARE = 0.33
NOT_FOR_CONV_1D = "q4 q8_gemm bnb4 q4f16 weights"
NOT_FOR_LSTM = f"{NOT_FOR_CONV_1D} static"
LAST = np.iinfo(np.int64).max


def layer(body, **options):
    """`body` computes the weight `v`."""
    return case(f"{body} [layer] y = MatMul(x, v)", **options)


def normed_conv(body, **options):
    """`body` computes the kernel `v` from the direction `w` and the gain `g`."""
    io = "(float[1,64,8] x) => (float[1,64,8] y)"
    arrays = {"w": normal(64, 64, 3), "g": 1 + normal(64, 1, 1, scale=0.1), "axes": [1, 2], "two": 2.0, "eps": 1e-6}
    return case(f"{body} y = Conv<pads=[1,1]>(x, v, b)", io, spared_by=NOT_FOR_CONV_1D, **arrays | options)


def reordered_lstm():
    def gates(name):
        cuts = [f"{name}{i} = Slice({name}, at{i}, at{i + 1}, at0)" for i in range(4)]
        joined = f"{name}c = Concat<axis=0>({name}0, {name}3, {name}1, {name}2) {name}u = Unsqueeze({name}c, at0)"
        return " ".join([*cuts, joined])

    return case(
        f"{gates('w')} {gates('r')} y = LSTM<hidden_size=32>(x, wu, ru)",
        "(float[5,2,64] x) => (float[5,1,2,32] y)",
        w=normal(128, 64, scale=0.1),
        r=normal(128, 32, scale=0.1),
        spared_by=NOT_FOR_LSTM,
        **{f"at{i}": [32 * i] for i in range(5)},
    )


def split_layers(split, **options):
    layers = "[first] h = MatMul(x, p) [second] g = MatMul(h, q) [third] y = MatMul(g, r)"
    return case(f"[cut] p, q, r = {split} {layers}", w=matrix(64, 192), **options)


QUANTIZED = {"s": 0.004, "z": np.int8(0)}
PER_AXIS = {"s": np.linspace(0.003, 0.006, 64, dtype=np.float32), "z": np.arange(96, 160, dtype=np.uint8)}
HALVES = "(float16[8,64] x) => (float16[8,64] y)"
FLAG = "(M x, bool flag) => (M y)"

FOLDED = {
    "transpose_3d": layer("t = Transpose<perm=[2,0,1]>(w) v = Flatten(t)", w=normal(8, 8, 64, scale=0.125)),
    "slice_backwards": layer(
        "v = Slice(w, from, to, axes, steps)", w=matrix(64, 128), to=[-LAST, -999], axes=[-1, 0], steps=[-2, -1],
        **{"from": [LAST, -1]},
    ),
    "slice_attributes": layer("v = Slice<starts=[-64], ends=[999], axes=[1]>(w)", w=matrix(64, 70), opset=9, ir=3),
    "split_evenly": split_layers("Split<axis=1>(w)"),
    "split_sizes": split_layers("Split<axis=-1>(w, sizes)", sizes=[64, 64, 64]),
    "split_attribute": split_layers("Split<axis=1, split=[64,64,64]>(w)", opset=11),
    "split_count": layer("v, rest = Split<axis=1, num_outputs=2>(w)", w=matrix(64, 127), opset=18),
    "split_off_bias": case(
        "v, c = Split(w, sizes) h = MatMul(x, v) y = Add(h, c)", w=matrix(65, 64), sizes=[64, 1]
    ),
    "concat": layer("v = Concat<axis=1>(w1, w2)", w1=matrix(64, 24), w2=matrix(64, 40)),
    "reshape": layer("v = Reshape(w, shape)", w=normal(4096, scale=0.125), shape=[-1, 64]),
    "squeeze": layer("u = Unsqueeze(w, axes) v = Squeeze(u)", w=matrix(1, 64, 64), axes=[-1]),
    "computed_shape": layer(
        """s = Shape(w) n = Gather(s, two) m = Mul(n, minus) k = Div(m, n) shape = Concat<axis=0>(k, n)
        v = Reshape(w, shape)""",
        w=normal(2, 32, 64, scale=0.125), two=[2], minus=[-1],
    ),
    "shape_is_read": case("v = Neg(w) h = MatMul(x, v) s = Shape<start=1>(v) y = Expand(h, s)"),
    "gather_layer": layer("v = Gather(w, index)", w=matrix(2, 64, 64), index=-1),
    "gather_columns": layer("v = Gather<axis=1>(w, order)", order=np.arange(64) * 5 % 64 - 32),
    "gather_many": layer(
        "v = Gather(w, order)", w=normal(4096, scale=0.125), order=np.arange(4096, dtype=np.int32).reshape(64, 64).T,
        spared_by="fp16 fp16_io",  # They halve the weight, but keep its large index.
    ),
    "constant_nodes": layer("w = Constant() k = Constant<value_float=0.5>() v = Mul(w, k)"),
    "lora": layer(
        "u = MatMul(up, down) d = Mul(u, k) t = Add(w, d) v = Transpose(t)", up=matrix(64, 4), down=matrix(4, 64), k=0.5
    ),
    "normed_columns": layer("v = LpNormalization<axis=0>(w)"),
    "normed_by_reciprocal": layer(
        "p = Mul(w, w) s = ReduceSum<keepdims=0>(p, axes) r = Sqrt(s) i = Reciprocal(r) v = Mul(i, w)", axes=[0]
    ),
    "normed_by_power": layer(
        "s = ReduceSumSquare(w, axes) m = Max(s, eps) i = Pow(m, power) v = Mul(w, i)",
        axes=[0], eps=1e-12, power=-0.5, opset=18,
    ),
    "standardized": layer(
        """m = ReduceMean<axes=[0]>(w) c = Sub(w, m) n = ReduceL2<axes=[0]>(c) k = Clip(n, eps) s = Shape(w)
        e = Expand(k, s) v = Div(c, e)""",
        eps=1e-12,
    ),
    "norm_conv": normed_conv("n = ReduceL2<axes=[1,2]>(w) d = Div(w, n) v = Mul(d, g)"),
    "norm_conv_spelled_out": normed_conv(
        """e = CastLike(two, w) p = Pow(w, e) s = ReduceSum(p, axes) a = Add(s, eps) n = Sqrt(a) k = Div(g, n)
        v = Mul(w, k)""",
        two=2,
    ),
    "lstm": reordered_lstm(),
    "fake_quantized": layer("q = QuantizeLinear(w, s, z) v = DequantizeLinear(q, s, z)", **QUANTIZED),
    "fake_quantized_per_axis": layer(
        """q = QuantizeLinear<axis=0>(w, s, z) c = Clip(q, low, high) d = DequantizeLinear<axis=0>(c, s, z)
        v = Transpose(d)""",
        low=np.uint8(40), high=np.uint8(220), spared_by="int8 uint8 int8_activations static", **PER_AXIS,
    ),
    "widened": layer("c = Cast<to=1>(w) v = Reshape(c, shape)", w=matrix(32, 128).astype(np.float16), shape=[64, 64],
                     spared_by="fp16 fp16_io"),
    "halves": layer(
        "n = ReduceL2<axes=[0]>(w) v = Div(w, n)", io=HALVES, w=matrix(64, 64).astype(np.float16),
        spared_by="fp16 fp16_io weights static",
    ),
    "in_branches": case(
        """y = If<then_branch=yes () => (M t) { p = Mul(w, k) t = MatMul(x, p) },
        else_branch=no () => (M e) { q = Mul(w, k) h = MatMul(x, q) e = Neg(h) }>(flag)""",
        FLAG, k=0.5, flag=True, spared_by="static",
    ),
}  # fmt: skip

# Whatever is done to these must not make them larger.
AWKWARD = {
    "also_reduced": case("v = Neg(w) h = MatMul(x, v) m = ReduceMax<axes=[0]>(w) y = Add(h, m)"),
    "also_an_output": case("v = Neg(w) y = MatMul(x, v)", "(M x) => (M y, float[64,64] v)"),
    "also_in_float": case('v = Neg(w) h = MatMul(x, v) y = Einsum<equation="ij,jk->ij">(h, w)'),
    "in_many_forms": case(
        " ".join(f"v{i} = Mul(w, k{i}) h{i} = MatMul(x, v{i})" for i in range(7))
        + " y = Sum(h0, h1, h2, h3, h4, h5, h6)",
        **{f"k{i}": 1 + i / 8 for i in range(7)},
    ),
}

UNTOUCHED = {
    "stored_as_integers": layer(
        "d = DequantizeLinear(w, s, z) v = Neg(d)", w=(matrix(64, 64) * 200).astype(np.int8), **QUANTIZED
    ),
    "scaled_integers": layer("c = Cast<to=1>(w) v = Mul(c, s)", w=(matrix(64, 64) * 200).astype(np.int8), s=0.005),
    "overridable": layer("v = Mul(w, k)", io="(M x, float k) => (M y)", declare="float k = {0.5}", k=2.0),
    "inexact_function": layer("v = Tanh(w)"),
}
CASES = FOLDED | AWKWARD | UNTOUCHED


def build(folder, cases, steps):
    for name, each in cases.items():
        np.savez(folder / f"{name}.npz", **{key: value[None] for key, value in each.feeds.items()})
    return Batch(folder, cases, steps)


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    return build(tmp_path_factory.mktemp("expressions"), CASES, ALL_STEPS)


def weight_bytes(model):
    return sum(array.nbytes for array in constants(model).values())


def assert_computes_the_same(each, result, variant):
    if variant != "static":
        return assert_faithful(each, result, variant, slack=1.5)
    onnx.checker.check_model(result, full_check=True)
    assert interface(result) == interface(each.model)
    return assert_close(run(each.model, each.feeds), run(result, feeds_for(result, each.feeds)), 0.1)


@pytest.mark.parametrize("variant", ALL_STEPS)
@pytest.mark.parametrize("name", FOLDED)
def test_weight_is_converted(batch, name, variant):
    each, result = FOLDED[name], batch.load(name, variant)
    assert_computes_the_same(each, result, variant)
    if variant in each.spared_by:
        assert weight_bytes(result) <= weight_bytes(each.model) + 64
        return
    elements = sum(array.size for array in constants(each.model).values())
    assert weight_bytes(result) <= 4 * elements * SHARES.get(variant, INT8_SHARE)
    assert batch.weights(name, variant)["kept"] == []


@pytest.mark.parametrize("variant", ALL_STEPS)
@pytest.mark.parametrize("name", AWKWARD)
def test_file_does_not_grow(batch, name, variant):
    result = batch.load(name, variant)
    assert_computes_the_same(AWKWARD[name], result, variant)
    assert weight_bytes(result) <= weight_bytes(AWKWARD[name].model) * 1.02
    assert {kept["name"] for kept in batch.weights(name, variant)["kept"]} <= {"w"}


def test_several_forms_are_folded_where_they_fit(batch):
    assert op_types(batch.load("in_many_forms", "bnb4")).count("MatMulBnb4") == 7
    [kept] = batch.weights("in_many_forms", "int8")["kept"]
    assert kept["reason"] == "read in forms that together would be larger"
    [kept] = batch.weights("also_in_float", "int8")["kept"]
    assert kept["reason"] == "also read in float"


def assert_unchanged(source, result):
    assert nodes(result) == nodes(source)
    assert tensor_bytes(result) == tensor_bytes(source)


@pytest.mark.parametrize("variant", ["q4", "bnb4", "int8", "weights"])
@pytest.mark.parametrize("name", UNTOUCHED)
def test_other_expressions_stay(batch, name, variant):
    assert_unchanged(UNTOUCHED[name].model, batch.load(name, variant))


@pytest.mark.parametrize(
    ("name", "variant", "reason"),
    [("norm_conv", "q4", "read by Conv"), ("norm_conv", "weights", "Conv weight of 3 dimensions")],
)
def test_unconverted_expression_stays_and_is_reported(batch, name, variant, reason):
    assert_unchanged(FOLDED[name].model, batch.load(name, variant))
    report = batch.weights(name, variant)
    assert report["converted"] == 0
    assert [(kept["name"], kept["reason"]) for kept in report["kept"]] == [("w", reason)]


def test_equal_expressions_share_one_weight(batch):
    assert batch.weights("in_branches", "q4")["converted"] == 1


@pytest.mark.parametrize("name", ["fake_quantized", "lora"])
def test_static_quantizes_only_the_layer(batch, name):
    expected = ["DequantizeLinear"] * 3 + ["MatMul"] + ["QuantizeLinear"] * 2
    assert sorted(op_types(batch.load(name, "static"))) == expected


def test_static_leaves_an_unfolded_expression_in_float(batch):
    assert op_types(batch.load("lstm", "static")) == op_types(FOLDED["lstm"].model)


def trained(axis, ending="v = Identity(d)"):
    """The scales span 1:100 along `axis`. The input is an identity matrix, so the output is the weight."""
    w = matrix(64, 64) * np.expand_dims(np.geomspace(0.01, 1, 64, dtype=np.float32), 1 - axis)
    return layer(
        f"q = QuantizeLinear<axis={axis}>(w, s, z) d = DequantizeLinear<axis={axis}>(q, s, z) {ending}",
        io="(float[64,64] x) => (float[64,64] y)",
        x=np.eye(64, dtype=np.float32),
        w=w,
        s=np.abs(w).max(axis=1 - axis) / 127,
        z=np.zeros(64, np.int8),
    )


TRAINED = {
    "columns": trained(1),
    "transposed_rows": trained(0, "v = Transpose(d)"),
    "rows": trained(0),
    "negated": trained(1, "v = Neg(d)"),
}
PER_TENSOR_STEPS = {"uint8": STEPS["uint8"], "static": STATIC}
PER_CHANNEL_STEPS = {f"{name}_channels": step | {"per_channel": True} for name, step in PER_TENSOR_STEPS.items()}
PER_CHANNEL_STEPS["weights"] = STEPS["weights"]


@pytest.fixture(scope="module")
def retrained(tmp_path_factory):
    return build(tmp_path_factory.mktemp("trained"), TRAINED, PER_TENSOR_STEPS | PER_CHANNEL_STEPS)


@pytest.mark.parametrize("variant", PER_TENSOR_STEPS | PER_CHANNEL_STEPS)
@pytest.mark.parametrize("name", TRAINED)
def test_trained_scales_are_not_traded_for_coarser_ones(retrained, name, variant):
    each, result = TRAINED[name], retrained.load(name, variant)
    kept = [(kept["name"], kept["reason"]) for kept in retrained.weights(name, variant)["kept"]]
    if variant in PER_CHANNEL_STEPS and name in ("columns", "transposed_rows"):
        assert kept == []
    else:
        assert kept == [("w", "trained with scales per channel, which would be lost")]
    # The output's one scale would hide the small columns, so the weight is read where the layer takes it.
    if variant.startswith("static"):
        [product] = [node for node in nodes(result) if node.op_type == "MatMul"]
        result.graph.output[0].name = product.input[1]
    [expected], [actual] = run(each.model, each.feeds), run(result, each.feeds)
    assert np.all(np.abs(actual - expected) <= 0.02 * np.abs(expected).max(axis=0))


def tied(body):
    io = "(int64[4] ids) => (float[4,128] y)"
    arrays = {"w": matrix(128, 64), "k": 8.0, "ids": np.array([1, 5, 100, 60])}
    return case(f"{body} h = Gather(v, ids) y = MatMul(h, t)", io, **arrays)


SHARED = {
    "tied_fold": tied("v = Concat<axis=0>(w1, w2) t = Transpose(v)"),
    "tied_behind_scale": tied("v = Mul(w, k) t = Transpose(w)"),
    "constant_input": case(
        "v = Reshape(w, shape) h = MatMul(t, v) y = Add(x, h)",
        "(float[128,256] x) => (float[128,256] y)",
        t=normal(128, 64),
        w=matrix(256, 64),
        shape=[64, 256],
    ),
}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    steps = {name: ALL_STEPS[name] for name in ["q4", "bnb4", "int8", "static"]}
    return build(tmp_path_factory.mktemp("shared"), SHARED, steps)


@pytest.mark.parametrize("variant", ["int8", "static"])
def test_folded_tied_table_is_stored_once(shared, variant):
    each, result = SHARED["tied_fold"], shared.load("tied_fold", variant)
    assert_computes_the_same(each, result, variant)
    assert weight_bytes(result) <= 0.26 * weight_bytes(each.model)


@pytest.mark.parametrize("variant", ["q4", "bnb4"])
def test_layer_tied_to_an_unfolded_table_stays(shared, variant):
    assert_unchanged(SHARED["tied_behind_scale"].model, shared.load("tied_behind_scale", variant))


def test_layer_with_a_constant_input_is_no_low_rank_update(shared):
    result = shared.load("constant_input", "q4")
    assert_computes_the_same(SHARED["constant_input"], result, "q4")
    assert op_types(result) == ["MatMulNBits", "Add"]


SELECTIONS = {
    "by_tensor": {"exclude": ["w"]},
    "by_node_on_the_way": {"exclude": ["cut"]},
    "one_layer": {"exclude": ["second"]},
    "only_one": {"only": ["third"]},
    "only_tensor": {"only": ["w"]},
}
SELECTING_VARIANTS = ["q4", "bnb4", "fp16", "int8", "weights"]


@pytest.fixture(scope="module")
def selected(tmp_path_factory):
    steps = {
        f"{variant}_{key}": STEPS[variant] | SELECTIONS[key] for variant in SELECTING_VARIANTS for key in SELECTIONS
    }
    steps["overridden"] = {"op": "nbits", "overrides": [{"match": ["w"], "bits": 8}]}
    return Batch(tmp_path_factory.mktemp("selected"), {"m": FOLDED["split_evenly"]}, steps)


@pytest.mark.parametrize("key", ["by_tensor", "by_node_on_the_way"])
@pytest.mark.parametrize("variant", SELECTING_VARIANTS)
def test_excluding_anything_on_the_way_keeps_the_weight(selected, variant, key):
    assert_unchanged(FOLDED["split_evenly"].model, selected.load("m", f"{variant}_{key}"))
    [kept] = selected.weights("m", f"{variant}_{key}")["kept"]
    assert (kept["name"], kept["reason"]) == ("w", "excluded")


@pytest.mark.parametrize(
    ("key", "reasons"), [("one_layer", ["excluded"]), ("only_one", ["not in `only`"] * 2), ("only_tensor", [])]
)
@pytest.mark.parametrize("variant", SELECTING_VARIANTS)
def test_parts_of_a_split_are_converted_apart(selected, variant, key, reasons):
    each, result = FOLDED["split_evenly"], selected.load("m", f"{variant}_{key}")
    assert_faithful(each, result, variant, slack=1.5)
    assert weight_bytes(result) < weight_bytes(each.model)
    report = selected.weights("m", f"{variant}_{key}")
    assert [(kept["name"], kept["reason"]) for kept in report["kept"]] == [("w", reason) for reason in reasons]
    if reasons:
        assert report["converted"] == 3 - len(reasons)
        second = constants(each.model)["w"][:, 64:128]
        assert any(np.array_equal(array, second) for array in constants(result).values())


def test_overrides_match_the_stored_tensor(selected):
    result = selected.load("m", "overridden")
    assert [onnx.helper.get_node_attr_value(node, "bits") for node in nodes(result)] == [8, 8, 8]


def test_broken_weight_is_named_as_it_is_stored(tmp_path):
    broken = Batch(tmp_path, {"m": layer("v = Div(w, zero)", zero=0.0)}, {"q4": STEPS["q4"]})
    assert "weight `w`" in broken.failure("m", "q4")


def test_rank_tries_the_layers(project):
    each = FOLDED["split_evenly"]
    project.save(each.model, "m.onnx")
    np.savez(project.folder / "m.npz", x=each.feeds["x"][None])
    project.recipe(recipe({"m": "m.onnx"}, {"q4": {"op": "nbits", "verify": {"data": "m.npz"}}}))
    [ranking] = json.loads(project.run("rank", "recipe.toml", "q4", "--json").stdout)["rankings"]
    assert sorted(node["node"] for node in ranking["nodes"]) == ["first", "second", "third"]


def random_chain(seed):
    """Random steps on a stored tensor, which end in a matrix that an identity matrix is multiplied by."""
    rng = np.random.default_rng(seed)
    arrays, lines = {"w": normal(12, 10, 16, seed=seed)}, []
    name, shape = "w", [12, 10, 16]

    def constant(value):
        arrays[f"c{len(arrays)}"] = value
        return f"c{len(arrays) - 1}"

    for step in range(rng.integers(2, 7)):
        axis, out = int(rng.integers(len(shape))), f"t{step}"
        size, signed_axis = shape[axis], axis - len(shape) * int(rng.integers(2))
        kind = rng.choice(["transpose", "slice", "rotate", "gather", "reshape", "scale", "norm"])
        if kind == "transpose":
            order = rng.permutation(len(shape)).tolist()
            lines.append(f"{out} = Transpose<perm={order}>({name})")
            shape = [shape[index] for index in order]
        elif kind == "slice":
            start, end, stride = [(-1, -LAST, -1), (size + 5, 0, -1), (-size - 3, LAST, 1), (1, 999, 2)][
                rng.integers(4)
            ]
            if size > 4:
                bounds = ", ".join(constant([number]) for number in (start, end, signed_axis, stride))
                lines.append(f"{out} = Slice({name}, {bounds})")
                shape[axis] = len(range(size)[start:end:stride])
            else:
                lines.append(f"{out} = Neg({name})")
        elif kind == "rotate":
            cut = int(rng.integers(1, size))
            lines.append(f"{out}a, {out}b = Split<axis={signed_axis}>({name}, {constant([cut, size - cut])})")
            lines.append(f"{out} = Concat<axis={axis}>({out}b, {out}a)")
        elif kind == "gather":
            lines.append(f"{out} = Gather<axis={signed_axis}>({name}, {constant(rng.integers(-size, size, size))})")
        elif kind == "reshape":
            shape = rng.permutation(shape).tolist()
            lines.append(f"{out} = Reshape({name}, {constant([-1, *shape[1:]])})")
        elif kind == "scale":
            sizes = [size if rng.integers(2) else 1 for size in shape[axis:]]
            factor = constant(rng.uniform(0.5, 2, sizes).astype(np.float32))
            lines.append(f"{out} = {rng.choice(['Add', 'Sub', 'Mul', 'Div'])}({name}, {factor})")
        else:
            lines.append(f"{out}n = ReduceL2<axes=[{signed_axis}]>({name}) {out} = Div({name}, {out}n)")
        name = out
    rows, columns = shape[0] * shape[1], shape[2]
    io = f"(float[{rows},{rows}] x) => (float[{rows},{columns}] y)"
    body = f"{' '.join(lines)} v = Flatten<axis=2>({name})"
    return layer(body, io=io, x=np.eye(rows, dtype=np.float32), **arrays)


def test_random_chains(tmp_path):
    cases = {f"chain{seed}": random_chain(seed) for seed in range(60)}
    result = Batch(tmp_path, cases, {"weights": {"op": "int8-weights", "min_elements": 1}})
    for name, each in cases.items():
        model = result.load(name, "weights")
        onnx.checker.check_model(model, full_check=True)
        assert op_types(model) == ["DequantizeLinear", "MatMul"], name
        [expected], [actual] = run(each.model, each.feeds), run(model, each.feeds)
        # Every element is within half a step of its column's grid.
        assert np.all(np.abs(actual - expected) <= np.abs(expected).max(axis=0) / 127 * 0.501), name
