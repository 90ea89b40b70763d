"""Mixed precision in `nbits`: stated by overrides, or chosen to meet a size or a gate."""

import re
import tomllib

import numpy as np
import onnx
import pytest

from support.calibration import one_step, verdict
from support.graphs import case, constants, matrix, nodes, normal
from support.judge import Batch, relative_error, run
from support.models import differing, files, layers

DEPTH = 24
STEP = {"op": "nbits", "calibration": "calibration.npz", "budget_samples": 2}
HELD_OUT = normal(64, 64, seed=2)


def residual():
    """Layers of one size, whose shares of the output differ a hundredfold."""
    gains = np.random.default_rng(0).permutation(np.geomspace(0.01, 1, DEPTH)).astype(np.float32)
    body = " ".join(f"p{i} = MatMul(h{i}, w{i}) t{i} = Tanh(p{i}) h{i + 1} = Add(h{i}, t{i})" for i in range(DEPTH))
    weights = {f"w{i}": matrix(64, 64, seed=i) * gain for i, gain in enumerate(gains)}
    return case(body, f"(float[n,64] h0) => (float[n,64] h{DEPTH})", **weights).model


MODEL = residual()


@pytest.fixture
def deep(project):
    project.save(MODEL)
    np.savez(project.folder / "calibration.npz", h0=normal(2, 64, 64, seed=1))
    np.savez(project.folder / "held_out.npz", h0=HELD_OUT[None])
    return project


def formats(model):
    """The bits and block size of each quantized layer, by its output."""
    layers = {n.output[0]: {a.name: a.i for a in n.attribute} for n in nodes(model) if n.op_type == "MatMulNBits"}
    return {name: (layer["bits"], layer["block_size"]) for name, layer in layers.items()}


def result(project):
    return onnx.load(project.out / "result.onnx")


def size(project):
    return sum(map(len, files(project.out).values()))


def error(model):
    return relative_error(*(run(each, {"h0": HELD_OUT})[0] for each in (MODEL, model)))


def test_the_last_override_wins_key_by_key(project):
    project.save(layers(count=5))
    overrides = [
        {"match": ["layer[012]", "w4"], "bits": 8, "block_size": 16},
        {"match": ["w1"], "block_size": 64},
        {"match": ["*2"], "bits": 4},
    ]
    one_step(project, op="nbits", overrides=overrides, exclude=["layer4"])
    project.build()
    assert formats(result(project)) == {"h1": (8, 16), "h2": (8, 64), "h3": (4, 16), "h4": (4, 32)}


def test_a_shared_weight_can_have_two_formats(project):
    source = case("h = MatMul(x, w) g = MatMul(h, w) y = MatMul(g, w)")
    project.save(source.model)
    one_step(project, op="nbits", overrides=[{"match": ["g"], "block_size": 16}, {"match": ["y"], "bits": 8}])
    project.build()
    onnx.checker.check_model(result(project), full_check=True)
    assert formats(result(project)) == {"h": (4, 32), "g": (4, 16), "y": (8, 32)}
    assert relative_error(run(source.model, source.feeds), run(result(project), source.feeds)) < 0.2


@pytest.mark.parametrize(
    ("keys", "status", "message"),
    [
        ({"overrides": [{"match": ["w0"], "bits": 3}]}, 2, "expected 4 or 8"),
        ({"overrides": [{"match": ["w0"], "block_size": 48}]}, 2, "expected 16, 32"),
        ({"overrides": [{"match": ["w0"]}]}, 2, "`bits` or `block_size`"),
        ({"overrides": [{"match": [], "bits": 8}]}, 2, "at least one pattern"),
        ({"overrides": [{"bits": 8}]}, 2, "`match`"),
        ({"overrides": [{"match": ["w0"], "symmetric": False}]}, 2, "`symmetric`"),
        ({"overrides": [{"match": ["w00"], "bits": 8}]}, 1, "`w00` matches no node"),
        ({"budget": "1 MB"}, 2, "needs `calibration`"),
        ({"method": "gptq"}, 2, "needs `calibration`"),
        (STEP, 2, "no use for `calibration`"),
        (STEP | {"budget": "small"}, 2, "expected a size"),
        (STEP | {"budget": -1}, 2, "expected a size"),
        (STEP | {"budget": "1 MB", "budget_samples": 0}, 2, "at least 1"),
        (STEP | {"budget": "verify"}, 2, "no gate"),
        (STEP | {"budget": "verify", "verify": {"data": "held_out.npz"}}, 2, "no gate"),
        (STEP | {"budget": "10 kB"}, 1, "budget is 10000 bytes"),
    ],
)
def test_mistakes_are_explained(deep, keys, status, message):
    one_step(deep, **{"op": "nbits"} | keys)
    assert message in deep.run("recipe.toml", status=status).stderr
    assert not files(deep.out)


@pytest.mark.parametrize("keys", [{}, {"external_data": True}, {"symmetric": False}])
def test_a_size_is_met_closely_and_more_bytes_give_less_error(deep, keys):
    errors = []
    for budget in (105_000, 110_000, 115_000):
        one_step(deep, **STEP, **keys, budget=budget)
        deep.build()
        assert 0.98 * budget <= size(deep) <= budget
        errors.append(error(result(deep)))
    assert errors[0] > errors[1] > errors[2]


@pytest.mark.parametrize(("block_size", "budget"), [(128, 150_000), (256, 380_000)])
def test_a_size_is_met_when_blocks_are_padded(deep, block_size, budget):
    one_step(deep, **STEP, block_size=block_size, budget=budget)
    deep.build()
    # Four more bits for one block in each of 64 columns, and the longer names.
    assert 0 <= budget - size(deep) < 64 * block_size // 2 + 200


def test_the_ends_of_the_range(deep):
    one_step(deep, op="nbits")
    deep.build()
    smallest, least = files(deep.out), size(deep)
    one_step(deep, **STEP, budget=least)
    deep.build()
    assert differing(smallest, files(deep.out)) == []
    one_step(deep, **STEP, budget=least - 1)
    assert str(least) in deep.build(status=1).report["errors"][0]
    one_step(deep, **STEP, budget="1 GiB")
    deep.build()
    assert error(result(deep)) == 0


def test_the_choice_beats_random_ones_of_its_size(deep):
    one_step(deep, **STEP, budget="80 kB")
    deep.build()
    chosen = result(deep)
    count, random = sum(bits == 8 for bits, _ in formats(chosen).values()), np.random.default_rng(0)
    picks = [[f"w{i}" for i in random.choice(DEPTH, count, replace=False)] for _ in range(8)]
    steps = {f"s{i}": {"op": "nbits", "overrides": [{"match": pick, "bits": 8}]} for i, pick in enumerate(picks)}
    batch = Batch(deep.folder / "random", {"m": MODEL}, steps)
    for step in steps:
        assert batch.path("m", step).stat().st_size == size(deep)
        assert error(chosen) < 0.7 * error(batch.load("m", step))


def test_stated_bits_and_exclusions_stay(deep):
    overrides = [{"match": ["w0"], "bits": 4}, {"match": ["w1"], "bits": 8}, {"match": ["w2"], "block_size": 16}]
    one_step(deep, **STEP, budget="1 MB", overrides=overrides)
    deep.build()
    assert formats(result(deep)) == {"p0": (4, 32), "p1": (8, 32)}
    one_step(deep, **STEP, budget="100 kB", exclude=["w3"])
    deep.build()
    assert "w3" in constants(result(deep)) and size(deep) <= 100_000


@pytest.mark.parametrize("names", [("logits", "side"), ("start_logits", "end_logits"), ("start", "end")])
def test_every_output_counts_whatever_its_name(project, names):
    """Outliers make the second output suffer more, so it claims the bytes."""
    first, second = names
    body = f"h = MatMul(x, w) {first} = Identity(h) p = MatMul(x, w1) {second} = Identity(p)"
    outliers = normal(64, 64, scale=1 / 8)
    outliers[::32] *= 20
    project.save(case(body, f"(M x) => (M {first}, M {second})", w1=outliers).model)
    np.savez(project.folder / "calibration.npz", x=normal(2, 8, 64))
    one_step(project, **STEP, budget=8700)
    project.build()
    assert formats(result(project)) == {"h": (4, 32), "p": (8, 32)}


def test_other_budgets_measure_nothing_new(deep):
    one_step(deep, **STEP, budget="80 kB")
    assert "measuring" in deep.build().stderr
    one_step(deep, **STEP, budget="120 kB")
    build = deep.build()
    assert build.built and "measuring" not in build.stderr


def test_a_gate_as_the_budget(deep):
    sizes = []
    for limit in (0.5, 0.02, 0.002):
        one_step(deep, **STEP, budget="verify", verify={"data": "held_out.npz", "max_relative_error": limit})
        build = deep.build()
        assert build.built and verdict(build)["passed"]
        assert error(result(deep)) <= limit
        assert limit == 0.5 or error(result(deep)) > limit / 2, "bytes were wasted"
        sizes.append(size(deep))
    assert sizes[0] < 70_000 < sizes[1] < sizes[2]
    assert not deep.build().built


def test_a_gate_that_no_choice_passes_fails(deep):
    gate = {"data": "held_out.npz", "max_relative_error": 1e-6}
    one_step(deep, **STEP, budget="verify", verify=gate, overrides=[{"match": ["w0"], "bits": 4}])
    assert not verdict(deep.build(status=1))["passed"]
    assert not files(deep.out)


def language_model(head, names=()):
    body = """e = Gather(table, ids) a = Gemm<transB = 1>(e, w1, b) c = MatMul(a, w2) d = Add(c, e)
        f = Gemm<alpha = 0.1>(d, w3) g = MatMul(f, w4) i = MatMul(g, w4) j = Add(i, d) k = MatMul(j, w5)
        l = MatMul(k, w6) h = Add(l, j) """
    table = normal(90, 64, scale=0.3)
    arrays = {"table": table, "copied": table.T.copy(), "w6": matrix(64, 64) * 0.01}
    model = case(body + head, "(int64[n] ids) => (float[n,90] logits)", ids=[0], **arrays).model
    for node, name in zip((n for n in model.graph.node if n.op_type != "Add"), names, strict=False):
        node.name = name
    return model


ODD_NAMES = ["*", "a[0]", "{model}", 'say "it\'s"', "back\\slash?", "twin", "twin", "größe\t{a,b}", "w6"]
PASTED = {
    "tied": (language_model("t = Transpose(table) logits = MatMul(h, t)"), {}),
    "tied_gemm": (language_model("logits = Gemm<transB = 1>(h, table)"), {"symmetric": False}),
    "gptq": (language_model("logits = MatMul(h, copied)"), {"method": "gptq"}),
    "eight_bits": (language_model("logits = MatMul(h, copied)"), {"bits": 8}),
    "odd_names": (language_model("logits = MatMul(h, copied)", ODD_NAMES), {}),
    "own_lines": (
        language_model("logits = MatMul(h, copied)"),
        {"overrides": [{"match": ["w[12]"], "block_size": 16}, {"match": ["w5"], "bits": 4}], "exclude": ["w6"]},
    ),
}


@pytest.mark.parametrize("name", PASTED)
def test_the_printed_lines_give_the_same_bytes(project, name):
    model, keys = PASTED[name]
    project.save(model)
    np.savez(project.folder / "calibration.npz", ids=np.random.default_rng(0).integers(0, 90, (2, 80)))
    keys, choices = keys | {"op": "nbits", "ops": ["MatMul", "Gemm", "Gather"]}, set()
    rest = {key: value for key, value in keys.items() if key not in ("overrides", "exclude")}
    for budget in (45_000, 60_000, 100_000):
        one_step(project, **STEP | keys, budget=budget)
        printed = project.run("recipe.toml").stdout
        lines = re.search(r"^overrides = .*^exclude = \[(\]|.*?^\])\n", printed, re.S | re.M)[0]
        assert tomllib.loads(lines).keys() == {"overrides", "exclude"} and size(project) <= budget
        path = one_step(project, **rest | ({"calibration": "calibration.npz"} if "method" in keys else {}))
        path.write_text(path.read_text() + lines)
        project.build("--cache", f"cache{budget}", "-o", "pasted")
        assert differing(files(project.out), files(project.folder / "pasted")) == []
        choices.add(lines)
    assert len(choices) == 3


@pytest.fixture
def scorer(project):
    """One score for each row, to which only the last of three layers matters."""
    body = (
        "p0 = MatMul(x, w0) p1 = MatMul(x, w1) p2 = MatMul(x, w2) s = Sum(p0, p1, p2) logits = ReduceMax<axes=[1]>(s)"
    )
    weights = {f"w{i}": matrix(64, 64, seed=i) * gain for i, gain in enumerate([0.001, 0.001, 1])}
    project.save(case(body, "(float[n,64] x) => (float[n,1] logits)", **weights).model)
    np.savez(project.folder / "calibration.npz", x=normal(2, 64))
    return project


def test_a_single_score_is_judged_by_its_error(scorer):
    one_step(scorer, op="nbits")
    scorer.build()
    one_step(scorer, **STEP, budget=size(scorer) + 2500)
    scorer.build()
    assert formats(result(scorer)) == {"p0": (4, 32), "p1": (4, 32), "p2": (8, 32)}


@pytest.mark.parametrize("limit", ["max_kl", "min_top1_agreement"])
def test_a_limit_on_classes_does_not_pass_a_single_score(scorer, limit):
    one_step(scorer, op="nbits", verify={"data": "calibration.npz", limit: 0.5})
    assert f"`{limit}` applies to no output" in scorer.build(status=1).stderr


def test_outputs_of_any_type_wait_on_disk(deep):
    """Those that are no real numbers have no say in the choice."""
    one_step(deep, **STEP, budget="150 kB")
    deep.build()
    expected = formats(result(deep))
    model = onnx.ModelProto()
    model.CopyFrom(MODEL)
    for kind in (onnx.TensorProto.STRING, onnx.TensorProto.BOOL, onnx.TensorProto.INT8, onnx.TensorProto.DOUBLE):
        model.graph.node.append(onnx.helper.make_node("Cast", ["h0"], [f"as{kind}"], to=kind))
        model.graph.output.insert(0, onnx.helper.make_tensor_value_info(f"as{kind}", kind, ["n", 64]))
    deep.save(model)
    one_step(deep, **STEP, budget=f"{150_000 + model.ByteSize() - MODEL.ByteSize()} B")
    deep.build()
    assert formats(result(deep)) == expected and len(set(expected.values())) > 1


def accuracy_levels(model):
    layers = {n.output[0]: {a.name: a.i for a in n.attribute} for n in nodes(model) if n.op_type == "MatMulNBits"}
    return {name: layer.get("accuracy_level", 0) for name, layer in layers.items()}


def test_an_override_sets_the_accuracy_level(project):
    project.save(layers(count=4))
    overrides = [
        {"match": ["w[01]"], "accuracy_level": 4},
        {"match": ["w1"], "bits": 8},
        {"match": ["w2"], "accuracy_level": 0},
    ]
    one_step(project, op="nbits", accuracy_level=1, overrides=overrides)
    project.build()
    onnx.checker.check_model(result(project), full_check=True)
    assert accuracy_levels(result(project)) == {"h1": 4, "h2": 4, "h3": 0, "y": 1}
    one_step(project, op="nbits", overrides=[{"match": ["w0"], "accuracy_level": 5}])
    assert "expected 0, 1, 2, 3 or 4" in project.run("recipe.toml", status=2).stderr


@pytest.mark.parametrize(
    ("keys", "forms"),
    [
        ({}, {(4, 0), (8, 0)}),
        ({"target": "cpu@1.22"}, {(4, 0), (8, 4)}),
        ({"target": "cpu@1.22", "accuracy_level": 4}, {(4, 4), (8, 4)}),
        ({"target": "cpu@1.22", "accuracy_level": 1}, {(4, 1)}),
        ({"target": "cpu@1.22", "overrides": [{"match": ["w*"], "accuracy_level": 1}]}, {(4, 1)}),
        ({"target": "cpu@1.21"}, {(4, 0)}),
    ],
    ids=str,
)
def test_only_forms_that_the_target_runs_fast_are_chosen(project, keys, forms):
    """Where 8 bits will not do, the bytes go to weights in float."""
    project.save(layers(count=6))
    np.savez(project.folder / "calibration.npz", x=normal(2, 192))
    one_step(project, **STEP, **keys, budget="200 kB" if len(forms) > 1 else "300 kB")
    build = project.build()
    bits, levels = formats(result(project)), accuracy_levels(result(project))
    assert {(bits[name][0], levels[name]) for name in bits} == forms
    assert len(bits) == (6 if len(forms) > 1 else 5) and "8-bit" not in build.stderr

    rest = {key: value for key, value in keys.items() if key != "overrides"}
    path = one_step(project, op="nbits", **rest)
    path.write_text(path.read_text() + build.report["steps"][0]["weights"]["choice"])
    project.build("-o", "pasted")
    assert differing(files(project.out), files(project.folder / "pasted")) == []


BLOCKS = 14
FRAGILE = {3: "w1", 8: "w2", 13: "w1"}
NORM = "n# = LayerNormalization(h#, ones)"


def blocks(start=NORM, end="h@ = Add(h#, d#)", outputs=""):
    """More weights than are followed to the outputs one by one. Outliers make a few of them round badly."""
    block = f"{start} u# = MatMul(n#, w1_#) t# = Tanh(u#) d# = MatMul(t#, w2_#) {end}"
    body = " ".join(block.replace("#", str(i)).replace("@", str(i + 1)) for i in range(BLOCKS))
    weights = {f"w{n}_{i}": matrix(64, 64, seed=2 * i + n) * 0.3 for i in range(BLOCKS) for n in (1, 2)}
    for index, prefix in FRAGILE.items():
        weights[f"{prefix}_{index}"][::32] *= 12
    io = f"(float[n,64] h0) => (float[n,64] y{outputs})"
    return case(f"{body} y = MatMul(h{BLOCKS}, w)", io, ones=np.ones(64, np.float32), **weights).model


DEEPER = {
    "fused": blocks(end='m@, "", "", h@ = com.microsoft.SkipLayerNormalization(h#, d#, ones)'),
    "noisy": blocks(start="r# = RandomNormalLike<scale = 0.3>(h#) s# = Add(h#, r#) n# = LayerNormalization(s#, ones)"),
    "inner_outputs": blocks(outputs=", float[n,64] h13, float[n,64] h14"),
}


@pytest.mark.parametrize("name", DEEPER)
def test_the_fragile_weights_of_a_deep_model_get_the_bytes(deep, name):
    deep.save(DEEPER[name])
    stated = [{"match": ["w"], "bits": 8}]
    fragile = [f"{prefix}_{index}" for index, prefix in FRAGILE.items()]
    one_step(deep, op="nbits", overrides=[*stated, {"match": fragile, "bits": 8}])
    deep.build()
    expected = formats(result(deep))
    one_step(deep, **STEP, overrides=stated, budget=size(deep) + 100)
    deep.build()
    onnx.checker.check_model(result(deep), full_check=True)
    assert formats(result(deep)) == expected


def test_a_weight_after_the_last_block_is_weighed_against_those_inside(deep):
    deep.save(blocks())
    one_step(deep, op="nbits")
    deep.build()
    one_step(deep, **STEP, budget=size(deep) + 2500)
    deep.build("-j1")
    assert [name for name, (bits, _) in formats(result(deep)).items() if bits == 8] == ["y"]
