"""Subgraphs, functions, names and the boundary of the graph."""

import numpy as np
import onnx
import pytest

from support.graphs import case, list_initializers, matrix, nodes, normal
from support.judge import STEPS, Batch, assert_close, assert_converted, assert_faithful, run

FLAG = "(M x, bool flag) => (M y)"
STEP = "(int64 i, bool go, M s) => (bool more, M next)"
NESTED = f"""h = MatMul(x, w1) y = Loop<body=outer {STEP} {{
    more = Identity(go)
    next = If<then_branch=yes () => (M t) {{
        t = Loop<body=inner (int64 j, bool on, M u) => (bool still, M v) <float[64,64] w3> {{
            still = Identity(on) p = MatMul(u, w3) v = Add(p, h)
        }}>(two, , s)
    }}, else_branch=no () => (M e) {{ e = MatMul(s, w2) }}>(flag)
}}>(two, , x)"""
CAPTURES = """h = MatMul(x, w1) c = If<then_branch=yes () => (M t) { p = MatMul(h, w2) t = Add(p, x) },
    else_branch=no () => (M e) { p = MatMul(h, w1) e = Sub(p, x) }>(flag) y = MatMul(h, w3) z = Tanh(c)"""
TWIN_NAMES = """y = If<then_branch=yes () => (M y) <float[64,64] w> { p = MatMul(x, w) y = Relu(p) },
    else_branch=no () => (M y) <float[64,64] w> { p = MatMul(x, w) y = Neg(p) }>(flag)"""
DERIVED = [
    *(f"w{suffix}" for suffix in ["_Q4", "_Q8", "_scales", "_zero_points", "_Bnb4", "_absmax", "_q", "_zp"]),
    *(f"{stem}{suffix}" for stem in "wx" for suffix in ["_quantized", "_scale", "_zero_point", "_fp16"]),
    *["y_fp16", "y_fp32", "h_output_quantized"],
]


def twin_names(flag):
    result = case(TWIN_NAMES, FLAG, flag=flag)
    tensor = result.model.graph.node[0].attribute[1].g.initializer[0]
    tensor.CopyFrom(onnx.numpy_helper.from_array(matrix(64, 64, seed=7), "w"))
    return result


def listed():
    result = case("h = MatMul(x, w1) a = Add(h, b) y = MatMul(a, w2)")
    list_initializers(result.model)
    return result


def odd_names():
    result = case("h = MatMul(x, w) y = MatMul(h, w1)")
    first, second = result.model.graph.node
    first.output[0] = second.input[0] = "/层 0/out:0"
    first.input[1] = result.model.graph.initializer[0].name = "onnx::MatMul [*]{1}"
    first.name, second.name = "n", "n_quant"
    return result


def long_domain():
    result = case("y = MatMul(x, w)", opset=12)
    result.model.opset_import[0].domain = "ai.onnx"
    return result


CASES = {
    **{f"captures_{f}": case(CAPTURES, "(M x, bool flag) => (M z, M y)", flag=f) for f in (True, False)},
    **{f"nested_{f}": case(NESTED, FLAG, flag=f, two=2) for f in (True, False)},
    **{f"twin_names_{f}": twin_names(f) for f in (True, False)},
    # As in a merged decoder: the branches pick from an outer table, and multiply by its transpose.
    "tied_embedding_in_branches": case(
        """y = If<then_branch=yes () => (M t) { p = Gather(w, ids) h = Tanh(p) v = Transpose(w) t = MatMul(h, v) },
        else_branch=no () => (M e) { e = Gather(w, ids) }>(flag)""",
        "(int64[8] ids, bool flag) => (M y)",
        ids=list(range(8)),
        flag=True,
        spared_by="nbits bnb4 int8-weights",
    ),
    "tied_embedding_with_head_in_branch": case(
        """p = Gather(w, ids) y = If<then_branch=yes () => (M t) { v = Transpose(w) t = MatMul(p, v) },
        else_branch=no () => (M e) { e = Neg(p) }>(flag)""",
        "(int64[8] ids, bool flag) => (M y)",
        ids=list(range(8)),
        flag=True,
        spared_by="nbits bnb4 int8-weights",
    ),
    "branch_returns_weight": case(
        """v = If<then_branch=yes () => (float[64,64] t) { t = Identity(w1) },
        else_branch=no () => (float[64,64] w2) { w2 = Constant() }>(flag) y = MatMul(x, v)""",
        FLAG,
        flag=False,
        spared_by="nbits bnb4 int8-dynamic int8-weights",
    ),
    "branches_of_two_precisions": case(
        """h = MatMul(x, w) c = If<then_branch=yes () => (M t) { t = CumSum(h, zero) },
        else_branch=no () => (M e) { e = Relu(h) }>(flag) y = MatMul(c, w1)""",
        FLAG,
        flag=True,
        zero=0,
    ),
    "inner_name_defined_later_outside": case(
        """c = If<then_branch=yes () => (M h) { h = MatMul(x, w) }, else_branch=no () => (M h) { h = Neg(x) }>(flag)
        h = MatMul(c, w1) y = Tanh(h)""",
        FLAG,
        flag=True,
    ),
    "loop_with_trace": case(
        """y, z = Loop<body=each (int64 i, bool go, M s) => (bool more, M next, M seen) {
            more = Identity(go) p = MatMul(s, w) n = Cast<to=1>(i) next = Add(p, n) seen = Tanh(next)
        }>(three, yes, x)""",
        "(M x) => (M y, float[3,8,64] z)",
        three=3,
        yes=True,
    ),
    "loop_returns_its_input": case(
        """y, z = Loop<body=each (int64 i, bool go, M s) => (bool go, M s, M seen) {
        seen = MatMul(s, w) }>(two, yes, x)""",
        "(M x) => (M y, float[2,8,64] z)",
        two=2,
        yes=True,
    ),
    "loop_carries_weight": case(
        """v, y = Loop<body=each (int64 i, bool go, float[64,64] m, M s) => (bool more, float[64,64] n, M next) {
            more = Identity(go) n = Neg(m) next = MatMul(s, m)
        }>(two, , w, x)""",
        two=2,
        spared_by="nbits bnb4 int8-dynamic int8-weights",
    ),
    "loop_carries_sequence": case(
        """e = SequenceEmpty() all = Loop<body=each (int64 i, bool go, seq(M) s) => (bool more, seq(M) next) {
            more = Identity(go) p = MatMul(x, w) next = SequenceInsert(s, p)
        }>(two, , e) y = ConcatFromSequence<axis=0>(all)""",
        "(M x) => (float[16,64] y)",
        two=2,
    ),
    "loop_with_untyped_body": case(
        """y = Loop<body=each (int64 i, bool go, s) => (bool more, next) { more = Identity(go)
        next = MatMul(s, w) }>(two, , x)""",
        two=2,
    ),
    "loop_reads_activation_twice": case(
        f"""h = MatMul(x, w1) m = MatMul(h, w2)
        y = Loop<body=each {STEP} {{ more = Identity(go) p = MatMul(h, w2) next = Add(s, p) }}>(two, , m)""",
        two=2,
    ),
    "function_in_branch_shadows_names": case(
        """y = If<then_branch=yes () => (M t) { t = local.Dense(x, w) },
        else_branch=no () => (M e) { e = local.Dense(x, w1) }>(flag)""",
        FLAG,
        flag=True,
        functions=["Dense (w, x) => (flag) { y = MatMul(w, x) flag = Tanh(y) }"],
    ),
    "scan": case(
        """z, y = Scan<num_scan_inputs=1, body=each (float[64] s, float[64] row) => (float[64] next, float[64] seen) {
            p = MatMul(s, w) next = Add(p, row) seen = MatMul(next, w1)
        }>(b, x)""",
        "(M x) => (M y, float[64] z)",
    ),
    "function_called_twice": case(
        "h = local.Dense(x, w1) y = local.Dense(h, w2)",
        functions=["Dense (a, v) => (r) { p = MatMul(a, v) k = Constant<value_float=0.75>() r = Mul(p, k) }"],
    ),
    "nested_functions_with_attributes": case(
        "h = local.Block<slope=0.5>(x, w1) y = local.Block(h, w2)",
        ir=9,
        functions=[
            "Act <leak> (a) => (r) { r = LeakyRelu<alpha: float = @leak>(a) }",
            """Block <slope: float = 0.9> (a, v) => (r) {
                p = MatMul(a, v) k = Constant<value_float: float = @slope>() q = Mul(p, k)
                r = local.Act<leak: float = @slope>(q) }""",
        ],
    ),
    "function_with_branch": case(
        "y = local.Pick<slope=0.5>(x, w, flag)",
        FLAG,
        flag=True,
        functions=[
            """Pick <slope> (a, v, f) => (r) { r = If<then_branch=yes () => (float[8,64] x) {
                p = MatMul(a, v) x = LeakyRelu<alpha: float = @slope>(p)
            }, else_branch=no () => (float[8,64] e) { e = Neg(a) }>(f) }"""
        ],
    ),
    "function_with_absent_slots": case(
        "h = MatMul(x, w) y, idle = local.Bound(h, , top)",
        top=1.0,
        functions=["Bound (a, lo, hi) => (r, spare) { spare = Clip(a, lo, hi) r = Neg(spare) }"],
    ),
    "derived_names_taken": case(
        f"h = MatMul(x, w) y = Sum(h, {', '.join(DERIVED)})",
        **{name: normal(64, scale=0.1, seed=seed) for seed, name in enumerate(DERIVED)},
    ),
    "derived_names_taken_in_branch": case(
        f"""h = MatMul(x, w) y = If<then_branch=yes () => (M t) {{
            {" ".join(f"{name} = Neg(h)" for name in DERIVED)} t = Mean({", ".join(DERIVED)})
        }}, else_branch=no () => (M e) {{ e = Neg(h) }}>(flag)""",
        FLAG,
        flag=True,
    ),
    "odd_names": odd_names(),
    "empty_slots": case(
        "h = MatMul(x, w) c = Clip(h, , top) d = Dropout(c, , no) y = MatMul(d, w1)", top=1.0, no=False
    ),
    "output_read_inside": case("z = MatMul(x, w) y = MatMul(z, w1)", "(M x) => (M y, M z)"),
    "output_is_input": case("y = MatMul(x, w)", "(M x) => (M x, M y)"),
    "output_is_weight": case("y = MatMul(x, w)", "(M x) => (float[64,64] w, M y, float[64] b)", spared_by="all"),
    "output_is_constant_node": case("b = Constant() h = MatMul(x, w) y = Add(h, b)", "(M x) => (float[64] b, M y)"),
    "output_twice": case("y = MatMul(x, w)", "(M x) => (M y, M y)"),
    "unused_input_and_node": case("dead = MatMul(x, w1) y = MatMul(x, w)", "(M idle, M x) => (M y)"),
    "no_inputs": case("y = MatMul(a, w)", "() => (M y)", a=normal(8, 64)),
    "symbolic_shapes": case("y = MatMul(x, w)", "(float[n,t,64] x) => (float[n,t,64] y)", x=normal(2, 3, 64)),
    "initializers_listed": listed(),
    "ir_3": case("h = MatMul(x, w1) a = Add(h, b) y = MatMul(a, w2)", ir=3, opset=8),
    "ir_3_with_branch": case(CAPTURES, "(M x, bool flag) => (M z, M y)", flag=True, ir=3, opset=9),
    "long_domain": long_domain(),
}


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    return Batch(tmp_path_factory.mktemp("graphs"), CASES, STEPS)


@pytest.mark.parametrize("variant", STEPS)
@pytest.mark.parametrize("name", CASES)
def test_conversion(batch, name, variant):
    assert_converted(batch, name, CASES[name], variant)


@pytest.mark.parametrize("variant", [name for name in STEPS if name != "fp16_io"])
def test_a_small_default_can_still_be_overridden(batch, variant):
    source = CASES["initializers_listed"]
    feeds = source.feeds | {"b": np.full(64, 3, np.float32)}
    assert_close(run(source.model, feeds), run(batch.load("initializers_listed", variant), feeds), 0.25)


@pytest.mark.parametrize("variant", ["q4", "fp16", "int8", "weights"])
def test_a_large_default_that_is_no_weight_stays_an_input(tmp_path, variant):
    source = case("h = MatMul(x, w) y = Add(h, state)", "(float[64,64] x) => (float[64,64] y)", state=normal(64, 64))
    source.model.graph.input.append(onnx.helper.make_tensor_value_info("state", onnx.TensorProto.FLOAT, [64, 64]))
    result = Batch(tmp_path, {"m": source}, {variant: STEPS[variant]}).load("m", variant)
    feeds = source.feeds | {"state": normal(64, 64, seed=5)}
    assert_close(run(source.model, feeds), run(result, feeds), 0.25)


def test_unsorted_nodes_and_repeated_node_names_come_out_valid(tmp_path):
    source = CASES["captures_True"]
    shuffled = onnx.ModelProto.FromString(source.model.SerializeToString())
    shuffled.graph.node.reverse()
    for node in nodes(shuffled):
        node.name = "same"
    batch = Batch(tmp_path, {"m": shuffled}, STEPS)
    for variant in STEPS:
        assert_faithful(source, batch.load("m", variant), variant)
