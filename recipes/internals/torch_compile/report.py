"""Compile a copy of a model, and say what happened."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn
from torch._dynamo.utils import counters

from ...deploy.compare_models import (
    Close,
    Eager,
    Example,
    Fault,
    Signature,
    is_weak,
    not_finite,
    shallow_twin,
    tensors_in,
)
from .causes import Problem
from .listening import listening

_MOST_PASSES, _ROUNDS = 24, 9
Verdict = Literal["same", "different", "not compared"]


@dataclass(frozen=True)
class Report:
    """What `compile_report` found. Print it."""

    problems: list[Problem]
    graphs: int
    """How many the first call was cut into. The best is 1."""
    gave_up: bool
    """Some code was recompiled so often that torch stopped, and left it to run eagerly."""
    warm_up: float
    """Seconds until a pass over the examples compiled nothing more."""
    eager: float
    compiled: float
    """`eager` and `compiled` are the median seconds of a call, after the warm-up."""
    verdict: Verdict
    """Whether the compiled model's outputs on the examples are eager's, up to rounding."""
    note: str

    @property
    def speedup(self) -> float:
        """Eager's time over the compiled model's. Above 1, compiling helps."""
        return self.eager / self.compiled

    def __str__(self) -> str:
        lines = [
            f"Graphs:  {self.graphs}",
            f"Speed:   {self.speedup:.2f} times eager's: {self.compiled * 1e3:.3g} ms a call "
            f"against {self.eager * 1e3:.3g}, after {self.warm_up:.1f} s of warm-up",
            f"Outputs: {self.verdict}: {self.note}",
        ]
        if self.gave_up:
            lines.append("Torch reached its limit of recompiles, and now runs some of it eagerly.")
        return "\n".join([*lines, *map(str, self.problems)])


def _graphs() -> int:
    return counters["stats"]["unique_graphs"]


def _caller(model: Any, signature: Signature, training: bool) -> Callable[[], float]:
    """A function that calls `model` on the example, and returns the seconds that it took."""
    tensors = [*signature.inputs.values(), *model.parameters(), *model.buffers()]
    devices = {one.device for one in tensors if one.device.type not in ("cpu", "meta")}

    def wait() -> None:
        for device in devices:
            torch.accelerator.synchronize(device)

    def timed() -> float:
        inputs = [
            t.detach().clone().requires_grad_(t.requires_grad) for t in signature.inputs.values()
        ]
        wait()
        start = time.perf_counter()
        with torch.set_grad_enabled(training):
            result = signature.call(model, inputs)
        if training:
            outputs = [one for one in tensors_in(result) if one.requires_grad]
            if not outputs:
                raise ValueError("no output has a gradient, so there is no training to measure")
            torch.autograd.backward(outputs, [torch.ones_like(one) for one in outputs])
        wait()
        return time.perf_counter() - start

    return timed


def _compare(
    model: nn.Module, signature: Signature, options: dict[str, Any]
) -> tuple[Verdict, str]:
    reference, inputs = Eager(model, signature), signature.inputs
    wanted, again = (reference.run(inputs, model=shallow_twin(model)) for _ in range(2))
    if Close(tolerance=1e-3)(wanted, again, ()).fault:
        return "not compared", "the model gives other outputs on each call"
    fresh: Any = torch.compile(shallow_twin(model), **options)  # with the reference's state
    judgement = Close()(wanted, reference.run(inputs, model=fresh), reference.witnesses(inputs))
    if judgement.fault is Fault.VALUES and next(reference.witnesses(inputs), None) is None:
        return "not compared", f"{judgement.note}, and rounding's share could not be measured"
    if judgement.fault:
        return "different", judgement.note
    if is_weak(wanted) and (why := not_finite(wanted, inputs, model.state_dict())):
        return "not compared", why
    if is_weak(wanted) or judgement.open_share > 0.9:
        return "not compared", "the outputs are all near zero or left to ties, which shows nothing"
    return "same", "only rounding differs, on the examples"


def compile_report(
    model: nn.Module, examples: list[Example], *, training: bool = False, **options: Any
) -> Report:
    """Compile a copy of `model`, call it on `examples` until it settles, and time it beside eager.

    Each example is a tensor, a tuple of arguments or a dict of them. Give a few that differ as your
    real inputs do, or the recompiles will not show. `training` times a forward and a backward pass
    in training mode, in place of inference. `options` go to `torch.compile`.

    This clears torch.compile's caches in memory, so other compiled models will compile again.

    Raises TypeError for a function or a compiled model, and ValueError if there is no example, or
    no gradient to train with.
    """
    if not isinstance(model, nn.Module) or hasattr(model, "_orig_mod"):
        raise TypeError("pass the nn.Module itself, and not a function or a compiled model")
    if not isinstance(examples, list) or not examples:
        raise ValueError("examples must be a list with at least one example, such as [x]")
    plain, twin = (shallow_twin(model).train(training) for _ in range(2))
    signatures = [Signature(model, example) for example in examples]
    eager = [_caller(plain, one, training) for one in signatures]
    for call in eager:  # the model's own errors should come without Dynamo's around them
        call()
    torch.compiler.reset()
    try:
        with listening() as listener:
            optimized, start = torch.compile(twin, **options), _graphs()
            compiled = [_caller(optimized, one, training) for one in signatures]
            warm_up, graphs = compiled[0](), _graphs() - start
            for _ in range(_MOST_PASSES):
                before, seconds = counters["frames"]["total"], sum(call() for call in compiled * 2)
                if counters["frames"]["total"] == before:
                    break
                warm_up += seconds
            sides = eager, compiled
            times = [[statistics.mean(c() for c in side) for side in sides] for _ in range(_ROUNDS)]
            problems, gave_up = listener.problems, listener.gave_up
            verdicts: list[tuple[Verdict, str]]
            if _graphs() == start:
                verdicts = [("not compared", "nothing was compiled")]
            elif training:
                verdicts = [("not compared", "only inference is compared")]
            else:
                arrived = shallow_twin(model).eval()
                verdicts = [_compare(arrived, one, options) for one in signatures]
    finally:
        torch.compiler.reset()
    worst = min(verdicts, key=lambda one: ("different", "not compared", "same").index(one[0]))
    eager_time, compiled_time = map(statistics.median, zip(*times, strict=True))
    return Report(problems, graphs, gave_up, warm_up, eager_time, compiled_time, *worst)
