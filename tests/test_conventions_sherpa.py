"""`std:sherpa`, on a tiny transducer with the inputs and outputs of NeMo's export."""

import json

import pytest

from support.media import save_clip, speech
from support.models import files
from support.project import ROOT
from support.transducer import (
    METADATA,
    VOCABULARY,
    decoder,
    encoder,
    heard_by_sherpa,
    joiner,
    run_sherpa,
    tokens,
)

VARIANTS = ["int8", "fp16", "q4", "q4f16"]


def write_recipe(project, **changes):
    lines = [f"{key} = {json.dumps(entry)}" for key, entry in (METADATA | changes).items() if entry is not None]
    project.recipe("\n".join(['include = ["std:sherpa"]', "[vars.metadata]", *lines]))


@pytest.fixture
def project(project):
    for make in (encoder, decoder, joiner):
        project.save(make(), f"{make.__name__}.onnx")
    project.write("tokens.txt", tokens(VOCABULARY))
    write_recipe(project)
    return project


def refusal(project):
    stderr = project.build("-k", status=1).stderr
    assert files(project.out) == {}
    return stderr


def test_sherpa_onnx_decodes_with_every_variant(project):
    assert "sherpa-onnx" not in project.build().stderr
    names = {f"{model}.{variant}.onnx" for model in ("encoder", "decoder", "joiner") for variant in VARIANTS}
    assert files(project.out).keys() == names | {"tokens.txt"}
    heard = heard_by_sherpa(project.out, VARIANTS)
    assert len(heard) == len(VARIANTS) and all(heard)


def test_parakeet_recipe_on_a_local_export(project):
    project.save(joiner(1030), "joiner.onnx")
    project.write("tokens.txt", tokens(1024))
    build = project.build("--set=source=.", recipe=ROOT / "recipes/parakeet.toml")
    assert len(build.report["outputs"]) == 13
    changed = project.build("--set=source=.", "--set=metadata.comment=x", recipe=ROOT / "recipes/parakeet.toml")
    assert changed.built == {f"encoder:{variant}" for variant in VARIANTS}


def test_parakeet_recipe_with_clips(project):
    for seed in range(4):
        save_clip(project, f"clips/{seed}.wav", speech(seed=seed))
    settings = ["--set=source=.", "--set=clips=clips", f"--set=metadata.vocab_size={VOCABULARY}", "--set=max_wer=9"]
    steps = project.build(*settings, recipe=ROOT / "recipes/parakeet.toml").report["steps"]
    gated = [step for step in steps if "verify" in step]
    assert len(gated) == 6 and all(step["verify"]["word_errors"]["samples"] == 2 for step in gated)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vocab_size": None, "pred_hidden": None}, "lacks `vocab_size`, `pred_hidden`"),
        ({"subsampling_factor": 8.0}, "`subsampling_factor` is `8.0`, not a positive whole number"),
        ({"model_type": "EncDecCTCModel"}, "`model_type` is `EncDecCTCModel`"),
        ({"vocab_size": VOCABULARY + 1}, "tokens.txt has 41 symbols"),
        ({"url": None}, "a TDT model needs `tdt` in the metadata `url`"),
    ],
)
def test_bad_metadata(project, changes, message):
    write_recipe(project, **changes)
    assert message in refusal(project)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<blk>", "blank", "the last line of tokens.txt must be `<blk> 40`"),
        ("t3 3", "t3 4", "each id from 0 to 40 once"),
        ("t3 3", "t3", "line 4 of tokens.txt"),
    ],
)
def test_bad_tokens(project, old, new, message):
    project.write("tokens.txt", tokens(VOCABULARY).replace(old, new))
    assert message in refusal(project)


def test_the_check_sees_what_a_command_made(project):
    # The command puts back the encoder as it was exported, without any metadata.
    with (project.folder / "recipe.toml").open("a") as recipe:
        recipe.write("""
            [steps.swapped]
            op = "command"
            models = ["encoder"]
            from = "q4"
            run = ["cp", "plain.onnx", "output.onnx"]
            inputs."plain.onnx" = "encoder.onnx"
            output = "swapped.onnx"
        """)
    assert "would not load encoder:swapped: the encoder's metadata lacks" in refusal(project)


def test_missing_tokens(project):
    (project.folder / "tokens.txt").unlink()
    assert "there is no tokens.txt" in refusal(project)


@pytest.mark.parametrize(("width", "message"), [(VOCABULARY, "too few"), (VOCABULARY + 1, "none for durations")])
def test_joiner_of_the_wrong_width(project, width, message):
    project.save(joiner(width), "joiner.onnx")
    assert message in refusal(project)


def test_joiner_of_no_fixed_width(project):
    model = joiner()
    model.graph.output[0].type.tensor_type.shape.dim[-1].dim_param = "width"
    project.save(model, "joiner.onnx")
    assert "must be a fixed number" in refusal(project)


def test_unstated_features_warn_on_every_run(project):
    write_recipe(project, feat_dim=None)
    for _ in range(2):
        assert project.build().stderr.count("warning: the encoder's metadata has no `feat_dim`") == 1


def append_to_recipe(project, text):
    with (project.folder / "recipe.toml").open("a") as recipe:
        recipe.write(f"\n{text}\n")


def test_the_check_sees_each_finished_joiner(project):
    project.save(joiner(VOCABULARY + 1), "narrow.onnx")
    step = 'op = "command", models = ["joiner"], run = ["cp", "a.onnx", "output.onnx"], inputs."a.onnx" = "narrow.onnx"'
    append_to_recipe(project, f'[steps]\nswapped = {{ {step}, output = "joiner.new.onnx" }}')
    assert "would not run joiner:swapped: the last dimension of its first output must stay 46" in refusal(project)


def test_half_inputs_are_refused(project):
    step = 'op = "fp16", models = ["decoder"], keep_io_types = false, output = "decoder.half.onnx"'
    append_to_recipe(project, f"[steps]\nhalf = {{ {step} }}")
    assert "would not run decoder:half: `h` is float16, and must stay float32" in refusal(project)


def test_sherpa_onnx_cannot_run_half_inputs(project):
    project.build()
    project.recipe("""
        [models]
        decoder = "decoder.onnx"
        [steps.half]
        op = "fp16"
        keep_io_types = false
        output = "decoder.half.onnx"
    """)
    built = files(project.out)
    project.build()
    for name in ("encoder.fp16.onnx", "joiner.fp16.onnx", "tokens.txt"):
        (project.out / name.replace("fp16", "half")).write_bytes(built[name])
    done = run_sherpa(project.out, ["half"])
    assert done.returncode != 0 and "expected: (tensor(float16))" in done.stderr
