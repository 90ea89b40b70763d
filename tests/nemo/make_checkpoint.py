"""Writes tdt.nemo and rnnt.nemo: Parakeet's architecture, small and with random weights."""

import argparse
import random
import string
import tempfile
from pathlib import Path

import sentencepiece
import torch
from nemo.collections.asr.models import EncDecRNNTBPEModel
from omegaconf import DictConfig, OmegaConf

MODULES = "nemo.collections.asr.modules"
VOCABULARY, WIDTH = 48, 64


def write_tokenizer(folder: Path) -> None:
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=4)) for _ in range(500)]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(words),
        model_prefix=str(folder / "tokenizer"),
        model_type="bpe",
        vocab_size=VOCABULARY,
        bos_id=-1,
        eos_id=-1,
        minloglevel=2,
    )
    # NeMo packs this file into the checkpoint, but takes the symbols from tokenizer.model.
    (folder / "vocab.txt").touch()


def config(
    tokenizer: Path, *, durations: list[int], features: int, normalize: str, subsampling: int, layers: int, hidden: int
) -> DictConfig:
    tdt = {
        "joint": {"num_extra_outputs": len(durations)},
        "decoding": {"model_type": "tdt", "durations": durations},
        "loss": {"loss_name": "tdt", "tdt_kwargs": {"durations": durations}},
    }
    common = {
        "sample_rate": 16000,
        "tokenizer": {"dir": str(tokenizer), "type": "bpe"},
        "model_defaults": {"enc_hidden": WIDTH, "pred_hidden": hidden},
        "preprocessor": {
            "_target_": f"{MODULES}.AudioToMelSpectrogramPreprocessor",
            "features": features,
            "normalize": normalize,
            "window_size": 0.025,
            "n_fft": 512,
        },
        "encoder": {
            "_target_": f"{MODULES}.ConformerEncoder",
            "feat_in": features,
            "n_layers": 2,
            "d_model": WIDTH,
            "subsampling": "dw_striding",
            "subsampling_factor": subsampling,
            "subsampling_conv_channels": 32,
            "conv_kernel_size": 9,
        },
        "decoder": {
            "_target_": f"{MODULES}.RNNTDecoder",
            "prednet": {"pred_hidden": hidden, "pred_rnn_layers": layers},
        },
        "joint": {"_target_": f"{MODULES}.RNNTJoint", "jointnet": {"joint_hidden": WIDTH, "activation": "relu"}},
        "decoding": {"strategy": "greedy", "greedy": {"max_symbols": 10}, "beam": {"beam_size": 1}},
    }
    return OmegaConf.merge(common, tdt if durations else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    with tempfile.TemporaryDirectory() as temporary:
        tokenizer = Path(temporary)
        write_tokenizer(tokenizer)
        # They differ in each setting, so that a constant in the export script fails one of them.
        configs = {
            "tdt": config(
                tokenizer,
                durations=[0, 1, 2, 3, 4],
                features=128,
                normalize="per_feature",
                subsampling=8,
                layers=2,
                hidden=64,
            ),
            "rnnt": config(tokenizer, durations=[], features=80, normalize="NA", subsampling=4, layers=1, hidden=96),
        }
        for name, settings in configs.items():
            torch.manual_seed(0)
            EncDecRNNTBPEModel(settings).save_to(str(folder / f"{name}.nemo"))


if __name__ == "__main__":
    main()
