"""Lines and columns as sample data. The judge is the tokenizers package."""

import json

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from support.calibration import one_step, verdict
from support.feeds import feeds_of, refusal_of
from support.graphs import case

SENTENCES = ["one two three", 'she said "one, two"', "zwölf", "two " * 9 + "three"]
WORDS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "one", "two", "three", "she", "said", '"', ",", "zwölf"]
BERT = "int64[b,n] input_ids, int64[b,n] attention_mask, int64[b,n] token_type_ids"
QUOTED = [sentence.replace('"', '""') for sentence in SENTENCES]
FILES = {
    "plain.txt": "\n".join(SENTENCES),
    "notepad.TXT": "\ufeff" + "\r\n\r\n".join(SENTENCES) + "\r\n",
    "comma.csv": "id,sentence\n" + "".join(f'1,"{text}"\n' for text in QUOTED),
    "excel.CSV": "\ufeffSentence;id\r\n" + "".join(f'"{text}";1\r\n' for text in QUOTED) + ";\r\n",
    "tabs.tsv": "id\tsentence\n" + "".join(f"1\t{text}\n" for text in SENTENCES),
    "records.jsonl": "".join(json.dumps({"id": 1, "sentence": text}) + "\n" for text in SENTENCES),
}


@pytest.fixture
def tokenizer(project):
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.save(str(project.folder / "tokenizer.json"))
    return tokenizer


def assert_feeds(feeds, tokenizer, sentences):
    for feed, sentence in zip(feeds, sentences, strict=True):
        expected = tokenizer.encode(sentence)
        assert feed["input_ids"].tolist() == [expected.ids]
        assert feed["attention_mask"].tolist() == [expected.attention_mask]
        assert feed["token_type_ids"].tolist() == [expected.type_ids]


@pytest.mark.parametrize("name", FILES)
def test_every_kind_of_file_gives_the_same_feeds(project, tokenizer, name):
    (project.folder / name).write_bytes(FILES[name].encode())
    column = {} if name.lower().endswith(".txt") else {"column": "sentence"}
    feeds = feeds_of(project, BERT, {"lines": name, "tokenizer": "tokenizer.json"} | column)
    tokenizer.enable_padding(pad_id=3, pad_to_multiple_of=8)
    assert_feeds(feeds, tokenizer, SENTENCES)


@pytest.mark.parametrize(("inputs", "keys"), [(BERT.replace(",n]", ",6]"), {}), (BERT, {"length": 6})])
def test_a_length_cuts_and_pads(project, tokenizer, inputs, keys):
    project.write("a.txt", FILES["plain.txt"])
    tokenizer.enable_padding(pad_id=3, length=6)
    tokenizer.enable_truncation(6)
    assert_feeds(feeds_of(project, inputs, {"lines": "a.txt"} | keys), tokenizer, SENTENCES)


def test_a_decoder_gets_no_padding_and_an_empty_past(project, tokenizer):
    project.write("a.txt", SENTENCES[0])
    inputs = 'int64[b,n] input_ids, int64[b,m] attention_mask, float[b,2,p,4] "past_key_values.0.key"'
    (feed,) = feeds_of(project, inputs, {"lines": "a.txt"})
    assert feed["input_ids"].tolist() == [tokenizer.encode(SENTENCES[0]).ids]
    assert feed["past_key_values.0.key"].shape == (1, 2, 0, 4)


def test_a_model_of_strings_needs_no_tokenizer(project):
    project.write("a.txt", FILES["plain.txt"])
    feeds = feeds_of(project, "string[b,1] text", {"lines": "a.txt", "split": "odd"})
    assert [feed["text"].tolist() for feed in feeds] == [[[SENTENCES[1]]], [[SENTENCES[3]]]]


def test_a_column_of_labels(project, tokenizer):
    io = "(int64[b,n] input_ids) => (float[b,2] y)"
    table = np.zeros((len(WORDS), 2), np.float32)
    table[4:6] = np.eye(2)
    body = "e = Gather(table, input_ids) y = ReduceMax<axes = [1], keepdims = 0>(e)"
    project.save(case(body, io, table=table).model)
    project.write("a.csv", "text,label\none,0\ntwo,1\ntwo,negative\ntwo,POSITIVE\n")
    project.write("config.json", json.dumps({"id2label": {"0": "NEGATIVE", "1": "POSITIVE"}}))
    one_step(project, op="fp16", verify={"data": {"lines": "a.csv"}, "labels": "label"})
    assert verdict(project.build())["accuracy_before"] == 0.75


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.txt", b"one\nzw\xf6lf\n", "line 2 is not UTF-8"),
        ("a.txt", "one".encode("utf-16"), "save the file as UTF-8"),
        ("a.txt", b"\n \n", "no text"),
        ("a.txt", b"x" * (2 << 20), "limit of 1 MiB"),
        ("a.csv", b"id,sentence\n1,one\n", "its first row has `id`, `sentence`"),
        ("a.jsonl", b'{"text": "one"}\n{"text": "tw', "line 2"),
        ("a.jsonl", b'{"text": "one", "score": NaN}', "JSON has no NaN"),
        ("a.xlsx", b"PK", "save it as CSV"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_the_cause(project, tokenizer, name, content, complaint):
    (project.folder / name).write_bytes(content)
    stderr = refusal_of(project, BERT, {"lines": name})
    assert name in stderr and complaint in stderr


def test_a_table_is_not_taken_for_damaged_arrays(project):
    project.write("a.csv", FILES["comma.csv"])
    stderr = refusal_of(project, BERT, "a.csv")
    assert "lines = " in stderr and "damaged" not in stderr
