"""`imatrix` and `gptq`: the form of rounding to nearest, with less error on data that they have not seen."""

import shutil

import numpy as np
import onnx
import pytest

from support.calibration import calibrated_cases, one_step, save_feeds
from support.graphs import case, constants, matrix, nodes, normal
from support.judge import assert_same_tensors, recipe, relative_error, run, tensor_bytes
from support.models import blobs, differing, files

IO = "(float[n,64] x) => (float[n,64] y)"
FLAGS = "(float[n,64] x, bool c, bool d) => (float[n,64] y)"
PLAIN = "y = MatMul(x, w)"
# The most error that a method may leave, as a share of that of rounding to nearest.
SHARES = {"imatrix": 0.9, "gptq": 0.25}


def rows(width=64, seed=0):
    """Channels that move together, a few of them much louder than the rest, as in a transformer."""
    loudness = np.exp(normal(width, scale=1.2))
    return (normal(256, 6, seed=seed) @ matrix(6, width) + normal(256, width, scale=0.1, seed=seed)) * loudness


def fed(body, io=IO, feeds=lambda seed: {"x": rows(seed=seed)}, **arrays):
    """The case's own feed is held out."""
    return case(body, io, **feeds(0), **arrays), [feeds(seed) for seed in (1, 2, 3, 4)]


def sized(height, width, element=np.float32):
    name = "float16" if element == np.float16 else "float"
    io, weight = f"({name}[n,{height}] x) => ({name}[n,{width}] y)", matrix(height, width).astype(element)
    return fed(PLAIN, io, lambda seed: {"x": rows(height, seed).astype(element)}, w=weight)


def columns(seed):
    return {"x": rows(seed=seed).T.copy()}


def images(seed):
    """The pixels that a stride of two passes over are loud in other channels."""
    pixels = np.stack([rows(seed=seed), rows(seed=seed)[:, ::-1] * 30], axis=-1)
    return {"x": pixels.reshape(2, 128, 64, 2).transpose(0, 2, 1, 3).copy()}


def flags(c, d):
    return lambda seed: {"x": rows(seed=seed), "c": c(seed), "d": d}


def branches(flag, output, then, otherwise):
    bodies = [
        f"{side} () => (float[n,64] {body.split()[0]}) {{ {body} }}"
        for side, body in zip("te", (then, otherwise), strict=True)
    ]
    return f"{output} = If({flag}) <then_branch = {bodies[0]}, else_branch = {bodies[1]}>"


IF = branches("c", "y", "p = MatMul(x, w)", "q = MatMul(x, w1)")
NESTED = branches("c", "y", "r = MatMul(x, w2)", branches("d", "s", "p = MatMul(x, w)", "q = MatMul(x, w1)"))
LOOP = """y = Loop(two, "", x) <body = loop (int64 i, bool go, float[n,64] h) => (bool again, float[n,64] next) {
    again = Identity(go) next = MatMul(h, w) }>"""
CALIBRATED = {
    "plain": fed(PLAIN),
    "ragged": sized(77, 35),
    "tall": sized(300, 40),
    "wide": sized(48, 601),
    "half": sized(80, 48, np.float16),
    "left": fed("y = MatMul(w, x)", "(float[64,n] x) => (float[64,n] y)", columns),
    "transposed": fed("t = Transpose(w) y = MatMul(x, t)"),
    "gemm": fed("y = Gemm<alpha = 0.5, beta = 2.0, transB = 1>(x, w, b)"),
    "gemm_of_columns": fed("y = Gemm<transA = 1>(x, w)", "(float[64,n] x) => (float[n,64] y)", columns),
    "gemm_on_left": fed("y = Gemm<transA = 1, transB = 1>(w, x)", "(float[n,64] x) => (float[64,n] y)"),
    "conv": fed(
        "y = Conv<strides = [1, 2]>(x, w, b)",
        "(float[2,64,128,2] x) => (float[2,64,128,1] y)",
        images,
        w=matrix(64, 64)[..., None, None],
    ),
    "shared": fed(
        "y = MatMul(x, w) z = MatMul(u, w)",
        "(float[n,64] x, float[n,64] u) => (float[n,64] y, float[n,64] z)",
        lambda seed: {"x": rows(seed=seed), "u": rows(seed=seed)[:, ::-1].copy()},
    ),
    "one_branch": fed(IF, FLAGS, flags(lambda _: True, True)),
    "both_branches": fed(IF, FLAGS, flags(lambda seed: seed == 3, True)),
    "nested_branch": fed(NESTED, FLAGS, flags(lambda _: False, False)),
    "one_sample": (fed(PLAIN)[0], [{"x": rows(seed=1)}]),
    "tiny_weights": fed(PLAIN, w=matrix(64, 64) * 1e-25),
    "huge_weights": fed(PLAIN, w=matrix(64, 64) * 1e20),
    "quiet_inputs": fed(PLAIN, feeds=lambda seed: {"x": rows(seed=seed) * 1e-12}),
}
HALF_ZERO = matrix(64, 64) * (np.arange(64) < 32)[:, None] * (np.arange(64) % 2).astype(np.float32)
AWKWARD = {
    "loop": fed(LOOP, two=2),
    "zero_inputs": (fed(PLAIN)[0], [{"x": rows() * 0}]),
    "nan_inputs": fed("a = Abs(x) n = Neg(a) l = Log(n) y = MatMul(l, w)"),
    "dead_channels": (fed(PLAIN)[0], [{"x": rows(seed=seed) * (np.arange(64) % 3 > 0)} for seed in (1, 2)]),
    "one_row": (fed(PLAIN)[0], [{"x": rows(seed=1)[:1]}]),
    "zero_weights": fed(PLAIN, w=np.zeros((64, 64), np.float32)),
    "zero_blocks": fed(PLAIN, w=HALF_ZERO),
    "subnormal_weights": fed(PLAIN, w=matrix(64, 64) * 1e-40),
    "tiny_halves": fed(
        PLAIN,
        "(float16[n,64] x) => (float16[n,64] y)",
        lambda seed: {"x": rows(seed=seed).astype(np.float16)},
        w=(matrix(64, 64) * 3e-6).astype(np.float16),
    ),
}
CASES = CALIBRATED | AWKWARD
FORMATS = {
    "q4": {},
    "asymmetric": {"symmetric": False, "block_size": 16},
    "q8": {"bits": 8, "block_size": 64},
    "q8_asymmetric": {"bits": 8, "symmetric": False, "block_size": 128},
    "largest_blocks": {"block_size": 256},
}
SIZES = ["plain", "ragged", "tall", "wide", "half"]
PAIRS = [(name, "q4") for name in CALIBRATED] + [(name, form) for name in SIZES for form in list(FORMATS)[1:]]


def step(method, **keys):
    data = {} if method == "rtn" else {"calibration": "samples/{model}"}
    return {"op": "nbits", "ops": ["MatMul", "Gemm", "Conv"], "method": method} | data | keys


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    steps = {
        f"{method}_{form}": step(method, **keys, models=list(CASES) if form == "q4" else SIZES)
        for method in ["rtn", *SHARES]
        for form, keys in FORMATS.items()
    }
    return calibrated_cases(tmp_path_factory.mktemp("methods"), CASES, steps)


def errors(batch, name, label):
    source = CASES[name][0]
    outputs = (run(model, source.feeds) for model in (source.model, batch.load(name, label)))
    return np.array([relative_error(*pair) for pair in zip(*outputs, strict=True)])


def rounded(batch, name, method):
    """The weights whose codes are those of rounding to nearest."""
    plain, result = (tensor_bytes(batch.load(name, label)) for label in ("rtn_q4", f"{method}_q4"))
    return {key.removesuffix("_Q4") for key in plain if key.endswith("_Q4") and plain[key] == result[key]}


def warnings(batch, name, method):
    return [line for line in batch.stderr.splitlines() if "warning" in line and f" {name}:{method}_q4" in line]


@pytest.mark.parametrize("method", SHARES)
@pytest.mark.parametrize(("name", "form"), PAIRS)
def test_the_form_is_that_of_rounding_and_the_error_is_lower(batch, name, form, method):
    labels = f"rtn_{form}", f"{method}_{form}"
    plain, result = (batch.load(name, label) for label in labels)
    onnx.checker.check_model(result, full_check=True)
    assert nodes(result) == nodes(plain)
    assert all(len(node.input) <= 4 for node in nodes(result) if node.op_type == "MatMulNBits"), "a g_idx"
    assert [(t.name, t.data_type, t.dims) for t in result.graph.initializer] == [
        (t.name, t.data_type, t.dims) for t in plain.graph.initializer
    ]
    assert len({batch.path(name, label).stat().st_size for label in labels}) == 1
    assert max(errors(batch, name, labels[1]) / errors(batch, name, labels[0])) < SHARES[method]


@pytest.mark.parametrize("method", SHARES)
@pytest.mark.parametrize(
    ("name", "unseen"),
    [
        *((name, []) for name in ["plain", "both_branches", "dead_channels"]),
        *((name, ["w"]) for name in ["loop", "zero_inputs", "nan_inputs"]),
        ("one_branch", ["w1"]),
        ("nested_branch", ["w", "w2"]),
    ],
)
def test_weights_without_statistics_are_rounded_with_a_warning(batch, name, unseen, method):
    assert rounded(batch, name, method) == set(unseen)
    lines = warnings(batch, name, method)
    assert len(lines) == bool(unseen)
    assert all("rounded to nearest" in line and any(f"`{weight}`" in line for weight in unseen) for line in lines)


@pytest.mark.parametrize("method", SHARES)
@pytest.mark.parametrize("name", ["dead_channels", "one_row", "zero_blocks", "subnormal_weights", "tiny_halves"])
def test_poor_samples_and_odd_weights_do_little_harm(batch, name, method):
    assert errors(batch, name, f"{method}_q4") <= 1.5 * errors(batch, name, "rtn_q4")


@pytest.mark.parametrize("method", SHARES)
def test_zero_weights_stay_zero(batch, method):
    identity = {"x": np.eye(64, dtype=np.float32)}
    assert not run(batch.load("zero_weights", f"{method}_q4"), identity)[0].any()
    assert not run(batch.load("zero_blocks", f"{method}_q4"), identity)[0][:, ::2].any()


def test_only_gptq_warns_of_few_rows(batch):
    assert "fewer rows" in "".join(warnings(batch, "one_row", "gptq"))
    assert not warnings(batch, "one_row", "imatrix")


def two_gemms(project):
    body = "h = Gemm<alpha = 0.7>(x, w, b) t = Tanh(h) g = Gemm<transB = 1>(t, w1, b) y = MatMul(g, w2)"
    io = "(float[n,300] x) => (float[n,530] y)"
    source, samples = fed(body, io, lambda seed: {"x": rows(300, seed)}, w=matrix(300, 64), w2=matrix(64, 530))
    project.save(source.model)
    save_feeds(project.folder / "samples/model", [*samples, {"x": rows(300, 5)[:7]}])


@pytest.mark.parametrize(("jobs", "env"), [("-j4", {}), ("-j1", {"QBUILD_SIMD": "portable"})])
def test_threads_and_kernels_change_no_byte(project, jobs, env):
    two_gemms(project)
    steps = {f"{method}_{form}": step(method, **FORMATS[form]) for method in SHARES for form in list(FORMATS)[:3]}
    project.recipe(recipe({"model": "model.onnx"}, steps))
    project.build("-j1")
    assert len(project.build(jobs, "--cache", "other", "-o", "again", env=env).built) == len(steps)
    assert differing(files(project.out), files(project.folder / "again")) == []


@pytest.mark.parametrize("method", SHARES)
@pytest.mark.parametrize("first", [{"ops": ["MatMul"]}, {"only": ["w1"]}, {"bits": 8}])
def test_bytes_do_not_depend_on_the_step_that_measured(project, method, first):
    two_gemms(project)
    one_step(project, **step(method, **first))
    project.build()
    one_step(project, **step(method))
    project.build()
    project.build("--cache", "other", "-o", "again")
    assert differing(files(project.out), files(project.folder / "again")) == []


@pytest.mark.parametrize("method", SHARES)
def test_only_new_samples_run_the_model_again(project, method):
    two_gemms(project)
    one_step(project, **step(method))
    assert "measuring" in project.build().stderr
    for keys in [{"bits": 8}, {"block_size": 64}, {"exclude": ["w1"]}]:
        one_step(project, **step(method, **keys))
        build = project.build()
        assert build.built and "measuring" not in build.stderr
    before = files(project.out)
    save_feeds(project.folder / "samples/model", [{"x": rows(300, 9)[:, ::-1]}])
    assert "measuring" in project.build().stderr
    assert differing(before, files(project.out)) == ["result.onnx"]


@pytest.mark.parametrize("method", SHARES)
def test_a_weight_that_was_quantized_before_needs_no_moments(project, method):
    two_gemms(project)
    one_step(project, **step(method, bits=8))
    project.build()
    moments = list(project.cache.glob("v1/measurements/*"))
    one_step(project, **step(method))
    project.build()
    for record in moments:
        record.unlink()

    one_step(project, **step(method, exclude=["w1"]))
    build = project.build()
    assert build.built and "measuring" not in build.stderr
    project.build("--cache", "other", "-o", "again")
    assert differing(files(project.out), files(project.folder / "again")) == []

    one_step(project, **step(method, block_size=64))
    assert "measuring" in project.build().stderr, "the moments were not deleted"


def test_groups_of_layers_see_what_the_whole_model_computes(project):
    """Many narrow layers make the most statistics for the least work."""
    depth, width = 440, 512
    lines = ["is_up = Greater(x, zero) ups = Cast<to = 7>(is_up) even, odd = Split<axis = 1>(x) h0 = Identity(x)"]
    for i in range(depth):
        lines.append(f"p{i} = MatMul(h{i}, w{i}) s{i} = Sin(p{i}) t{i} = Tile(s{i}, repeats) g{i} = Add(h{i}, t{i})")
        mix = f"""f{i} = Cast<to = 1>(ups) c{i} = Concat<axis = 1>(odd, even) m{i} = Where(is_up, c{i}, f{i})
            h{i + 1} = Add(g{i}, m{i})"""
        lines.append(mix if i % 30 == 29 else f"h{i + 1} = Identity(g{i})")
    weights = {f"w{i}": matrix(width, 4, seed=i) for i in range(depth)}
    io = f"(float[n,{width}] x) => (float[n,{width}] h{depth})"
    project.save(case(" ".join(lines), io, zero=0.0, repeats=[1, width // 4], **weights).model)
    save_feeds(project.folder / "samples/model", [{"x": rows(width, seed)[: 8 + seed]} for seed in (1, 2)])
    one_step(project, **step("gptq"))
    project.build()
    assert sum(path.stat().st_size for path in blobs(project)) > 256 << 20, "one group holds it all"
    whole = onnx.load(project.out / "result.onnx")
    shutil.rmtree(project.cache)
    one_step(project, **step("gptq", only=[f"w{i}" for i in (0, 300, 410, 425, depth - 1)]))
    project.build()
    alone = onnx.load(project.out / "result.onnx")
    assert_same_tensors(alone, whole, tuple(name for name in constants(alone) if name.endswith(("_Q4", "_scales"))))
