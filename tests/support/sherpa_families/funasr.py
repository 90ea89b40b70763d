"""Paraformer and SenseVoice, which both take seven stacked frames of 80 features."""

from functools import partial

import numpy as np
from sherpa_onnx import OfflineRecognizer, OnlineRecognizer

from support.graphs import matrix, normal
from support.sherpa_families.parts import VOCABULARY, Family, Part, hear, hear_streaming, model, states, word_pieces

WIDTH = 7 * 80
FRONT_END = {
    "vocab_size": VOCABULARY,
    "lfr_window_size": 7,
    "lfr_window_shift": 6,
    "neg_mean": ",".join(["-17.5"] * WIDTH),
    "inv_stddev": ",".join(["0.25"] * WIDTH),
}
STREAMING = {"encoder_output_size": 64, "decoder_num_blocks": 2, "decoder_kernel_size": 11}
PROMPTS = {
    "normalize_samples": 0,
    "lang_auto": 0,
    "lang_zh": 3,
    "lang_en": 4,
    "lang_yue": 7,
    "lang_ja": 11,
    "lang_ko": 12,
    "lang_nospeech": 13,
    "with_itn": 14,
    "without_itn": 15,
}


def paraformer():
    # Decoding stops at `</s>`, so it must not win.
    bias = np.zeros(VOCABULARY, np.float32)
    bias[2] = -20
    return model(
        f"float[N,T,{WIDTH}] speech, int32[N] speech_lengths",
        f"float[N,T,{VOCABULARY}] logits, int32[N] token_num",
        "scores = MatMul(speech, w) logits = Add(scores, b) token_num = Identity(speech_lengths)",
        w=matrix(WIDTH, VOCABULARY),
        b=bias,
    )


def streaming_encoder():
    return model(
        f"float[N,T,{WIDTH}] speech, int32[N] speech_lengths",
        "float[N,T,64] enc, int32[N] enc_len, float[N,T] alphas",
        """
        enc = MatMul(speech, w)
        enc_len = Identity(speech_lengths)
        mean = ReduceMean<axes=[2], keepdims=0>(enc)
        alphas = Sigmoid(mean)
        """,
        w=matrix(WIDTH, 64),
    )


def streaming_decoder():
    types = {f"in_cache_{block}": "float[N,64,10]" for block in range(2)}
    caches = states(types, lambda name: name.replace("in_", "out_"))
    return model(
        "float[N,T,64] enc, int32[N] enc_len, float[N,U,64] acoustic_embeds, int32[N] acoustic_embeds_len, "
        + caches.inputs,
        f"float[N,U,{VOCABULARY}] logits, int64[N,U] sample_ids, {caches.outputs}",
        f"logits = MatMul(acoustic_embeds, w) sample_ids = ArgMax<axis=2, keepdims=0>(logits) {caches.body}",
    )


def sense_voice():
    # The runtime takes the first four frames to be language, emotion, event and text style.
    return model(
        f"float[N,T,{WIDTH}] x, int32[N] x_length, int32[N] language, int32[N] text_norm",
        f"float[N,frames,{VOCABULARY}] logits",
        """
        spoken = Unsqueeze(language, axis1)
        style = Unsqueeze(text_norm, axis1)
        prompt = Concat<axis=1>(spoken, style, spoken, style)
        embedded = Gather(table, prompt)
        rows = Concat<axis=1>(embedded, x)
        logits = MatMul(rows, w)
        """,
        table=normal(16, WIDTH),
        w=matrix(WIDTH, VOCABULARY),
    )


TOKENS = Part("tokens.txt", partial(word_pieces, first=["<blank>", "<s>", "</s>"], last=["<unk>"]))
FAMILIES = {
    "paraformer": Family(
        {"model": Part("model.onnx", paraformer, {"model_type": "paraformer"} | FRONT_END), "tokens": TOKENS},
        lambda model, tokens: hear(OfflineRecognizer.from_paraformer(model, tokens)),
    ),
    "paraformer-streaming": Family(
        {
            "encoder": Part("encoder.onnx", streaming_encoder, {"model_type": "paraformer"} | FRONT_END | STREAMING),
            "decoder": Part("decoder.onnx", streaming_decoder),
            "tokens": TOKENS,
        },
        lambda **paths: hear_streaming(OnlineRecognizer.from_paraformer(**paths)),
    ),
    "sense-voice": Family(
        {
            "model": Part("model.onnx", sense_voice, {"model_type": "sense_voice_ctc"} | FRONT_END | PROMPTS),
            "tokens": Part("tokens.txt", partial(word_pieces, first=["<unk>", "<s>", "</s>"])),
        },
        lambda **paths: hear(OfflineRecognizer.from_sense_voice(**paths)),
    ),
}
