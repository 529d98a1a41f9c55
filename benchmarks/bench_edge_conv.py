"""The edge convolution's speed and memory, and `GridNet` on the tables of `icdar.py`."""

import itertools
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import torch

from benchmarks.icdar import write_tables
from benchmarks.measure import Target, median_seconds
from torchbook.files import DATA
from torchbook.recipes.models.edge_conv import (
    EdgeConv,
    Grid,
    GridNet,
    Words,
    adjacency_f1,
    geometric_grid,
    nearest_neighbours,
    read_tables,
    train_grids,
)
from torchbook.recipes.models.edge_conv.literal import literal_edge_conv

STEPS = 1000
SPACES, LEADINGS = (0.35, 0.5, 0.7, 1.0), (-0.2, 0, 0.1, 0.2)


def peak_growth(training: bool) -> float:
    """In a fresh process: by how many MB the peak lies above what was resident before."""
    layer, x = EdgeConv(64), torch.randn(1, 9000, 64, requires_grad=training)
    before = psutil.Process().memory_info().rss
    with torch.set_grad_enabled(training):
        output = layer(x)
    if training:
        output.sum().backward()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return float(peak * (1 if sys.platform == "darwin" else 1024) - before) / 1e6


def on_icdar() -> Iterator[Target]:
    if "TABULA" not in os.environ:
        yield Target("ICDAR 2013 not run: it needs TABULA", 0, "")
        return
    with tempfile.TemporaryDirectory() as work:
        truths, documents = write_tables(Path(work)), read_tables(work)
    seen, unseen = (list(itertools.chain(*documents[first::2])) for first in (0, 1))

    def f1(read: Callable[[Words], Grid], tables: list[Words] = unseen) -> float:
        return float(adjacency_f1((truths[words.name], read(words)) for words in tables))

    yield Target(
        f"ICDAR 2013: tables of {len(documents[::2])} documents to train on", len(seen), ""
    )
    yield Target(f"Tables of {len(documents[1::2])} documents held out", len(unseen), "")
    yield Target("Adjacency F1 with each word in its true cell", f1(Grid.of), "")
    settings = itertools.product(SPACES, LEADINGS)
    baselines = [partial(geometric_grid, space=space, leading=lead) for space, lead in settings]
    best = max(baselines, key=lambda read: f1(read, seen))
    yield Target(f"Geometry, with {best.keywords}", baseline := f1(best), "")

    model, goal = GridNet.load(DATA / "edge_conv_grids.pt"), max(0.9, baseline)
    plain = [replace(words, image=None) for words in unseen]
    yield Target("Shipped checkpoint", f1(model.read), "", at_least=goal)
    yield Target("Shipped checkpoint, without images", f1(model.read, plain), "")
    start = time.perf_counter()
    list(train_grids(model, STEPS, data=seen))
    yield Target("Training further", (time.perf_counter() - start) / 60, "min", at_most=60)
    yield Target("Trained further", f1(model.read), "", at_least=goal)
    yield Target("Trained further, without images", f1(model.read, plain), "")


def run() -> Iterator[Target]:
    # First, since a child's peak starts from the size of its parent.
    for training, what in [(False, "inference"), (True, "forward and backward")]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            growth = fresh.submit(peak_growth, training).result(300)
        yield Target(f"9,000 vertices with the search, {what}", growth, "MB", at_most=1000)

    torch.manual_seed(0)
    layer, x = EdgeConv(64), torch.randn(4, 900, 64)
    neighbours = nearest_neighbours(x)
    candidates: dict[str, Callable[[], torch.Tensor]] = {
        "literal": lambda: literal_edge_conv(layer, x, neighbours),
        "recipe": lambda: layer(x, neighbours=neighbours),
    }
    with torch.inference_mode():
        torch.testing.assert_close(*(run() for run in candidates.values()), atol=1e-4, rtol=1e-4)
        seconds = median_seconds(candidates)
    for name, taken in seconds.items():
        yield Target(f"Batch 4, 900 vertices, 64 features: {name}", 1000 * taken, "ms")
    yield Target("Speed-up of inference", seconds["literal"] / seconds["recipe"], "x", at_least=3)
    yield from on_icdar()
