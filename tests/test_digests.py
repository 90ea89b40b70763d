"""An op's bytes depend on its input and options alone, and change only with its version."""

import hashlib
import re

import numpy as np
import pytest

from support.graphs import case
from support.judge import STEPS, recipe
from support.project import ROOT, Project

ALL_STEPS = STEPS | {
    "q4_all": {"op": "nbits", "ops": ["MatMul", "Gemm", "Conv", "Gather"]},
    "metadata": {"op": "metadata", "set": {"size": 3}},
    "copy": {"op": "copy"},
}
# A cache trusts an op's version. When a digest changes, raise that op's version in src/ops/mod.rs and here.
VERSIONS = {
    "nbits": 1,
    "fp16": 1,
    "int8-dynamic": 1,
    "int8-weights": 1,
    "bnb4": 1,
    "int8-static": 1,
    "metadata": 1,
    "copy": 1,
    "command": 1,
}
DIGESTS = {
    "q4": "2ad60ff0c4f63b428728f9edfa05523873b247cace75873c308ad39a7aa83c85",
    "q8_gemm": "bacb26ca442efd8d8e432bf08c3967e6d34a1b62ea9dff32db03e81ea473b572",
    "q4_all": "4be4c02e58b7db85272741106892dfa55072332152c1958c1db8011f7a982de9",
    "bnb4": "b0cf0e61068a7e50ec2b93051968d3060cdb46bab910fa6af9ec092433eda1c0",
    "fp16": "c6f00778bf98710c3b1b5d5c6f30deeea0836ef9ed2aa275fa3073042b26ef66",
    "fp16_io": "9adf69dc6d5f9c90bb703e9fae26cb65ecbf0c3303e2b37e0a4b12c581229d4d",
    "q4f16": "4249d43353426a4e02abbf0a9f7a68e5b960ac25fd8a638cf18a97e93a595109",
    "int8": "294b4be00312e54be4ec217d59f4c0511a14dd432e7127453d9e1e5ced626362",
    "uint8": "fa3f55582d15e708669116f719c3eace0b0a7c2dd7d9960f6c3f51b54eed4c48",
    "int8_channels": "346f514522ca34de1e4ff818cddaa3186a1c5c5033775b41eca2e7b1ef73942e",
    "int8_activations": "92fa3a68bfc69662bbf6648378b4cd1dc8c27c43e36cdc50e9a9feebc73135c7",
    "weights": "4f38504a27c66d20fada4a8a2b594918ee8556c6dfe6be121bd05127e4e06191",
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
    registered = re.findall(r'OpKind::of::<.*>\("(.+)", (\d+)\)', (ROOT / "src/ops/mod.rs").read_text())
    assert {op: int(version) for op, version in registered} == VERSIONS
    # test_static.py has the digests of the op that needs samples, and a command's bytes are its program's.
    assert {step["op"] for step in ALL_STEPS.values()} == VERSIONS.keys() - {"int8-static", "command"}


def test_threads_and_folder_change_nothing(serial, tmp_path):
    assert digests(tmp_path / "some other/földer", "-j", 4) == serial


def test_the_portable_kernels_give_the_same_bytes(serial, tmp_path):
    assert digests(tmp_path, env={"QBUILD_SIMD": "portable"}) == serial


CALIBRATED = {
    "imatrix": "8bd99a3653700de86605430218e30ca69388f5999718f9d7001360a90d77842a",
    "gptq": "5048b8f3703bfdc9bfadb9996121c0e0a62a609d49917708b5ec4b2ccdef6724",
}


@pytest.mark.parametrize("method", CALIBRATED)
def test_calibrated_bytes_are_the_recorded_ones(project, method):
    project.save(case("y = MatMul(x, w)", "(float[1,70] x) => (float[1,50] y)", w=noise(70, 50)).model)
    # With one channel in each sample, every matrix product has one term, and so is the same on any CPU.
    rows = np.eye(70, dtype=np.float32) * np.arange(1, 71, dtype=np.float32)
    np.savez(project.folder / "samples.npz", x=rows)
    project.recipe(recipe({"m": "model.onnx"}, {"q": {"op": "nbits", "method": method, "calibration": "samples.npz"}}))
    project.build()
    digest = hashlib.sha256((project.out / "m.q.onnx").read_bytes()).hexdigest()
    assert digest == CALIBRATED[method], "raise the version of nbits, then record the digest"
