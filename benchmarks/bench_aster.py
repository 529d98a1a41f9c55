"""Number plates read exactly, by ASTER and by Tesseract. `plates.py` says where they come from."""

import itertools
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import matplotlib
import torch

from benchmarks.measure import Target
from benchmarks.plates import tesseract, write_crops
from torchbook.recipes.models.aster import Aster, Crops, SignRenderer, read_crops, train

STEPS = 6000
FONTS = (
    "DejaVuSans DejaVuSans-Bold DejaVuSansMono DejaVuSerif STIXGeneral STIXGeneralBol cmss10 cmtt10"
)
TESSERACT_MODES, TESSERACT_HEIGHTS = (6, 7, 8, 11), (32, 48, 80)


def exact(said: Iterable[str], true: Sequence[str]) -> float:
    return 100 * statistics.mean(a == b for a, b in zip(said, true, strict=True))


def anywhere(said: Iterable[str], true: Sequence[str]) -> float:
    """Tesseract also reads the state's name and motto, which it cannot know to leave out."""
    return 100 * statistics.mean(b in a for a, b in zip(said, true, strict=True))


def tesseract_at_its_best(seen: Crops, unseen: Crops, work: Path) -> list[str]:
    """With the mode and height that do best on every fourth training crop."""
    sample, symbols = seen.select(range(0, len(seen), 4)), seen.alphabet().symbols
    settings = itertools.product(TESSERACT_MODES, TESSERACT_HEIGHTS)
    readers = [
        partial(tesseract, mode=m, height=h, symbols=symbols, work=work) for m, h in settings
    ]
    return max(readers, key=lambda read: anywhere(read(sample.files), sample.texts))(unseen.files)


def run() -> Iterator[Target]:
    if "PLATES" not in os.environ or not shutil.which("tesseract"):
        yield Target("Not run: it needs PLATES, and Debian's tesseract-ocr", 0, "")
        return
    with tempfile.TemporaryDirectory() as work:
        crops = read_crops(write_crops(Path(work, "crops")))
        seen, unseen = crops.split()
        theirs = tesseract_at_its_best(seen, unseen, Path(work))
    yield Target("Plates to train on", len(seen), "")
    yield Target("Plates held out", len(unseen), "")
    yield Target("Tesseract, read exactly", exact(theirs, unseen.texts), "%")
    level = anywhere(theirs, unseen.texts)
    yield Target("Tesseract, anywhere in what it reads", level, "%")

    alphabet = crops.alphabet()
    fonts = [Path(matplotlib.get_data_path(), "fonts/ttf", f"{name}.ttf") for name in FONTS.split()]
    for name, data in [("Generated text alone", None), ("Generated text, then plates too", seen)]:
        torch.manual_seed(0)
        model = Aster(symbols=alphabet.symbols, max_length=alphabet.max_length, colour=True)
        start = time.perf_counter()
        list(train(model, SignRenderer(fonts, alphabet=alphabet), STEPS, data=data))
        yield Target(f"{name}: training", (time.perf_counter() - start) / 60, "min", at_most=60)
        ours = exact((reading.text for reading in model.read(unseen.images)), unseen.texts)
        yield Target(f"{name}: read exactly", ours, "%", at_least=level)
