"""Piper's voices, in Piper itself and in sherpa-onnx."""

import json

import numpy as np
import pytest
import sherpa_onnx
from huggingface_hub import ModelCard
from piper import PiperVoice, SynthesisConfig

from support.models import files
from support.piper_voice import VOICE, spoken_by_piper
from support.sherpa_families import results_of

NAME = "en_US-tiny-medium"


@pytest.fixture
def voice(project):
    return VOICE.write(project.folder / "voice")


def with_configs(name, *variants):
    return {f"{name}{variant}.onnx{ending}" for variant in variants for ending in ("", ".json")}


@pytest.mark.parametrize("options", [[], ["--for", "sherpa-onnx"]])
@pytest.mark.parametrize("source", ["voice", f"voice/{NAME}.onnx"])
def test_one_folder_serves_both_programs(project, voice, source, options):
    project.run("init", source, "-o", "recipe.toml", *options)
    project.build()
    assert files(project.out).keys() == with_configs(NAME, "", ".auto", ".fp16", ".int8") | {"tokens.txt"}
    model = project.out / f"{NAME}.int8.onnx"
    assert results_of("vits-piper", {"model": model, "tokens": project.out / "tokens.txt"})
    assert len(spoken_by_piper(model)) == len(spoken_by_piper(voice["model"]))
    assert not any(output["written"] for output in project.build().report["outputs"])


def test_tokens_follow_the_config_unless_the_voice_has_its_own(project, voice):
    project.run("init", "voice", "-o", "recipe.toml")
    project.build("int8")
    config = json.loads(voice["config"].read_text())
    config["phoneme_id_map"]["#"] = [63]
    voice["config"].write_text(json.dumps(config))
    project.build("int8")
    assert (project.out / "tokens.txt").read_text().endswith("\n# 63\n")
    project.write("voice/tokens.txt", "_ 0\n")
    project.build("int8")
    assert (project.out / "tokens.txt").read_text() == "_ 0\n"


def test_a_voice_keeps_the_files_beside_it(project, voice):
    config = json.loads(voice["config"].read_text()) | {"phoneme_type": "pinyin"}
    voice["config"].write_text(json.dumps(config))
    side_files = {"tokens.txt": "ai 0", "lexicon.txt": "", "phone.fst": "", "silero_vad.onnx": ""}
    for name, text in side_files.items():
        project.write(f"voice/{name}", text)
    project.run("init", "voice", "-o", "recipe.toml")
    project.build("int8")
    assert files(project.out).keys() == with_configs(NAME, ".int8") | side_files.keys()


def test_several_voices_are_for_piper_and_each_variant_has_its_own_config(project, voice):
    config = json.loads(voice["config"].read_text()) | {"dataset": "other"}
    project.write("voice/other.onnx.json", json.dumps(config))
    (project.folder / "voice/other.onnx").write_bytes(voice["model"].read_bytes())
    assert "a Piper recipe" in project.run("init", "voice", "-o", "recipe.toml").stdout
    project.build("fp16")
    assert files(project.out).keys() == with_configs(NAME, ".fp16") | with_configs("other", ".fp16")
    assert json.loads((project.out / "other.fp16.onnx.json").read_text()) == config
    assert spoken_by_piper(project.out / "other.fp16.onnx")
    assert "name one voice's file" in project.run("init", "voice", "--for", "sherpa-onnx", status=2).stderr


@pytest.mark.parametrize(("consumer", "name"), [("plain", f"{NAME}.fp16.onnx"), ("optimix", f"{NAME}-int8.onnx")])
def test_no_other_layout_loses_the_config(project, voice, consumer, name):
    project.run("init", "voice", "--for", consumer, "-o", "recipe.toml")
    project.build()
    assert spoken_by_piper(project.out / name)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("sample_rate = 22050", "sample_rate = 16000", "`sample_rate` is 16000, and the voice's .onnx.json says 22050"),
        ('comment = "piper"', 'comment = "mine"', "must contain `piper`"),
        ("[models]", "[steps.fp16-weights]\nkeep_io_types = false\n[models]", "`scales` is float16"),
    ],
)
def test_what_sherpa_onnx_would_get_wrong_is_refused(project, voice, old, new, message):
    project.recipe(project.run("init", "voice", "-o", "-").stdout.replace(old, new))
    assert message in project.build(status=1).stderr and not project.out.exists()


def test_a_missing_or_broken_config_is_named(project, voice):
    project.run("init", "voice", "--for", "piper", "-o", "recipe.toml")
    voice["config"].write_text("{}")
    assert "is not the config of a Piper voice: missing field `audio`" in project.build(status=1).stderr
    voice["config"].unlink()
    assert f"{NAME}.onnx.json does not exist" in project.build(status=2).stderr
    assert f"Piper needs {NAME}.onnx.json" in project.run("init", "voice", "--for", "piper", status=2).stderr


def spectrum(samples):
    """In decibels, over the whole sound, since a variant may stretch a phoneme."""
    frames = np.lib.stride_tricks.sliding_window_view(np.asarray(samples), 512)[::256]
    return 10 * np.log10(np.mean(np.abs(np.fft.rfft(frames * np.hanning(512))) ** 2, axis=0))


def test_a_real_voice_speaks_in_every_variant(project):
    name = "en_US-ljspeech-medium"
    project.run("init", "hf://rhasspy/piper-voices/en/en_US/ljspeech/medium", "-o", "recipe.toml")
    assert not any(step["warnings"] for step in project.build("--model-card").report["steps"])
    card = ModelCard.load(project.out / "README.md")
    assert card.data.language is None and "medium.int8.onnx | int8-weights |" in card.text
    source = project.out / f"{name}.onnx"
    piper, text = PiperVoice.load(source), "The birch canoe slid on the smooth planks."
    (chunk,) = piper.synthesize(text, SynthesisConfig(noise_scale=0, noise_w_scale=0, normalize_audio=False))
    expected = chunk.audio_float_array
    generation = sherpa_onnx.GenerationConfig()
    generation.silence_scale = 1
    generation.phoneme_codepoints = [[ord(phoneme) for phoneme in chunk.phonemes]]

    for ending, share in [("", 1.001), (".fp16", 0.52), (".int8", 0.3), (".auto", 0.3)]:
        model = project.out / f"{name}{ending}.onnx"
        assert model.stat().st_size < share * source.stat().st_size
        paths = {"model": str(model), "tokens": str(project.out / "tokens.txt")}
        vits = sherpa_onnx.OfflineTtsVitsModelConfig(**paths, noise_scale=0, noise_scale_w=0)
        config = sherpa_onnx.OfflineTtsConfig(model=sherpa_onnx.OfflineTtsModelConfig(vits=vits))
        spoken = sherpa_onnx.OfflineTts(config).generate("", generation)
        assert spoken.sample_rate == 22050 and len(spoken.samples) == pytest.approx(len(expected), rel=0.03)
        assert np.abs(spectrum(spoken.samples) - spectrum(expected)).mean() < 1, ending
