"""An op's bytes depend on its input and options alone, and change only with its version."""

import hashlib
import re

import numpy as np
import pytest

from support.graphs import case
from support.judge import STEPS, recipe
from support.project import ROOT, Project

ALL_STEPS = STEPS | {"metadata": {"op": "metadata", "set": {"size": 3}}, "copy": {"op": "copy"}}
# A cache trusts an op's version. When a digest changes, raise that op's version in src/ops/mod.rs and here.
VERSIONS = {"nbits": 1, "fp16": 1, "int8-dynamic": 1, "int8-weights": 1, "bnb4": 1, "metadata": 1, "copy": 1}
DIGESTS = {
    "q4": "fa0c267218c912588188af9d2279d320c03231e0e7ed592e5f644785e7d9ed77",
    "q8_gemm": "49b537f842f3446335a716d450208790a281465247fa72fc32a33372b798c25b",
    "bnb4": "5779396cb2f82d2b5de398cc51971196e3dcd7feca7404bfe27a5500a7c9c60d",
    "fp16": "c6f00778bf98710c3b1b5d5c6f30deeea0836ef9ed2aa275fa3073042b26ef66",
    "fp16_io": "9adf69dc6d5f9c90bb703e9fae26cb65ecbf0c3303e2b37e0a4b12c581229d4d",
    "q4f16": "9c588d2c3cbb1e46981c20ccd3759133bd84e1983e1a03f6cb1c297a41951f42",
    "int8": "04cae451349afb90bb2570c049cea9f2aa66c6c5f79e02961af5121982339393",
    "uint8": "1bf22c6c89f81553e63f65447dff987b7b64120008b0ed2b13103b081395473e",
    "int8_channels": "aaf27e832ecaa2948c6f40936f5e1dd1935da449d3f025a6008f91bc9db4b0c0",
    "int8_activations": "33b53a6d8a6c094f1799cf73ffd009dbbd25a1d7fdaf3969b622914afbc51fce",
    "weights": "c6b2b074915c400046df3297b89498f45ef0bafb4f9f088a4e8ff77e85c1f617",
    "metadata": "977535315149755147671368b0f14e97a2ef7b86e836503cca72fd33bca2afe6",
    "copy": "9929d848cc79bde1b25dae16a92299a670f8963d6aacbb212c0ce06d61a70062",
}


def noise(*shape):
    """From a hash, since numpy may change its generators."""
    stream = hashlib.shake_128(repr(shape).encode()).digest(2 * int(np.prod(shape)))
    return np.frombuffer(stream, "<i2").reshape(shape).astype(np.float32) / np.float32(300007)


def fixed_model():
    return case(
        """[pick] e = Gather(table, ids) [wide] h = MatMul(e, wide) [narrow] g = Gemm<transB=1>(h, narrow, bias)
        p = Pow(g, two) m = ReduceMean<axes=[-1]>(p) a = Add(m, eps) r = Sqrt(a) n = Div(g, r)
        t = Transpose(n) s = MatMul(n, t) k = Add(s, mask) o = Softmax<axis=1>(k) v = MatMul(o, n)
        u = Unsqueeze<axes=[0,1]>(v) [conv] c = Conv(u, kernel) f = Reshape(c, steps)
        [cell] y = LSTM<hidden_size=16>(f, gates, loops)""",
        "(int64[8] ids) => (float[64,1,1,16] y)",
        opset=12,
        ids=list(range(8)),
        table=noise(50, 301),
        wide=noise(301, 4099),
        narrow=noise(70, 4099),
        bias=noise(70),
        two=2.0,
        eps=1e-6,
        mask=np.triu(np.full((8, 8), -1e9, np.float32), 1),
        kernel=noise(64, 1, 8, 9),
        steps=[64, 1, 62],
        gates=noise(1, 64, 62),
        loops=noise(1, 64, 16),
    ).model


def digests(folder, *arguments, env=None):
    project = Project(folder)
    project.save(fixed_model())
    project.recipe(recipe({"m": "model.onnx"}, ALL_STEPS))
    project.build(*arguments, env=env)
    return {step: hashlib.sha256((project.out / f"m.{step}.onnx").read_bytes()).hexdigest() for step in ALL_STEPS}


@pytest.fixture(scope="module")
def serial(tmp_path_factory):
    return digests(tmp_path_factory.mktemp("serial"), "-j", 1)


@pytest.mark.parametrize("step", ALL_STEPS)
def test_bytes_are_the_recorded_ones(serial, step):
    assert serial[step] == DIGESTS[step], f"raise the version of {ALL_STEPS[step]['op']}, then record the digest"


def test_versions_are_the_recorded_ones():
    registered = re.findall(r'Kind::of::<.*>\("(.+)", (\d+)\)', (ROOT / "src/ops/mod.rs").read_text())
    assert {op: int(version) for op, version in registered} == VERSIONS
    assert {step["op"] for step in ALL_STEPS.values()} == VERSIONS.keys()


def test_threads_and_folder_change_nothing(serial, tmp_path):
    assert digests(tmp_path / "some other/földer", "-j", 4) == serial


def test_the_portable_kernels_give_the_same_bytes(serial, tmp_path):
    assert digests(tmp_path, env={"QBUILD_SIMD": "portable"}) == serial
