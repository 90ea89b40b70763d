"""Small networks of the usual kinds, with weights large enough to be worth quantizing."""

import numpy as np

from support.graphs import case, matrix, normal

WIDTH = 128


def perceptron(last="y = MatMul(u, w3)", outputs="float[8,128] y", **arrays):
    body = f"[first] h = MatMul(x, w1) t = Tanh(h) [middle] g = MatMul(t, w2) u = Tanh(g) [last] {last}"
    weights = {f"w{index}": matrix(WIDTH, WIDTH, seed=index) for index in (1, 2, 3)}
    return case(body, f"(float[8,128] x) => ({outputs})", **weights | arrays)


def fragile():
    """The middle layer has huge weights in rows whose input is always zero, so that no 8-bit form suits it."""
    first, middle = matrix(WIDTH, WIDTH, seed=1), matrix(WIDTH, WIDTH, seed=2)
    first[:, ::16], middle[::16] = 0, 40
    return perceptron(w1=first, w2=middle)


def transformer():
    """A table, a spelled-out LayerNorm with two outlying channels, and a feed-forward block with a spelled-out Gelu."""
    gain, up = np.ones(WIDTH, np.float32), matrix(WIDTH, 2 * WIDTH)
    gain[[3, 70]] = 60
    up[[3, 70]] /= 60
    body = """e = Gather(table, ids) m = ReduceMean<axes=[-1]>(e) d = Sub(e, m) s = Pow(d, two)
        v = ReduceMean<axes=[-1]>(s) p = Add(v, epsilon) r = Sqrt(p) q = Div(d, r) k = Mul(q, gain) n = Add(k, shift)
        [up] h = MatMul(n, up) z = Div(h, root) f = Erf(z) a = Add(f, one) o = Mul(h, a) g = Mul(o, half)
        [down] l = MatMul(g, down) y = Add(l, e)"""
    return case(
        body,
        "(int64[1,24] ids) => (float[1,24,128] y)",
        opset=14,
        ids=np.arange(24).reshape(1, 24),
        table=normal(200, WIDTH, scale=0.3),
        gain=gain,
        shift=normal(WIDTH, scale=0.1),
        up=up,
        down=matrix(2 * WIDTH, WIDTH),
        two=2.0,
        epsilon=1e-5,
        root=2**0.5,
        one=1.0,
        half=0.5,
    )


def convolutional():
    """A residual block with a BatchNormalization, and a head. Its batch is free."""
    # Older versions of onnxruntime-web need these on WebGPU, as exporters write them.
    window = "<kernel_shape=[3,3], pads=[1,1,1,1], strides=[1,1], dilations=[1,1], group=1>"
    body = f"""[stem] c = Conv{window}(x, stem) n = BatchNormalization(c, gain, shift, mean, variance)
        r = Relu(n) [block] d = Conv{window}(r, block, bias) a = Add(d, r) s = Relu(a)
        p = MaxPool<kernel_shape=[4,4], strides=[4,4], pads=[0,0,0,0]>(s) f = Flatten(p)
        [head] y = Gemm<transB=1>(f, head)"""
    return case(
        body,
        "(float[batch,16,8,8] x) => (float[batch,64] y)",
        x=normal(1, 16, 8, 8),
        stem=normal(48, 16, 3, 3, scale=0.08),
        block=normal(48, 48, 3, 3, scale=0.05),
        head=normal(64, 192, scale=0.05),
        gain=1 + normal(48, scale=0.1),
        variance=1 + normal(48, scale=0.1, seed=1),
        **{name: normal(48, scale=0.1, seed=2 + index) for index, name in enumerate(["shift", "mean", "bias"])},
    )


def feeds_like(source, count=32, seed=0):
    """Other feeds of the same shapes. Whole numbers are ids below 200."""
    generator = np.random.default_rng(seed)

    def like(array):
        if array.dtype.kind == "i":
            return generator.integers(0, 200, array.shape)
        return generator.standard_normal(array.shape).astype(array.dtype)

    return [{name: like(array) for name, array in source.feeds.items()} for _ in range(count)]
