"""Quantizes MiniLM from arrays. It needs `qbuild-onnx[runtime]` and `tokenizers==0.22.2`."""

import itertools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

import qbuild_onnx

REPOSITORY = "Xenova/all-MiniLM-L6-v2"

# These stand in for the texts that your model will really see.
SUBJECTS = ["The night train", "My neighbour's cat", "An unpaid invoice", "Version 2.1", "A storm", "The jury"]
VERBS = ["delayed", "was blamed for", "had nothing to do with"]
OBJECTS = ["the harvest.", "three meetings in Lisbon.", "our plan to repaint the kitchen.", "dinner, again!"]
TEXTS = [" ".join(words) for words in itertools.product(SUBJECTS, VERBS, OBJECTS)]


def feeds(texts: list[str]) -> Iterator[dict[str, NDArray[np.int64]]]:
    tokenizer = Tokenizer.from_pretrained(REPOSITORY)
    tokenizer.no_padding()
    for text in texts:
        ids = np.array([tokenizer.encode(text).ids], dtype=np.int64)
        yield {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


result = qbuild_onnx.convert(
    f"hf://{REPOSITORY}/onnx/model.onnx",
    "out/minilm.int8.onnx",
    op="auto",
    calibration=feeds(TEXTS[:48]),
    verify={"data": feeds(TEXTS[48:]), "min_cosine": 0.99},
)
print(f"{result.path} has {result.bytes / 1e6:.1f} MB")
if result.gate is not None:
    for output in result.gate.outputs:
        print(f"{output.name} keeps a cosine of {output.cosine:.4f}")
