"""Zipformer transducers and CTC models, with the inputs and outputs of icefall's exports."""

from functools import partial

from sherpa_onnx import OfflineRecognizer, OnlineRecognizer

from support.graphs import matrix, normal
from support.sherpa_families.parts import (
    VOCABULARY,
    Family,
    Part,
    hear,
    hear_streaming,
    kernel,
    model,
    states,
    word_pieces,
)

STREAMING = {
    "decode_chunk_len": 32,
    "T": 45,
    "num_encoder_layers": "1,1",
    "encoder_dims": "64,64",
    "cnn_module_kernels": "7,7",
    "left_context_len": "8,8",
    "query_head_dims": "16,16",
    "value_head_dims": "12,12",
    "num_heads": "2,2",
}
# The runtime works these shapes out from the metadata above.
LAYER_CACHES = {
    "key": "float[8,N,32]",
    "nonlin_attn": "float[1,N,8,48]",
    "val1": "float[8,N,24]",
    "val2": "float[8,N,24]",
    "conv1": "float[N,64,3]",
    "conv2": "float[N,64,3]",
}
# Without its mean, a frame's best token depends on the pitch and not on the loudness.
ENCODE = """
    mean = ReduceMean<axes=[2]>(x)
    centred = Sub(x, mean)
    channels = Transpose<perm=[0,2,1]>(centred)
    frames = Conv<strides=[4]>(channels, subsample)
    rows = Transpose<perm=[0,2,1]>(frames)
"""
HEADS = {
    "encoder_out": "encoder_out = MatMul(rows, w)",
    "log_probs": "logits = MatMul(rows, w) log_probs = LogSoftmax(logits)",
}


def offline_encoder(output):
    return model(
        "float[N,T,80] x, int64[N] x_lens",
        f"float[N,frames,64] {output}, int64[N] {output}_lens",
        f"{ENCODE} {HEADS[output]} {output}_lens = Div(x_lens, four)",
        subsample=kernel(64, 80, 4),
        four=4,
    )


def streaming_encoder(output):
    types = {f"cached_{name}_{layer}": kind for layer in range(2) for name, kind in LAYER_CACHES.items()}
    types |= {"embed_states": "float[N,128,3,19]", "processed_lens": "int64[N]"}
    caches = states(types, lambda name: f"new_{name}")
    return model(
        f"float[N,45,80] x, {caches.inputs}",
        f"float[N,8,64] {output}, {caches.outputs}",
        f"{ENCODE} {HEADS[output]} {caches.body}",
        subsample=kernel(64, 80, 17),
    )


def decoder():
    # The first context is padded with -1, which Gather reads as the last row.
    return model(
        "int64[N,2] y",
        "float[N,64] decoder_out",
        "embedded = Gather(table, y) context = Flatten(embedded) decoder_out = MatMul(context, w)",
        table=normal(VOCABULARY, 64),
        w=matrix(128, 64),
    )


def joiner():
    return model(
        "float[N,64] encoder_out, float[N,64] decoder_out",
        f"float[N,{VOCABULARY}] logit",
        "sum = Add(encoder_out, decoder_out) active = Tanh(sum) logit = MatMul(active, w1)",
    )


def about(model_type, comment):
    return {"model_type": model_type, "version": 1, "model_author": "k2-fsa", "comment": comment}


def transducer(suffix, encoder, metadata):
    return {
        "encoder": Part(f"encoder-{suffix}.onnx", partial(encoder, "encoder_out"), metadata),
        "decoder": Part(f"decoder-{suffix}.onnx", decoder, {"context_size": 2, "vocab_size": VOCABULARY}),
        "joiner": Part(f"joiner-{suffix}.onnx", joiner, {"joiner_dim": 64}),
        "tokens": TOKENS,
    }


TOKENS = Part("tokens.txt", partial(word_pieces, first=["<blk>", "<sos/eos>", "<unk>"]))
FAMILIES = {
    "zipformer-transducer": Family(
        transducer("epoch-99-avg-1", offline_encoder, about("zipformer2", "non-streaming zipformer2")),
        lambda **paths: hear(OfflineRecognizer.from_transducer(**paths)),
    ),
    "zipformer-transducer-streaming": Family(
        transducer(
            "epoch-99-avg-1-chunk-16-left-128",
            streaming_encoder,
            about("zipformer2", "streaming zipformer2") | STREAMING,
        ),
        lambda **paths: hear_streaming(OnlineRecognizer.from_transducer(**paths)),
    ),
    "zipformer-ctc": Family(
        {
            "model": Part(
                "model.onnx",
                partial(offline_encoder, "log_probs"),
                about("zipformer2_ctc", "non-streaming zipformer2 CTC"),
            ),
            "tokens": TOKENS,
        },
        lambda **paths: hear(OfflineRecognizer.from_zipformer_ctc(**paths)),
    ),
    "zipformer-ctc-streaming": Family(
        {
            "model": Part(
                "ctc-epoch-30-avg-3-chunk-16-left-128.onnx",
                partial(streaming_encoder, "log_probs"),
                about("zipformer2", "streaming ctc zipformer2") | STREAMING,
            ),
            "tokens": TOKENS,
        },
        lambda **paths: hear_streaming(OnlineRecognizer.from_zipformer2_ctc(**paths)),
    ),
}
