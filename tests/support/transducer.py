"""A tiny transducer with the inputs and outputs of NeMo's export."""

import json
import subprocess
import sys

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from support.models import model_of, value, weight

FEATURES, HIDDEN, VOCABULARY, DURATIONS = 128, 64, 40, 5
METADATA = {
    "vocab_size": VOCABULARY,
    "subsampling_factor": 8,
    "pred_rnn_layers": 1,
    "pred_hidden": HIDDEN,
    "model_type": "EncDecRNNTBPEModel",
    "url": "tiny-tdt",
    "feat_dim": FEATURES,
    "normalize_type": "per_feature",
}
# In a process of its own, because sherpa-onnx exits on a model that it dislikes.
DECODE = """
import json, sys
import numpy, sherpa_onnx
audio = numpy.random.default_rng(0).normal(0, 0.1, 16000).astype("float32")
for suffix in sys.argv[2:]:
    paths = [f"{name}.{suffix}.onnx" for name in ("encoder", "decoder", "joiner")]
    recognizer = sherpa_onnx.OfflineRecognizer.from_transducer(*paths, "tokens.txt", model_type=sys.argv[1])
    stream = recognizer.create_stream()
    stream.accept_waveform(16000, audio)
    recognizer.decode_stream(stream)
    print(json.dumps(stream.result.tokens))
"""
node = helper.make_node


def constant(name, values):
    return numpy_helper.from_array(np.array(values), name)


def encoder():
    nodes = [
        node("Conv", ["audio_signal", "kernel"], ["frames"], strides=[8]),
        node("Transpose", ["frames"], ["rows"], perm=[0, 2, 1]),
        node("MatMul", ["rows", "w"], ["mixed"]),
        node("Transpose", ["mixed"], ["outputs"], perm=[0, 2, 1]),
        node("Div", ["length", "eight"], ["encoded_lengths"]),
    ]
    inputs = [value("audio_signal", ["b", FEATURES, "t"]), value("length", ["b"], TensorProto.INT64)]
    outputs = [value("outputs", ["b", HIDDEN, "frames"]), value("encoded_lengths", ["b"], TensorProto.INT64)]
    weights = [weight("kernel", HIDDEN, FEATURES, 8), weight("w", HIDDEN, HIDDEN), constant("eight", 8)]
    return model_of(nodes, inputs, outputs, weights)


def decoder():
    nodes = [
        node("Gather", ["table", "targets"], ["embedded"]),
        node("Transpose", ["embedded"], ["steps"], perm=[1, 0, 2]),
        node("LSTM", ["steps", "w", "r", "", "", "h", "c"], ["all", "next_h", "next_c"], hidden_size=HIDDEN),
        node("Squeeze", ["all", "one"], ["squeezed"]),
        node("Transpose", ["squeezed"], ["outputs"], perm=[1, 2, 0]),
        node("Identity", ["target_length"], ["prednet_lengths"]),
    ]
    state, whole = [1, "b", HIDDEN], TensorProto.INT32
    inputs = [value("targets", ["b", "u"], whole), value("target_length", ["b"], whole)]
    outputs = [value("outputs", ["b", HIDDEN, "u"]), value("prednet_lengths", ["b"], whole)]
    inputs += [value("h", state), value("c", state)]
    outputs += [value("next_h", state), value("next_c", state)]
    gates = [weight(name, 1, 4 * HIDDEN, HIDDEN) for name in "wr"]
    return model_of(nodes, inputs, outputs, [weight("table", VOCABULARY + 1, HIDDEN), *gates, constant("one", [1])])


def joiner(width=VOCABULARY + 1 + DURATIONS):
    nodes = [
        node("Add", ["encoder_outputs", "decoder_outputs"], ["sum"]),
        node("Transpose", ["sum"], ["rows"], perm=[0, 2, 1]),
        node("Unsqueeze", ["rows", "one"], ["grid"]),
        node("MatMul", ["grid", "w"], ["outputs"]),
    ]
    inputs = [value(name, ["b", HIDDEN, 1]) for name in ("encoder_outputs", "decoder_outputs")]
    weights = [weight("w", HIDDEN, width), constant("one", [1])]
    return model_of(nodes, inputs, [value("outputs", ["b", 1, 1, width])], weights)


def tokens(count):
    return "".join(f"t{index} {index}\n" for index in range(count)) + f"<blk> {count}\n"


def run_sherpa(folder, suffixes, model_type="nemo_transducer"):
    command = [sys.executable, "-c", DECODE, model_type, *suffixes]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def heard_by_sherpa(*arguments):
    """The tokens that sherpa-onnx finds in a second of noise, with the files of each suffix."""
    done = run_sherpa(*arguments)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]
