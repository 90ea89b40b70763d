"""Each family of sherpa-onnx, from `init` to sherpa-onnx itself, on small made-up models."""

import tomllib

import numpy as np
import onnx
import pytest

from support.judge import relative_error
from support.models import EXTERNAL, layers
from support.sherpa_families import FAMILIES, results_of, run_family

RECIPES = {
    "whisper": "sherpa-whisper",
    "moonshine-v1": "sherpa-moonshine",
    "moonshine-v2": "sherpa-moonshine",
    "canary": "sherpa-canary",
    "sense-voice": "sherpa-sense-voice",
    "paraformer": "sherpa-paraformer",
    "paraformer-streaming": "sherpa-paraformer",
    "zipformer-transducer": "sherpa-zipformer",
    "zipformer-transducer-streaming": "sherpa-zipformer",
    "zipformer-ctc": "sherpa-zipformer-ctc",
    "zipformer-ctc-streaming": "sherpa-zipformer-ctc",
    "nemo-ctc": "sherpa-nemo-ctc",
    "nemo-ctc-streaming": "sherpa-nemo-ctc",
    "nemo-transducer-streaming": "sherpa",
    "vits": "sherpa-vits",
    "vits-piper": "sherpa-vits",
    "kokoro": "sherpa-kokoro",
    "matcha": "sherpa-matcha",
    "matcha-vocos": "sherpa-matcha",
    "silero-vad-v4": "sherpa-silero-vad",
    "silero-vad-v5": "sherpa-silero-vad",
}
VOICES = {"vits", "vits-piper", "kokoro", "matcha", "matcha-vocos"}


def initialised(project, name, **changes):
    """Returns the recipe, with the variants that `init` left out as useless put back."""
    FAMILIES[name].write(project.folder / "export", **changes)
    lines = project.run("init", "export", "-o", "-").stdout.splitlines()
    project.recipe("\n".join(line for line in lines if not line.startswith("models = []")))
    return tomllib.loads((project.folder / "recipe.toml").read_text())


def variant_paths(name, folder, variant):
    paths = FAMILIES[name].paths(folder, variant)
    if "preprocessor" in paths:
        paths["preprocessor"] = folder / "preprocess.onnx"
    return paths


def refusal(project):
    (error,) = project.build(status=1).report["errors"]
    assert not project.out.exists()
    return error


@pytest.mark.parametrize("name", FAMILIES)
def test_sherpa_onnx_runs_every_variant(project, name):
    assert initialised(project, name)["include"] == [f"std:{RECIPES[name]}"]
    project.build()
    variants = {path.suffixes[-2][1:] for path in project.out.glob("*.*.onnx")}
    has_products = name not in VOICES and "silero" not in name
    assert variants == {"auto", "fp16", "int8"} | ({"q4", "q4f16"} if has_products else set())
    source = FAMILIES[name].paths(project.folder / "export")
    expected, *results = results_of(name, source, *(variant_paths(name, project.out, variant) for variant in variants))
    if name in VOICES:
        assert all(relative_error(np.array(expected), np.array(samples)) < 0.1 for samples in results)


def test_only_products_are_quantized_where_upstream_does_so(project):
    initialised(project, "zipformer-transducer")
    project.build("int8")
    operators = {node.op_type for path in project.out.glob("*.onnx") for node in onnx.load(path).graph.node}
    assert {"MatMulInteger", "Conv"} <= operators and "ConvInteger" not in operators


FAULTS = [
    ("whisper", {"n_text_ctx": None}, "the encoder's metadata lacks `n_text_ctx`"),
    ("whisper", {"sot_sequence": "[1, 2]"}, "`sot_sequence` is `[1, 2]`, not whole numbers with commas"),
    ("whisper", {"all_language_codes": None}, "lacks `all_language_codes`"),
    ("canary", {"model_type": "canary"}, "not EncDecMultiTaskModel"),
    ("canary", {"vocab_size": 63}, "tokens.txt has 64 symbols, but `vocab_size` is 63"),
    ("sense-voice", {"lang_yue": None, "with_itn": None}, "lacks `with_itn`, `lang_yue`"),
    ("paraformer", {"neg_mean": None}, "lacks `neg_mean`"),
    ("paraformer-streaming", {"decoder_num_blocks": None}, "lacks `decoder_num_blocks`"),
    ("zipformer-transducer", {"context_size": None}, "the decoder's metadata lacks `context_size`"),
    ("zipformer-transducer-streaming", {"model_type": None}, "lacks `model_type`"),
    ("zipformer-transducer-streaming", {"model_type": "zipformer3"}, "not zipformer2"),
    ("zipformer-ctc-streaming", {"num_heads": None}, "lacks `num_heads`"),
    ("nemo-ctc", {"subsampling_factor": 0}, "not a positive whole number"),
    ("nemo-ctc", {"normalize_type": "None"}, "not per_feature or NA or empty"),
    ("nemo-ctc-streaming", {"cache_last_time_dim2": None}, "lacks `cache_last_time_dim2`"),
    ("nemo-transducer-streaming", {"chunk_shift": None}, "lacks `chunk_shift`"),
    ("vits", {"language": None}, "lacks `language`"),
    ("vits-piper", {"comment": "mine"}, "must contain `piper`"),
    ("kokoro", {"n_speakers": 3}, "voices.bin has 261120 bytes, but `n_speakers` and `style_dim` make 391680"),
    ("matcha", {"pad_id": None}, "lacks `pad_id`"),
    ("matcha", {"sample_rate": 16000}, "its `sample_rate` is 22050, and that of"),
    ("matcha-vocos", {"model_type": None}, "the vocoder's metadata lacks `model_type`"),
]


@pytest.mark.parametrize(("name", "changes", "message"), FAULTS)
def test_what_sherpa_onnx_fails_on_is_refused(project, name, changes, message):
    initialised(project, name, **changes)
    assert message in refusal(project)
    done = run_family(name, FAMILIES[name].paths(project.folder / "export"))
    assert done.returncode != 0 or done.stdout.strip() == "[]"


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("zipformer-transducer", lambda lines: lines[:20], "tokens.txt has only 20 symbols"),
        ("zipformer-transducer", lambda lines: [*lines, "a b c"], "not a symbol and its id"),
        ("zipformer-ctc", lambda lines: lines[1:], "tokens.txt has no blank"),
        ("vits-piper", lambda lines: [*lines, "ai 60"], "must be single characters"),
    ],
)
def test_tokens_that_sherpa_onnx_fails_on_are_refused(project, name, edit, message):
    initialised(project, name)
    project.write("export/tokens.txt", "\n".join(edit((project.folder / "export/tokens.txt").read_text().splitlines())))
    assert message in refusal(project)
    assert run_family(name, FAMILIES[name].paths(project.folder / "export")).returncode != 0


def test_a_symbol_may_be_any_bytes(project):
    initialised(project, "zipformer-ctc")
    with (project.folder / "export/tokens.txt").open("ab") as tokens:
        tokens.write(b"\xe9 64\n")
    project.build("int8")
    assert results_of("zipformer-ctc", variant_paths("zipformer-ctc", project.out, "int8"))


def test_a_further_model_is_converted_with_its_data(project):
    project.save(layers(), "export/language-model.onnx", **EXTERNAL)
    initialised(project, "zipformer-transducer")
    project.build("int8")
    onnx.checker.check_model(project.out / "language-model.int8.onnx", full_check=True)


def test_init_lists_the_missing_keys_and_filling_them_in_cures_the_models(project):
    initialised(project, "nemo-ctc", vocab_size=None, subsampling_factor=None)
    text = (project.folder / "recipe.toml").read_text().replace("# vocab_size =", "vocab_size = 64")
    project.recipe(text.replace("# subsampling_factor =", "subsampling_factor = 8"))
    project.build("int8")
    assert results_of("nemo-ctc", variant_paths("nemo-ctc", project.out, "int8"))


def test_a_key_that_changes_the_features_gets_a_warning(project):
    initialised(project, "nemo-ctc", normalize_type=None)
    assert "has no `normalize_type`" in project.build("int8").stderr


def test_a_detector_beside_the_model_is_copied(project):
    FAMILIES["silero-vad-v4"].write(project.folder / "export")
    assert initialised(project, "sense-voice")["models"].keys() == {"model"}
    project.build("int8")
    assert (project.out / "silero_vad.onnx").read_bytes() == (project.folder / "export/silero_vad.onnx").read_bytes()


def test_one_part_alone_is_not_taken_for_a_whole_model(project):
    paths = FAMILIES["zipformer-transducer"].write(project.folder / "export")
    assert "plain recipe" in project.run("init", paths["encoder"]).stdout


def test_missing_tokens_and_parts_are_named(project):
    paths = FAMILIES["whisper"].write(project.folder)
    project.recipe('include = ["std:sherpa-whisper"]\nmodels."*" = "tiny-*.onnx"')
    assert "there is no tokens.txt beside the model or in [files]" in refusal(project)
    paths["decoder"].unlink()
    assert "with these words in their names: `encode`, `decode`" in project.run("recipe.toml", status=2).stderr


def test_a_family_needs_its_consumer(project):
    project.save(layers())
    project.recipe('models.model = "model.onnx"\npublish.family = "whisper"')
    assert '`family` needs `consumer = "sherpa-onnx"`' in project.run("recipe.toml", status=2).stderr
