"""Trains a small classifier of made-up accelerometer windows, and saves it with samples: train.py FOLDER"""

import sys
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray

AXES, LENGTH, KERNEL, FILTERS = 3, 64, 9, 128
CYCLES_PER_WINDOW = np.array([2.0, 4.0, 7.0, 11.0])  # One pace for each class.

Floats = NDArray[np.float64]


def make_windows(rng: np.random.Generator, count: int) -> tuple[Floats, NDArray[np.int64]]:
    labels = rng.integers(0, len(CYCLES_PER_WINDOW), count)
    cycles = CYCLES_PER_WINDOW[labels] * rng.uniform(0.8, 1.2, count)
    turns = cycles[:, None, None] * np.arange(LENGTH) / LENGTH + rng.random((count, AXES, 1))
    motion = rng.uniform(0.5, 1.5, (count, AXES, 1)) * np.sin(2 * np.pi * turns)
    return motion + rng.normal(0, 0.6, motion.shape), labels


def train(rng: np.random.Generator, windows: Floats, labels: NDArray[np.int64]) -> list[Floats]:
    """Conv, Relu, a mean over time and a dense layer, by gradient descent."""
    views = np.lib.stride_tricks.sliding_window_view(windows, KERNEL, axis=2)
    patches = views.transpose(0, 2, 1, 3).reshape(len(windows), -1, AXES * KERNEL)
    kernel, shift = rng.normal(0, 0.2, (AXES * KERNEL, FILTERS)), np.zeros(FILTERS)
    dense, bias = rng.normal(0, 0.2, (FILTERS, len(CYCLES_PER_WINDOW))), np.zeros(len(CYCLES_PER_WINDOW))
    for _ in range(300):
        batch = rng.integers(0, len(windows), 64)
        active = np.maximum(patches[batch] @ kernel + shift, 0)
        pooled = active.mean(axis=1)
        odds = np.exp(pooled @ dense + bias)
        error = (odds / odds.sum(axis=1, keepdims=True) - np.eye(len(bias))[labels[batch]]) / len(batch)
        upstream = (error @ dense.T)[:, None] * (active > 0) / active.shape[1]
        gradients = np.tensordot(patches[batch], upstream, ((0, 1), (0, 1))), upstream.sum((0, 1)), pooled.T @ error
        for weights, gradient in zip((kernel, shift, dense, bias), (*gradients, error.sum(0)), strict=True):
            weights -= 0.1 * gradient
    return [kernel.T.reshape(FILTERS, AXES, KERNEL), shift, dense, bias]


def export(weights: list[Floats]) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        classifier (float[batch, {AXES}, {LENGTH}] window) => (float[batch, {len(CYCLES_PER_WINDOW)}] logits) {{
            [conv] filtered = Conv(window, kernel, shift)
            [relu] active = Relu(filtered)
            [pool] pooled = GlobalAveragePool(active)
            [flatten] features = Flatten(pooled)
            [dense] logits = Gemm(features, dense_weight, dense_bias)
        }}""")
    for name, values in zip(["kernel", "shift", "dense_weight", "dense_bias"], weights, strict=True):
        model.graph.initializer.append(onnx.numpy_helper.from_array(values.astype(np.float32), name))
    return model


def main(folder: Path) -> None:
    rng = np.random.default_rng(0)
    windows, labels = make_windows(rng, 2000)
    held_out, answers = make_windows(rng, 500)
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(export(train(rng, windows, labels)), folder / "model.onnx")
    np.savez(folder / "calibration.npz", x=windows[:200])
    np.savez(folder / "held_out.npz", x=held_out, y=answers)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
