"""Sample data, as numpy writes it and as it gets damaged."""

import io
import os
import zipfile

import numpy as np
import onnx
import pytest

from support.calibration import one_step, save_feeds, verdict
from support.graphs import case, constants, normal
from support.judge import Batch
from support.models import run_in_one_gib

# Each position has a factor of its own, so that a value in the wrong place changes the figures.
IO = "(float[n,3,4] x) => (float[n,3,4] y)"
MODEL = case("y = Mul(x, factors)", IO, x=normal(1, 3, 4), factors=normal(3, 4) * 3).model
VALUES = np.random.default_rng(0).integers(0, 100, (7, 3, 4))
STEP = {"op": "int8-static", "calibration": "data.npz"}


def npz(save=np.savez, **arrays):
    buffer = io.BytesIO()
    save(buffer, **arrays)
    return buffer.getvalue()


def zipped(content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", content)
    return buffer.getvalue()


def npy(array, version=None):
    buffer = io.BytesIO()
    np.lib.format.write_array(buffer, array, version)
    return buffer.getvalue()


def claiming(*shape):
    buffer = io.BytesIO()
    np.lib.format.write_array_header_1_0(buffer, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return zipped(buffer.getvalue() + bytes(48))


def flipped(content, position):
    return content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :]


EXTRAS = {"names": np.array(["a", "b"]), "seed": 3, "notes": np.array([{}]), "rows": np.zeros(2, [("shape", "f4")])}
INTEGERS = [f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)]
FILES = {
    "compressed": npz(np.savez_compressed, x=VALUES),
    **{f"type_{code}": npz(x=VALUES.astype(code)) for code in [*INTEGERS, "f2", "f8"]},
    **{f"big_endian_{code}": npz(x=VALUES.astype(f">{code}")) for code in ["i2", "u4", "i8", "f2", "f4", "f8"]},
    "fortran": npz(x=np.asfortranarray(VALUES)),
    "fortran_compressed": npz(np.savez_compressed, x=np.asfortranarray(VALUES.astype(">f4"))),
    "extra_arrays": npz(x=VALUES, **EXTRAS),
    "own_batch_axis": npz(x=VALUES[:, None]),
    **{f"format_{major}": zipped(npy(VALUES, (major, 0))) for major in (2, 3)},
}
FOLDERS = {
    "feeds": [{"x": row[None]} for row in VALUES],
    "differing_shapes": [{"x": VALUES[:2]}, {"x": VALUES[2:3]}, {"x": VALUES[3:]}],
    "fortran_feeds": [{"x": np.asfortranarray(VALUES[:3])}, {"x": np.asfortranarray(VALUES[3:])}],
    "an_empty_tensor": [{"x": VALUES[:0]}, {"x": VALUES, **EXTRAS}],
}
FORMS = [*FILES, *FOLDERS, "renamed"]


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    files = FILES | {"plain": npz(x=VALUES.astype(np.float32)), "renamed": npz(x=VALUES * 2, window=VALUES)}
    for name, content in files.items():
        (folder / f"{name}.npz").write_bytes(content)
    for name, feeds in FOLDERS.items():
        save_feeds(folder / name, feeds)
        (folder / name / "._0.npz").write_text("left by macOS")
        (folder / name / "README").write_text("no sample")
    data = {name: f"{name}.npz" for name in files} | {name: name for name in FOLDERS}
    data["renamed"] = {"file": "renamed.npz", "inputs": {"x": "window"}}
    steps = {name: STEP | {"calibration": place, "verify": {"data": place}} for name, place in data.items()}
    return Batch(folder, {"m": MODEL}, steps)


def test_the_plain_form_reaches_the_model(batch):
    outputs, stored = VALUES * constants(MODEL)["factors"], constants(batch.load("m", "plain"))
    assert stored["y_scale"] == pytest.approx(np.ptp(outputs) / 255)
    assert batch.steps["m", "plain"]["verify"]["samples"] == len(VALUES)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_result(batch, form):
    assert batch.path("m", form).read_bytes() == batch.path("m", "plain").read_bytes()
    actual, expected = (batch.steps["m", step]["verify"]["outputs"][0] for step in (form, "plain"))
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize(
    "values", [-VALUES.astype("i1"), -VALUES.astype(">i2"), VALUES > 50, VALUES.astype("u1") + 150]
)
def test_signs_and_flags_are_cast(project, values):
    project.save(MODEL)
    np.savez(project.folder / "data.npz", x=values)
    one_step(project, **STEP)
    project.build()
    low, high = min(int(values.min()), 0), max(int(values.max()), 0)
    assert constants(project_result(project))["x_scale"] == pytest.approx((high - low) / 255)


def project_result(project):
    return onnx.load(project.out / "result.onnx")


@pytest.mark.parametrize("stacked", [True, False])
def test_scalars(project, stacked):
    body = "f = Cast<to=1>(count) m = Mul(x, gain) y = Add(m, f)"
    project.save(case(body, "(float[1,4] x, float gain, int32 count) => (float[1,4] y)").model)
    np.savez(project.folder / "data.npz", x=np.ones((3, 4)), gain=[1.0, 2.0, 51.0], count=[1, 2, 3])
    save_feeds(project.folder / "data", [{"x": np.ones((1, 4)), "gain": gain, "count": 1} for gain in (1, 51.0)])
    one_step(project, **STEP | {"calibration": "data.npz" if stacked else "data"})
    project.build()
    assert constants(project_result(project))["gain_scale"] == pytest.approx(0.2)


def test_a_scalar_input_takes_scalars(project):
    # The Concat fails if the index is fed as a vector of one.
    np.savez(project.folder / "data.npz", index=[1, 2, 3])
    project.save(case("g = Gather(w, index) y = Concat<axis=0>(g, b)", "(int64 index) => (float[128] y)").model)
    one_step(project, op="fp16", verify={"data": "data.npz"})
    assert verdict(project.build())["samples"] == 3


GOOD = npz(x=VALUES.astype(np.float32))
BAD = {
    "wrong_name": (npz(input=VALUES), ["no array `x`", "x: float32[any, 3, 4]", "input: int64[7, 3, 4]"]),
    "wrong_shape": (npz(x=VALUES[:, :2]), ["does not fit", "x: float32[any, 3, 4]", "x: int64[7, 2, 4]"]),
    "no_sample_axis": (npz(x=VALUES[0]), ["does not fit", "first axis counts samples"]),
    "no_samples": (npz(x=VALUES[:0]), ["at least one"]),
    "one_number": (npz(x=3), ["at least one"]),
    "no_arrays": (npz(), ["no array `x`"]),
    "pickled": (npz(x=np.array([VALUES[0], None], object)), ["pickled"]),
    "text": (npz(x=VALUES.astype(str)), ["does not fit the input `x`", "x: string[7, 3, 4]"]),
    "complex": (npz(x=VALUES * 1j), ["not real numbers"]),
    "nan": (npz(x=VALUES * np.nan), ["NaN"]),
    "empty_file": (b"", ["not a .npz"]),
    "npy_file": (npy(VALUES), ["not a .npz"]),
    "truncated": (GOOD[: len(GOOD) // 2], ["damaged"]),
    "flipped_bit": (flipped(GOOD, GOOD.index(b"NUMPY") + 200), ["damaged"]),
    "flipped_bit_fortran": (flipped(FILES["fortran"], 400), ["damaged"]),
    "flipped_bit_compressed": (flipped(FILES["compressed"], 200), ["damaged"]),
    "short_array": (zipped(npy(VALUES)[:-8]), ["damaged"]),
    "not_an_array": (zipped(b"something else"), ["damaged"]),
    "huge_header": (zipped(b"\x93NUMPY\x02\x00\xff\xff\xff\xff"), ["limit"]),
    "huge_count": (claiming(1 << 40, 3, 4), ["damaged"]),
    "overflowing_shape": (claiming(1 << 62, 1 << 62, 4), ["overflows"]),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_data_is_refused_in_little_memory(project, name):
    content, messages = BAD[name]
    project.save(MODEL)
    (project.folder / "data.npz").write_bytes(content)
    one_step(project, **STEP)
    done = run_in_one_gib(project)
    assert done.returncode == 1 and "panicked" not in done.stderr, done.stderr
    assert all(message in " ".join(done.stderr.split()) for message in [*messages, "data.npz"]), done.stderr
    assert not (project.out / "result.onnx").exists()


@pytest.mark.parametrize(
    ("arrays", "inputs", "message"),
    [
        ({"x": np.ones((3, 4)), "ids": np.ones((2, 4))}, {}, "as many samples"),
        ({"x": np.ones((3, 4)), "ids": np.full((3, 4), 1 << 40)}, {}, "1099511627776"),
        ({"x": np.ones((3, 4)), "ids": np.ones((3, 4))}, {"window": "x"}, "`window`, which is not an input"),
    ],
)
def test_arrays_that_do_not_suit_the_inputs(project, arrays, inputs, message):
    io = "(float[1,4] x, int32[1,4] ids) => (float[1,4] y)"
    project.save(case("f = Cast<to=1>(ids) y = Add(x, f)", io).model)
    np.savez(project.folder / "data.npz", **arrays)
    one_step(project, **STEP | {"calibration": {"file": "data.npz", "inputs": inputs}})
    assert message in project.build(status=1).report["errors"][0]


def test_a_folder_without_samples_is_an_error(project):
    project.save(MODEL)
    project.write("data/README", "nothing here")
    one_step(project, **STEP | {"calibration": "data"})
    assert "no .npz file" in project.build(status=2).report["errors"][0]


def test_an_edit_is_noticed_and_a_move_is_not(project):
    project.save(MODEL)
    path = project.folder / "data.npz"
    np.savez(path, x=VALUES)
    one_step(project, **STEP)
    project.build()
    before, stamp = (project.out / "result.onnx").read_bytes(), path.stat()
    np.savez(path, x=VALUES * 2)
    os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert project.build().built == {"model:s"}
    assert (project.out / "result.onnx").read_bytes() != before
    path.rename(project.folder / "moved.npz")
    one_step(project, **STEP | {"calibration": "moved.npz"})
    assert project.build().built == set()


def test_a_file_added_to_a_folder_or_removed_is_noticed(project):
    project.save(MODEL)
    save_feeds(project.folder / "data", [{"x": VALUES}])
    one_step(project, op="fp16", verify={"data": "data"})
    assert verdict(project.build())["samples"] == 1
    np.savez(project.folder / "data/more.npz", x=VALUES)
    assert verdict(project.build())["samples"] == 2
    (project.folder / "data/0.npz").unlink()
    assert verdict(project.build())["samples"] == 1
