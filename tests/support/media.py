"""Made-up photographs and speech."""

import numpy as np
import soundfile
from PIL import Image


def photo(width=320, height=240, seed=0):
    """Soft colours, with hard edges and some grain."""
    random = np.random.default_rng(seed)
    colours = Image.fromarray(random.integers(0, 256, (6, 8, 3), np.uint8)).resize((width, height), Image.BICUBIC)
    pixels = np.asarray(colours).astype(float) + random.normal(0, 6, (height, width, 3))
    pixels[height // 3 : height // 2, width // 5 : width // 2] = 250
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def hum(seconds=1.5, rate=16000, seed=0):
    """The same sound at any rate: gliding overtones below 4 kHz that swell and fade."""
    random = np.random.default_rng(seed)
    time = np.arange(int(seconds * rate)) / rate
    phase = 2 * np.pi * (random.uniform(100, 140) * time + 5 * np.sin(3 * time))
    tones = sum(random.uniform(0.2, 1) / overtone * np.sin(overtone * phase) for overtone in range(1, 24))
    return (0.2 * tones * np.sin(np.pi * time / seconds * 3) ** 2).astype(np.float32)


def speech(seconds=1.5, seed=0):
    """At 16 kHz, with noise so that no band is empty."""
    sound = hum(seconds, seed=seed)
    return sound + np.random.default_rng(seed).normal(0, 0.003, sound.shape).astype(np.float32)


def save_clip(project, name, samples, rate=16000, subtype="FLOAT", **options):
    path = project.folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate, subtype, **options)
    return path


def save_image(project, name, image, **options):
    path = project.folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path
