"""Old opsets: a node whose form or meaning changed still computes what it did."""

import onnx
import pytest

from support.graphs import case, normal
from support.judge import STEPS, Batch, assert_converted

# Each node with the opsets in which it has this form. It turns `h`, of shape [2,3,5,64], into `y`.
NODES = {
    "upsample_attribute": ([7, 8], "y = Upsample<scales=[1.0,1.0,2.0,1.5]>(h)"),
    "upsample_nearest": ([9], "y = Upsample(h, grow)"),
    "upsample_linear": ([9], 'y = Upsample<mode="linear">(h, grow)'),
    "upsample_computed": ([9], "s = Abs(grow) y = Upsample(h, s)"),
    "resize_grow": ([10], "y = Resize(h, grow)"),
    "resize_shrink": ([10], "y = Resize(h, shrink)"),
    "resize_linear": ([10], 'y = Resize<mode="linear">(h, shrink)'),
    "resize_both_ways": ([10], "y = Resize(h, mixed)"),
    "resize_computed": ([10], "s = Concat<axis=0>(ones, tail) y = Resize(h, s)"),
    "resize_sizes": ([11, 12], "y = Resize(h, none, none, sizes)"),
    "resize_tf_half_pixel": ([11], 'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn">(h, none, grow)'),
    "slice": ([7, 9], "s = Slice<starts=[1,-40], ends=[3,1000], axes=[2,3]>(h) y = Slice<starts=[1], ends=[2]>(s)"),
    "pad": (
        [7, 10],
        'p = Pad<pads=[0,0,1,0,0,0,0,2], value=1.5>(h) y = Pad<pads=[0,0,1,1,0,0,1,1], mode="reflect">(p)',
    ),
    "clip": ([7, 10], "l = Clip<min=-0.5>(h) u = Clip<max=0.9>(l) y = Clip(u)"),
    "clip_extreme": ([9], "y = Clip<min=0.0, max=3.4028234e38>(h)"),
    "top_k": ([7, 9], "y, i = TopK<k=3, axis=2>(h)"),
    "top_k_input": ([10], "y, i = TopK(h, three)"),
    "dropout": ([7, 10, 11], "y = Dropout<ratio=0.4>(h)"),
    "dropout_mask": ([9, 11], "y, mask = Dropout<ratio=0.4>(h)"),
    "softmax_default": ([7, 11, 12], "y = Softmax(h)"),
    "softmax_axes": ([11], "a = Softmax<axis=-2>(h) c = Softmax<axis=3>(h) d = LogSoftmax<axis=0>(h) y = Sum(a, c, d)"),
    "hardmax": ([9], "m = Hardmax<axis=2>(ramp) y = Mul(h, m)"),
    "squeeze": ([7, 12], "u = Unsqueeze<axes=[0,3]>(h) s = Squeeze<axes=[0]>(u) y = Squeeze(s)"),
    "split": ([7, 12], "a, c = Split<axis=2, split=[2,3]>(h) d, y = Split<axis=3>(c)"),
    "reductions": (
        [7, 12],
        "s = ReduceSum<axes=[1]>(h) t = ReduceSum(x) m = ReduceMean<axes=[2]>(h) a = Add(s, t) y = Add(a, m)",
    ),
    "scatter": ([9, 10], "y = Scatter<axis=3>(h, places, news)"),
    "batch_norm": ([7, 8], "y = BatchNormalization<spatial=1>(h, gain, gain, gain, gain)"),
    "pools": ([7, 10], "a = AveragePool<kernel_shape=[2,2], pads=[1,1,1,1]>(h) y = MaxPool<kernel_shape=[2,2]>(a)"),
    "max_and_prelu": ([7], "m = Max(h, x) y = PRelu(m, b)"),
    "in_branch": (
        [9],
        """y = If<then_branch=yes () => (float[2,3,5,64] t) { c = Clip<min=0.0>(h) t = Softmax<axis=2>(c) },
        else_branch=no () => (float[2,3,5,64] e) { e = Neg(h) }>(always)""",
    ),
}
OPERANDS = {
    "grow": [1.0, 1.0, 1.4, 2.0],
    "shrink": [1.0, 1.0, 0.7, 0.3],
    "mixed": [1.0, 1.0, 2.0, 0.3],
    "ones": [1.0, 1.0],
    "tail": [2.0, 2.0],
    "none": [],
    "sizes": [2, 3, 7, 40],
    "three": [3],
    "places": [[[[5, 1]]]],
    "news": [[[[9.0, -9.0]]]],
    "gain": [1.0, 0.5, 2.0],
    "ramp": normal(1, 1, 5, 64),
    "always": True,
}
USED = ["q4", "fp16", "q4f16", "int8", "weights"]
IO = "(float[2,3,5,64] x) => (float[n,c,rows,columns] y)"

CASES = {
    f"{name}_{opset}": case(f"h = MatMul(x, w) {body}", IO, opset=opset, ir=4 if opset < 11 else 6, **OPERANDS)
    for name, (opsets, body) in NODES.items()
    for opset in opsets
}
CASES |= {f"plain_{opset}": case("h = MatMul(x, w) y = Relu(h)", opset=opset, ir=10) for opset in (13, 19, 21, 23)}
CASES["scan_9"] = case(
    """z, y = Scan<num_scan_inputs=1, body=each (float[64] s, float[64] row) => (float[64] next, float[64] seen) {
        next = Add(s, row) p = MatMul(next, w) seen = Clip<min=0.0>(p)
    }>(b, x)""",
    opset=9,
)
CASES["function_11"] = case(
    "h = MatMul(x, w) y = local.Total(h)",
    opset=11,
    functions=["Total (a) => (r) { s = ReduceSum<axes=[0]>(a) r = Add(a, s) }"],
)
# Newer opsets have no single node for these, so the steps that need one must say so.
REFUSED = {
    "resize_computed_10": ("int8-dynamic", "int8-weights"),
    "resize_both_ways_10": ("int8-dynamic", "int8-weights"),
}


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    return Batch(tmp_path_factory.mktemp("graphs"), CASES, {name: STEPS[name] for name in USED})


@pytest.mark.parametrize("variant", USED)
@pytest.mark.parametrize("name", CASES)
def test_conversion(batch, name, variant):
    if STEPS[variant]["op"] in REFUSED.get(name, ()):
        assert batch.steps[name, variant]["status"] == "failed"
        assert "export it with opset" in str(batch.steps[name, variant])
    else:
        assert_converted(batch, name, CASES[name], variant)


@pytest.mark.parametrize(("variant", "opset"), [("q4", 7), ("fp16", 7), ("int8", 11), ("weights", 13)])
def test_the_opset_rises_only_as_far_as_needed(batch, variant, opset):
    for name, expected in [("clip_7", opset), ("plain_21", 21)]:
        model = batch.load(name, variant)
        assert {entry.domain: entry.version for entry in model.opset_import}[""] == expected
        assert model.ir_version >= onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
