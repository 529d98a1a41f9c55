"""A fingerprint of every tensor of a run, in the order of computing, and the first that differs."""

import contextlib
import hashlib
import itertools
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import torch
from torch import Tensor, nn

_AFTER_AN_UPDATE = ("weight", "buffer", "optimizer state")


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)


def _fingerprint(value: Any) -> str:
    digest = hashlib.sha1()
    for tensor in _tensors(value):
        for part in tensor.unbind() if tensor.is_nested else [tensor]:
            flat = part.detach().to_dense().cpu().resolve_conj().flatten()
            digest.update(f"{part.dtype}{tuple(part.shape)}".encode())
            digest.update(
                flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().data
            )
    return digest.hexdigest()[:16]


@dataclass
class _Recorder:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    file: TextIO
    step: int

    def note(self, kind: str, name: str, value: Any) -> None:
        self.file.write(json.dumps([self.step, kind, name, _fingerprint(value)]) + "\n")

    def on_input(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.note("input", name, (args, kwargs))

    def on_output(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        self.note("output", name, output)

    def on_gradient(self, name: str, weight: Tensor) -> None:
        self.note("gradient", name, weight.grad)

    def before_update(self, *_: object) -> None:
        for number, group in enumerate(self.optimizer.param_groups):
            rate = torch.as_tensor(group.get("lr") or 0, dtype=torch.float64)
            self.note("learning rate", f"group {number}", rate)

    def after_update(self, *_: object) -> None:
        for name, weight in self.model.named_parameters():
            self.note("weight", name, weight)
        for name, buffer in self.model.named_buffers():
            self.note("buffer", name, buffer)
        for name, weight in self.model.named_parameters():
            self.note("optimizer state", name, sorted(self.optimizer.state.get(weight, {}).items()))
        self.file.flush()
        self.step += 1


@contextlib.contextmanager
def record(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    path: str | os.PathLike[str],
    *,
    steps_done: int = 0,
) -> Iterator[None]:
    """While inside, log a fingerprint of each input, output, gradient and weight to a new file.

    Steps count calls of `optimizer.step()` from 1, and step 0 is the state at the start. For a
    resumed run, give `steps_done`. Reading every tensor is slow: this is for finding a fault.
    Raises FileExistsError rather than replace a file. Give two such logs to `first_difference`.
    """
    with Path(path).open("x", encoding="utf-8") as file, contextlib.ExitStack() as hooks:
        recorder = _Recorder(model, optimizer, file, steps_done)
        recorder.after_update()
        for name, module in model.named_modules():
            on_input, on_output = (
                partial(recorder.on_input, name),
                partial(recorder.on_output, name),
            )
            hooks.enter_context(module.register_forward_pre_hook(on_input, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(on_output))
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                on_gradient = partial(recorder.on_gradient, name)
                hooks.enter_context(weight.register_post_accumulate_grad_hook(on_gradient))
        hooks.enter_context(optimizer.register_step_pre_hook(recorder.before_update))
        hooks.enter_context(optimizer.register_step_post_hook(recorder.after_update))
        yield


class _Entry(NamedTuple):
    step: int
    kind: str
    name: str
    fingerprint: str


@dataclass(frozen=True)
class Difference:
    """The first thing that two runs do not share."""

    step: int
    kind: str
    """input, output, gradient, learning rate, weight, buffer or optimizer state. It is "order" if
    the runs went on to different things, and "length" if one of them stopped."""
    name: str
    """Of the module or tensor. The model itself has an empty name."""

    def __str__(self) -> str:
        if self.kind in ("order", "length"):
            return f"step {self.step}: {self.name}"
        return f"step {self.step}: the {self.kind} of {self.name or 'the model'}"


def _read(path: str | os.PathLike[str]) -> list[_Entry]:
    try:
        lines = Path(path).read_text("utf-8-sig").split("\n")[:-1]  # a kill may cut the last one
        entries = [_Entry(*json.loads(line)) for line in lines if line.strip()]
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a log that record() wrote") from error
    if not entries or not all(isinstance(entry.step, int) for entry in entries):
        raise ValueError(f"{path} is not a log that record() wrote")
    return entries


def first_difference(
    first: str | os.PathLike[str], second: str | os.PathLike[str]
) -> Difference | None:
    """Where two logs of `record` first differ, or None if all their bits are equal.

    They are compared from the step at which the later one starts. Raises ValueError if a file is no
    such log, or if they share no step.
    """
    logs = [_read(first), _read(second)]
    start = max(log[0].step for log in logs)
    logs = [
        [e for e in log if e.step > start or (e.step == start and e.kind in _AFTER_AN_UPDATE)]
        for log in logs
    ]
    if not all(logs):
        raise ValueError(f"one log ends before step {start}, where the other starts")
    for a, b in itertools.zip_longest(*logs):
        if a is None or b is None:
            shorter = "first" if a is None else "second"
            return Difference((a or b).step, "length", f"equal so far, and the {shorter} log ends")
        if a[:3] != b[:3]:
            both = f"one run has the {a.kind} of {a.name!r}, the other the {b.kind} of {b.name!r}"
            return Difference(min(a.step, b.step), "order", both)
        if a != b:
            return Difference(*a[:3])
    if logs[0][-1].step == start:
        raise ValueError("the logs share no step, so their agreement shows nothing")
    return None
