"""A small ASTER: straighten a word with a thin-plate spline, then read it with attention.

    model = Aster()
    for losses in train(model, WordRenderer(["font.ttf"]), steps=2000):
        ...
    (reading,) = model.read(prepare(image))      # .text, .probability

For your own crops, pass `read_crops(folder)` to `train` as `data`, with a `SignRenderer` and an
`Aster(colour=True)` of their alphabet.

After Shi and others, "ASTER: An Attentional Scene Text Recognizer with Flexible Rectification".
"""

from .alphabet import SYMBOLS, Alphabet, decode, encode
from .crops import Crops, read_crops
from .images import prepare
from .model import Aster, Reading
from .rendering import WordRenderer, is_held_out
from .signs import SignRenderer
from .training import train

__all__ = [
    "SYMBOLS",
    "Alphabet",
    "Aster",
    "Crops",
    "Reading",
    "SignRenderer",
    "WordRenderer",
    "decode",
    "encode",
    "is_held_out",
    "prepare",
    "read_crops",
    "train",
]
