"""What the made-up families share."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx

from support import graphs

# Blanks and special tokens included.
VOCABULARY = 64
SAMPLE_RATE = 16000


@dataclass(frozen=True)
class Part:
    """One file. `make` gives a model, text, bytes or the contents of a JSON file."""

    name: str
    make: Callable
    metadata: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Family:
    # By role. For sherpa-onnx a role is a keyword of `run`, which returns what the runtime heard or said.
    parts: dict[str, Part]
    run: Callable

    @property
    def files(self):
        return {role: part.name for role, part in self.parts.items()}

    @property
    def models(self):
        return {role: name for role, name in self.files.items() if name.endswith(".onnx")}

    def paths(self, folder, variant=None):
        """With a variant such as `int8`, the models are `<stem>.int8.onnx`."""
        paths = {role: Path(folder, name) for role, name in self.files.items()}
        if variant:
            for role in self.models:
                paths[role] = paths[role].with_suffix(f".{variant}.onnx")
        return paths

    def write(self, folder, **changes):
        """Returns the paths. A keyword changes that metadata key in each model that has it, and None removes it."""
        unknown = changes.keys() - {key for part in self.parts.values() for key in part.metadata}
        assert not unknown, f"no model has {unknown}"
        Path(folder).mkdir(parents=True, exist_ok=True)
        paths = self.paths(folder)
        for role, part in self.parts.items():
            metadata = {key: changes.get(key, entry) for key, entry in part.metadata.items()}
            paths[role].write_bytes(serialize(part.make(), metadata))
        return paths


def serialize(contents, metadata):
    if isinstance(contents, onnx.ModelProto):
        for key, entry in metadata.items():
            if entry is not None:
                contents.metadata_props.add(key=key, value=str(entry))
        return contents.SerializeToString()
    if isinstance(contents, dict):
        return json.dumps(contents, ensure_ascii=False, indent=2).encode()
    if isinstance(contents, str):
        return contents.encode()
    return contents


def model(inputs, outputs, body, **arrays):
    """In the syntax of `support.graphs`. `axis0`, `axis1` and `axis2` are the lists that Unsqueeze and Slice take."""
    axes = {f"axis{index}": [index] for index in range(3)}
    return graphs.case(body, f"({inputs}) => ({outputs})", **axes, **arrays).model


def kernel(outputs, inputs, width):
    return graphs.normal(outputs, inputs, width, scale=(inputs * width) ** -0.5)


@dataclass(frozen=True)
class States:
    """Caches that a model hands back as it got them, as pieces of its text. The runtime still has to shape them."""

    inputs: str
    outputs: str
    body: str


def states(types, rename):
    """`types` maps an input's name to its type, and `rename` gives the output's name for it."""
    return States(
        inputs=", ".join(f'{kind} "{name}"' for name, kind in types.items()),
        outputs=", ".join(f'{kind} "{rename(name)}"' for name, kind in types.items()),
        body="\n".join(f'"{rename(name)}" = Identity("{name}")' for name in types),
    )


def token_lines(symbols):
    return "".join(f"{symbol} {index}\n" for index, symbol in enumerate(symbols))


def word_pieces(first=(), last=()):
    words = [f"▁t{index}" for index in range(len(first), VOCABULARY - len(last))]
    return token_lines([*first, *words, *last])


def audio():
    """Two seconds of tones that change ten times a second, so that frames differ."""
    random = np.random.default_rng(0)
    pitch = np.repeat(random.uniform(100, 6000, 20), SAMPLE_RATE // 10)
    tones = 0.3 * np.sin(2 * np.pi * np.cumsum(pitch) / SAMPLE_RATE)
    return (tones + random.normal(0, 0.01, len(tones))).astype(np.float32)


def hear(recognizer):
    stream = recognizer.create_stream()
    stream.accept_waveform(SAMPLE_RATE, audio())
    recognizer.decode_stream(stream)
    return list(stream.result.tokens)


def hear_streaming(recognizer):
    stream = recognizer.create_stream()
    stream.accept_waveform(SAMPLE_RATE, audio())
    stream.input_finished()
    while recognizer.is_ready(stream):
        recognizer.decode_stream(stream)
    return list(recognizer.tokens(stream))
