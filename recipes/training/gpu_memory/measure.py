"""Run a step for real, and ask the allocator."""

import itertools
import json
import os
import tempfile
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

    `example`, `batch_size`, `loss`, `optimizer` and `accumulate` are as for `estimate_step`. This
    includes the kernels' own scratch space. Raises ValueError for a model on any other device.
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
