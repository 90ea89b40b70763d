"""Tiny folders as NeMo exports them for onnx-asr, and onnx-asr itself as the judge."""

import json
from functools import partial
from pathlib import Path

import onnx_asr

from support.graphs import matrix
from support.sherpa_families import nemo
from support.sherpa_families.parts import VOCABULARY, Family, Part, audio, kernel, model

DURATIONS = 5


def encoder():
    return model(
        "float[N,128,T] audio_signal, int64[N] length",
        "float[N,64,frames] outputs, int64[N] encoded_lengths",
        f"{nemo.ENCODE} outputs = Transpose<perm=[0,2,1]>(mixed) encoded_lengths = Div(length, eight)",
        subsample=kernel(64, 128, 8),
        eight=8,
    )


def decoder_joint():
    state = "float[1,N,64]"
    width = VOCABULARY + DURATIONS
    return model(
        "float[N,64,T] encoder_outputs, int32[N,U] targets, int32[N] target_length, "
        f"{state} input_states_1, {state} input_states_2",
        f"float[N,T,U,{width}] outputs, int32[N] prednet_lengths, {state} output_states_1, {state} output_states_2",
        """
        embedded = Gather(table, targets)
        steps = Transpose<perm=[1,0,2]>(embedded)
        all, output_states_1, output_states_2 = LSTM<hidden_size=64>(
            steps, gates, recurrent, "", "", input_states_1, input_states_2
        )
        predicted = Transpose<perm=[2,1,0,3]>(all)
        rows = Transpose<perm=[0,2,1]>(encoder_outputs)
        heard = Unsqueeze(rows, axis2)
        grid = Add(heard, predicted)
        outputs = MatMul(grid, w)
        prednet_lengths = Identity(target_length)
        """,
        w=matrix(64, width),
        **nemo.predictor_weights(),
    )


def config(model_type, features):
    return {"model_type": model_type, "features_size": features, "subsampling_factor": 8}


def heard_by_onnx_asr(folder, quantization=None):
    """The text that onnx-asr finds in two seconds of tones. It picks the files itself."""
    model_type = json.loads(Path(folder, "config.json").read_text())["model_type"]
    loaded = onnx_asr.load_model(model_type, folder, quantization=quantization, providers=["CPUExecutionProvider"])
    return loaded.recognize(audio())


VOCAB = Part("vocab.txt", nemo.TOKENS.make)
FOLDERS = {
    "tdt": Family(
        {
            "encoder": Part("encoder-model.onnx", encoder),
            "decoder_joint": Part("decoder_joint-model.onnx", decoder_joint),
            "vocab": VOCAB,
            "config": Part("config.json", partial(config, "nemo-conformer-tdt", 128)),
        },
        heard_by_onnx_asr,
    ),
    "ctc": Family(
        {
            "model": Part("model.onnx", nemo.ctc),
            "vocab": VOCAB,
            "config": Part("config.json", partial(config, "nemo-conformer-ctc", 80)),
        },
        heard_by_onnx_asr,
    ),
}
