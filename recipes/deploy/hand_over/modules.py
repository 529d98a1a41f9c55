"""The check of a file that was exported from a module, with its loop if it carries state."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..compare_models import (
    Eager,
    Example,
    Feeds,
    Ranges,
    Signature,
    Tensors,
    carry,
    is_weak,
    map_tensors,
    outputs_of,
    shallow_twin,
)
from ..onnx_inspect import Summary
from .bounds import FEW_WITNESSES, MORE_WITNESSES, Bounded, recorded
from .choosing import FEWEST, Choice, affordable, fitted, in_turn
from .folder import Check, File, opened, require_free, write
from .guards import Guards
from .records import Record, call_of, probe_of
from .strength import telling
from .synthetic import ATTEMPTS, synthetic

REFERENCE = "the PyTorch model"
_DECIDING = 6
_CALLS = (12, 5, 2)
"""A table of positions, or a range, may end a loop early."""


class _AsFile(nn.Module):
    """Takes and returns tensors under the file's names."""

    def __init__(self, model: nn.Module, signature: Signature, summary: Summary) -> None:
        super().__init__()
        self.model, self._signature = model, signature
        self._takes = [value.name for value in summary.inputs]
        self._returns = [value.name for value in summary.outputs]

    def forward(self, **inputs: torch.Tensor) -> Tensors:
        result = self._signature.call(self.model, (inputs[name].clone() for name in self._takes))
        return dict(zip(self._returns, outputs_of(result).values(), strict=True))


class _Looped(nn.Module):
    def __init__(self, step: _AsFile, state: Feeds) -> None:
        super().__init__()
        self.step, self._state = step, state

    def forward(self, calls: list[Tensors]) -> list[Tensors]:
        return [outputs for _, outputs in carry(lambda x: self.step(**x), self._state, {}, calls)]


class _Recorder:
    def __init__(self, module: _AsFile, example: Tensors, summary: Summary) -> None:
        self._module, self._returns = module, [value.name for value in summary.outputs]
        self._takes = list(example)
        self.eager = Eager(module, Signature(module, example))
        usual = self.eager(example)
        self._has_nan = any(one.isnan().any() for one in usual.values())
        self._usual = {
            name: float(one.abs().nan_to_num(0, 0, 0).max())
            for name, one in usual.items()
            if one.numel() and one.is_floating_point()
        }
        self.usage = self._renamed(self.eager.usage)
        stored = sum(one.nbytes for one in [*example.values(), *usual.values()])
        self.count = affordable(self.usage, summary.weight_bytes, stored)
        self.witnesses = MORE_WITNESSES if self.count > FEWEST else FEW_WITNESSES

    def _renamed(self, usage: Any) -> Any:
        """A signature spells a name such as "input.1" in its own way."""
        names = dict(zip(self.eager.signature.inputs, self._takes, strict=True))
        return replace(usage, indices={names[name]: n for name, n in usage.indices.items()})

    def answers(self, eager: Eager, inputs: Tensors) -> bool:
        try:
            outputs = eager(inputs)
        except Exception:  # whatever the model raises, this input is not its kind
            return False
        overflows = any((one.isnan() | (one == torch.inf)).any() for one in outputs.values())
        return not is_weak(outputs) and (self._has_nan or not overflows)

    def record(
        self, probe: Record, eager: Eager, inputs: Tensors, sessions: Sequence[Any]
    ) -> Record | None:
        def placed(bounded: Mapping[str, Bounded]) -> dict[tuple[int, str], Bounded]:
            count = len(self._returns)
            return {
                (place // count, self._returns[place % count]): bounded[name]
                for place, name in enumerate(eager(inputs))
                if name in bounded
            }

        recorded(probe, eager, inputs, placed, sessions, self.witnesses, self._usual)
        return probe if telling([probe]) else None

    def loops(self, base: Tensors, state: Feeds) -> Iterator[list[tuple[Record, Eager]]]:
        """For each first state, its runs from the longest to the shortest."""
        looped, carried = _Looped(self._module, state), {*state.values()}
        draws = (synthetic(base, self.usage.indices, n) for n in range(1, ATTEMPTS))
        taken = itertools.cycle([one for one in draws if self.answers(self.eager, one)] or [base])
        later = [
            {name: tensor for name, tensor in draw.items() if name not in carried}
            for draw in itertools.islice(taken, max(_CALLS) - 1)
        ]
        zeros = base | {name: torch.zeros_like(base[name]) for name in carried}
        for start, first in {"a state of zeros": zeros, "another state": base}.items():
            calls = [call_of(first)] + [
                call_of(one | {n: {"call": before, "output": o} for o, n in state.items()})
                for before, one in enumerate(later)
            ]
            yield [
                (
                    probe_of(f"{count} calls from {start}", [{**one} for one in calls[:count]]),
                    Eager(looped, Signature(looped, ([first, *later][:count],))),
                )
                for count in _CALLS
            ]


def plain(model: nn.Module) -> nn.Module:
    """A copy in eval mode on the CPU, which shares the weights if they are there already."""
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    return shallow_twin(model).eval().cpu()


def write_check(
    model: nn.Module,
    example: Example,
    file: File,
    folder: File,
    *,
    more_examples: Sequence[Example] = (),
    conditions: Sequence[str] = (),
    ranges: Ranges | None = None,
    state: Feeds | None = None,
    samples: bool = False,
    progress: Callable[[str], object] | None = None,
) -> Check:
    """Write a check to `folder` that holds `file` to what `model` computes, in eval mode.

    The file has an input for each tensor of `example`, and the model's outputs, both in order.
    The probes are synthetic, unless `samples` lets the example and `more_examples` be stored too.
    `ranges` and `state` are those of the export, and `conditions` come from its report. `progress`
    is given the name of each probe.

    Nothing is written on an error. That is Mismatch if the file fails the check here, ValueError
    if no check could fail or fit into 10 MB, and FileExistsError as for `require_free`.
    """
    require_free(folder)
    (summary,), sessions = opened([file])
    model, ranges, guards = plain(model), ranges or {}, Guards(sessions, conditions)
    signature = Signature(model, map_tensors(example, torch.Tensor.cpu))
    given = [Signature(model, one).inputs for one in (example, *more_examples)]
    given = [fitted({n: one[n] for n in signature.inputs}, summary, ranges) for one in given]

    with torch.compiler.set_stance("force_eager"), torch.random.fork_rng(devices=[]):
        recorder = _Recorder(_AsFile(model, signature, summary), given[0], summary)

        def record(probe: Record, eager: Eager, inputs: Tensors) -> Record | None:
            if progress:
                progress(probe["name"])
            if not recorder.answers(eager, inputs) or guards.stop(probe):
                return None
            return recorder.record(probe, eager, inputs, sessions)

        def single(name: str, inputs: Tensors) -> Record | None:
            return record(probe_of(name, [call_of(inputs)]), recorder.eager, inputs)

        def works(inputs: Tensors) -> bool:
            probe = probe_of("a random input", [call_of(inputs)])
            return recorder.answers(recorder.eager, inputs) and not guards.stop(probe)

        choice = Choice(given[0], summary, recorder.usage, works, given * samples)
        probes = []
        for runs in recorder.loops(choice.base, state) if state else ():
            made = (record(probe, eager, eager.signature.inputs) for probe, eager in runs)
            probes += [next(filter(None, made), None)]
        if state and not any(probes):
            raise ValueError("the model or a guard rejects every loop from a made-up state")
        # A model that decides by values has paths that only other ranges reach.
        count = max(recorder.count, _DECIDING * recorder.usage.decides)
        probes += in_turn(choice.sources(varied=count > FEWEST), single, count + samples)
    chosen = [*filter(None, probes), *guards.probes(choice.suspects(conditions))]
    facts: Any = {"reference": REFERENCE, "conditions": conditions, "samples": samples}
    return write(folder, chosen, [summary], sessions, **facts)
