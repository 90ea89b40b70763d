"""One small model for each form that runtimes differ on. They are built by hand, so no op of qbuild's is on trial."""

import numpy as np
from onnx import TensorProto, helper

from support.graphs import case, normal

IDS = np.array([3, 0, 7, 5], np.int64)


def codes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def scales(*shape):
    return 0.1 + np.abs(normal(*shape, scale=0.1))


def block_matmul(bits, width=64, accuracy_level=0):
    blocks = -(-width // 32)
    attributes = f"K={width}, N=64, bits={bits}, block_size=32, accuracy_level={accuracy_level}"
    body = f"y = com.microsoft.MatMulNBits<{attributes}>(x, q, s)"
    return case(body, f"(float[8,{width}] x) => (M y)", q=codes(64, blocks, 4 * bits), s=scales(64, blocks))


def lookup(width, inputs, attributes="", **arrays):
    body = (
        f"y = com.microsoft.GatherBlockQuantized<gather_axis=0, quantize_axis=1, block_size=32{attributes}>({inputs})"
    )
    return case(body, f"(int64[4] ids) => (float[4,{width}] y)", ir=10, ids=IDS, s=scales(8, -(-width // 32)), **arrays)


def int4_table(width):
    built = lookup(width, "q, ids, s", q=codes(1))
    (table,) = (tensor for tensor in built.model.graph.initializer if tensor.name == "q")
    table.CopyFrom(helper.make_tensor("q", TensorProto.INT4, [8, width], codes(8, width // 2).tobytes(), raw=True))
    return built


def packed_table(width, bits=4, zero_points=False):
    attributes, table = ", bits=8" * (bits == 8), codes(8, width * bits // 8)
    if not zero_points:
        return lookup(width, "q, ids, s", attributes, q=table)
    return lookup(width, "q, ids, s, z", attributes, q=table, z=codes(8, -(-width // 32 * bits // 8)))


def integer_conv(dtype):
    body = "q, s, z = DynamicQuantizeLinear(x) sums = ConvInteger(q, k, z) y = Cast<to=1>(sums)"
    return case(body, "(float[1,4,6,6] x) => (float[1,4,4,4] y)", k=(codes(4, 4, 3, 3) // 4).astype(dtype))


def in_half(node, side=16, result="1,2,a,b", **arrays):
    body = f"h = Cast<to=10>(x) r = {node} y = Cast<to=1>(r)"
    x = 1 + normal(1, 2, side, side, scale=0.1) + np.linspace(0, 1, side, dtype=np.float32) * 3
    return case(body, f"(float[1,2,{side},{side}] x) => (float[{result}] y)", x=x, **arrays)


def half_resize(mode):
    x = normal(1, 1, 2, 1024)
    body = f'h = Cast<to=10>(x) r = Resize<mode="{mode}">(h, "", "", sizes) y = Cast<to=1>(r)'
    return case(body, "(float[1,1,2,1024] x) => (float[1,1,2,1500] y)", x=x, sizes=np.int64([1, 1, 2, 1500]))


def plain(**versions):
    return case("y = MatMul(x, w)", **versions)


FORMS = {
    "plain": plain(),
    "blocks_4": block_matmul(4),
    "blocks_4_partial": block_matmul(4, width=80),
    "blocks_8": block_matmul(8, accuracy_level=4),
    "int4_table": int4_table(64),
    "int4_table_partial": int4_table(80),
    "packed_table": packed_table(64),
    "packed_table_odd": packed_table(96),
    "packed_table_zero_points": packed_table(64, zero_points=True),
    "packed_table_odd_zero_points": packed_table(96, zero_points=True),
    "packed_table_8": packed_table(64, bits=8),
    "packed_table_8_zero_points": packed_table(96, bits=8, zero_points=True),
    "conv_int8": integer_conv(np.int8),
    "conv_uint8": integer_conv(np.uint8),
    "half_linear_resize": half_resize("linear"),
    "half_nearest_resize": half_resize("nearest"),
    "half_cubic_resize": half_resize("cubic"),
    "half_global_pool": in_half("GlobalAveragePool(h)", side=112),
    "half_large_pool": in_half("AveragePool<kernel_shape=[112,112]>(h)", side=112),
    "half_small_pool": in_half("AveragePool<kernel_shape=[2,2]>(h)"),
    "half_thresholded_relu": in_half("ThresholdedRelu<alpha=0.5>(h)"),
    **{f"opset_{opset}": plain(opset=opset) for opset in range(22, 30)},
    **{f"ir_{ir}": plain(ir=ir) for ir in range(10, 16)},
}
