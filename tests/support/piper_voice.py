"""A made-up voice as Piper publishes it, and Piper itself as the judge."""

from piper import PiperVoice

from support.sherpa_families.parts import Family
from support.sherpa_families.voices import PIPER_PARTS, TEXT


def spoken_by_piper(model, config=None):
    """Without `config`, Piper looks for it beside the model."""
    chunks = PiperVoice.load(model, config).synthesize(TEXT)
    return [float(sample) for chunk in chunks for sample in chunk.audio_float_array]


VOICE = Family(PIPER_PARTS, spoken_by_piper)
