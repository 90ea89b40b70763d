"""A published decoder chats in transformers.js. The model counts: each word predicts the next."""

import json

import numpy as np
import pytest

from support.graphs import case, normal, with_dotted_names
from support.web import BACKENDS

WORDS = [f"w{index}" for index in range(64)]
TEMPLATE = "{% for message in messages %}w1 {{ message['content'] }}{% endfor %}"
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "hidden_size": 64,
    "eos_token_id": 63,
    # As SmolLM2 has it, for files whose past is half.
    "transformers.js_config": {"kv_cache_dtype": {"q4f16": "float16", "fp16": "float16"}},
}
TOKENIZER = {
    "added_tokens": [],
    "normalizer": None,
    "pre_tokenizer": {"type": "WhitespaceSplit"},
    "post_processor": None,
    "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": False},
    "model": {
        "type": "WordPiece",
        "unk_token": "w0",
        "continuing_subword_prefix": "##",
        "vocab": {word: index for index, word in enumerate(WORDS)},
    },
}


def decoder(head_size=64):
    table, past = normal(64, 64), f"float[batch,1,old,{head_size}]"
    model = case(
        """e = Gather(table, input_ids) h = MatMul(e, w) k = Unsqueeze(h, second) logits = MatMul(e, head)
        present_0_key = Concat<axis=2>(past_key_values_0_key, k)
        present_0_value = Concat<axis=2>(past_key_values_0_value, k)""",
        f"""(int64[batch,new] input_ids, int64[batch,all] attention_mask, {past} past_key_values_0_key,
        {past} past_key_values_0_value)
        => (float[batch,new,64] logits, float[batch,1,all,64] present_0_key, float[batch,1,all,64] present_0_value)""",
        table=table,
        head=np.roll(table, 1, 0).T / 8,
        second=[1],
    ).model
    return with_dotted_names(model)


@pytest.fixture
def project(project):
    project.save(decoder(), "export/model.onnx")
    project.write("export/config.json", json.dumps(CONFIG))
    project.write("export/tokenizer.json", json.dumps(TOKENIZER))
    project.write("export/tokenizer_config.json", '{"model_max_length": 99}')
    project.write("export/chat_template.jinja", TEMPLATE)
    project.recipe('include = ["std:onnx-community"]\nmodels.model = "export/model.onnx"\n')
    return project


def published(project, name):
    return json.loads((project.out / name).read_text())


@pytest.mark.integration
@pytest.mark.parametrize("backend", BACKENDS, ids=lambda backend: backend.target)
def test_q4f16_chats(project, backend):
    assert "warning" not in project.build("q4f16").stderr
    done = backend.node("chat.mjs", project.out, "q4f16", "w10 w20")
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == WORDS[21:29]


def test_the_template_follows_its_file(project):
    project.build("q4")
    assert published(project, "tokenizer_config.json") == {"model_max_length": 99, "chat_template": TEMPLATE}
    assert not any(output["written"] for output in project.build("q4").report["outputs"])

    (project.folder / "export/chat_template.jinja").unlink()
    project.write("export/chat_template.json", '{"chat_template": "older"}')
    project.build("q4")
    assert published(project, "tokenizer_config.json")["chat_template"] == "older"

    (project.folder / "export/chat_template.json").unlink()
    project.build("q4")
    assert (project.out / "tokenizer_config.json").read_text() == '{"model_max_length": 99}'


def test_a_head_size_that_is_not_fixed_gets_a_warning(project):
    project.save(decoder("size"), "export/model.onnx")
    (warning,) = project.build("q4").report["steps"][0]["warnings"]
    assert "export the model with a fixed head size" in warning
