"""Whisper, Moonshine and Canary: encoders with decoders that write one token at a time."""

import base64
from functools import partial

import numpy as np
from sherpa_onnx import OfflineRecognizer

from support.graphs import normal
from support.sherpa_families.parts import (
    VOCABULARY,
    Family,
    Part,
    hear,
    kernel,
    model,
    states,
    token_lines,
    word_pieces,
)

# Every family here keeps its special tokens below this id.
FIRST_WORD = 16
LOGITS = f"float[N,U,{VOCABULARY}] logits"
WHISPER = {
    "model_type": "whisper-tiny",
    "n_mels": 80,
    "n_audio_ctx": 1500,
    "n_audio_state": 64,
    "n_vocab": VOCABULARY,
    "n_text_ctx": 32,
    "n_text_state": 64,
    "n_text_layer": 1,
    "sot_sequence": "1,2,5",
    "all_language_tokens": "2,3",
    "all_language_codes": "en,de",
    "eot": 0,
    "sot": 1,
    "translate": 4,
    "transcribe": 5,
    "no_speech": 6,
    "no_timestamps": 7,
    "blank_id": 8,
    "is_multilingual": 1,
}
CANARY = {
    "model_type": "EncDecMultiTaskModel",
    "vocab_size": VOCABULARY,
    "normalize_type": "per_feature",
    "subsampling_factor": 8,
    "feat_dim": 128,
}
CANARY_PROMPTS = "startofcontext startoftranscript endoftext emo:undefined en es de fr pnc nopnc noitn notimestamp"


def decoder(inputs, outputs, body, *, tokens, encoded):
    """Predicts from the last token and the loudest frames. No special token wins, so the runtime's limit ends it."""
    bias = np.zeros(VOCABULARY, np.float32)
    bias[:FIRST_WORD] = -20
    predict = f"""
        embedded = Gather(table, {tokens})
        peak = ReduceMax<axes=[1]>({encoded})
        heard = Sin(peak)
        mixed = Add(embedded, heard)
        scores = MatMul(mixed, w1)
        logits = Add(scores, b)
    """
    return model(inputs, f"{LOGITS}, {outputs}", f"{body} {predict}", table=normal(VOCABULARY, 64), b=bias)


def whisper_encoder():
    return model(
        "float[N,80,T] mel",
        "float[1,N,frames,64] n_layer_cross_k, float[1,N,frames,64] n_layer_cross_v",
        """
        frames = Conv<strides=[2]>(mel, subsample)
        rows = Transpose<perm=[0,2,1]>(frames)
        keys = MatMul(rows, w)
        values = MatMul(rows, w2)
        n_layer_cross_k = Unsqueeze(keys, axis0)
        n_layer_cross_v = Unsqueeze(values, axis0)
        """,
        subsample=kernel(64, 80, 2),
    )


def whisper_decoder():
    types = {f"in_n_layer_self_{kind}_cache": "float[1,N,32,64]" for kind in "kv"}
    caches = states(types, lambda name: name.replace("in_", "out_"))
    return decoder(
        f"int64[N,U] tokens, {caches.inputs}, "
        "float[1,N,T,64] n_layer_cross_k, float[1,N,T,64] n_layer_cross_v, int64[1] offset",
        caches.outputs,
        f"cross = Add(n_layer_cross_k, n_layer_cross_v) encoded = Squeeze(cross, axis0) {caches.body}",
        tokens="tokens",
        encoded="encoded",
    )


def base64_tokens():
    return token_lines(base64.b64encode(f" t{index}".encode()).decode() for index in range(VOCABULARY))


def waveform_encoder(source, output):
    body = f"""
        channel = Unsqueeze({source}, axis1)
        frames = Conv<strides=[384]>(channel, subsample)
        rows = Transpose<perm=[0,2,1]>(frames)
        {output} = MatMul(rows, w)
    """
    # Samples are small beside the decoder's embeddings, which would drown them out.
    subsample = 10 * kernel(64, 1, 384)
    return model(f"float[N,samples] {source}", f"float[N,T,64] {output}", body, subsample=subsample)


def moonshine_encoder():
    return model("float[N,T,64] args_0, int32[1] args_1", "float[N,T,64] encoded", "encoded = MatMul(args_0, w2)")


def moonshine_decoder(*, cached):
    inputs = "int32[N,U] args_0, float[N,T,64] args_1, int32[1] args_2"
    if cached:
        inputs += ", float[N,T,64] args_3"
    body = f"cache = Identity({'args_3' if cached else 'args_1'})"
    return decoder(inputs, "float[N,T,64] cache", body, tokens="args_0", encoded="args_1")


def moonshine_merged_decoder():
    names = [f"past_key_values.0.{side}.{kind}" for side in ("decoder", "encoder") for kind in ("key", "value")]
    types = dict.fromkeys(names, "float[N,2,past,32]")
    caches = states(types, lambda name: name.replace("past_key_values", "present"))
    return decoder(
        f"int64[N,U] input_ids, float[N,T,64] encoder_hidden_states, {caches.inputs}, bool[1] use_cache_branch",
        caches.outputs,
        caches.body,
        tokens="input_ids",
        encoded="encoder_hidden_states",
    )


def canary_encoder():
    return model(
        "float[N,T,128] x, int64[N] x_len",
        "float[N,frames,64] enc_states, int64[N] enc_len, bool[N,frames] enc_mask",
        """
        channels = Transpose<perm=[0,2,1]>(x)
        frames = Conv<strides=[8]>(channels, subsample)
        rows = Transpose<perm=[0,2,1]>(frames)
        enc_states = MatMul(rows, w)
        enc_len = Div(x_len, eight)
        peak = ReduceMax<axes=[2], keepdims=0>(rows)
        enc_mask = Cast<to=9>(peak)
        """,
        subsample=kernel(64, 128, 8),
        eight=8,
    )


def canary_decoder():
    types = {f"decoder_mems_list_{layer}": "float[1,past,1024]" for layer in range(6)}
    caches = states(types, lambda name: name.replace("decoder_mems", "next_decoder_mem"))
    # The runtime passes a token and its position.
    return decoder(
        f"int32[1,2] decoder_input_ids, {caches.inputs}, float[1,T,64] enc_states, bool[1,T] enc_mask",
        caches.outputs,
        f"token = Slice(decoder_input_ids, axis0, axis1, axis1) {caches.body}",
        tokens="token",
        encoded="enc_states",
    )


def canary_tokens():
    return word_pieces(first=["<unk>", *(f"<|{name}|>" for name in CANARY_PROMPTS.split()), "<|nodiarize|>"])


FAMILIES = {
    "whisper": Family(
        {
            "encoder": Part("tiny-encoder.onnx", whisper_encoder, WHISPER),
            "decoder": Part("tiny-decoder.onnx", whisper_decoder),
            "tokens": Part("tiny-tokens.txt", base64_tokens),
        },
        lambda **paths: hear(OfflineRecognizer.from_whisper(**paths)),
    ),
    "moonshine-v1": Family(
        {
            "preprocessor": Part("preprocess.onnx", partial(waveform_encoder, "args_0", "sequential")),
            "encoder": Part("encode.onnx", moonshine_encoder),
            "uncached_decoder": Part("uncached_decode.onnx", partial(moonshine_decoder, cached=False)),
            "cached_decoder": Part("cached_decode.onnx", partial(moonshine_decoder, cached=True)),
            "tokens": Part("tokens.txt", partial(word_pieces, first=["<unk>", "<s>", "</s>"])),
        },
        lambda **paths: hear(OfflineRecognizer.from_moonshine(**paths)),
    ),
    "moonshine-v2": Family(
        {
            "encoder": Part("encoder_model.onnx", partial(waveform_encoder, "input_values", "last_hidden_state")),
            "decoder": Part("decoder_model_merged.onnx", moonshine_merged_decoder),
            "tokens": Part("tokens.txt", base64_tokens),
        },
        lambda **paths: hear(OfflineRecognizer.from_moonshine_v2(**paths)),
    ),
    "canary": Family(
        {
            "encoder": Part("encoder.onnx", canary_encoder, CANARY),
            "decoder": Part("decoder.onnx", canary_decoder),
            "tokens": Part("tokens.txt", canary_tokens),
        },
        lambda **paths: hear(OfflineRecognizer.from_nemo_canary(**paths)),
    ),
}
