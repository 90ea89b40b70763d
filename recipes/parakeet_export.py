"""Exports a NeMo transducer for sherpa-onnx: {encoder,decoder,joiner}.onnx and tokens.txt, in the working directory."""

import argparse
import sys
from pathlib import Path

import onnx
from nemo.collections.asr.models import ASRModel, EncDecHybridRNNTCTCModel, EncDecRNNTModel


def is_tdt(model: EncDecRNNTModel) -> bool:
    extra_outputs = model.joint.num_extra_outputs
    if not extra_outputs:
        return False
    # sherpa-onnx skips n frames for the nth extra output, so other durations, or big blanks, would decode wrongly.
    durations = list(model.cfg.decoding.get("durations") or [])
    if durations != list(range(extra_outputs)):
        sys.exit(f"sherpa-onnx needs the durations 0 to {extra_outputs - 1}, but the checkpoint has {durations}")
    return True


def sherpa_metadata(model: EncDecRNNTModel) -> dict[str, str]:
    features = model.preprocessor.featurizer
    hybrid = isinstance(model, EncDecHybridRNNTCTCModel)
    return {
        "vocab_size": str(len(model.joint.vocabulary)),
        "feat_dim": str(features.nfilt),
        "normalize_type": "" if features.normalize in (None, "NA") else str(features.normalize),
        "subsampling_factor": str(model.encoder.subsampling_factor),
        "pred_rnn_layers": str(model.decoder.pred_rnn_layers),
        "pred_hidden": str(model.decoder.pred_hidden),
        "model_type": "EncDecHybridRNNTCTCBPEModel" if hybrid else "EncDecRNNTBPEModel",
        # sherpa-onnx knows a TDT model by the "tdt" in this address, which a checkpoint's name need not have.
        "url": "https://github.com/NVIDIA/NeMo#" + ("tdt" if is_tdt(model) else "rnnt"),
    }


def add_metadata(path: Path, metadata: dict[str, str]) -> None:
    # Above 2 GiB the weights are in data files, and would not fit back into one message.
    model = onnx.load(path, load_external_data=False)
    onnx.helper.set_model_props(model, {entry.key: entry.value for entry in model.metadata_props} | metadata)
    path.write_bytes(model.SerializeToString())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="a .nemo file")
    model = ASRModel.restore_from(parser.parse_args().checkpoint, map_location="cpu")
    if not isinstance(model, EncDecRNNTModel):
        sys.exit(f"the checkpoint holds {type(model).__name__}, which is not a transducer")
    metadata = sherpa_metadata(model)

    model.freeze()
    for name, part in {"encoder": model.encoder, "decoder": model.decoder, "joiner": model.joint}.items():
        part.export(f"{name}.onnx")
    add_metadata(Path("encoder.onnx"), metadata)

    symbols = [*model.joint.vocabulary, "<blk>"]
    lines = [f"{symbol} {index}\n" for index, symbol in enumerate(symbols)]
    Path("tokens.txt").write_text("".join(lines), encoding="utf-8", newline="\n")


if __name__ == "__main__":
    main()
