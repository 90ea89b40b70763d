"""An export of onnxruntime-genai's builder is published so that onnxruntime-genai and transformers.js load it."""

import hashlib
import json

import numpy as np
import onnx
import onnxruntime
import pytest

from support.folders import listed_sums, manifest_sums
from support.graphs import case, normal, with_dotted_names
from support.models import files, layers
from support.web import BACKENDS
from test_transformers_js import CONFIG, TEMPLATE, TOKENIZER, WORDS

GENAI = "genai_config.json"
HEADS, KV_HEADS, HEAD_SIZE = 4, 2, 16
COMMUNITY = 'include = ["std:onnx-community"]\nmodels.model = "export/model.onnx"\n'
PLAIN = 'include = ["std:transformers-files"]\nmodels.model = "export/model.onnx"\n'

SEPARATE = "q = MatMul(e, wq) k = MatMul(e, wk) v = MatMul(e, wv)"
GROUPED = f"GroupQueryAttention<num_heads={HEADS}, kv_num_heads={KV_HEADS}>"
# The nodes before the attention, its call, and the number of heads in its past.
ATTENTIONS = {
    "packed": ("qkv = MatMul(e, wqkv)", f'{GROUPED}(qkv, "", "", PAST, last, total)', KV_HEADS),
    "biased": ("p = MatMul(e, wqkv) qkv = Add(p, bias)", f'{GROUPED}(qkv, "", "", PAST, last, total)', KV_HEADS),
    "separate": (SEPARATE, f"{GROUPED}(q, k, v, PAST, last, total)", KV_HEADS),
    "multi-head": (
        "q = MatMul(e, wq) k = MatMul(e, w1) v = MatMul(e, w2)",
        f'MultiHeadAttention<num_heads={HEADS}, unidirectional=1>(q, k, v, "", "", "", PAST)',
        HEADS,
    ),
}


def builder_decoder(attention="packed"):
    """As the builder's, its past has a name for its head size. It counts: each word predicts the next."""
    projections, call, heads = ATTENTIONS[attention]
    past, present = (f"float[batch_size,{heads},{length},kv_cache_dim]" for length in ("old", "all"))
    table = normal(64, 64)
    model = case(
        f"""e = Gather(table, input_ids)
        counts = ReduceSum<keepdims=0>(attention_mask, second) before = Sub(counts, one) last = Cast<to=6>(before)
        shape = Shape(attention_mask) length = Gather(shape, one) total = Cast<to=6>(length)
        {projections}
        a, present_0_key, present_0_value
            = com.microsoft.{call.replace("PAST", "past_key_values_0_key, past_key_values_0_value")}
        o = MatMul(a, wo) h = Add(e, o) logits = MatMul(h, head)""",
        f"""(int64[batch_size,new] input_ids, int64[batch_size,all] attention_mask, {past} past_key_values_0_key,
        {past} past_key_values_0_value)
        => (float[batch_size,new,64] logits, {present} present_0_key, {present} present_0_value)""",
        table=table,
        head=np.roll(table, 1, 0).T / 8,
        wqkv=normal(64, 128, scale=0.1),
        bias=normal(128, scale=0.1),
        wq=normal(64, 64, scale=0.1, seed=1),
        wk=normal(64, 32, scale=0.1, seed=2),
        wv=normal(64, 32, scale=0.1, seed=3),
        wo=normal(64, 64, scale=0.01, seed=4),
        second=[1],
        one=1,
    ).model
    return with_dotted_names(model)


def genai_config(**parts):
    parts = {part: {"filename": file, "head_size": HEAD_SIZE} for part, file in parts.items()}
    return json.dumps({"model": {"type": "llama", **parts}, "search": {"top_p": 0.9, "top_k": 50}}, indent=4)


def write_builder_export(project, folder):
    project.save(builder_decoder(), f"{folder}/model.onnx", save_as_external_data=True, location="model.onnx.data")
    project.write(f"{folder}/{GENAI}", genai_config(decoder="model.onnx"))
    tokenizer = TOKENIZER | {"model": TOKENIZER["model"] | {"max_input_chars_per_word": 100}}
    project.write(f"{folder}/tokenizer.json", json.dumps(tokenizer))
    project.write(f"{folder}/tokenizer_config.json", "{}")
    project.write(f"{folder}/chat_template.jinja", TEMPLATE)


def named_file(folder, part="decoder"):
    return json.loads((folder / GENAI).read_text())["model"][part]["filename"]


def head_sizes(path):
    pasts = onnx.load(path, load_external_data=False).graph.input[2:]
    axes = [past.type.tensor_type.shape.dim[3] for past in pasts]
    return {axis.dim_value or axis.dim_param for axis in axes}


def next_words(path, heads=KV_HEADS):
    past = np.zeros((1, heads, 0, HEAD_SIZE), np.float32)
    feeds = {"input_ids": np.array([[10, 20]]), "attention_mask": np.ones((1, 2), np.int64)}
    feeds |= {f"past_key_values.0.{kind}": past for kind in ("key", "value")}
    return onnxruntime.InferenceSession(path).run(["logits"], feeds)[0][0].argmax(-1).tolist()


def step(name, op, output):
    return f'steps.{name} = {{ op = "{op}", output = "{output}" }}\n'


@pytest.fixture
def project(project):
    write_builder_export(project, "export")
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
    project.write("export/config.json", json.dumps(CONFIG | heads))
    project.recipe(COMMUNITY)
    return project


def test_the_config_names_the_q4_and_keeps_all_else(project):
    project.build()
    published = (project.out / GENAI).read_text()
    assert json.dumps(json.loads(published), indent=4) == genai_config(decoder="onnx/model_q4.onnx")
    assert next_words(project.out / named_file(project.out)) == [11, 21]
    assert named_file(project.folder / "export") == "model.onnx"


@pytest.mark.parametrize("targets", [[], ["q4"], ["fp16"]])
def test_a_rerun_writes_nothing(project, targets):
    project.build()
    before = files(project.out)
    again = project.build(*targets)
    assert not any(output["written"] for output in again.report["outputs"]) and not again.report["stale"]
    assert files(project.out) == before


def test_the_sums_and_the_manifest_have_the_published_bytes(project):
    project.recipe(COMMUNITY + 'publish = { checksums = "SUMS", manifest = true }\n')
    project.build("q4")
    found = files(project.out)
    (manifest,) = [content for name, content in found.items() if "manifest" in name]
    for name in (GENAI, "onnx/model_q4.onnx"):
        digest = hashlib.sha256(found[name]).hexdigest()
        assert listed_sums(found["SUMS"])[name] == manifest_sums(manifest)[name] == digest


def test_the_config_follows_the_recipe(project):
    for steps, expected in [
        (step("a", "fp16", "half.onnx") + step("b", "nbits", "m.q4.onnx"), "m.q4.onnx"),
        (step("a", "fp16", "half.onnx") + step("b", "nbits", "cpu/m-int4.onnx"), "cpu/m-int4.onnx"),
        (step("a", "fp16", "half.onnx"), "half.onnx"),
    ]:
        project.recipe(PLAIN + steps)
        project.build()
        assert named_file(project.out) == expected


def test_after_a_build_of_one_target_the_config_names_a_file_that_is_there(project):
    project.build("int8")
    assert named_file(project.out) == "onnx/model_int8.onnx"
    project.build("q4")
    assert named_file(project.out) == "onnx/model_q4.onnx"


def test_the_config_does_not_name_a_file_that_failed(project):
    failing = 'steps.b = { op = "command", run = ["false"], output = "m.q4.onnx" }\n'
    project.recipe(PLAIN + step("a", "fp16", "half.onnx") + failing)
    project.build("-k", status=1)
    assert named_file(project.out) == "half.onnx"


def test_a_config_that_is_right_keeps_its_bytes(project):
    project.recipe(PLAIN + step("a", "nbits", "model.q4.onnx") + step("b", "int8-weights", "model.onnx"))
    project.build()
    assert (project.out / GENAI).read_text() == genai_config(decoder="model.onnx")


def test_each_part_gets_its_own_variant(project):
    project.save(layers(), "export/vision.onnx")
    project.write(f"export/{GENAI}", genai_config(decoder="model.onnx", vision="vision.onnx", speech="speech.onnx"))
    project.recipe(PLAIN + 'models.eye = "export/vision.onnx"\n' + step("q4", "nbits", "{model}.q4.onnx"))
    project.build()
    names = [named_file(project.out, part) for part in ("decoder", "vision", "speech")]
    assert names == ["model.q4.onnx", "eye.q4.onnx", "speech.onnx"]


def test_another_model_with_the_same_file_name_is_not_taken_for_the_decoder(project):
    project.save(layers(), "other/model.onnx")
    only_other = 'steps.b = { op = "nbits", models = ["other"], output = "other.q4.onnx" }\n'
    project.recipe(PLAIN + 'models.other = "other/model.onnx"\n' + step("a", "fp16", "{model}.fp16.onnx") + only_other)
    project.build()
    assert named_file(project.out) == "model.fp16.onnx"


@pytest.mark.parametrize("text", [genai_config(decoder="model.onnx"), "// Mine.\n{}"], ids=["JSON", "not JSON"])
def test_a_config_among_the_files_is_copied_as_it_is(project, text):
    project.write("mine.json", text)
    project.recipe(PLAIN + f'files."{GENAI}" = "mine.json"\n' + step("q4", "nbits", "model.q4.onnx"))
    project.build()
    assert (project.out / GENAI).read_text() == text


def test_a_damaged_config_does_not_stop_the_models(project):
    project.write(f"export/{GENAI}", "{")
    assert GENAI in project.build("q4").stderr
    assert next_words(project.out / "onnx/model_q4.onnx") == [11, 21]


def test_a_source_is_never_rewritten(project):
    project.recipe(PLAIN + step("q4", "nbits", "model.q4.onnx"))
    assert "build into another folder" in project.build("-o", "export").stderr
    assert named_file(project.folder / "export") == "model.onnx"


def test_a_lock_file_from_before_the_config_was_a_companion_still_holds(project, hub):
    hub.push({"model.onnx": layers().SerializeToString(), GENAI: genai_config(decoder="model.onnx").encode()})
    recipe = 'models.model = "hf://owner/repo/model.onnx"\n' + step("q4", "nbits", "model.q4.onnx")
    project.recipe(recipe)
    project.build()
    project.recipe('include = ["std:transformers-files"]\n' + recipe)
    project.build("--locked")
    assert (project.out / "model.q4.onnx").exists()


@pytest.mark.parametrize("attention", ATTENTIONS)
def test_each_variant_declares_its_head_size(project, attention):
    project.save(builder_decoder(attention), "export/model.onnx")
    assert "head size" not in project.build().stderr
    sizes = {path.name: head_sizes(path) for path in project.out.glob("onnx/*.onnx")}
    assert len(sizes) == 8 and sizes == {name: {HEAD_SIZE} for name in sizes}
    assert next_words(project.out / "onnx/model_q4.onnx", ATTENTIONS[attention][2]) == [11, 21]


def test_only_transformers_js_gets_the_head_size_and_the_result_is_shared(project):
    recipe = 'models.model = "export/model.onnx"\n' + step("q4", "nbits", "model.onnx")
    project.recipe(recipe)
    project.build()
    for setting, size in [('publish.consumer = "transformers.js"\n', HEAD_SIZE), ("", "kv_cache_dim")]:
        project.recipe(recipe + setting)
        assert project.build().built == set()
        assert head_sizes(project.out / "model.onnx") == {size}


def test_a_dry_run_writes_nothing(project):
    project.build("--dry-run")
    assert not project.out.exists()
    project.build()
    assert not any(output["written"] for output in project.build("--dry-run").report["outputs"])


@pytest.mark.integration
def test_it_chats_in_transformers_js(project):
    project.build("q4")
    (backend,) = [backend for backend in BACKENDS if (backend.version, backend.device) == (4, "cpu")]
    done = backend.node("chat.mjs", project.out, "q4", "w10 w20")
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == WORDS[21:29]


@pytest.mark.parametrize("attention", ["packed", "separate"])
def test_fp16_with_a_past_in_float32_goes_on_from_its_own_present(project, attention):
    project.save(builder_decoder(attention), "export/model.onnx")
    project.build("fp16")
    session = onnxruntime.InferenceSession(project.out / "onnx/model_fp16.onnx")
    key = value = np.zeros((1, KV_HEADS, 0, HEAD_SIZE), np.float32)
    for length, word in enumerate([10, 20, 30], start=1):
        feeds = {"input_ids": np.array([[word]]), "attention_mask": np.ones((1, length), np.int64)}
        logits, key, value = session.run(None, feeds | {"past_key_values.0.key": key, "past_key_values.0.value": value})
        assert logits.argmax() == word + 1 and key.shape[2] == length
