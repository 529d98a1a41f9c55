"""The tracker's speed and memory, and FairMOT on PETS 2009, which `pets.py` describes."""

import gc
import itertools
import os
import tempfile
import time
import tracemalloc
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from benchmarks import pets
from benchmarks.measure import Target, median_seconds
from torchbook.recipes.models import fairmot
from torchbook.recipes.models.fairmot import Detections, FairMOT, Tracker, detect, score, track

STEPS, THRESHOLD = 4000, 0.35


def crowd(count: int = 20) -> Iterator[Detections]:
    """Endless frames of `count` boxes. Every tenth frame, a newcomer takes someone's place."""
    rng = np.random.default_rng(0)
    phases, looks = rng.uniform(0, 7, (count, 2)), rng.normal(size=(count, 128))
    for frame in itertools.count():
        if frame % 10 == 0:
            who = rng.integers(count)
            phases[who], looks[who] = rng.uniform(0, 7, 2), rng.normal(size=128)
        corners = 300 * np.sin(phases + np.array([0.01, 0.007]) * frame) + rng.normal(
            size=(count, 2)
        )
        boxes = np.hstack([corners, corners + np.array([40, 100])])
        yield Detections(boxes, np.ones(count), looks + rng.normal(0, 0.3, looks.shape))


def on_pets() -> Iterator[Target]:
    if "OPENTRAJ" not in os.environ or not pets.VIDEO.exists():
        yield Target("PETS 2009 not run: it needs OPENTRAJ, and Debian's opencv-doc", 0, "")
        return
    with tempfile.TemporaryDirectory() as work:
        (clip,) = fairmot.read_sequences(pets.write_sequence(Path(work)))
        seen, unseen = clip.halves()
        torch.manual_seed(0)
        model = FairMOT(backbone="resnet18.a1_in1k", scale=fairmot.fitting_scale([seen]))
        start = time.perf_counter()
        list(fairmot.train(model, STEPS, data=[seen]))
        yield Target("PETS 2009: training", (time.perf_counter() - start) / 60, "min", at_most=60)
        found = [detect(model, frame[None], threshold=THRESHOLD)[0] for frame in unseen.frames()]
    ours = score([(unseen.truth, track(found))])
    by_overlap = (track(found, Tracker(appearance=False, min_iou=least)) for least in (0.1, 0.3))
    baseline = min(
        (score([(unseen.truth, one)]) for one in by_overlap), key=lambda s: s["switches"]
    )
    for name, value in baseline.items():
        yield Target(f"Overlap alone: {name}", value, "")
    for name, value in ours.items():
        fewer = baseline[name] - 1 if name == "switches" else None
        yield Target(f"FairMOT: {name}", value, "", 0.8 if name == "MOTA" else None, fewer)


def run() -> Iterator[Target]:
    frames = list(itertools.islice(crowd(), 500))
    if len(track(frames)) < 0.98 * 20 * len(frames):
        raise AssertionError("the tracker does not follow the crowd that it is timed on")
    seconds = median_seconds({"track": lambda: track(frames)}, rounds=5)["track"]
    yield Target("Association, 20 objects", len(frames) / seconds, "frames/s", at_least=300)

    tracker, held = Tracker(), []
    tracemalloc.start()
    try:
        for number, frame in enumerate(itertools.islice(crowd(), 10_000), 1):
            tracker.update(frame)
            if number % 1000 == 0:
                gc.collect()
                held.append(tracemalloc.get_traced_memory()[0] / 1000)
    finally:
        tracemalloc.stop()
    yield Target("Memory held after 1,000 frames", held[0], "kB")
    yield Target("Memory held after 10,000 frames", held[-1], "kB")
    yield Target("Largest reading over the first", max(held) / held[0], "x", at_most=1.2)
    yield from on_pets()
