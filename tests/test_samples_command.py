"""`qbuild samples`, and the forms of arrays as it shows them."""

import json

import numpy as np
import pytest

from support.calibration import one_step, two_layers, verdict
from support.feeds import feeds_of, read_feeds, refusal_of
from support.graphs import case, normal
from support.models import files, layers

ROWS = normal(5, 4)


def write(project, *arguments, status=0):
    return project.run("samples", "recipe.toml", *arguments, "-o", "feeds", status=status)


def joined(feeds, name):
    return np.concatenate([feed[name] for feed in feeds])


def test_unnamed_arrays_feed_the_only_input(project):
    np.save(project.folder / "rows.npy", ROWS.astype(float))
    np.savez(project.folder / "rows.npz", ROWS)
    (project.folder / "each").mkdir()
    for index, row in enumerate(ROWS):
        np.save(project.folder / f"each/{index}.npy", row if index % 2 else row[None])
    for data in ("rows.npy", "rows.npz", "each"):
        np.testing.assert_array_equal(joined(feeds_of(project, "float[b,4] x", data), "x"), ROWS, strict=True)
    assert "no array `x`" in refusal_of(project, "float[b,4] x, float[b,4] z", "rows.npy", folder="other")


def test_a_folder_with_a_file_for_each_input(project):
    (project.folder / "set").mkdir()
    np.save(project.folder / "set/x.npy", ROWS)
    np.save(project.folder / "set/count.npy", np.arange(5))
    feeds = feeds_of(project, "float[b,4] x, int32[b] count", "set")
    np.testing.assert_array_equal(joined(feeds, "x"), ROWS)
    np.testing.assert_array_equal(joined(feeds, "count"), np.arange(5, dtype=np.int32), strict=True)


def test_rows_are_grouped_for_a_fixed_batch(project):
    np.savez(project.folder / "rows.npz", x=ROWS)
    feeds = feeds_of(project, "float[3,4] x", "rows.npz")
    np.testing.assert_array_equal([feed["x"] for feed in feeds], [ROWS[:3], ROWS[[3, 4, 3]]])


def test_rows_that_only_fill_a_batch_have_no_say_in_the_accuracy(project):
    project.save(case("y = Neg(x)", "(float[2,2] x) => (float[2,2] y)").model)
    np.savez(project.folder / "rows.npz", x=np.float32([[0, 1], [0, 1], [1, 0]]), label=[0, 0, 0])
    one_step(project, op="fp16", verify={"data": "rows.npz", "labels": "label"})
    assert verdict(project.build())["accuracy_before"] == pytest.approx(2 / 3)


def test_a_first_step_is_filled_in(project):
    np.savez(project.folder / "rows.npz", input_ids=[[5, 6, 7]])
    inputs = 'int64[b,n] input_ids, int64[b,n] position_ids, float[b,2,p,8] "past_key_values.0.key"'
    (feed,) = feeds_of(project, f"{inputs}, bool[1] use_cache_branch", "rows.npz")
    assert feed["past_key_values.0.key"].shape == (1, 2, 0, 8)
    assert feed["position_ids"].tolist() == [[0, 1, 2]] and feed["use_cache_branch"].tolist() == [False]


@pytest.mark.parametrize("encode", [str, str.encode])
def test_strings_reach_the_model(project, encode):
    body = 'i = ai.onnx.ml.LabelEncoder<keys_strings = ["a", "zwölf"], values_int64s = [1, 0]>(x) y = Gather(table, i)'
    project.save(case(body, "(string[b] x) => (float[b,2] y)", x=["a"], table=np.eye(2, dtype=np.float32)).model)
    np.savez(project.folder / "rows.npz", x=[encode("a"), encode("zwölf")], label=[1, 0])
    one_step(project, op="fp16", verify={"data": "rows.npz", "labels": "label"})
    assert verdict(project.build())["accuracy_after"] == 1


def test_written_feeds_calibrate_to_the_same_bytes(project):
    two_layers(project)
    one_step(project, op="int8-static", calibration="calibration.npz")
    project.build()
    expected = files(project.out)
    write(project, "s")
    one_step(project, op="int8-static", calibration="feeds")
    assert project.build().built and files(project.out) == expected
    assert "own sample data" in write(project, "s", status=2).stderr


def test_which_samples_are_written(project):
    _, held_out = two_layers(project)
    project.recipe("""
        models.model = "model.onnx"
        steps.q4 = { op = "nbits", method = "gptq", calibration = "calibration.npz" }
        steps.half = { op = "fp16", from = "q4", verify.data = "held_out.npz" }
        steps.plain = { op = "fp16" }
    """)
    (written,) = json.loads(write(project, "half", "--json").stdout)["sets"]
    assert written["samples"][7] == {"file": "000007.npz", "origin": "calibration.npz, row 7"}
    assert written["inputs"] == [{"name": "x", "type": "float32[1, 192]"}]
    assert "3 samples in feeds" in write(project, "half", "--held-out", "--samples=3").stdout
    np.testing.assert_array_equal(joined(read_feeds(project.folder / "feeds"), "x"), held_out[:3])
    assert "`plain` has no sample data" in write(project, "plain", status=2).stderr
    assert "unknown target" in write(project, "absent", status=2).stderr
    assert not project.out.exists()


def test_each_model_gets_a_folder(project):
    two_layers(project)
    project.save(layers(1), "other.onnx")
    project.recipe("""
        models = { a = "model.onnx", b = "other.onnx" }
        steps.s = { op = "int8-static", calibration = "calibration.npz" }
    """)
    write(project, "s")
    assert [len(read_feeds(project.folder / "feeds" / name)) for name in "ab"] == [8, 8]
    project.recipe((project.folder / "recipe.toml").read_text().replace("b =", '"../b" ='))
    assert "would leave the folder" in write(project, "s", status=2).stderr


def test_nothing_is_lost(project):
    two_layers(project)
    one_step(project, op="int8-static", calibration="calibration.npz")
    write(project, "s")
    project.write("feeds/notes.txt", "mine")
    before = files(project.folder / "feeds")
    np.savez(project.folder / "calibration.npz", x=np.full((2, 192), np.nan))
    write(project, "s", status=1)
    assert files(project.folder / "feeds") == before

    np.savez(project.folder / "feeds/000001.npz", x=ROWS)
    assert "000001.npz was not written by" in write(project, "s", status=2).stderr
    np.testing.assert_array_equal(np.load(project.folder / "feeds/000001.npz")["x"], ROWS)
