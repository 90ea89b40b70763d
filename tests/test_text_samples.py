"""Text as sample data. It must act as a folder of the feeds that it stands for."""

import json

import numpy as np
import pytest

from support.calibration import one_step, verdict
from support.graphs import case, normal
from support.judge import Batch

START, END = 1, 2
WORDS = ["[UNK]", "[CLS]", "[SEP]", *(f"wörd{i}" for i in range(97))]
IDS = np.random.default_rng(0).integers(3, len(WORDS), 8192).tolist()
DATA = {"text": "text.txt", "tokenizer": "tokenizer.json"}


def tokenizer(wraps=False, **keys):
    """Splits at spaces and line feeds alone, so that a stray BOM or CR makes an unknown word."""
    split = {"type": "Split", "pattern": {"Regex": "[ \n]"}, "behavior": "Removed", "invert": False}
    model = {"type": "WordLevel", "vocab": {word: index for index, word in enumerate(WORDS)}, "unk_token": "[UNK]"}
    wrapper = {"type": "BertProcessing", "cls": ["[CLS]", START], "sep": ["[SEP]", END]}
    parts = {"version": "1.0", "pre_tokenizer": split, "model": model, "post_processor": wrapper if wraps else None}
    return json.dumps(parts | keys)


def text(ids, separator=" "):
    return separator.join(WORDS[index] for index in ids).encode()


def model(inputs, body, ids="input_ids"):
    """`body` makes `h` from the embedded tokens `e`, with every other input, so that a wrong feed shows."""
    arrays = {"table": normal(100, 64), "places": normal(256, 64, seed=1), "last": [-1], "zero": 0, "one": 1}
    lookup = f"e = Gather(table, {ids}) {body} y = MatMul(h, w)"
    return case(lookup, f"({inputs}) => (float[b,n,64] y)", **arrays).model


def plain(kind="int64[b,n]", name="input_ids"):
    return model(f"{kind} {name}", "h = Identity(e)", name)


ENCODER = model(
    "int64[b,n] input_ids, int64[b,n] attention_mask, int64[b,n] token_type_ids",
    """m = Cast<to = 1>(attention_mask) u = Unsqueeze(m, last) t = Gather(places, token_type_ids)
    s = Add(e, t) h = Mul(s, u)""",
)
PAST = "int64[b,n] input_ids, int64[b,n] position_ids, float[b,2,past,8] past_key_values"
POSITIONS = """shape = Shape(past_key_values) two = Add(one, one) seen = Gather(shape, two)
    at = Add(position_ids, seen) p = Gather(places, at) s = Add(e, p)"""
BRANCH = """h = If(use_cache_branch) <then_branch = t () => (float[b,n,64] cached) { cached = MatMul(s, w1) },
    else_branch = e () => (float[b,n,64] first) { first = MatMul(s, w2) }>"""


def decoder(inputs="", body="h = Identity(s)"):
    source = model(PAST + inputs, f"{POSITIONS} {body}")
    for values in [source.graph.input, *(node.input for node in source.graph.node)]:
        for index, value in enumerate(values):
            if value == "past_key_values":
                values[index] += ".0.key"
            elif getattr(value, "name", None) == "past_key_values":
                value.name += ".0.key"
    return source


def cut(count, length, step=None, around=False):
    rows = [IDS[row * (step or length) :][:length] for row in range(count)]
    return [[START, *row, END] for row in rows] if around else rows


TRUNCATION = {"direction": "Right", "max_length": 5, "strategy": "LongestFirst", "stride": 0}
PADDING = {"strategy": {"Fixed": 99}, "direction": "Left", "pad_id": 0, "pad_type_id": 0, "pad_token": "[UNK]"}
FOUR_ROWS = {"length": 8, "samples": 4}
# The model, the text, the tokenizer, further keys, and the rows that they must give.
CASES = {
    "defaults": (plain(), text(IDS), tokenizer(), {}, cut(32, 256)),
    "encoder": (ENCODER, text(IDS[:24]), tokenizer(wraps=True), FOUR_ROWS, cut(4, 6, around=True)),
    "own_limits": (
        ENCODER,
        text(IDS[:24]),
        tokenizer(wraps=True, truncation=TRUNCATION, padding=PADDING),
        FOUR_ROWS,
        cut(4, 6, around=True),
    ),
    "decoder": (decoder(), text(IDS[:32]), tokenizer(), FOUR_ROWS, cut(4, 8)),
    "merged": (decoder(", bool[1] use_cache_branch", BRANCH), text(IDS[:32]), tokenizer(), FOUR_ROWS, cut(4, 8)),
    "int32": (plain("int32[b,n]"), text(IDS[:32]), tokenizer(), FOUR_ROWS, cut(4, 8)),
    "fixed": (plain("int64[1,12]"), text(IDS[:40]), tokenizer(wraps=True), FOUR_ROWS, cut(4, 10, around=True)),
    "renamed": (
        plain(name="tokens"),
        text(IDS[:32]),
        tokenizer(),
        FOUR_ROWS | {"inputs": {"tokens": "input_ids"}},
        cut(4, 8),
    ),
    "windows": (plain(), "\ufeff".encode() + text(IDS[:32], "\r\n"), tokenizer(), FOUR_ROWS, cut(4, 8)),
    "spread": (plain(), text(IDS[:64]), tokenizer(), FOUR_ROWS, cut(4, 8, step=16)),
    "fewer_rows": (plain(), text(IDS[:19]), tokenizer(), FOUR_ROWS, cut(2, 8)),
    "less_than_a_row": (plain(), text(IDS[:3]), tokenizer(wraps=True), FOUR_ROWS, cut(1, 3, around=True)),
}


def feed(source, row):
    ids = np.array([row])
    known = {
        "attention_mask": np.ones_like(ids),
        "token_type_ids": np.zeros_like(ids),
        "position_ids": np.arange(len(row))[None],
        "past_key_values.0.key": np.zeros((1, 2, 0, 8), np.float32),
        "use_cache_branch": np.array([False]),
    }
    return {value.name: known.get(value.name, ids) for value in source.graph.input}


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    folder, steps = tmp_path_factory.mktemp("text"), {}
    for name, (source, content, vocabulary, keys, rows) in CASES.items():
        (folder / f"{name}.txt").write_bytes(content)
        (folder / f"{name}.json").write_text(vocabulary)
        # Sums follow the order of the files' names.
        (folder / name).mkdir()
        for index, row in enumerate(rows):
            np.savez(folder / name / f"{index:02}.npz", **feed(source, row))
        for form, data in {"text": {"text": f"{name}.txt", "tokenizer": f"{name}.json"} | keys, "feeds": name}.items():
            step = {"op": "nbits", "method": "gptq", "calibration": data, "verify": {"data": data}, "models": [name]}
            steps[f"{name}_{form}"] = step
    return Batch(folder, {name: source for name, (source, *_) in CASES.items()}, steps)


@pytest.mark.parametrize("name", CASES)
def test_text_acts_as_the_feeds_that_it_stands_for(batch, name):
    steps = f"{name}_text", f"{name}_feeds"
    assert len({batch.path(name, step).read_bytes() for step in steps}) == 1
    actual, expected = (batch.steps[name, step]["verify"] for step in steps)
    assert actual["samples"] == len(CASES[name][-1])
    assert actual["outputs"][0] == pytest.approx(expected["outputs"][0])


def prepare(project, source=ENCODER, content=None, vocabulary=None):
    project.save(source)
    (project.folder / "text.txt").write_bytes(text(IDS[:64]) if content is None else content)
    project.write("tokenizer.json", vocabulary or tokenizer(wraps=True))


@pytest.mark.parametrize(
    ("files", "keys", "status", "messages"),
    [
        ({"content": b""}, {}, 1, ["text.txt", "no text"]),
        ({"content": b" \n "}, {}, 1, ["text.txt", "no text"]),
        ({"content": "wörd1".encode("latin-1")}, {}, 1, ["text.txt", "UTF-8"]),
        ({"content": "wörd1".encode("utf-16")}, {}, 1, ["text.txt", "UTF-8"]),
        ({"vocabulary": "[UNK]\n[CLS]\n"}, {}, 1, ["tokenizer.json is not a tokenizer"]),
        ({"vocabulary": '{"do_lower_case": true}'}, {}, 1, ["tokenizer.json is not a tokenizer"]),
        ({"source": plain(name="tokens")}, {}, 1, ["tokens", "`inputs = "]),
        ({"source": plain("int64[1,99]")}, {}, 1, ["66 tokens", "input_ids"]),
        ({"source": model("int64[b,n] input_ids, float[1,2,4,8] past", "h = Neg(e)")}, {}, 1, ["cannot be empty"]),
        ({}, {"inputs": {"tokens": "input_ids"}}, 1, ["`tokens`", "not an input"]),
        ({}, {"length": 2}, 1, ["no room"]),
        ({}, {"tokenizer": "absent.json"}, 2, ["absent.json"]),
        ({}, {"tokenizer": None}, 2, ["needs a `tokenizer`"]),
        ({}, {"length": 0}, 2, ["whole number"]),
        ({}, {"samples": 0}, 2, ["whole number"]),
        ({}, {"sample": 4}, 2, ["`samples`"]),
    ],
)
def test_mistakes_are_explained(project, files, keys, status, messages):
    prepare(project, **files)
    data = {key: value for key, value in (DATA | keys).items() if value is not None}
    one_step(project, op="nbits", verify={"data": data})
    stderr = project.run("recipe.toml", status=status).stderr
    assert all(message in stderr for message in messages), stderr


def test_a_long_text_is_sampled_from_start_to_end(project):
    """Each quarter repeats a word of its own, and only the last one's embedding is not zero."""
    table = np.zeros((100, 64), np.float32)
    table[6] = normal(64)
    io = "(int64[b,n] input_ids) => (float[b,n,64] y)"
    source = case("e = Gather(table, input_ids) y = MatMul(e, w)", io, table=table).model
    prepare(project, source, text(np.repeat([3, 4, 5, 6], 5000)), tokenizer())
    one_step(project, op="nbits", verify={"data": DATA | FOUR_ROWS})
    figures = verdict(project.build())
    assert figures["samples"] == 4 and figures["outputs"][0]["max_abs_diff"] > 0


def test_each_part_of_the_data_is_in_the_cache_key(project):
    prepare(project)
    data = DATA | FOUR_ROWS
    for change in [
        lambda: None,
        lambda: prepare(project, content=text(IDS[1:65])),
        lambda: project.write("tokenizer.json", tokenizer()),
        lambda: data.update(length=9),
        lambda: data.update(samples=3),
    ]:
        change()
        one_step(project, op="nbits", method="imatrix", calibration=data)
        build = project.build()
        assert build.built and "measuring" in build.stderr
    assert not project.build().built


@pytest.mark.parametrize(
    ("content", "warns"), [(text(IDS[:64]), True), (text(IDS[64:128]), False)], ids=["same", "other"]
)
def test_a_gate_on_the_calibration_text_warns(project, content, warns):
    prepare(project)
    (project.folder / "held_out.txt").write_bytes(content)
    one_step(project, op="nbits", method="imatrix", calibration=DATA, verify={"data": DATA | {"text": "held_out.txt"}})
    assert ("same data" in project.build().stderr) == warns
