"""Random valid graphs, from fixed seeds."""

import itertools
import random

import pytest

from support.graphs import case
from support.judge import STEPS, Batch, assert_faithful

# Each makes {y} from the earlier values {a} and {c}. All keep the shape and roughly the size, and none has a jump.
LAYERS = [
    "{y} = MatMul({a}, {w})",
    "{y} = MatMul({a}, {w})",
    "{y} = Gemm<transB=1, alpha=0.5>({a}, {w}, b)",
    "{y}t = Transpose({w}) {y} = MatMul({a}, {y}t)",
    "{y}i = Identity({w}) {y} = MatMul({a}, {y}i)",
    "{y}t = Transpose({a}) {y}p = MatMul({w}, {y}t) {y} = Transpose({y}p)",
    "{y}g = Gather({w}, ids) {y} = Add({a}, {y}g)",
    """{y}t = Transpose({c}) {y}p = MatMul({a}, {y}t) {y}s = Mul({y}p, small) {y}m = Softmax({y}s)
        {y} = MatMul({y}m, {a})""",
    """{y}p = Mul({a}, {a}) {y}m = ReduceMean<axes=[1]>({y}p) {y}e = Add({y}m, tiny) {y}r = Sqrt({y}e)
        {y} = Div({a}, {y}r)""",
    "{y}s = Shape({a}) {y}z = ConstantOfShape({y}s) {y}r = Reshape({c}, {y}s) {y} = Add({y}r, {y}z)",
    "{y}n = Cast<to=1>(column) {y}s = Sin({y}n) {y} = Mul({a}, {y}s)",
    "{y}h = Cast<to=10>({a}) {y} = Cast<to=1>({y}h)",
    "{y}d = Cast<to=11>({a}) {y} = Cast<to=1>({y}d)",
    "{y}c = Concat<axis=0>({a}, {c}) {y}u, {y} = Split<axis=0>({y}c)",
    "{y}s = SequenceConstruct({a}, {c}) {y} = SequenceAt({y}s, one)",
    "{y}s = CumSum({a}, one) {y}m = Mul({y}s, small) {y} = Add({c}, {y}m)",
    "{y}k = Constant<value=float {{0.75}}>() {y} = Mul({a}, {y}k)",
    "{y} = Where(rows, {a}, {c})",
    "{y} = Max({a}, {c}, floor)",
    "{y} = Mean({a}, {c})",
    "{y} = Add({a}, b)",
    "{y} = Tanh({a})",
    "{y} = Cast<to=1>({a})",
    "{y} = Identity({a})",
]
OPERANDS = {
    "ids": [5, 1, 60, 2, 2, 9, 33, 0],
    "column": [[index + 3001] for index in range(8)],
    "rows": [[True], [False]] * 4,
    "small": 0.01,
    "tiny": 1e-12,
    "floor": -3e38,
    "one": 1,
    "two": 2,
}


def random_case(seed):
    rng, numbers = random.Random(seed), itertools.count()

    def block(visible, length, depth):
        """Returns the text and the values that it defines."""
        lines, own = [], []
        for _ in range(length):
            y, a, c = f"v{next(numbers)}", rng.choice((visible + own)[-2:]), rng.choice(visible + own)
            kind = rng.random() if depth else 1
            if kind < 0.12:
                parts = [block(visible + own, rng.randint(1, 3), depth - 1) for _ in range(2)]
                yes, no = (f"g () => (M {values[-1]}) {{ {text} }}" for text, values in parts)
                lines.append(f"{y} = If<then_branch={yes}, else_branch={no}>(flag)")
            elif kind < 0.2:
                text, values = block([*visible, *own, f"{y}s"], rng.randint(1, 2), depth - 1)
                io = f"(int64 {y}i, bool {y}go, M {y}s) => (bool {y}more, M {values[-1]})"
                lines.append(f"{y} = Loop<body=g {io} {{ {y}more = Identity({y}go) {text} }}>(two, , {a})")
            else:
                lines.append(rng.choice(LAYERS).format(y=y, a=a, c=c, w=f"w{rng.randrange(4)}"))
            own.append(y)
        return "\n".join(lines), own

    text, values = block(["x"], rng.randint(3, 9), depth=2)
    outputs = ", ".join(f"M {name}" for name in dict.fromkeys([values[-1], *rng.sample(values, 2)]))
    io = f"(M x, bool flag) => ({outputs})"
    return case(text, io, opset=rng.choice([11, 12, 13, 17]), flag=rng.random() < 0.5, **OPERANDS)


CASES = {f"seed{seed}": random_case(seed) for seed in range(60)}


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    return Batch(tmp_path_factory.mktemp("random"), CASES, STEPS)


@pytest.mark.parametrize("variant", STEPS)
@pytest.mark.parametrize("name", CASES)
def test_conversion(batch, name, variant):
    assert_faithful(CASES[name], batch.load(name, variant), variant, slack=2)
