"""Holds qbuild's `nemo` features to NeMo's own: features.py QBUILD FOLDER"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import soundfile
import torch
from nemo.collections.asr.modules import AudioToMelSpectrogramPreprocessor

RECIPE = """
models.model = "model.onnx"
steps.copy = { op = "copy", verify.data = { audio = "clip.wav", features = "nemo" } }
"""
MODEL = """
<ir_version: 8, opset_import: ["": 17]>
main (float[b,BINS,t] audio_signal, int64[b] length) => (float[b,BINS,t] y) { y = Identity(audio_signal) }
"""


def check(qbuild: str, folder: Path, bins: int, sample_count: int) -> None:
    time = np.arange(sample_count) / 16000
    noise = np.random.default_rng(0).normal(0, 0.01, sample_count)
    samples = (0.3 * np.sin(2000 * time**2) * np.sin(5 * time) + noise).astype(np.float32)
    soundfile.write(folder / "clip.wav", samples, 16000, "FLOAT")
    onnx.save(onnx.parser.parse_model(MODEL.replace("BINS", str(bins))), folder / "model.onnx")
    (folder / "features.toml").write_text(RECIPE)
    subprocess.run([qbuild, "samples", "features.toml", "copy", "-o", "feeds"], cwd=folder, check=True)
    feed = np.load(folder / "feeds/000000.npz")

    preprocessor = AudioToMelSpectrogramPreprocessor(features=bins, window_size=0.025, n_fft=512, pad_to=0).eval()
    features, length = preprocessor(input_signal=torch.tensor(samples[None]), length=torch.tensor([sample_count]))
    assert feed["length"].tolist() == length.tolist() and feed["audio_signal"].shape == features.shape
    error = np.linalg.norm(feed["audio_signal"] - features.numpy()) / np.linalg.norm(features.numpy())
    print(f"{bins} bands of {sample_count} samples: a relative error of {error:.1e}")
    assert error < 1e-3


if __name__ == "__main__":
    for bins, sample_count in [(80, 32000), (128, 19744)]:
        check(sys.argv[1], Path(sys.argv[2]), bins, sample_count)
