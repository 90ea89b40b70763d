"""Checks the metadata of each variant built from a test checkpoint, and has sherpa-onnx decode with it."""

import argparse
from pathlib import Path

import numpy as np
import onnx
import sherpa_onnx

KEYS = ["vocab_size", "feat_dim", "normalize_type", "subsampling_factor", "pred_rnn_layers", "pred_hidden"]
EXPECTED = {"tdt": ["48", "128", "per_feature", "8", "2", "64"], "rnnt": ["48", "80", "", "4", "1", "96"]}
RATE = 16000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=EXPECTED)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    audio = np.random.default_rng(0).normal(0, 0.1, 2 * RATE).astype(np.float32)
    for variant in ("int8", "fp16", "q4", "q4f16"):
        paths = [str(args.folder / f"{name}.{variant}.onnx") for name in ("encoder", "decoder", "joiner")]
        metadata = {entry.key: entry.value for entry in onnx.load(paths[0]).metadata_props}
        assert [metadata[key] for key in KEYS] == EXPECTED[args.kind], metadata
        assert ("tdt" in metadata["url"]) == (args.kind == "tdt"), metadata

        tokens = str(args.folder / "tokens.txt")
        recognizer = sherpa_onnx.OfflineRecognizer.from_transducer(*paths, tokens, model_type="nemo_transducer")
        stream = recognizer.create_stream()
        stream.accept_waveform(RATE, audio)
        recognizer.decode_stream(stream)
        # Random weights say nonsense, but seldom the blank.
        assert stream.result.tokens, f"{variant} decoded nothing"
        print(f"{args.kind} {variant}: {len(stream.result.tokens)} tokens, {stream.result.text[:40]!r}")


if __name__ == "__main__":
    main()
