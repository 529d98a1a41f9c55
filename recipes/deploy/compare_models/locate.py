"""Find the first step of a reference that a candidate does not reproduce.

Every tensor that the reference computes is looked for, by value, among the candidate's. That needs
no names in common, so it serves an export by either exporter, and a port too.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .places import Place, current_place
from .trees import map_tensors, storage_of, tensors_in

_TOLERANCE, _GLANCE = 1e-4, 64
"""The first was chosen as five times what the judge allows any float32 value."""
_MOST_REPLAYS = 200
_Values = Mapping[int, Sequence[Tensor]]
"""The results of steps, by the steps' numbers."""
_ByCount = Mapping[int, list[Tensor]]
"""The candidate's tensors, flattened, by their number of elements."""
_JOINS = {"cat", "concat", "concatenate", "stack", "hstack"}


@dataclass(frozen=True)
class Step:
    """One operation of a subject, and the earlier steps whose results it read."""

    operation: str
    place: Place
    values: Sequence[Tensor]
    parents: Sequence[int]
    replay: Callable[[_Values], Sequence[Tensor]] | None = field(default=None, repr=False)
    """Computes `values` again, from other results of its parents."""


@dataclass(frozen=True)
class Layer:
    """A step of the reference, and how near the candidate comes to its result."""

    operation: str
    place: Place
    error: float
    """Against the nearest tensor of the candidate, as a share of the result's typical size."""
    differs: bool
    """False also for a step that the candidate fused with a later one that it gets right."""


class StepWatch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self._writers: dict[int, tuple[int, int, Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").partition(".")[0]
        operands = {storage_of(t): t._version for t in tensors_in([args, kwargs])}
        result = func(*args, **kwargs)
        outputs = tensors_in(args[0] if name == "__setitem__" else result)
        written = [
            t for t in outputs if storage_of(t) and operands.get(storage_of(t)) != t._version
        ]
        if written and (place := current_place()):
            parents = [self._writers[memory][0] for memory in operands if memory in self._writers]
            values = [tensor.detach().to("cpu", copy=True) for tensor in written]
            writers = {at: self._writers[at] for at in operands if at in self._writers}
            replay = partial(_replay, func, (args, kwargs), writers)
            self._writers |= {storage_of(t): (len(self.steps), n, t) for n, t in enumerate(written)}
            self.steps.append(Step(name.strip("_"), place, values, parents, replay))
        return result


def _replay(
    func: Any, operands: Any, writers: Mapping[int, tuple[int, int, Tensor]], results: _Values
) -> list[Tensor]:
    def rebuilt(operand: Tensor) -> Tensor:
        """An operand may be a view of what its parent wrote, and the call may write to it."""
        if storage_of(operand) not in writers:
            return operand.detach().clone()
        step, position, written = writers[storage_of(operand)]
        memory = operand.untyped_storage().clone()
        whole, view = (
            t.new_empty(0).set_(memory, t.storage_offset(), t.shape, t.stride())
            for t in (written, operand)
        )
        whole.copy_(results[step][position].reshape(written.shape))
        return view

    args, kwargs = map_tensors(operands, rebuilt)
    result = func(*args, **kwargs)
    return [t.cpu() for t in tensors_in(args[0] if result is None else result)]


def _flat(tensor: Tensor) -> Tensor:
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return real.flatten()


def _plain(tensor: Tensor) -> Tensor:
    return tensor.double().nan_to_num(1e100, 1e100, -1e100)


def _nearest(wanted: Tensor, others: list[Tensor]) -> tuple[float, Tensor]:
    """The least error among `others`, and the one that has it."""
    glance = slice(None, None, len(wanted) // _GLANCE + 1)
    seen = _plain(wanted[glance])
    ranked = sorted(others, key=lambda other: float((_plain(other[glance]) - seen).abs().sum()))
    if not wanted.is_floating_point():
        if any(torch.equal(_plain(one), _plain(wanted)) for one in ranked):
            return 0.0, wanted
        return 1.0, ranked[0] if ranked else wanted
    sizes = _plain(wanted).abs()
    ordinary = sizes[(sizes > 0) & (sizes < 5000)]
    sizes += float(ordinary.square().mean().sqrt()) if len(ordinary) else 1.0
    found = [
        (float(((_plain(one) - _plain(wanted)).abs() / sizes).max()), one) for one in ranked[:4]
    ]
    return min(found, key=lambda pair: pair[0], default=(math.inf, wanted))


def _match(reference: Sequence[Step], by_count: _ByCount) -> list[Layer]:
    errors, kept = [], []
    for step in reference:
        values = [_flat(value) for value in step.values if value.numel()]
        errors.append(max((_nearest(one, by_count[len(one)])[0] for one in values), default=0))
        eps = max((torch.finfo(v.dtype).eps for v in values if v.is_floating_point()), default=0)
        kept.append(errors[-1] <= max(_TOLERANCE, 10 * eps))
    # Exporters fuse and fold steps, so a step counts as kept if a later one that used it is.
    for index, step in reversed(list(enumerate(reference))):
        if kept[index] and (step.operation not in _JOINS or not errors[index] > 1e-6):
            for parent in step.parents:
                kept[parent] = True
    rows = zip(reference, errors, kept, strict=True)
    return [Layer(step.operation, step.place, error, not same) for step, error, same in rows]


def _explains(reference: Sequence[Step], path: list[int], by_count: _ByCount) -> bool:
    """Whether the candidate's result for the first step of `path`, taken through the reference's
    other steps, brings about the candidate's error in the last."""
    theirs = {
        index: [_nearest(one, by_count[len(one)])[1] for one in map(_flat, reference[index].values)]
        for index in (path[0], path[-1])
    }
    results = {index: step.values for index, step in enumerate(reference)}
    results[path[0]] = theirs[path[0]]
    try:
        for index in path[1:]:
            replay = reference[index].replay
            results[index] = replay(results) if replay else reference[index].values
        right, seen, replayed = (
            _plain(torch.cat([_flat(value) for value in values]))
            for values in (reference[path[-1]].values, theirs[path[-1]], results[path[-1]])
        )
        error, effect = seen - right, replayed - right
        worst = error.abs().argmax()
    except Exception:  # a step that cannot be run again shifts no blame
        return False
    # Several steps may share the blame, so a quarter of the error is enough.
    return bool(
        effect[worst] / error[worst] > 1 / 4 and effect.abs().max() < 4 * error[worst].abs()
    )


def _origin(reference: Sequence[Step], layers: list[Layer], by_count: _ByCount, last: int) -> int:
    """An error may be too small to see until a later step, such as a logarithm, magnifies it."""
    origin, paths, seen = last, [[last]], set[int]()
    for path in itertools.islice(paths, _MOST_REPLAYS):
        for parent in sorted({*reference[path[0]].parents} - seen):
            seen.add(parent)
            if explains := _explains(reference, [parent, *path], by_count):
                origin = min(origin, parent)
            if explains or layers[parent].error > _TOLERANCE:  # it may be fused, with no result
                paths.append([parent, *path])
    return origin


def locate(
    reference: Sequence[Step], candidate: Sequence[Step]
) -> tuple[list[Layer], Layer | None]:
    """A `Layer` for each step of the reference, and the one where the difference starts.

    Both arguments come from `steps(inputs)` of a subject, for the same inputs. The `candidate`'s
    steps need not match one to one. The second result is None if no step differs.
    """
    by_count = defaultdict(list)
    for value in (value for step in candidate for value in map(_flat, step.values)):
        by_count[len(value)].append(value)
    layers, needed = _match(reference, by_count), {len(reference) - 1}
    for index in reversed(range(len(reference))):
        needed.update(reference[index].parents if index in needed else [])
    # A constant that was folded away is lost too, so prefer a step that continues kept work.
    ranks = [
        (index not in needed, not reference[index].parents and index > 0, index)
        for index, layer in enumerate(layers)
        if layer.differs
    ]
    # The judge is stricter than a step's tolerance, so a fault may show only faintly, at the end.
    if not candidate or not (ranks or (layers and layers[-1].error > _TOLERANCE / 10)):
        return layers, None
    origin = _origin(reference, layers, by_count, min(ranks)[-1] if ranks else len(layers) - 1)
    layers[origin] = replace(layers[origin], differs=True)
    return layers, layers[origin]
