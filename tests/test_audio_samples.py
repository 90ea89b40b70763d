"""Clips as sample data. The judges are transformers and kaldi-native-fbank, and in tests/nemo NeMo itself."""

import struct

import kaldi_native_fbank
import numpy as np
import pytest
import soundfile
import transformers
from transformers import audio_utils

from support.feeds import feeds_of, refusal_of
from support.judge import relative_error
from support.media import hum, save_clip, speech

CLIPS = {"audio": "clips"}
RAW = CLIPS | {"features": "raw"}
WAVE = "float[b,t] wave"


@pytest.mark.parametrize(("bins", "seconds"), [(80, 1.234), (128, 31)])
def test_whisper_features(project, bins, seconds):
    extractor = transformers.WhisperFeatureExtractor(feature_size=bins)
    extractor.save_pretrained(project.folder)
    save_clip(project, "clips/a.wav", speech(seconds))
    expected = extractor(speech(seconds), sampling_rate=16000, return_tensors="np")["input_features"]
    for inputs, data in [("float[b,f,t] x", CLIPS), (f"float[b,{bins},3000] x", CLIPS | {"features": "whisper"})]:
        (feed,) = feeds_of(project, inputs, data)
        assert feed["x"].shape == expected.shape and relative_error(expected, feed["x"]) < 1e-4


@pytest.mark.parametrize("normalize", [True, False])
def test_wav2vec2_samples(project, normalize):
    extractor = transformers.Wav2Vec2FeatureExtractor(do_normalize=normalize, return_attention_mask=True)
    extractor.save_pretrained(project.folder / "export")
    save_clip(project, "clips/a.wav", speech())
    data = CLIPS | {"preprocessor": "export/preprocessor_config.json"}
    (feed,) = feeds_of(project, "float[b,t] input_values, int64[b,t] attention_mask", data)
    for name, expected in extractor(speech(), sampling_rate=16000, return_tensors="np").items():
        np.testing.assert_allclose(feed[name], expected, atol=1e-5)


@pytest.mark.parametrize("keys", [{}, {"snip_edges": True, "high_freq": 0, "scale": 32768}])
def test_kaldi_features(project, keys):
    options = kaldi_native_fbank.FbankOptions()
    options.frame_opts.dither = 0
    options.frame_opts.snip_edges = keys.get("snip_edges", False)
    options.mel_opts.high_freq = keys.get("high_freq", -400)
    options.mel_opts.num_bins = 80
    bank = kaldi_native_fbank.OnlineFbank(options)
    bank.accept_waveform(16000, speech(1.234) * keys.get("scale", 1))
    bank.input_finished()
    expected = np.array([[bank.get_frame(index) for index in range(bank.num_frames_ready)]])

    save_clip(project, "clips/a.wav", speech(1.234))
    (feed,) = feeds_of(project, "float[n,t,80] x, int64[n] x_lens", CLIPS | {"features": "kaldi"} | keys)
    assert feed["x_lens"].tolist() == [expected.shape[1]]
    np.testing.assert_allclose(feed["x"], expected, atol=2e-3)


def test_nemo_features(project):
    samples = speech(1.234)
    emphasized = np.append(samples[0], samples[1:] - 0.97 * samples[:-1])
    window = audio_utils.window_function(400, "hann", periodic=False, frame_length=512)
    bands = audio_utils.mel_filter_bank(257, 128, 0, 8000, 16000, norm="slaney", mel_scale="slaney")
    energies = audio_utils.spectrogram(emphasized, window, 512, 160, power=2, pad_mode="constant")
    logs = np.log(bands.T @ energies + 2**-24)[:, :123]
    expected = (logs - logs.mean(1, keepdims=True)) / (logs.std(1, ddof=1, keepdims=True) + 1e-5)

    save_clip(project, "clips/a.wav", samples)
    (feed,) = feeds_of(project, "float[b,128,t] audio_signal, int64[b] length", CLIPS | {"features": "nemo"})
    assert feed["length"].tolist() == [123]
    np.testing.assert_allclose(feed["audio_signal"][0], np.pad(expected, [(0, 0), (0, 1)]), atol=2e-3)


@pytest.mark.parametrize(
    ("name", "rate", "channels", "subtype", "tolerance"),
    [
        ("a.wav", 8000, 1, "PCM_16", 2e-3),
        ("a.WAV", 44100, 2, "PCM_24", 1e-3),
        ("a.wav", 48000, 6, "PCM_32", 1e-3),
        ("a.wav", 16000, 1, "PCM_U8", 0.1),
        ("a.wav", 8000, 1, "ULAW", 0.03),
        ("a.wav", 96000, 1, "DOUBLE", 1e-3),
        ("a.flac", 22050, 2, "PCM_16", 1e-3),
        ("a.Mp3", 44100, 2, "MPEG_LAYER_III", 0.05),
        ("a.mp3", 16000, 1, "MPEG_LAYER_III", 0.1),
    ],
)
def test_any_rate_and_channel_count(project, name, rate, channels, subtype, tolerance):
    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else [1]
    save_clip(project, f"clips/{name}", np.outer(hum(rate=rate), gains), rate, subtype)
    (feed,) = feeds_of(project, WAVE, RAW)
    assert feed["wave"].shape == (1, 24000) and relative_error(hum(), feed["wave"][0]) < tolerance


def test_a_recording_that_was_piped_has_no_length(project):
    path = save_clip(project, "clips/a.wav", hum(), subtype="PCM_16")
    expected, _ = soundfile.read(path, dtype="float32")
    content = bytearray(path.read_bytes())
    content[4:8] = content[40:44] = struct.pack("<I", 0xFFFFFFFF)
    path.write_bytes(content)
    np.testing.assert_array_equal(feeds_of(project, WAVE, RAW)[0]["wave"][0], expected)


def test_an_mp3_is_read_beyond_its_stated_end(project):
    path = save_clip(project, "clips/a.mp3", hum(), subtype="MPEG_LAYER_III")
    path.write_bytes(2 * path.read_bytes())
    assert 48000 <= feeds_of(project, WAVE, RAW)[0]["wave"].size < 52000


def test_a_fixed_length_is_cut_or_padded(project):
    save_clip(project, "clips/long.wav", hum(2))
    save_clip(project, "clips/short.wav", hum(0.5))
    long, short = feeds_of(project, "float[1,1,16000] wave, int32[1] lengths", RAW)
    assert [long["lengths"], short["lengths"]] == [16000, 8000]
    np.testing.assert_array_equal(long["wave"][0, 0], hum(2)[:16000])
    np.testing.assert_array_equal(short["wave"][0, 0], np.pad(hum(0.5), (0, 8000)))


def test_a_channel_axis_may_come_last(project):
    save_clip(project, "clips/a.wav", hum())
    np.testing.assert_array_equal(feeds_of(project, "float[b,t,1] wave", RAW)[0]["wave"], hum()[None, :, None])


def test_a_long_clip_is_refused_unless_only_its_start_is_read(project):
    save_clip(project, "clips/lecture.flac", np.zeros(601 * 8000), 8000, "PCM_16")
    stderr = refusal_of(project, WAVE, RAW)
    assert "clips/lecture.flac" in stderr and "limit of 600 seconds" in stderr
    assert feeds_of(project, WAVE, RAW | {"seconds": 2})[0]["wave"].shape == (1, 32000)


@pytest.mark.parametrize(
    ("name", "keep", "complaint"),
    [("b.wav", 0, "no WAV, FLAC or MP3"), ("b.wav", 9000, "cut short"), ("b.flac", 9000, "cut short")],
)
def test_an_unreadable_file_is_named(project, name, keep, complaint):
    save_clip(project, "clips/a.wav", speech())
    path = save_clip(project, f"clips/{name}", speech(), subtype="PCM_16")
    path.write_bytes(path.read_bytes()[:keep])
    stderr = refusal_of(project, WAVE, RAW)
    assert f"clips/{name}" in stderr and complaint in stderr


def test_what_audio_cannot_feed_is_said_with_the_cure(project):
    save_clip(project, "clips/a.wav", speech())
    assert "`preprocessor` or `features`" in refusal_of(project, WAVE, CLIPS)
    assert "{ audio = " in refusal_of(project, WAVE, "clips", status=2)
    assert "does not take audio" in refusal_of(project, "float[b,c,h,w] pixels", RAW)
    assert "values = " in refusal_of(project, f"{WAVE}, int64 sr", RAW)
    (feed,) = feeds_of(project, f"{WAVE}, int64 sr", RAW | {"values": {"sr": 16000}})
    np.testing.assert_array_equal(feed["sr"], np.int64(16000), strict=True)
