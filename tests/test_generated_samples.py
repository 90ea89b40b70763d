"""`generate = true`: the fp32 model writes its own sample text."""

import json

import numpy as np
import onnx
import pytest

from support.calibration import one_step, verdict
from support.decoders import (
    ANSWER,
    END,
    SPECIAL,
    START,
    TEMPLATE,
    TOKEN_NAMES,
    USER,
    WORDS,
    counter,
    fused,
    save_decoder,
    successor,
    tokenizer,
)
from support.feeds import read_feeds
from support.graphs import case, normal
from support.judge import recipe, run
from support.models import differing, files

DATA = {"generate": True, "length": 10, "samples": 6}


def export(project, *arguments, status=0, **keys):
    one_step(project, op="copy", verify={"data": DATA | keys})
    return project.run("samples", "recipe.toml", "s", "-o", "feeds", *arguments, status=status)


def written(project, *arguments, **keys):
    export(project, *arguments, **keys)
    return rows_in(project)


def rows_in(project):
    return [row for feed in read_feeds(project.folder / "feeds") for row in np.atleast_2d(feed["input_ids"]).tolist()]


def assert_counted(rows, given=1):
    for row in rows:
        assert row[given:] == [successor(row[:known]) for known in range(given, len(row))]


LAST_ONLY = {"head": "logits = Gather<axis = 1>(all, last)", "logits": "float[b,64] logits"}
LAST_POSITION = {"head": "logits = Gather<axis = 1>(all, minus)", "logits": "float[b,1,64] logits"}
HALVES = {"head": "logits = Cast<to = 10>(all)", "logits": "float16[b,n,64] logits"}
# The model, the length of its rows, and whether it keeps a past.
FORMS = {
    "no_past": (counter(), 10, False),
    "past": (counter("plain"), 10, True),
    "merged": (counter("merged"), 10, True),
    "unreturned_past": (counter("unreturned"), 10, False),
    "int32": (counter("plain", element="int32"), 10, True),
    "one_row": (counter("plain", "1,n"), 10, True),
    "three_rows": (counter("plain", "3,n"), 10, True),
    "fixed_length": (counter(shape="b,7"), 7, False),
    "fixed_shape": (counter(shape="2,12"), 12, False),
    "no_batch": (counter(shape="n"), 10, False),
    "last_logits": (counter("plain", **LAST_ONLY), 10, True),
    "last_position": (counter(**LAST_POSITION), 10, False),
    "half_logits": (counter("plain", **HALVES), 10, True),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_token_follows_from_all_before_it(project, name):
    model, length, has_past = FORMS[name]
    save_decoder(project, model)
    stderr = export(project).stderr
    rows = rows_in(project)
    assert np.shape(rows) == (6, length) and len({row[0] for row in rows}) > 3
    assert_counted(rows)
    assert ("generates text slowly" in stderr) != has_past
    for feed in read_feeds(project.folder / "feeds"):
        assert feed["attention_mask"].all() and (feed["position_ids"] == np.arange(length)).all()
        run(model, feed)


@pytest.mark.parametrize("packed", [True, False])
def test_fused_attention_with_a_free_head_size(project, packed):
    """The logits lie so far apart that only the best word is drawn."""
    model = fused(packed, gain=1e4)
    save_decoder(project, model)
    assert "slowly" not in export(project).stderr
    feeds = read_feeds(project.folder / "feeds")
    assert len(feeds) == 6
    for feed in feeds:
        assert feed["past_key_values.0.key"].shape == (1, 2, 0, 16)
        best = run(model, feed)[0][0, :-1, len(SPECIAL) :].argmax(axis=-1) + len(SPECIAL)
        np.testing.assert_array_equal(feed["input_ids"][0, 1:], best)


def test_the_text_calibrates_and_judges_a_fused_decoder(project):
    save_decoder(project, fused())
    data = DATA | {"length": 32, "samples": 12}
    plain = {"op": "nbits", "share_tables": True, "verify": {"data": data | {"seed": 1}}}
    steps = {method: plain | {"method": method, "calibration": data} for method in ("gptq", "sequential")}
    steps |= {"rtn": plain, "budget": steps["sequential"] | {"budget": "25 kB"}}
    project.recipe(recipe({"model": "model.onnx"}, steps))
    build = project.build()
    assert "same data" not in build.stderr
    kl = {step["step"]: step["verify"]["outputs"][0]["kl"] for step in build.report["steps"]}
    assert kl["budget"] < kl["sequential"] < kl["gptq"] < kl["rtn"]
    for name in steps:
        onnx.checker.check_model(project.out / f"model.{name}.onnx", full_check=True)


def test_words_are_drawn_by_their_probability(project):
    """The end of the text is likeliest, but prose never ends."""
    scores = np.full(64, -1000.0)
    scores[[END, 10, 11]] = 20, np.log(3), 0
    save_decoder(project, counter("plain", scores=np.tile(scores, (64, 1))))
    tokens = np.array(written(project, length=60, samples=16))[:, 1:]
    assert set(tokens.ravel()) == {10, 11} and 0.68 < (tokens == 10).mean() < 0.8


def test_rows_start_as_the_tokenizer_starts_a_text(project):
    save_decoder(project, counter("plain"))
    project.write("other.json", tokenizer(opens=True))
    rows = written(project, tokenizer="other.json")
    assert {row[0] for row in rows} == {START}
    assert_counted(rows, given=2)


def test_inputs_with_other_names(project):
    model = counter("plain")
    model.graph.input[1].name = model.graph.node[1].input[0] = "visible"
    save_decoder(project, model)
    assert_counted(written(project, inputs={"visible": "attention_mask"}))


NAMED = [{"name": "tools", "template": "{{ 1 / }}"}, {"name": "default", "template": TEMPLATE}]
TEMPLATES = {
    "in_the_config": ({"chat_template": TEMPLATE}, None),
    "one_of_several": ({"chat_template": NAMED}, None),
    "own_file": ({"chat_template": "outdated"}, TEMPLATE),
}


def save_template(project, config, template=None):
    project.write("tokenizer_config.json", json.dumps(TOKEN_NAMES | config))
    if template:
        project.write("chat_template.jinja", template)


@pytest.mark.parametrize("name", TEMPLATES)
def test_one_row_in_eight_is_a_chat(project, name):
    save_decoder(project, counter("plain"))
    save_template(project, *TEMPLATES[name])
    rows = written(project, length=48, samples=16)
    assert [index for index, row in enumerate(rows) if START in row] == [7, 15]
    for row in rows[7::8]:
        end = row.index(END)
        assert row[:2] == [START, USER] and row[end : end + 2] == [END, ANSWER]
        assert_counted([row[:end]], given=3)
        assert_counted([row], given=end + 2)


@pytest.mark.parametrize(
    ("template", "cause"),
    [("{% if", "syntax error"), ("{{ raise_exception('no system message') }}", "no system message"), ("hi", "leaves")],
)
def test_a_template_that_fails_leaves_prose_and_a_warning(project, template, cause):
    save_decoder(project, counter("plain"))
    save_template(project, {}, template)
    stderr = export(project).stderr
    assert all(part in stderr for part in ("no generated row is a chat", "chat_template.jinja", cause)), stderr
    assert_counted(rows_in(project))


def test_a_chat_has_a_message_however_long_its_template(project):
    """Rows that hold only a system prompt would all be the same."""
    save_decoder(project, counter("plain"))
    save_template(project, {}, " ".join(WORDS[4:20]) + TEMPLATE)
    rows = written(project, samples=16)
    assert rows[7] != rows[15]


def test_rows_depend_on_the_seed_and_on_nothing_else(project):
    save_decoder(project, fused())
    rows = written(project, "-j1", samples=34)
    assert len(set(map(tuple, rows))) == 34
    assert written(project, "-j4", "--cache", "other", samples=34) == rows
    assert written(project, samples=3, length=5) == [row[:5] for row in rows[:3]]
    assert not any(row in rows for row in written(project, seed=1))


def test_the_text_is_written_once(project):
    """Only a model that is loaded to write can warn that it is slow at it."""
    save_decoder(project, counter())
    step = {"op": "nbits", "method": "imatrix", "calibration": DATA}
    one_step(project, **step)
    assert "slowly" in project.build().stderr
    assert not project.build().built
    one_step(project, **step, bits=8, verify={"data": DATA})
    build = project.build()
    assert build.built and "slowly" not in build.stderr and "same data" in build.stderr


def test_all_that_decides_the_text_is_in_the_cache_key(project):
    save_decoder(project, fused())
    seen = []
    for change in [
        lambda: None,
        lambda: project.save(fused(gain=3), save_as_external_data=True, location="weights", size_threshold=200),
        lambda: project.save(fused(gain=9), save_as_external_data=True, location="others", size_threshold=200),
        lambda: project.write("tokenizer.json", tokenizer(opens=True)),
        lambda: save_template(project, {"chat_template": TEMPLATE}),
        lambda: save_template(project, {}, TEMPLATE.replace("<user>", "w9 <user>")),
        lambda: save_template(project, {"bos_token": "<answer>"}),
    ]:
        change()
        rows = written(project, samples=8)
        assert rows not in seen
        seen.append(rows)


def test_each_model_writes_its_own_text(project):
    save_decoder(project, counter("plain"), "a")
    save_decoder(project, fused(), "b")
    step = {"op": "nbits", "method": "gptq", "calibration": DATA}
    project.recipe(recipe({"a": "a/model.onnx", "b": "b/model.onnx"}, {"s": step}))
    project.build()
    for name in "ab":
        project.build(f"{name}:s", "--cache", f"cache_{name}", "-o", name + "lone")
        assert files(project.folder / f"{name}lone")[f"{name}.s.onnx"] == files(project.out)[f"{name}.s.onnx"]


def test_a_later_step_gets_the_text_of_the_fp32_model(project):
    save_decoder(project, fused())
    export(project)
    later = {"op": "nbits", "method": "gptq", "from": "first"}
    steps = {"first": {"op": "nbits", "only": ["qkv", "w2", "w3"]}}
    steps |= {"own": later | {"calibration": DATA}, "fed": later | {"calibration": "feeds"}}
    project.recipe(recipe({"model": "model.onnx"}, steps))
    project.build()
    assert (project.out / "model.own.onnx").read_bytes() == (project.out / "model.fed.onnx").read_bytes()


def test_the_defaults(project):
    save_decoder(project, counter("plain"))
    one_step(project, op="copy", verify={"data": {"generate": True}})
    assert verdict(project.build())["samples"] == 96


IMAGE_MODEL = case("y = MatMul(x, w)").model
SCORER = counter(head="logits = ReduceMax<axes = [2], keepdims = 0>(all)", logits="float[b,n] logits")


@pytest.mark.parametrize(
    ("model", "keys", "status", "messages"),
    [
        (counter(), {"generate": False}, 2, ["expected `true`"]),
        (counter(), {"generate": "some text"}, 2, ["expected `true`"]),
        (counter(), {"length": 0}, 2, ["whole number"]),
        (counter(), {"samples": 0}, 2, ["whole number"]),
        (counter(), {"seed": -1}, 2, ["seed", "whole number"]),
        (counter(), {"sead": 1}, 2, ["`seed`"]),
        (counter(), {"split": "even"}, 2, ["`split`"]),
        (counter(), {"text": "tokenizer.json"}, 2, ["`generate`"]),
        (counter(), {"tokenizer": "absent.json"}, 2, ["absent.json"]),
        (counter(), {"tokenizer": "recipe.toml"}, 1, ["recipe.toml is not a tokenizer"]),
        (counter(), {"tokenizer": "large.json"}, 1, ["scores 64 tokens", "has 65"]),
        (counter(), {"tokenizer": "special.json"}, 1, ["only special tokens"]),
        (counter(), {"inputs": {"tokens": "input_ids"}}, 1, ["`tokens`", "not an input"]),
        (counter(scores=np.full((64, 64), np.nan)), {}, 1, ["cannot `generate`", "not finite"]),
        (counter("plain", "b,1"), {}, 1, ["cannot `generate`", "one token"]),
        (IMAGE_MODEL, {}, 1, ["cannot `generate`", "cannot feed the input"]),
        (SCORER, {}, 1, ["cannot `generate`", "language model's logits"]),
        (fused(), {"length": 70}, 1, ["cannot `generate`", "`length`"]),
    ],
)
def test_mistakes_are_explained(project, model, keys, status, messages):
    save_decoder(project, model)
    project.write("large.json", tokenizer(words=[*WORDS, "more"]))
    project.write("special.json", tokenizer(words=SPECIAL))
    stderr = export(project, status=status, **keys).stderr
    assert all(message in stderr for message in messages), stderr


def test_a_missing_tokenizer_is_named(project):
    project.save(counter())
    stderr = export(project, status=1).stderr
    assert "no tokenizer.json lies beside it" in stderr and "strings" not in stderr


def test_generated_text_has_no_labels(project):
    save_decoder(project, counter())
    one_step(project, op="copy", verify={"data": DATA, "labels": "next"})
    assert "text has no `labels`" in project.run("recipe.toml", status=2).stderr


def test_a_model_that_draws_noise_is_calibrated_to_the_same_bytes(project):
    body = "h = MatMul(x, w) n = RandomNormalLike(h) s = Add(h, n) y = MatMul(s, w1)"
    project.save(case(body).model)
    np.savez(project.folder / "samples.npz", x=normal(12, 8, 64))
    steps = {method: {"op": "nbits", "method": method} for method in ("gptq", "sequential")}
    steps |= {"static": {"op": "int8-static"}, "budget": {"op": "nbits", "budget": 8000}}
    steps = {name: step | {"calibration": "samples.npz"} for name, step in steps.items()}
    project.recipe(recipe({"model": "model.onnx"}, steps))
    project.build("-j1")
    project.build("-j4", "--cache", "other", "-o", "again")
    assert differing(files(project.out), files(project.folder / "again")) == []
    assert not any(node.attribute for node in onnx.load(project.out / "model.gptq.onnx").graph.node[1:2]), "a seed"
