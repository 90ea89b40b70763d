"""An encoder and a decoder that repeat a sentence, with the inputs and outputs of Optimum's exports."""

import json

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from support.graphs import case, normal

START, END = 0, 1
WORDS = ["<pad>", "</s>", *(f"w{index}" for index in range(2, 64))]
SENTENCES = ["w5 w9 w33", "w2 w2 w60 w7 w41", "w17", "w8 w63 w21 w30"]
LINES = {"lines": "sentences.txt", "encoder": "encoder"}
TABLE, ROTATION = (np.linalg.qr(normal(64, 64, seed=seed))[0] for seed in (1, 2))
# It undoes the other two, so each position scores its own token.
HEAD = (TABLE @ ROTATION).T.copy()

OWN_PAST, CROSS_PAST = '"past_key_values.0.decoder.key"', '"past_key_values.0.encoder.key"'
OWN_PRESENT, CROSS_PRESENT = '"present.0.decoder.key"', '"present.0.encoder.key"'
TOKENS = "int64[b,n] encoder_attention_mask, int64[b,t] input_ids"
STATES = "float[b,n,64] encoder_hidden_states"
PASTS = f"float[b,1,p,64] {OWN_PAST}, float[b,1,q,64] {CROSS_PAST}"


def first_step(logits, own, cross):
    return f"""{cross} = Unsqueeze(encoder_hidden_states, one) row1 = Gather<axis = 1>(encoder_hidden_states, zero)
        e1 = Gather(table, input_ids) {own} = Unsqueeze(e1, one) {logits} = MatMul(row1, first_head)"""


def later_step(logits, own):
    return f"""seen = Shape<start = 2, end = 3>({OWN_PAST}) all = Shape<start = 2, end = 3>({CROSS_PAST})
        at = Mod(seen, all) keys = Squeeze({CROSS_PAST}, one) row2 = Gather<axis = 1>(keys, at)
        e2 = Gather(table, input_ids) u = Unsqueeze(e2, one) {own} = Concat<axis = 2>({OWN_PAST}, u)
        {logits} = MatMul(row2, later_head)"""


def outputs(logits, *presents):
    return ", ".join([f"float[b,1,64] {logits}", *(f"float[?,1,?,64] {name}" for name in presents)])


def model(body, io, later_head=HEAD, rotation=ROTATION):
    arrays = {"table": TABLE, "rotation": rotation, "first_head": HEAD, "later_head": later_head}
    arrays |= {"zero": [0], "one": [1], "nothing": np.zeros((0, 1, 1, 64), np.float32)}
    return case(body, io, **arrays).model


def encoder(rotation=ROTATION):
    io = "(int64[b,n] input_ids, int64[b,n] attention_mask) => (float[b,n,64] last_hidden_state)"
    return model("e = Gather(table, input_ids) last_hidden_state = MatMul(e, rotation)", io, rotation=rotation)


def merged_decoder(later_head=HEAD):
    """As in Optimum's, the cached branch returns a stand-in for the encoder's keys."""
    body = f"""logits, {OWN_PRESENT}, {CROSS_PRESENT} = If(use_cache_branch) <
        then_branch = later () => ({outputs("l2", "o2", "c2")}) {{ {later_step("l2", "o2")} c2 = Identity(nothing) }},
        else_branch = first () => ({outputs("l1", "o1", "c1")}) {{ {first_step("l1", "o1", "c1")} }}>"""
    inputs = f"{TOKENS}, {STATES}, {PASTS}, bool[1] use_cache_branch"
    return model(body, f"({inputs}) => ({outputs('logits', OWN_PRESENT, CROSS_PRESENT)})", later_head)


def first_decoder():
    names = "logits", OWN_PRESENT, CROSS_PRESENT
    return model(first_step(*names), f"({TOKENS}, {STATES}) => ({outputs(*names)})")


def cached_decoder(later_head=HEAD):
    return model(
        later_step("logits", OWN_PRESENT), f"({TOKENS}, {PASTS}) => ({outputs('logits', OWN_PRESENT)})", later_head
    )


def save_export(project):
    project.save(encoder(), "export/encoder.onnx")
    project.save(merged_decoder(), "export/decoder.onnx")
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", END)])
    tokenizer.save(str(project.folder / "export/tokenizer.json"))
    config = {"decoder_start_token_id": START, "eos_token_id": END, "max_length": 12}
    project.write("export/generation_config.json", json.dumps(config))
    project.write("sentences.txt", "\n".join(SENTENCES))
