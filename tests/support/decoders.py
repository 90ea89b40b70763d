"""Tiny made-up language models, in the forms that exporters write, and a tokenizer for them."""

import json

import numpy as np

from support.graphs import case, matrix, normal

START, END, USER, ANSWER = range(4)
SPECIAL = ["<s>", "</s>", "<user>", "<answer>"]
WORDS = [*SPECIAL, *(f"w{i}" for i in range(len(SPECIAL), 64))]
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<user>{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<answer>{% endif %}"
)
TOKEN_NAMES = {"bos_token": "<s>", "eos_token": {"content": "</s>"}}


def tokenizer(opens=False, words=WORDS):
    """With `opens`, it puts START before any text."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    text = [{"Sequence": {"id": "A", "type_id": 0}}]
    opener = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, *text],
        "pair": text,
        "special_tokens": {"<s>": {"id": "<s>", "ids": [START], "tokens": ["<s>"]}},
    }
    parts = {
        "version": "1.0",
        "added_tokens": [{"id": i, "content": word, "special": True} | flags for i, word in enumerate(SPECIAL)],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": {word: i for i, word in enumerate(words)}, "unk_token": "</s>"},
        "post_processor": opener if opens else None,
    }
    return json.dumps(parts)


def with_dotted_names(model):
    """ONNX's text syntax has no dots in names."""
    names = {f"past_{kind}": f"past_key_values.0.{kind}" for kind in ("key", "value")}
    names |= {f"present_{kind}": f"present.0.{kind}" for kind in ("key", "value")}
    for value in [*model.graph.input, *model.graph.output]:
        value.name = names.get(value.name, value.name)
    for node in model.graph.node:
        for side in (node.input, node.output):
            side[:] = [names.get(name, name) for name in side]
    return model


def successor(row):
    """The word that `counter` is sure of. It depends on every token, and on their number."""
    return len(SPECIAL) + (sum(row) + len(row) - 1) % (len(WORDS) - len(SPECIAL))


def counter(past=None, shape="b,n", element="int64", scores=None, head="logits = Identity(all)", logits=None):
    """Says the `successor` of what it has read. `past` is None, "plain", "merged" or "unreturned".

    `scores` replaces the logits, and has a row for each successor.
    """
    batch = shape.split(",")[0]
    inputs = [f"{element}[{shape}] {name}" for name in ("input_ids", "attention_mask", "position_ids")]
    outputs = [logits or f"float[{shape},64] logits"]
    body = "ids = Cast<to = 7>(input_ids) mask = Cast<to = 7>(attention_mask) places = Cast<to = 7>(position_ids) "
    if past is None:
        body += "seen = Mul(ids, mask) sums = CumSum(seen, last) "
    else:
        inputs.append(f"float[{batch},1,before,1] past_key")
        # The logits are not the first output.
        outputs[:0] = [] if past == "unreturned" else [f"float[{batch},1,total,1] present_key"]
        body += "real = Cast<to = 1>(ids) key = Unsqueeze(real, heads) "
        if past == "merged":
            inputs.append("bool[1] use_cache_branch")
            body += """earlier = Identity(past_key) present_key = If(use_cache_branch) <
                then_branch = t () => (float[b,1,total,1] joined) { joined = Concat<axis = 2>(earlier, key) },
                else_branch = e () => (float[b,1,total,1] alone) { alone = Identity(key) }> """
        else:
            body += "present_key = Concat<axis = 2>(past_key, key) "
        body += """flat = Squeeze(present_key, heads) whole = Cast<to = 7>(flat) seen = Mul(whole, mask)
            every = CumSum(seen, last) sums = GatherElements<axis = 1>(every, places) """
    body += f"""at = Add(sums, places) rest = Mod(at, count) next = Add(rest, first)
        e = Gather(table, next) all = MatMul(e, w) {head}"""
    arrays = {"last": -1, "heads": [1, 3], "count": len(WORDS) - len(SPECIAL), "first": len(SPECIAL), "minus": [-1]}
    arrays |= {"table": np.eye(64, dtype=np.float32), "w": 100 * np.eye(64) if scores is None else scores}
    arrays["w"] = arrays["w"].astype(np.float32)
    return with_dotted_names(case(body, f"({', '.join(inputs)}) => ({', '.join(outputs)})", **arrays).model)


def fused(packed=True, gain=1.0):
    """As onnxruntime-genai's builder writes it: fused norms and attention, a tied table, and a free head size."""
    projections = "q = MatMul(n, qkv)" if packed else "q = MatMul(n, w1) k = MatMul(n, wk) v = MatMul(n, wv)"
    keys_and_values = '"", ""' if packed else "k, v"
    body = f"""counts = ReduceSum<keepdims = 0>(attention_mask, second) less = Sub(counts, second)
        lengths = Cast<to = 6>(less) size = Shape(attention_mask) width = Gather(size, one) total = Cast<to = 6>(width)
        table = Transpose(head) e = Gather(table, input_ids) n = LayerNormalization(e, ones) {projections}
        a, present_key, present_value = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2,
            do_rotary = 1>(q, {keys_and_values}, past_key, past_value, lengths, total, cos, sin)
        o = MatMul(a, w2) m, "", "", h = com.microsoft.SkipSimplifiedLayerNormalization(e, o, ones)
        u = MatMul(m, w3) r = Relu(u) d = MatMul(r, w4)
        f = com.microsoft.SkipSimplifiedLayerNormalization(h, d, gain) logits = MatMul(f, head)"""
    io = """(int64[b,n] input_ids, int64[b,t] attention_mask, float[b,2,p,size] past_key, float[b,2,p,size] past_value)
        => (float[b,n,64] logits, float[b,2,t,size] present_key, float[b,2,t,size] present_value)"""
    angles = np.outer(np.arange(64), 0.3 ** np.arange(8)).astype(np.float32)
    arrays = {"second": [1], "one": 1, "cos": np.cos(angles), "sin": np.sin(angles)}
    arrays |= {"ones": np.ones(64, np.float32), "gain": normal(64, scale=gain), "head": matrix(64, 64)}
    arrays |= {"qkv": matrix(64, 128), "wk": matrix(64, 32), "wv": matrix(64, 32, seed=1)}
    return with_dotted_names(case(body, io, **arrays).model)


def save_decoder(project, model, folder="."):
    project.save(model, f"{folder}/model.onnx")
    project.write(f"{folder}/tokenizer.json", tokenizer())
