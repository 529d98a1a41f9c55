"""Find the first step of a reference that a candidate does not reproduce.

Every tensor that the reference computes is looked for, by value, among the candidate's. That needs
no names in common, so it serves an export by either exporter, and a port too.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .places import Place, current_place
from .trees import tensors_in

_TOLERANCE, _GLANCE = 1e-4, 64
_JOINS = {"cat", "concat", "concatenate", "stack", "hstack"}


@dataclass(frozen=True)
class Step:
    """One operation of a subject, and the earlier steps whose results it read."""

    operation: str
    place: Place
    values: Sequence[Tensor]
    parents: Sequence[int]


@dataclass(frozen=True)
class Layer:
    """A step of the reference, and how near the candidate comes to its result."""

    operation: str
    place: Place
    error: float
    """Against the nearest tensor of the candidate, as a share of the result's typical size."""
    differs: bool
    """False also for a step that the candidate fused with a later one that it gets right."""


class Recording(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self._writers: dict[int, tuple[int, Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").partition(".")[0]
        operands = {_memory(t): t._version for t in tensors_in([args, kwargs])}
        result = func(*args, **kwargs)
        outputs = tensors_in(args[0] if name == "__setitem__" else result)
        written = [t for t in outputs if _memory(t) and operands.get(_memory(t)) != t._version]
        if written and (place := current_place()):
            parents = [self._writers[memory][0] for memory in operands if memory in self._writers]
            values = [tensor.detach().to("cpu", copy=True) for tensor in written]
            self.steps.append(Step(name.strip("_"), place, values, parents))
            self._writers.update((_memory(t), (len(self.steps) - 1, t)) for t in written)
        return result


def _memory(tensor: Tensor) -> int:
    plain = tensor.layout == torch.strided and not tensor.is_nested and tensor.numel()
    return tensor.untyped_storage().data_ptr() if plain else 0


def _flat(tensor: Tensor) -> Tensor:
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return real.flatten()


def _error(wanted: Tensor, others: list[Tensor]) -> float:
    def plain(tensor: Tensor) -> Tensor:
        return tensor.double().nan_to_num(1e100, 1e100, -1e100)

    glance = slice(None, None, len(wanted) // _GLANCE + 1)
    seen = plain(wanted[glance])
    ranked = sorted(others, key=lambda other: float((plain(other[glance]) - seen).abs().sum()))
    if not wanted.is_floating_point():
        return float(not any(torch.equal(plain(other), plain(wanted)) for other in ranked))
    sizes = plain(wanted).abs()
    ordinary = sizes[(sizes > 0) & (sizes < 5000)]
    sizes += float(ordinary.square().mean().sqrt()) if len(ordinary) else 1.0
    errors = (((plain(other) - plain(wanted)).abs() / sizes).max() for other in ranked[:4])
    return min(map(float, errors), default=math.inf)


def _match(reference: Sequence[Step], candidate: Sequence[Step]) -> list[Layer]:
    by_count = defaultdict(list)
    for value in (value for step in candidate for value in map(_flat, step.values)):
        by_count[len(value)].append(value)
    errors, kept = [], []
    for step in reference:
        values = [_flat(value) for value in step.values if value.numel()]
        errors.append(max((_error(value, by_count[len(value)]) for value in values), default=0))
        eps = max((torch.finfo(v.dtype).eps for v in values if v.is_floating_point()), default=0)
        kept.append(errors[-1] <= max(_TOLERANCE, 10 * eps))
    # Exporters fuse and fold steps, so a step counts as kept if a later one that used it is.
    for index, step in reversed(list(enumerate(reference))):
        if kept[index] and (step.operation not in _JOINS or not errors[index] > 1e-6):
            for parent in step.parents:
                kept[parent] = True
    rows = zip(reference, errors, kept, strict=True)
    return [Layer(step.operation, step.place, error, not same) for step, error, same in rows]


def locate(
    reference: Sequence[Step], candidate: Sequence[Step]
) -> tuple[list[Layer], Layer | None]:
    """A `Layer` for each step of the reference, and the first of them that differs.

    Both arguments come from `steps(inputs)` of a subject, for the same inputs. The `candidate`'s
    steps need not match one to one. The second result is None if no step differs.
    """
    layers, needed = _match(reference, candidate), {len(reference) - 1}
    for index in reversed(range(len(reference))):
        needed.update(reference[index].parents if index in needed else [])
    # A constant that was folded away is lost too, so prefer a step that continues kept work.
    ranks = [
        (index not in needed, not reference[index].parents and index > 0, index)
        for index, layer in enumerate(layers)
        if layer.differs
    ]
    return layers, layers[min(ranks)[-1]] if ranks and candidate else None
