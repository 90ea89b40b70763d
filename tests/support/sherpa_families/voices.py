"""VITS, Piper, Kokoro and Matcha. No voice draws noise, so the same files always give the same samples."""

import string
from dataclasses import replace
from functools import partial

import sherpa_onnx

from support.graphs import matrix, normal
from support.sherpa_families.parts import Family, Part, kernel, model, token_lines

TEXT = "hello world"
# The last five are what espeak-ng adds to the letters for TEXT.
SYMBOLS = ["_", "^", "$", " ", *"!,.?;:", *string.ascii_lowercase, *"\u0259\u02c8\u028a\u025c\u02d0"]
# Newer Piper voices list symbols of two code points, which sherpa-onnx refuses.
DIPHTHONG = "a\u026a"
VITS = {
    "model_type": "vits",
    "comment": "ljspeech",
    "language": "English",
    "add_blank": 1,
    "n_speakers": 0,
    "sample_rate": 22050,
    "punctuation": "; : , . ! ?",
}
PIPER = {
    "model_type": "vits",
    "comment": "piper",
    "language": "English",
    "voice": "en-us",
    "version": 1,
    "has_espeak": 1,
    "has_g2pw": 0,
    "n_speakers": 1,
    "sample_rate": 22050,
}
KOKORO = {
    "model_type": "kokoro",
    "language": "English",
    "voice": "en-us",
    "version": 2,
    "has_espeak": 1,
    "sample_rate": 24000,
    "style_dim": "510,1,64",
    "n_speakers": 2,
    "speaker_names": "af,am",
}
MATCHA = {
    "model_type": "matcha-tts",
    "language": "English",
    "voice": "en-us",
    "version": 1,
    "has_espeak": 1,
    "jieba": 0,
    "n_speakers": 1,
    "sample_rate": 22050,
    "use_eos_bos": 1,
    "pad_id": 0,
}
VOCOS = {
    "model_type": "vocos",
    "n_fft": 1024,
    "hop_length": 256,
    "win_length": 1024,
    "center": 1,
    "window_type": "hann",
    "pad_mode": "reflect",
    "normalized": 0,
}
# From `mel` to `wave`, 64 samples a frame.
VOCODE = """
    frames = Conv<pads=[1,1]>(mel, smooth)
    rows = Transpose<perm=[0,2,1]>(frames)
    blocks = MatMul(rows, w2)
    bounded = Tanh(blocks)
    wave = Reshape(bounded, shape)
"""


def acoustic(inputs, outputs, before, after, **arrays):
    """`before` defines `embedded` from `table`, and `after` goes on from `mel`."""
    spectrum = """
        mixed = MatMul(embedded, w)
        channels = Transpose<perm=[0,2,1]>(mixed)
        mel = Conv<pads=[1,1]>(channels, widen)
    """
    weights = {"table": normal(64, 64), "widen": kernel(80, 64, 3), "smooth": kernel(64, 80, 3)}
    return model(inputs, outputs, f"{before} {spectrum} {after}", **weights, **arrays)


def vits():
    return acoustic(
        "int64[N,L] x, int64[N] x_length, float[1] noise_scale, float[1] length_scale, float[1] noise_scale_w",
        "float[N,1,T] y",
        "embedded = Gather(table, x)",
        f"{VOCODE} y = Identity(wave)",
        shape=[0, 1, -1],
    )


def piper():
    return acoustic(
        "int64[N,L] input, int64[N] input_lengths, float[3] scales",
        "float[N,1,1,T] output",
        "embedded = Gather(table, input)",
        f"{VOCODE} output = Identity(wave)",
        shape=[0, 1, 1, -1],
    )


def piper_config():
    return {
        "dataset": "tiny",
        "audio": {"sample_rate": 22050, "quality": "medium"},
        "espeak": {"voice": "en-us"},
        "language": {"code": "en_US", "family": "en", "region": "US", "name_english": "English"},
        "inference": {"noise_scale": 0.667, "length_scale": 1, "noise_w": 0.8},
        "phoneme_type": "espeak",
        "phoneme_map": {},
        "phoneme_id_map": {symbol: [index] for index, symbol in enumerate([*SYMBOLS, DIPHTHONG])},
        "num_symbols": 64,
        "num_speakers": 1,
        "speaker_id_map": {},
        "piper_version": "1.0.0",
    }


def kokoro():
    return acoustic(
        "int64[1,L] tokens, float[1,64] style, float[1] speed",
        "float[T] audio",
        "plain = Gather(table, tokens) embedded = Add(plain, style)",
        f"{VOCODE} audio = Identity(wave)",
        shape=[-1],
    )


def matcha():
    inputs = "int64[N,L] x, int64[N] x_length, float[1] noise_scale, float[1] length_scale"
    return acoustic(inputs, "float[N,80,L] mel", "embedded = Gather(table, x)", "")


def hifigan():
    body = f"{VOCODE} audio = Identity(wave)"
    return model("float[N,80,L] mel", "float[N,T] audio", body, smooth=kernel(64, 80, 3), shape=[0, -1])


def vocos():
    return model(
        "float[N,80,L] mels",
        "float[N,513,L] mag, float[N,513,L] x, float[N,513,L] y",
        """
        frames = Conv<pads=[1,1]>(mels, smooth)
        rows = Transpose<perm=[0,2,1]>(frames)
        bins = MatMul(rows, w)
        phase = Transpose<perm=[0,2,1]>(bins)
        mag = Abs(phase)
        x = Cos(phase)
        y = Sin(phase)
        """,
        smooth=kernel(64, 80, 3),
        w=matrix(64, 513),
    )


def lexicon():
    return "".join(f"{word} {' '.join(word)}\n" for word in TEXT.split())


def speak(*, as_phonemes, **models):
    config = sherpa_onnx.OfflineTtsConfig(model=sherpa_onnx.OfflineTtsModelConfig(**models))
    generation = sherpa_onnx.GenerationConfig()
    # Any other scale shortens the quiet stretches, so that two variants may differ in length.
    generation.silence_scale = 1
    if as_phonemes:
        generation.phoneme_codepoints = [[ord(letter) for letter in TEXT]]
    spoken = sherpa_onnx.OfflineTts(config).generate(TEXT, generation)
    return [float(sample) for sample in spoken.samples]


def run_vits(**paths):
    return speak(vits=sherpa_onnx.OfflineTtsVitsModelConfig(**paths), as_phonemes="lexicon" not in paths)


def run_kokoro(**paths):
    return speak(kokoro=sherpa_onnx.OfflineTtsKokoroModelConfig(**paths), as_phonemes=True)


def run_matcha(model, **paths):
    return speak(matcha=sherpa_onnx.OfflineTtsMatchaModelConfig(acoustic_model=model, **paths), as_phonemes=True)


TOKENS = Part("tokens.txt", partial(token_lines, SYMBOLS))
ACOUSTIC = Part("model-steps-3.onnx", matcha, MATCHA)
# A voice as Piper publishes it: no metadata and no tokens.
PIPER_PARTS = {
    "model": Part("en_US-tiny-medium.onnx", piper),
    "config": Part("en_US-tiny-medium.onnx.json", piper_config),
}
FAMILIES = {
    "vits": Family(
        {"model": Part("vits-ljs.onnx", vits, VITS), "tokens": TOKENS, "lexicon": Part("lexicon.txt", lexicon)},
        run_vits,
    ),
    "vits-piper": Family({"model": replace(PIPER_PARTS["model"], metadata=PIPER), "tokens": TOKENS}, run_vits),
    "kokoro": Family(
        {
            "model": Part("model.onnx", kokoro, KOKORO),
            "voices": Part("voices.bin", lambda: normal(2, 510, 1, 64).tobytes()),
            "tokens": TOKENS,
        },
        run_kokoro,
    ),
    "matcha": Family(
        {"model": ACOUSTIC, "vocoder": Part("hifigan_v2.onnx", hifigan, {"model_type": "hifigan"}), "tokens": TOKENS},
        run_matcha,
    ),
    "matcha-vocos": Family(
        {"model": ACOUSTIC, "vocoder": Part("vocos-22khz-univ.onnx", vocos, VOCOS), "tokens": TOKENS},
        run_matcha,
    ),
}
