"""NeMo's CTC models and its streaming transducer. The offline transducer is in `support.transducer`."""

from functools import partial

from sherpa_onnx import OfflineRecognizer, OnlineRecognizer

from support import transducer
from support.graphs import normal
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

# NeMo does not count the blank.
CTC = {
    "model_type": "EncDecCTCModelBPE",
    "vocab_size": VOCABULARY - 1,
    "subsampling_factor": 8,
    "normalize_type": "per_feature",
}
STREAMING = CTC | {
    "model_type": "EncDecHybridRNNTCTCBPEModel",
    "normalize_type": "",
    "window_size": 25,
    "chunk_shift": 16,
    "cache_last_channel_dim1": 2,
    "cache_last_channel_dim2": 10,
    "cache_last_channel_dim3": 64,
    "cache_last_time_dim1": 2,
    "cache_last_time_dim2": 64,
    "cache_last_time_dim3": 8,
}
PREDICTOR = {"pred_rnn_layers": 1, "pred_hidden": 64}
CACHES = {
    "cache_last_channel": "float[N,2,10,64]",
    "cache_last_time": "float[N,2,64,8]",
    "cache_last_channel_len": "int64[N]",
}
SIGNAL = "float[N,80,T] audio_signal, int64[N] length"
LOGPROBS = f"float[N,frames,{VOCABULARY}] logprobs"
# The padding rounds the number of frames up, as the runtimes expect.
ENCODE = """
    mean = ReduceMean<axes=[1]>(audio_signal)
    centred = Sub(audio_signal, mean)
    frames = Conv<strides=[8], pads=[0,7]>(centred, subsample)
    rows = Transpose<perm=[0,2,1]>(frames)
    mixed = MatMul(rows, w)
"""


def ctc():
    return model(SIGNAL, LOGPROBS, f"{ENCODE} logprobs = LogSoftmax(mixed)", subsample=kernel(64, 80, 8))


def streaming_encoder(output, head):
    caches = states(CACHES, lambda name: name.removesuffix("_len") + ("_next_len" if "_len" in name else "_next"))
    return model(
        f"{SIGNAL}, {caches.inputs}",
        f"{output}, int64[N] encoded_lengths, {caches.outputs}",
        f"{ENCODE} {head} encoded_lengths = Div(length, eight) {caches.body}",
        subsample=kernel(64, 80, 8),
        eight=8,
    )


def streaming_ctc():
    return streaming_encoder(LOGPROBS, "logprobs = LogSoftmax(mixed)")


def streaming_transducer_encoder():
    return streaming_encoder("float[N,64,frames] outputs", "outputs = Transpose<perm=[0,2,1]>(mixed)")


def predictor():
    state = "float[1,N,64]"
    return model(
        f"int32[N,U] targets, int32[N] target_length, {state} h, {state} c",
        f"float[N,64,U] outputs, int32[N] prednet_lengths, {state} next_h, {state} next_c",
        """
        embedded = Gather(table, targets)
        steps = Transpose<perm=[1,0,2]>(embedded)
        all, next_h, next_c = LSTM<hidden_size=64>(steps, gates, recurrent, "", "", h, c)
        hidden = Squeeze(all, axis1)
        projected = MatMul(hidden, w1)
        outputs = Transpose<perm=[1,2,0]>(projected)
        prednet_lengths = Identity(target_length)
        """,
        **predictor_weights(),
    )


def predictor_weights():
    return {
        "table": normal(VOCABULARY, 64),
        "gates": normal(1, 256, 64, scale=0.125),
        "recurrent": normal(1, 256, 64, scale=0.125, seed=1),
    }


TOKENS = Part("tokens.txt", partial(word_pieces, first=["<unk>"], last=["<blk>"]))
FAMILIES = {
    "nemo-ctc": Family(
        {"model": Part("model.onnx", ctc, CTC), "tokens": TOKENS},
        lambda **paths: hear(OfflineRecognizer.from_nemo_ctc(**paths)),
    ),
    "nemo-ctc-streaming": Family(
        {"model": Part("model.onnx", streaming_ctc, STREAMING), "tokens": TOKENS},
        lambda **paths: hear_streaming(OnlineRecognizer.from_nemo_ctc(**paths)),
    ),
    "nemo-transducer-streaming": Family(
        {
            "encoder": Part("encoder.onnx", streaming_transducer_encoder, STREAMING | PREDICTOR),
            "decoder": Part("decoder.onnx", predictor),
            "joiner": Part("joiner.onnx", partial(transducer.joiner, VOCABULARY)),
            "tokens": TOKENS,
        },
        lambda **paths: hear_streaming(OnlineRecognizer.from_transducer(**paths)),
    ),
}
