"""`sequential`: the form of rounding to nearest, with layers that make up for the errors of those before them."""

import numpy as np
import onnx
import pytest

from support.calibration import calibrated_cases, one_step, save_feeds
from support.graphs import case, matrix, nodes, normal
from support.judge import recipe, relative_error, run, tensor_bytes
from support.models import differing, files
from test_nbits_methods import AWKWARD, CALIBRATED, FLAGS, FORMATS, IO, branches, fed, flags, rows, two_gemms

DEPTH = 3
HALF_IO = IO.replace("float", "float16")
BRANCH = "n# = LayerNormalization(h#, ones) u# = MatMul(n#, w1#) t# = Tanh(u#) "
RESIDUAL = BRANCH + "d# = MatMul(t#, w2#) h@ = Add(h#, d#)"


def plain_rows(seed):
    return {"x": normal(256, 12, seed=seed) @ matrix(12, 64) + normal(256, 64, scale=0.1, seed=seed)}


def repeated(block):
    """In `block`, # stands for its number and @ for the next one's."""
    return " ".join(block.replace("#", str(i)).replace("@", str(i + 1)) for i in range(DEPTH))


def deep(block, io=IO, feeds=plain_rows, start="h0 = Identity(x)", end="y = Identity(h#)", **arrays):
    body = f"{start} {repeated(block)} {end.replace('#', str(DEPTH))}"
    return fed(body, io, feeds, **{"ones": np.ones(64, np.float32)} | arrays)


def numbered(prefixes, weight):
    return {f"{prefix}{i}": weight(100 * n + i) for n, prefix in enumerate(prefixes) for i in range(DEPTH)}


def tokens(seed):
    return {"ids": np.random.default_rng(seed).integers(0, 64, 256)}


def language_model(end, **arrays):
    io = "(int64[n] ids) => (float[n,64] y)"
    return deep(RESIDUAL, io, tokens, "h0 = Gather(table, ids)", end, table=normal(64, 64), **arrays)


DEEP = {
    "chain": deep("p# = MatMul(h#, w#) h@ = Tanh(p#)"),
    "residual": deep(RESIDUAL),
    "biased": deep(BRANCH + "d# = Gemm<transB = 1, alpha = 0.5>(t#, w2#, b#) h@ = Add(d#, h#)"),
    "late_norm": deep("u# = MatMul(h#, w1#) d# = MatMul(u#, w2#) s# = Add(h#, d#) h@ = LayerNormalization(s#, ones)"),
    "fused_norm": deep(BRANCH + "d# = MatMul(t#, w2#) h@ = com.microsoft.SkipLayerNormalization(h#, d#, ones)"),
    "parallel": deep(
        BRANCH + "d# = MatMul(t#, w2#) v# = MatMul(n#, w3#) s# = Sin(v#) e# = MatMul(s#, w4#) "
        "both# = Add(d#, e#) h@ = Add(both#, h#)"
    ),
    "parallel_in_turn": deep(
        BRANCH + "d# = MatMul(t#, w2#) v# = MatMul(n#, w3#) s# = Sin(v#) e# = MatMul(s#, w4#) "
        "one# = Add(h#, d#) h@ = Add(one#, e#)"
    ),
    "halves": deep(
        RESIDUAL,
        HALF_IO,
        lambda seed: {"x": plain_rows(seed)["x"].astype(np.float16)},
        ones=np.ones(64, np.float16),
        **numbered(["w1", "w2"], lambda seed: matrix(64, 64, seed=seed).astype(np.float16)),
    ),
    "unfilled_blocks": deep(
        RESIDUAL,
        **numbered(["w1"], lambda seed: matrix(64, 75, seed=seed)),
        **numbered(["w2"], lambda seed: matrix(75, 64, seed=seed)),
    ),
    "left_weights": deep(
        "p# = MatMul(w#, h#) t# = Tanh(p#) h@ = Add(h#, t#)", start="h0 = Transpose(x)", end="y = Transpose(h#)"
    ),
    "convolutions": deep(
        "u# = Conv(h#, w1#) t# = Tanh(u#) d# = Conv(t#, w2#, b#) h@ = Add(h#, d#)",
        "(float[2,64,128] x) => (float[2,64,128] y)",
        lambda seed: {"x": plain_rows(seed)["x"].reshape(2, 128, 64).transpose(0, 2, 1).copy()},
        **numbered(["w1", "w2"], lambda seed: matrix(64, 64, seed=seed)[..., None]),
    ),
    "opset_7": deep("u# = MatMul(h#, w1#) t# = Tanh(u#) d# = Gemm(t#, w2#, b#) h@ = Add(h#, d#)", opset=7, ir=3),
    "in_a_branch": fed(
        branches("c", "y", "p = Neg(x)", "q = Identity(x)").replace(
            "p = Neg(x)", f"h0 = Neg(x) {repeated(RESIDUAL)} p = Neg(h{DEPTH})"
        ),
        FLAGS,
        lambda seed: plain_rows(seed) | {"c": seed != 2, "d": True},
        ones=np.ones(64, np.float32),
    ),
    "table": language_model("y = MatMul(h#, w)"),
    "tied_table": language_model("head = Transpose(table) y = MatMul(h#, head)"),
}
# Here no layer can mend much, or the two models' rows cannot be compared.
TANGLED = {
    "one_block_repeated": deep(RESIDUAL.replace("w1#", "w1").replace("w2#", "w2")),
    "broadcast_stream": fed(
        "m = ReduceMean<axes = [0]>(x) g = MatMul(m, w) s = Add(x, g) d = MatMul(s, w1) y = Add(d, g)", feeds=plain_rows
    ),
    "reshaped_sum": fed(
        "g = MatMul(x, w) t = Reshape(g, wide) d = MatMul(t, w1) r = Reshape(d, narrow) y = Add(g, r)",
        feeds=plain_rows,
        wide=[-1, 128],
        narrow=[-1, 64],
        w1=matrix(128, 128),
    ),
    "around_a_loop": fed(
        """g = MatMul(x, w1) l = Loop(two, "", g) <body = loop (int64 i, bool go, float[n,64] h)
            => (bool again, float[n,64] next) { again = Identity(go) d = MatMul(h, w) next = Add(h, d) }>
            e = MatMul(l, w2) y = Add(l, e)""",
        feeds=plain_rows,
        two=2,
    ),
    "branch_on_a_result": fed(
        "g = MatMul(x, w2) " + branches("c", "y", "p = MatMul(g, w)", "q = MatMul(g, w1)"),
        FLAGS,
        flags(lambda seed: seed == 3, True),
    ),
    **{
        name: fed(
            f"g = MatMul(x, w) score = ReduceSum<keepdims = 0>(g, second) {pick} y = MatMul(picked, w1)",
            "(float[n,64] x) => (float[m,64] y)",
            plain_rows,
            second=[1],
            zero=0.0,
            count=[128],
        )
        for name, pick in {
            "filtered_rows": "keep = Greater(score, zero) picked = Compress<axis = 0>(g, keep)",
            "sorted_rows": "best, order = TopK(score, count) picked = Gather(g, order)",
        }.items()
    },
    "noise": fed(
        "g = Gemm<alpha = 0.9>(x, w, b) n = RandomNormalLike(g) s = Add(g, n) k = MatMul(s, w2) "
        "m = RandomNormalLike(k) r = Add(k, m) y = MatMul(r, w1)",
        feeds=plain_rows,
    ),
}
RANDOM_ROWS = ["filtered_rows", "sorted_rows", "noise"]
CASES = CALIBRATED | AWKWARD | DEEP | TANGLED
IN_ALL_FORMATS = ["ragged", "tall", "half"]
PAIRS = [(name, "q4") for name in CALIBRATED | DEEP]
PAIRS += [(name, form) for name in IN_ALL_FORMATS for form in list(FORMATS)[1:]]


def step(method="sequential", **keys):
    data = {} if method == "rtn" else {"calibration": "samples/{model}"}
    return {"op": "nbits", "ops": ["MatMul", "Gemm", "Conv", "Gather"], "method": method} | data | keys


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    steps = {
        f"{method}_{form}": step(method, **keys, models=list(CASES) if form == "q4" else IN_ALL_FORMATS)
        for method in ("rtn", "sequential")
        for form, keys in FORMATS.items()
    }
    steps["gptq_q4"] = step("gptq", models=list(DEEP | TANGLED))
    return calibrated_cases(tmp_path_factory.mktemp("sequential"), CASES, steps)


def error(batch, name, label):
    source = CASES[name][0]
    outputs = (run(model, source.feeds) for model in (source.model, batch.load(name, label)))
    return max(relative_error(*pair) for pair in zip(*outputs, strict=True))


def warnings(batch, name):
    return [line for line in batch.stderr.splitlines() if "warning" in line and f" {name}:sequential_q4" in line]


@pytest.mark.parametrize(("name", "form"), PAIRS)
def test_the_form_is_that_of_rounding_and_the_error_is_lower(batch, name, form):
    plain, result = (batch.load(name, f"{method}_{form}") for method in ("rtn", "sequential"))
    onnx.checker.check_model(result, full_check=True)
    assert nodes(result) == nodes(plain) and result.ByteSize() == plain.ByteSize()
    assert [(t.name, t.data_type, t.dims) for t in result.graph.initializer] == [
        (t.name, t.data_type, t.dims) for t in plain.graph.initializer
    ]
    share = 0.4 if name in CALIBRATED else 0.85
    assert error(batch, name, f"sequential_{form}") < share * error(batch, name, f"rtn_{form}")


@pytest.mark.parametrize("name", DEEP)
def test_a_deep_network_has_less_error_than_with_gptq(batch, name):
    assert error(batch, name, "sequential_q4") < 0.95 * error(batch, name, "gptq_q4")


@pytest.mark.parametrize("name", [name for name in TANGLED if name not in RANDOM_ROWS])
def test_a_tangled_network_has_no_more_error_than_with_gptq(batch, name):
    onnx.checker.check_model(batch.load(name, "sequential_q4"), full_check=True)
    assert error(batch, name, "sequential_q4") < 1.1 * error(batch, name, "gptq_q4")


def last_layer(model, inputs):
    """What the node that reads `w1` makes of other inputs."""
    (node,) = [node for node in nodes(model) if node.input[1:] and node.input[1].startswith("w1")]
    ends = [[onnx.helper.make_tensor_value_info(side[0], 1, ["n", 64])] for side in (node.input, node.output)]
    graph = onnx.helper.make_graph([node], "layer", *ends, model.graph.initializer)
    layer = onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
    return run(layer, {node.input[0]: inputs})[0]


@pytest.mark.parametrize("name", RANDOM_ROWS)
def test_rows_that_differ_between_the_two_models_do_not_spoil_a_layer(batch, name):
    source = CASES[name][0]
    inputs = source.feeds["x"] @ onnx.numpy_helper.to_array(source.model.graph.initializer[0])
    exact, plain, result = (
        last_layer(model, inputs)
        for model in (source.model, batch.load(name, "rtn_q4"), batch.load(name, "sequential_q4"))
    )
    # Alone, a layer is somewhat worse for making up for those before it.
    assert relative_error(exact, result) < 2.5 * relative_error(exact, plain)


@pytest.mark.parametrize(
    ("name", "unseen"),
    [
        *((name, []) for name in ["plain", "both_branches", "dead_channels", "in_a_branch"]),
        *((name, ["w"]) for name in ["loop", "around_a_loop", "zero_inputs", "nan_inputs"]),
        ("one_branch", ["w1"]),
        ("nested_branch", ["w", "w2"]),
    ],
)
def test_weights_without_statistics_are_rounded_with_a_warning(batch, name, unseen):
    plain, result = (tensor_bytes(batch.load(name, label)) for label in ("rtn_q4", "sequential_q4"))
    assert {key[:-3] for key in plain if key.endswith("_Q4") and plain[key] == result[key]} == set(unseen)
    assert ["rounded to nearest" in line for line in warnings(batch, name)] == [True] * bool(unseen)


@pytest.mark.parametrize("name", ["dead_channels", "one_row", "zero_blocks", "subnormal_weights", "tiny_halves"])
def test_poor_samples_and_odd_weights_do_little_harm(batch, name):
    assert error(batch, name, "sequential_q4") <= 1.5 * error(batch, name, "rtn_q4")


def test_few_rows_bring_a_warning(batch):
    assert "fewer rows" in "".join(warnings(batch, "one_row"))


def test_zero_weights_stay_zero(batch):
    identity = {"x": np.eye(64, dtype=np.float32)}
    assert not run(batch.load("zero_weights", "sequential_q4"), identity)[0].any()
    assert not run(batch.load("zero_blocks", "sequential_q4"), identity)[0][:, ::2].any()


def test_a_weight_that_is_not_finite_is_named(project):
    weight = matrix(64, 64)
    weight[3, 5] = np.inf
    project.save(case("h = MatMul(x, w) y = MatMul(h, w1)", IO, w1=weight).model)
    save_feeds(project.folder / "samples/model", [{"x": rows()}])
    one_step(project, **step())
    assert "`w1`" in project.build(status=1).stderr


def save_residual(project):
    source, samples = DEEP["residual"]
    project.save(source.model, "residual.onnx")
    save_feeds(project.folder / "samples/residual", samples)


def test_threads_and_kernels_change_no_byte(project):
    two_gemms(project)
    save_residual(project)
    steps = {form: step(**FORMATS[form]) for form in ("q4", "q8_asymmetric")}
    project.recipe(recipe({"model": "model.onnx", "residual": "residual.onnx"}, steps))
    project.build("-j1")
    assert len(project.build("-j4", "--cache", "other", "-o", "again", env={"QBUILD_SIMD": "portable"}).built) == 4
    assert differing(files(project.out), files(project.folder / "again")) == []


@pytest.mark.parametrize(
    "first",
    [
        {"exclude": ["w"]},
        {"method": "gptq"},
        {"overrides": [{"match": ["w"], "accuracy_level": 4}]},
    ],
)
def test_bytes_do_not_depend_on_earlier_steps(project, first):
    """Here a change to the first layer must reach all others."""
    two_gemms(project)
    one_step(project, **step(**first))
    project.build()
    before = tensor_bytes(onnx.load(project.out / "result.onnx"))
    one_step(project, **step())
    project.build()
    assert tensor_bytes(onnx.load(project.out / "result.onnx"))["w2_Q4"] != before["w2_Q4"]
    project.build("--cache", "other", "-o", "again")
    assert differing(files(project.out), files(project.folder / "again")) == []
