"""Run a step for real, and ask the allocator."""

import itertools
import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

from .step import Loss, MakeOptimizer, Step


def measure_step(
    model: nn.Module,
    example: Any,
    *,
    batch_size: int | None = None,
    loss: Loss | None = None,
    optimizer: MakeOptimizer = torch.optim.AdamW,
    accumulate: int = 1,
) -> int:
    """The peak bytes that PyTorch allocates to train a copy of `model`, on the CPU or on CUDA.

    It takes the arguments of `estimate_step`. Unlike an estimate, the peak includes the kernels'
    own scratch space. Raises ValueError for a model on any other device.
    """
    step = Step(model, example, batch_size, loss, optimizer, accumulate)
    device = next(model.parameters()).device
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"only a model on the CPU or on CUDA can be measured, not on {device}")
    if device.type == "cuda":
        with torch.random.fork_rng([device]):
            torch.cuda.reset_peak_memory_stats(device)
            before = torch.cuda.memory_allocated(device)
            _train(step)
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    recorder = profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True)
    with torch.random.fork_rng([]), recorder:
        _train(step)
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        recorder.export_chrome_trace(str(trace))
        events = json.loads(trace.read_bytes())["traceEvents"]
    memory = sorted((e for e in events if e.get("name") == "[memory]"), key=lambda e: e["ts"])
    return int(max(itertools.accumulate(event["args"]["Bytes"] for event in memory)))


@dataclass(frozen=True)
class Measurements:
    """What `measure_up_to` returns."""

    peak: int
    """Bytes at the batch size that was asked for. A lower bound, unless `peaks` has that size."""
    peaks: dict[int, int]
    """Bytes at each batch size that was run."""


def measure_up_to(
    model: nn.Module, example: Any, *, batch_size: int, most_bytes: int = 2**30, **options: Any
) -> Measurements:
    """Measure at batch 2, 4, 8 and so on to `batch_size`, or until a step takes `most_bytes`.

    From there, the line through the last two peaks is extended. That can fall short, as a larger
    batch may have its peak in another phase of the step. `options` go to `measure_step`.
    """
    peaks: dict[int, int] = {}
    size = 1
    while batch_size not in peaks and (len(peaks) < 2 or peaks[size] < most_bytes):
        size = min(2 * size, batch_size)
        peaks[size] = measure_step(model, example, batch_size=size, **options)
    if batch_size in peaks:
        return Measurements(peaks[batch_size], peaks)
    growth = (peaks[size] - peaks[size // 2]) * (batch_size - size) // (size // 2)
    return Measurements(peaks[size] + max(growth, 0), peaks)


def _train(step: Step) -> None:
    def real(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        tensor = tensor.detach()
        if tensor.shape == shape:
            return tensor.to(step.device, copy=True)
        return tensor[torch.arange(shape[0]) % len(tensor)].to(step.device)

    model, example = step.copied_model(real), step.copied_example(real)
    optimizer = step.new_optimizer(model)
    for _ in range(2):
        list(step.phases(model, example, optimizer))
