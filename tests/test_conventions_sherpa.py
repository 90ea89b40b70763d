"""`std:sherpa`, on a tiny transducer with the inputs and outputs of NeMo's export."""

import json
import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from support.models import files, model_of, value, weight
from support.project import ROOT

FEATURES, HIDDEN, VOCABULARY, DURATIONS = 128, 64, 40, 5
VARIANTS = ["int8", "fp16", "q4", "q4f16"]
METADATA = {
    "vocab_size": VOCABULARY,
    "subsampling_factor": 8,
    "pred_rnn_layers": 1,
    "pred_hidden": HIDDEN,
    "model_type": "EncDecRNNTBPEModel",
    "url": "tiny-tdt",
    "feat_dim": FEATURES,
    "normalize_type": "per_feature",
}
# In a process of its own, because sherpa-onnx exits on a model that it dislikes.
DECODE = """
import json, sys
import numpy, sherpa_onnx
audio = numpy.random.default_rng(0).normal(0, 0.1, 16000).astype("float32")
for suffix in sys.argv[1:]:
    paths = [f"{name}.{suffix}.onnx" for name in ("encoder", "decoder", "joiner")]
    recognizer = sherpa_onnx.OfflineRecognizer.from_transducer(*paths, "tokens.txt", model_type="nemo_transducer")
    stream = recognizer.create_stream()
    stream.accept_waveform(16000, audio)
    recognizer.decode_stream(stream)
    print(json.dumps(stream.result.tokens))
"""
node = helper.make_node


def constant(name, values):
    return numpy_helper.from_array(np.array(values), name)


def encoder():
    nodes = [
        node("Conv", ["audio_signal", "kernel"], ["frames"], strides=[8]),
        node("Transpose", ["frames"], ["rows"], perm=[0, 2, 1]),
        node("MatMul", ["rows", "w"], ["mixed"]),
        node("Transpose", ["mixed"], ["outputs"], perm=[0, 2, 1]),
        node("Div", ["length", "eight"], ["encoded_lengths"]),
    ]
    inputs = [value("audio_signal", ["b", FEATURES, "t"]), value("length", ["b"], TensorProto.INT64)]
    outputs = [value("outputs", ["b", HIDDEN, "frames"]), value("encoded_lengths", ["b"], TensorProto.INT64)]
    weights = [weight("kernel", HIDDEN, FEATURES, 8), weight("w", HIDDEN, HIDDEN), constant("eight", 8)]
    return model_of(nodes, inputs, outputs, weights)


def decoder():
    nodes = [
        node("Gather", ["table", "targets"], ["embedded"]),
        node("Transpose", ["embedded"], ["steps"], perm=[1, 0, 2]),
        node("LSTM", ["steps", "w", "r", "", "", "h", "c"], ["all", "next_h", "next_c"], hidden_size=HIDDEN),
        node("Squeeze", ["all", "one"], ["squeezed"]),
        node("Transpose", ["squeezed"], ["outputs"], perm=[1, 2, 0]),
        node("Identity", ["target_length"], ["prednet_lengths"]),
    ]
    state, whole = [1, "b", HIDDEN], TensorProto.INT32
    inputs = [value("targets", ["b", "u"], whole), value("target_length", ["b"], whole)]
    outputs = [value("outputs", ["b", HIDDEN, "u"]), value("prednet_lengths", ["b"], whole)]
    inputs += [value("h", state), value("c", state)]
    outputs += [value("next_h", state), value("next_c", state)]
    gates = [weight(name, 1, 4 * HIDDEN, HIDDEN) for name in "wr"]
    return model_of(nodes, inputs, outputs, [weight("table", VOCABULARY + 1, HIDDEN), *gates, constant("one", [1])])


def joiner(width=VOCABULARY + 1 + DURATIONS):
    nodes = [
        node("Add", ["encoder_outputs", "decoder_outputs"], ["sum"]),
        node("Transpose", ["sum"], ["rows"], perm=[0, 2, 1]),
        node("Unsqueeze", ["rows", "one"], ["grid"]),
        node("MatMul", ["grid", "w"], ["outputs"]),
    ]
    inputs = [value(name, ["b", HIDDEN, 1]) for name in ("encoder_outputs", "decoder_outputs")]
    weights = [weight("w", HIDDEN, width), constant("one", [1])]
    return model_of(nodes, inputs, [value("outputs", ["b", 1, 1, width])], weights)


def tokens(count):
    return "".join(f"t{index} {index}\n" for index in range(count)) + f"<blk> {count}\n"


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
    done = subprocess.run([sys.executable, "-c", DECODE, *VARIANTS], cwd=project.out, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    heard = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(heard) == len(VARIANTS) and all(heard)


def test_parakeet_recipe_on_a_local_export(project):
    project.save(joiner(1030), "joiner.onnx")
    project.write("tokens.txt", tokens(1024))
    build = project.build("--set=source=.", recipe=ROOT / "recipes/parakeet.toml")
    assert len(build.report["outputs"]) == 13
    changed = project.build("--set=source=.", "--set=metadata.comment=x", recipe=ROOT / "recipes/parakeet.toml")
    assert changed.built == {f"encoder:{variant}" for variant in VARIANTS}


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
    done = subprocess.run([sys.executable, "-c", DECODE, "half"], cwd=project.out, capture_output=True, text=True)
    assert done.returncode != 0 and "expected: (tensor(float16))" in done.stderr
