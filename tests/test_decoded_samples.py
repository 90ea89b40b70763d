"""A decoder's samples come from running its encoder. sherpa-onnx judges how transducers are decoded."""

import json

import numpy as np
import onnx
import pytest

from support import transducer
from support.feeds import read_feeds
from support.graphs import case, normal
from support.judge import recipe, run
from support.media import save_clip, speech
from support.models import assert_like_clean_build, blobs, files, weight
from support.seq2seq import (
    LINES,
    ROTATION,
    SENTENCES,
    START,
    WORDS,
    cached_decoder,
    encoder,
    first_decoder,
    save_export,
)

PARTS = {"encoder": "export/encoder.onnx", "decoder": "export/decoder.onnx"}
GPTQ = {"op": "nbits", "method": "gptq", "calibration": LINES}
STEP_TOKENS = [[START, *map(WORDS.index, sentence.split())] for sentence in SENTENCES]


@pytest.fixture
def project(project):
    save_export(project)
    project.recipe(recipe(PARTS, {"q4": GPTQ}))
    return project


def feeds_of(project, target):
    project.run("samples", "recipe.toml", target, "-o", "feeds")
    return read_feeds(project.folder / "feeds")


def fed_tokens(feeds):
    return [feed["input_ids"].item() for feed in feeds]


def test_a_merged_decoder_is_fed_step_by_step(project):
    feeds = feeds_of(project, "decoder:q4")
    assert fed_tokens(feeds) == [token for row in STEP_TOKENS for token in row]
    pasts = [feed["past_key_values.0.decoder.key"].shape[2] for feed in feeds]
    assert pasts == [position for row in STEP_TOKENS for position in range(len(row))]
    assert [feed["use_cache_branch"].item() for feed in feeds] == [length > 0 for length in pasts]

    first = feeds_of(project, "encoder:q4")[0]
    (states,) = run(encoder(), first)
    np.testing.assert_allclose(feeds[2]["encoder_hidden_states"], states, atol=1e-6)
    np.testing.assert_allclose(feeds[2]["past_key_values.0.encoder.key"][:, 0], states, atol=1e-6)
    np.testing.assert_array_equal(feeds[2]["encoder_attention_mask"], first["attention_mask"])


def test_both_branches_are_calibrated(project):
    assert "rounded to nearest" not in project.build().stderr
    project.recipe(recipe(PARTS, {"q4": GPTQ | {"calibration": LINES | {"max_tokens": 1}}}))
    assert "rounded to nearest" in project.build().stderr


def test_a_decoder_in_two_files(project):
    project.save(first_decoder(), "export/decoder.onnx")
    project.save(cached_decoder(), "export/with_past.onnx")
    project.recipe(recipe(PARTS | {"with_past": "export/with_past.onnx"}, {"q4": GPTQ}))
    assert fed_tokens(feeds_of(project, "with_past:q4")) == [token for row in STEP_TOKENS for token in row[1:]]


def test_the_result_follows_the_encoder_and_not_the_threads(project):
    project.build()
    assert_like_clean_build(project, "-j1")
    assert project.build().built == set()
    assert project.build("--dry-run").steps("cached") == {"encoder:q4", "decoder:q4"}
    project.save(encoder(2 * ROTATION), "export/encoder.onnx")
    build = project.build("encoder:q4")
    assert build.built == {"encoder:q4"} and "decoder.q4.onnx" in build.stderr
    assert project.build().built == {"decoder:q4"}


def test_a_damaged_cache_is_repaired(project):
    project.build()
    expected = files(project.out)
    for blob in blobs(project):
        blob.chmod(0o644)
        blob.write_bytes(b"\0" * blob.stat().st_size)
    project.recipe(recipe(PARTS, {"q4": GPTQ | {"method": "imatrix"}}))
    project.build()
    project.recipe(recipe(PARTS, {"q4": GPTQ}))
    project.build()
    assert files(project.out) == expected


def test_a_dry_run_and_a_graph_on_an_empty_cache(project):
    assert project.build("--dry-run").steps("skipped") == {"encoder:q4", "decoder:q4"}
    assert "sentences.txt" in project.run("graph", "recipe.toml").stdout


def test_the_manifest_names_the_decoding_models(project):
    project.recipe("publish.manifest = true\n" + recipe(PARTS, {"q4": GPTQ}))
    project.build()
    (manifest,) = project.out.glob("*.json")
    assert '"decoding"' in manifest.read_text() and str(project.folder) not in manifest.read_text()


def test_the_files_beside_a_model_on_the_hub_are_pinned(project, hub):
    hub.push({path.name: path.read_bytes() for path in (project.folder / "export").iterdir()})
    project.recipe(recipe({name: f"hf://owner/repo/{name}.onnx" for name in PARTS}, {"q4": GPTQ}))
    project.run("lock", "recipe.toml")
    assert "generation_config.json" in (project.folder / "recipe.lock").read_text()
    assert project.build("--locked", "--offline").built == {"encoder:q4", "decoder:q4"}


def test_what_decoding_lacks_is_said(project):
    (project.folder / "export/generation_config.json").unlink()
    assert "`start_tokens`" in project.build(status=1).stderr
    project.recipe(recipe(PARTS, {"q4": GPTQ | {"calibration": LINES | {"start_tokens": [0], "end_token": 1}}}))
    assert len(feeds_of(project, "decoder:q4")) == sum(map(len, STEP_TOKENS))

    project.recipe(recipe(PARTS, {"q4": GPTQ | {"calibration": LINES | {"encoder": "encodr"}}}))
    assert "`encoder`?" in project.build(status=2).stderr
    project.recipe(recipe(PARTS, {"q4": GPTQ | {"calibration": {"lines": "sentences.txt"}}}))
    assert 'encoder = "MODEL"' in project.build("decoder:q4", status=1).stderr
    project.recipe(recipe(PARTS | {"other": "export/encoder.onnx"}, {"q4": GPTQ}))
    assert "`other` is no decoder" in project.build(status=2).stderr


def deaf_encoder(io, frames):
    """Its output is fixed, so that the test does not depend on anyone's features."""
    return case("outputs = Identity(frames) lengths = Identity(count)", io, frames=frames, count=[24]).model


def nemo_parts(is_tdt):
    io = "(float[b,128,t] audio_signal, int64[b] length) => (float[1,64,24] outputs, int64[1] lengths)"
    models = [deaf_encoder(io, normal(1, 64, 24, scale=0.3)), transducer.decoder()]
    models.append(transducer.joiner(transducer.VOCABULARY + 1 + is_tdt * transducer.DURATIONS))
    # Louder tokens, so that the decoder has a say.
    models[1].graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(normal(41, 64), "table"))
    metadata = transducer.METADATA | {"url": "tdt" if is_tdt else "rnnt"}
    onnx.helper.set_model_props(models[0], {key: str(entry) for key, entry in metadata.items()})
    return models


def icefall_parts():
    io = "(float[n,t,80] x, int64[n] x_lens) => (float[1,24,64] outputs, int64[1] lengths)"
    body = "e = Gather(table, y) decoder_out = ReduceSum<keepdims = 0>(e, one)"
    decoder = case(body, "(int64[n,2] y) => (float[n,64] decoder_out)", table=normal(41, 64, seed=1), one=[1]).model
    onnx.helper.set_model_props(decoder, {"context_size": "2", "vocab_size": "41"})
    joint = "(float[n,64] encoder_out, float[n,64] decoder_out) => (float[n,41] logit)"
    head = onnx.numpy_helper.to_array(weight("w", 64, 41))
    joiner = case("s = Add(encoder_out, decoder_out) logit = MatMul(s, w)", joint, w=head).model
    return [deaf_encoder(io, normal(1, 24, 64)), decoder, joiner]


@pytest.mark.parametrize("kind", ["tdt", "rnnt", "icefall"])
def test_a_transducer_is_decoded_as_sherpa_onnx_does(project, kind):
    is_nemo = kind != "icefall"
    names = ["encoder", "decoder", "joiner"]
    for name, model in zip(names, nemo_parts(kind == "tdt") if is_nemo else icefall_parts(), strict=True):
        project.save(model, f"{name}.fp32.onnx")
    blank_first = "<blk> 0\n" + "".join(f"t{index} {index}\n" for index in range(1, 41))
    project.write("tokens.txt", transducer.tokens(40) if is_nemo else blank_first)
    (heard,) = transducer.heard_by_sherpa(project.folder, ["fp32"], "nemo_transducer" if is_nemo else "transducer")
    expected = [int(token[1:]) for token in heard]
    assert len(set(expected)) > 3

    save_clip(project, "clips/a.wav", speech(1))
    data = {"audio": "clips", "features": "nemo" if is_nemo else "kaldi", "encoder": "encoder"}
    project.recipe(recipe({name: f"{name}.fp32.onnx" for name in names}, {"q4": GPTQ | {"calibration": data}}))
    fed = [feed["targets" if is_nemo else "y"][0, -1] for feed in feeds_of(project, "decoder:q4")]
    # The decoder starts from the blank, and need not read the last token.
    assert fed[1:] in (expected, expected[:-1])
    written = json.loads(project.run("samples", "recipe.toml", "joiner:q4", "-o", "feeds", "--json").stdout)
    assert len(written["sets"][0]["samples"]) >= len(expected)
