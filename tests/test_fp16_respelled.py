"""Hazards stay safe however they are spelled. Each model is drawn from a seed, and judged in true fp16."""

import random

import numpy as np
import pytest

from support.graphs import case, matrix, normal
from support.judge import STEPS, Batch, assert_close, large_floats, run, run_in_true_fp16

NUMBERS = {
    "one": 1.0,
    "two": 2.0,
    "half": 0.5,
    "minus_one": -1.0,
    "minus_half": -0.5,
    "zero": 0.0,
    "width": 64.0,
    "per_width": 1 / 64,
    "eps": 1e-12,
    "lowest": float(np.finfo(np.float32).min),
    "last": [-1],
    "first": [0],
    "far": [1000],
    "means": np.full((64, 1), 1 / 64, np.float32),
}


class Speller:
    """Writes nodes. Each method gives one of several spellings of the same mathematics, after some detours."""

    def __init__(self, seed):
        self.random, self.lines = random.Random(seed), []

    def op(self, operator, *inputs):
        self.lines.append(f"v{len(self.lines)} = {operator}({', '.join(inputs)})")
        return f"v{len(self.lines) - 1}"

    def any_of(self, *spellings):
        value = self.random.choice(spellings)()
        while self.random.random() < 0.4:
            value = self.detour(value)
        return value

    def detour(self, x):
        op = self.op
        detours = [
            lambda: op("Identity", x),
            lambda: op("Cast<to=1>", x),
            lambda: op("Reshape", op("Reshape", x, "last"), op("Shape", x)),
            lambda: op("Squeeze", op("Unsqueeze", x, "first"), "first"),
            lambda: op("Transpose", op("Transpose", x)),
            lambda: op("Slice", x, "first", "far"),
            lambda: op("Concat<axis=0>", x),
            lambda: op("Neg", op("Neg", x)),
            lambda: op("Mul", x, "one"),
            lambda: op("Add", x, "zero"),
        ]
        return self.random.choice(detours)()

    def square(self, x):
        op = self.op
        return self.any_of(
            lambda: op("Pow", x, "two"),
            lambda: op("Mul", x, x),
            lambda: op("Mul", self.detour(x), self.detour(x)),
            lambda: op("Pow", op("Abs", x), "two"),
        )

    def mean(self, x):
        op = self.op
        return self.any_of(
            lambda: op("ReduceMean<axes=[-1]>", x),
            lambda: op("Div", op("ReduceSum", x, "last"), "width"),
            lambda: op("Mul", op("ReduceSum", x, "last"), "per_width"),
            lambda: op("ReduceSum", op("Div", x, "width"), "last"),
            lambda: op("MatMul", x, "means"),
        )

    def floor(self, x):
        op = self.op
        return self.any_of(
            lambda: op("Add", x, "eps"),
            lambda: op("Sum", "eps", x),
            lambda: op("Max", x, "eps"),
            lambda: op("Clip", x, "eps"),
        )

    def over_root(self, x, y):
        op = self.op
        return self.any_of(
            lambda: op("Div", x, self.detour(op("Sqrt", y))),
            lambda: op("Div", x, op("Pow", y, "half")),
            lambda: op("Mul", x, self.detour(op("Pow", y, "minus_half"))),
            lambda: op("Mul", op("Reciprocal", op("Sqrt", y)), x),
            lambda: op("Mul", x, op("Sqrt", op("Div", "one", y))),
            lambda: op("Mul", x, op("Pow", op("Sqrt", y), "minus_one")),
        )

    def norm(self, x):
        if self.random.random() < 0.5:
            x = self.op("Sub", x, self.op("ReduceMean<axes=[-1]>", x))
        return self.over_root(x, self.floor(self.mean(self.square(x))))

    def log_energy(self, x):
        return self.op("Add", self.op("Log", self.floor(self.mean(self.square(x)))), "b")

    def attention(self, x):
        op = self.op
        keep = self.detour(op("Cast<to=1>", "keep"))
        mask = self.any_of(
            lambda: op("Mul", op("Sub", "one", keep), "lowest"),
            lambda: op("Where", op("Cast<to=9>", keep), "zero", "lowest"),
            lambda: op("Sub", "lowest", op("Mul", keep, "lowest")),
        )
        return op("Softmax", self.any_of(lambda: op("Add", x, mask), lambda: op("Sum", mask, x)))

    def rotation(self, x):
        op = self.op
        places = self.detour(op("Cast<to=1>", "places"))
        angles = self.any_of(
            lambda: op("Mul", places, "rates"),
            lambda: op("MatMul", places, "rates"),
            lambda: op("Gemm", places, "rates"),
            lambda: op("Div", places, op("Reciprocal", "rates")),
        )
        return op("Mul", x, op(self.random.choice(["Sin", "Cos"]), angles))


# Each with the sizes of activation at which it is a hazard.
KINDS = {"norm": [2000, 2e-3], "log_energy": [2000, 2e-3], "attention": [1], "rotation": [1]}


def respelled(kind, seed):
    speller = Speller(f"{kind} {seed}")
    result = getattr(speller, kind)("h")
    x, keep = normal(8, 64), np.ones((8, 64), np.int64)
    # One row is zero, and one has every key hidden.
    x[0], keep[1], keep[2, 9:] = 0, 0, 0
    return case(
        f"h = MatMul(x, w1) {' '.join(speller.lines)} y = MatMul({result}, w2)",
        "(M x, int64[8,64] keep, int64[8,1] places) => (M y)",
        x=x,
        keep=keep,
        places=np.arange(9001, 9009).reshape(8, 1),
        rates=np.logspace(0, -4, 64, dtype=np.float32).reshape(1, 64),
        w1=matrix(64, 64) * speller.random.choice(KINDS[kind]),
        **NUMBERS,
    )


SEEDS = {"norm": 120, "log_energy": 40, "attention": 30, "rotation": 30}
CASES = {f"{kind}_{seed}": respelled(kind, seed) for kind, count in SEEDS.items() for seed in range(count)}


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    return Batch(tmp_path_factory.mktemp("respelled"), CASES, {"fp16": STEPS["fp16"]})


@pytest.mark.parametrize("name", CASES)
def test_result_is_right_in_true_fp16(batch, name):
    source, result = CASES[name], batch.load(name, "fp16")
    assert_close(run(source.model, source.feeds), run_in_true_fp16(result, source.feeds), 0.01)
    assert not large_floats(result)
