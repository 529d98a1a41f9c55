"""What NanGuard adds to a healthy step of ResNet-18, beside torch's anomaly mode."""

import itertools
import statistics
import time
import warnings
from collections.abc import Iterator
from unittest import mock

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

from benchmarks.measure import Target
from torchbook.recipes.training.nan_hunt import NanGuard


def _ratios(batch: int, side: int) -> dict[str, float]:
    """The median of each round's own ratio: a few percent would drown in a slow spell."""
    torch.manual_seed(0)
    model = torchvision.models.resnet18()
    optimizer = torch.optim.AdamW(model.parameters())
    x, y = torch.randn(batch, 3, side, side), torch.randint(1000, (batch,))
    guard = NanGuard(model, optimizer)

    def loss(x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(model(x), y)

    def plain() -> None:
        loss(x, y).backward()
        optimizer.step()

    def guarded() -> None:
        guard.backward(loss, x, y)
        guard.step()

    def anomaly() -> None:
        with warnings.catch_warnings(action="ignore"), torch.autograd.detect_anomaly():
            plain()

    ways = {"NanGuard": guarded, "plain": plain, "detect_anomaly": anomaly}
    times: dict[str, list[float]] = {name: [] for name in ways}
    for order in [ways, *itertools.permutations(ways), *itertools.permutations(ways)]:
        for name in order:  # each leaves the allocator in another state for the next
            optimizer.zero_grad()
            start = time.process_time()
            ways[name]()
            times[name].append(time.process_time() - start)
    with mock.patch.object(optimizer, "step"):
        for _ in range(len(times["plain"])):
            start = time.process_time()
            guard.backward(lambda x, y: torch.zeros((), requires_grad=True), x, y)
            guard.step()
            times.setdefault("NanGuard's own work", []).append(time.process_time() - start)
    base = times.pop("plain")[1:]
    return {
        name: statistics.median(a / b for a, b in zip(seconds[1:], base, strict=True))
        for name, seconds in times.items()
    }


def run() -> Iterator[Target]:
    targets = {"NanGuard": 1.05, "NanGuard's own work": 0.05}
    for batch, side, limits in [(16, 224, targets), (32, 32, {})]:
        for name, ratio in _ratios(batch, side).items():
            what = f"{name} over a plain step, {batch} images of {side} x {side}, CPU time"
            yield Target(what, ratio, "x", at_most=limits.get(name))
