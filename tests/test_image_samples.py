"""Images as sample data. The judges are transformers' processors and Pillow."""

import json
import struct
import zlib

import numpy as np
import pytest
import transformers
from PIL import Image, ImageOps

from support.calibration import one_step, verdict
from support.feeds import feeds_of, refusal_of
from support.graphs import case
from support.judge import relative_error
from support.media import photo, save_image

ANY_SIZE = "float[b,3,h,w] pixel_values"
PHOTOS = {"images": "photos"}
IMAGENET = {"do_normalize": True, "image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
SIZES = [(640, 480), (333, 501), (97, 61), (900, 200)]
# The first three have the settings of ResNet-50, DINOv2 and DETR, in the spellings of their repositories.
PROCESSORS = {
    "resnet": ("ConvNext", {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 224, "crop_pct": 0.875}),
    "dinov2": ("Bit", {"size": {"shortest_edge": 256}, "crop_size": {"height": 224, "width": 224}, "resample": 3}),
    "detr": ("Detr", {"do_pad": True, "size": {"shortest_edge": 800, "longest_edge": 1333}}),
    "convnext at 384": ("ConvNext", {"size": {"shortest_edge": 384}}),
    "vit": ("ViT", {"size": 224}),
    "clip": ("CLIP", {"size": 224, "crop_size": 224}),
    "deit": ("DeiT", {"size": {"height": 256, "width": 256}, "crop_size": 224}),
    "siglip": ("Siglip", {"size": {"height": 96, "width": 128}}),
}


def planes(image):
    return np.asarray(image.convert("RGB"), np.float32).transpose(2, 0, 1)[None] / 255


@pytest.mark.parametrize("name", PROCESSORS)
def test_feeds_are_those_of_transformers(project, name):
    kind, keys = PROCESSORS[name]
    named = {} if "feature_extractor_type" in keys else {"image_processor_type": f"{kind}ImageProcessor"}
    resample = {"resample": 3} if kind == "ConvNext" else {}
    project.write("preprocessor_config.json", json.dumps(IMAGENET | named | resample | keys))
    images = [photo(*size) for size in SIZES]
    for index, image in enumerate(images):
        save_image(project, f"photos/{index}.png", image)
    inputs = ANY_SIZE + (", int64[b,h,w] pixel_mask" if name == "detr" else "")
    feeds = feeds_of(project, inputs, PHOTOS | {"preprocessor": "preprocessor_config.json"})

    processor = getattr(transformers, f"{kind}ImageProcessorPil").from_pretrained(project.folder)
    for image, feed in zip(images, feeds, strict=True):
        expected = processor(image, return_tensors="np")
        assert {key: array.shape for key, array in feed.items()} == {key: expected[key].shape for key in expected}
        assert all(relative_error(expected[key], feed[key]) < 0.01 for key in feed)


def test_the_preprocessor_beside_the_model_is_found_unless_keys_replace_it(project):
    project.write("preprocessor_config.json", json.dumps({"size": 32, "image_mean": 0.5, "image_std": 0.5}))
    save_image(project, "photos/a.png", Image.new("RGB", (50, 40)))
    (feed,) = feeds_of(project, ANY_SIZE, PHOTOS)
    np.testing.assert_array_equal(feed["pixel_values"], np.full((1, 3, 32, 32), -1))
    (feed,) = feeds_of(project, ANY_SIZE, PHOTOS | {"size": 8})
    np.testing.assert_array_equal(feed["pixel_values"], np.full((1, 3, 8, 8), -1))
    (feed,) = feeds_of(project, ANY_SIZE, PHOTOS | {"size": 8, "mean": 1})
    np.testing.assert_array_equal(feed["pixel_values"], np.full((1, 3, 8, 8), -1))


def test_a_timm_models_config(project):
    config = {
        "input_size": [3, 64, 64],
        "crop_pct": 0.95,
        "interpolation": "bicubic",
        "mean": [0.5] * 3,
        "std": [2] * 3,
    }
    image = photo(200, 100)
    save_image(project, "photos/a.png", image)
    expected = (planes(image.resize((134, 67), Image.BICUBIC).crop((35, 2, 99, 66))) - 0.5) / 2
    for keys, data in [(config, PHOTOS), ({"pretrained_cfg": config}, PHOTOS | {"preprocessor": "config.json"})]:
        project.write("config.json", json.dumps(keys))
        assert relative_error(expected, feeds_of(project, ANY_SIZE, data)[0]["pixel_values"]) < 0.01


def test_a_broken_link_is_named(project):
    save_image(project, "photos/a.png", photo())
    (project.folder / "photos/b.jpg").symlink_to("absent.jpg")
    assert "photos/b.jpg" in refusal_of(project, ANY_SIZE, PHOTOS, status=2)


def test_files_as_cameras_and_phones_save_them(project):
    image = photo(64, 48)
    save_image(project, "photos/colour.JPG", image, quality=95)
    save_image(project, "photos/progressive.jpeg", image, progressive=True)
    save_image(project, "photos/print.jpg", image.convert("CMYK"))
    save_image(project, "photos/grey.jpg", image.convert("L"))
    save_image(project, "photos/grey alpha.png", image.convert("LA"))
    save_image(project, "photos/palette.PNG", image.convert("P"))
    save_image(project, "photos/2024/März/alpha.webp", image.convert("RGBA"), lossless=True)
    save_image(project, "photos/lossy.WebP", image)
    save_image(project, "photos/misnamed.jpg", image, format="PNG")
    for orientation in range(2, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        for extension in ("jpg", "png", "webp"):
            save_image(project, f"photos/turned{orientation}.{extension}", image, exif=exif)
    paths = sorted(path for path in (project.folder / "photos").rglob("*") if path.is_file())
    for clutter in (".DS_Store", "._colour.JPG", "Thumbs.db", "notes.txt"):
        project.write(f"photos/{clutter}", "no image")

    for path, feed in zip(paths, feeds_of(project, ANY_SIZE, PHOTOS), strict=True):
        expected = planes(ImageOps.exif_transpose(Image.open(path)))
        assert feed["pixel_values"].shape == expected.shape, path.name
        assert relative_error(expected, feed["pixel_values"]) < 0.015, path.name


def test_sixteen_bits_are_scaled_and_not_clipped(project):
    levels = np.linspace(0, 65535, 64).astype(np.uint16).reshape(8, 8)
    save_image(project, "photos/deep.png", Image.fromarray(levels))
    (feed,) = feeds_of(project, "float[1,1,8,8] x", PHOTOS)
    np.testing.assert_allclose(feed["x"][0, 0], levels / 65535, atol=1 / 255)


@pytest.mark.parametrize(
    ("inputs", "keys", "expect"),
    [
        ("uint8[1,24,32,3] x", {}, lambda x: (x.transpose(0, 2, 3, 1) * 255).round().astype(np.uint8)),
        ("float16[3,24,32] x", {}, lambda x: x[0].astype(np.float16)),
        ("float[b,3,h,w] x", {"channels": "bgr", "scale": 1, "mean": 100}, lambda x: x[:, ::-1] * 255 - 100),
        ("float[b,3,h,w] x", {"mean": [0, 0.5, 1], "std": 2}, lambda x: (x - np.float32([[[0]], [[0.5]], [[1]]])) / 2),
        ("float[b,3,24,24] x", {"resize": "crop"}, lambda x: x[..., 4:28]),
        (
            "float[b,3,h,w] x",
            {"size": 32, "resize": "letterbox"},
            lambda x: np.pad(x, [(0, 0), (0, 0), (4, 4), (0, 0)], constant_values=114 / 255),
        ),
        ("float[3,3,24,32] x", {}, lambda x: x.repeat(3, 0)),
    ],
)
def test_layouts_types_and_keys(project, inputs, keys, expect):
    image = photo(32, 24)
    save_image(project, "photos/a.png", image)
    (feed,) = feeds_of(project, inputs, PHOTOS | keys)
    np.testing.assert_allclose(feed["x"], expect(planes(image)), atol=1e-3, strict=True)


def png_that_claims(width, height):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT" + zlib.compress(b"\0" * 99)) + chunk(b"IEND")


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda _: b"", "no JPEG, PNG or WebP"),
        (lambda _: b"<html>Not found</html>", "no JPEG, PNG or WebP"),
        (lambda content: content[: len(content) // 2], "cut short"),
        (lambda _: png_that_claims(60000, 60000), "the limit is 120 million"),
    ],
)
def test_an_unreadable_file_is_named(project, spoil, complaint):
    save_image(project, "photos/a.jpg", photo())
    path = save_image(project, "photos/b.jpg", photo())
    path.write_bytes(spoil(path.read_bytes()))
    stderr = refusal_of(project, ANY_SIZE, PHOTOS)
    assert "photos/b.jpg" in stderr and complaint in stderr


def test_a_thin_strip_is_refused_before_it_is_resized(project):
    save_image(project, "photos/strip.png", Image.new("L", (5_000_000, 1)))
    assert "120 million" in refusal_of(project, "float[b,3,224,224] x", PHOTOS)


def test_other_formats_are_not_passed_over_in_silence(project):
    project.write("photos/IMG_1.HEIC", "")
    assert "IMG_1.HEIC" in refusal_of(project, ANY_SIZE, PHOTOS, status=2)
    save_image(project, "photos/a.png", photo())
    assert "1 in all, such as IMG_1.HEIC" in project.run("samples", "recipe.toml", "s", "-o", "feeds").stderr
    assert "{ images = " in refusal_of(project, ANY_SIZE, "photos", status=2, folder="other")


def test_a_preprocessor_with_an_unknown_step_is_refused(project):
    project.write("preprocessor_config.json", json.dumps({"size": 32, "do_image_splitting": True}))
    save_image(project, "photos/a.png", photo())
    assert "`do_image_splitting`" in refusal_of(project, ANY_SIZE, PHOTOS)


@pytest.mark.parametrize(
    ("folders", "names", "accuracy"),
    [
        (["0", "1", "2"], None, 1),
        (["a", "b", "c"], None, 1),
        (["red", "green", "blue"], None, 1 / 3),
        (["red", "green", "blue"], {"0": "Red", "1": "green, lime", "2": "blue"}, 1),
    ],
)
def test_subfolders_are_labels(project, folders, names, accuracy):
    io = "(float[b,3,4,4] x) => (float[b,3] y)"
    project.save(case("y = ReduceMean<axes = [2, 3], keepdims = 0>(x)", io).model)
    if names:
        project.write("config.json", json.dumps({"id2label": names}))
    for folder, colour in zip(folders, ["red", "lime", "blue"], strict=True):
        save_image(project, f"photos/{folder}/1.png", Image.new("RGB", (9, 9), colour))
    one_step(project, op="fp16", verify={"data": PHOTOS, "max_accuracy_drop": 0})
    assert verdict(project.build())["accuracy_before"] == pytest.approx(accuracy)


def test_a_folder_calibrates_and_only_its_picked_files_count(project):
    io = "(float[b,3,8,64] x) => (float[b,3,8,64] y)"
    project.save(case("y = MatMul(x, w)", io).model)
    for index in range(6):
        save_image(project, f"photos/{index}.png", photo(seed=index))
    gate = {"data": PHOTOS | {"split": "odd"}, "min_cosine": 0.99}
    one_step(project, op="int8-static", calibration=PHOTOS | {"split": "even"}, verify=gate)
    build = project.build()
    assert verdict(build)["samples"] == 3 and "same data" not in build.stderr

    save_image(project, "photos/1.png", photo(seed=9))
    build = project.build()
    assert not build.built and not verdict(build)["cached"]
    save_image(project, "photos/0.png", photo(seed=9))
    build = project.build()
    assert build.built and "same data" in build.stderr
