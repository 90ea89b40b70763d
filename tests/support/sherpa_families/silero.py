"""Silero's voice activity detectors, which sherpa-onnx tells apart by their inputs and outputs."""

import numpy as np
import sherpa_onnx

from support.graphs import matrix
from support.sherpa_families.parts import SAMPLE_RATE, Family, Part, audio, model

WINDOW = 512
# Loud is speech.
DETECT = """
    window = Slice(input, start, end, axis1)
    bands = MatMul(window, w)
    energy = Abs(bands)
    level = ReduceMean<axes=[1]>(energy)
    above = Sub(level, floor)
    logit = Mul(above, gain)
    output = Sigmoid(logit)
"""


def detector(inputs, outputs, body):
    arrays = {"start": [0], "end": [WINDOW], "w": matrix(WINDOW, 64), "floor": 0.05, "gain": 100.0}
    return model(f"float[N,T] input, {inputs}", f"float[N,1] output, {outputs}", f"{DETECT} {body}", **arrays)


def version_4():
    return detector(
        "int64 sr, float[2,N,64] h, float[2,N,64] c",
        "float[2,N,64] hn, float[2,N,64] cn",
        "hn = Identity(h) cn = Identity(c)",
    )


def version_5():
    return detector("float[2,N,128] state, int64 sr", "float[2,N,128] stateN", "stateN = Identity(state)")


def find_speech(model):
    """The start and the length, in samples, of each stretch of speech."""
    config = sherpa_onnx.VadModelConfig(sample_rate=SAMPLE_RATE)
    config.silero_vad.model = model
    vad = sherpa_onnx.VoiceActivityDetector(config, buffer_size_in_seconds=10)
    silence = np.zeros(SAMPLE_RATE, np.float32)
    samples = np.concatenate([silence, audio(), silence])
    for start in range(0, len(samples), WINDOW):
        vad.accept_waveform(samples[start : start + WINDOW])
    found = []
    while not vad.empty():
        found.append([vad.front.start, len(vad.front.samples)])
        vad.pop()
    return found


FAMILIES = {
    "silero-vad-v4": Family({"model": Part("silero_vad.onnx", version_4)}, find_speech),
    "silero-vad-v5": Family({"model": Part("silero_vad_v5.onnx", version_5)}, find_speech),
}
