"""Pair the weights of two sides, and find those that differ where no probe has looked.

Probes read a few rows of a large table, so they cannot find the one that is wrong. The weights can.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from .judge import OWN_SHARE, UNWITNESSED, Close
from .probes import Probe
from .signature import Tensors
from .usage import FEW

_GLANCE = 256
_BEYOND_NOISE = Close(UNWITNESSED[torch.float32])
_WHOLE = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class Weighted(Protocol):
    def __call__(self, inputs: Tensors) -> Tensors: ...

    def with_weight(self, name: str, value: Tensor) -> Callable[[Tensors], Tensors]: ...


@dataclass(frozen=True, eq=False)
class Difference:
    """A weight that both sides have, with other values. Each pair has the reference's first."""

    names: tuple[str, str]
    values: tuple[Tensor, Tensor]
    is_transposed: bool
    rows: list[int]
    """The rows of the reference's weight that differ, the worst first."""

    def __str__(self) -> str:
        count = f"{len(self.rows):,} of its {len(self.values[0]):,} rows"
        return f"{self.names[0]} differs in {count}, most in row {self.rows[0]}"

    def _moved(self, side: int) -> Tensor:
        """Towards the other side's, and at least by a typical value, to stand out from rounding."""
        own, other = self.values[side], self.values[1 - side]
        other = (other.T if self.is_transposed else other).to(own.dtype)
        if not own.is_floating_point():
            return other
        differs = _gaps(own, other) > 0
        step = (other - own).where(differs, 0)
        factor = max(_typical(own) / (float(step.abs().max()) or 1), 1)
        return own + step * factor if step.isfinite().all() else other.where(differs, own)

    def shows(self, subject: Weighted, probes: Iterable[Probe], side: int = 0) -> bool:
        """Whether any of `probes` depends on the values that differ, in `subject`."""
        changed = subject.with_weight(self.names[side], self._moved(side))
        for inputs in (probe.make() for probe in probes):
            expected = subject(inputs)
            try:
                if _BEYOND_NOISE(expected, changed(inputs), ()).fault:
                    return True
            except (RuntimeError, IndexError):  # it ran with its own values, so it does read these
                return True
        return False


def _typical(weight: Tensor) -> float:
    return float(weight.nan_to_num(0, 0, 0).abs().mean(dtype=torch.float32))


def _gaps(first: Tensor, second: Tensor) -> Tensor:
    """How far each element is from the other's, and zero where rounding explains that."""
    if not first.is_floating_point():
        return (first != second).float()
    share = max(OWN_SHARE[first.dtype], OWN_SHARE[second.dtype])
    wide = torch.float64 if first.dtype == second.dtype == torch.float64 else torch.float32
    first, second = first.to(wide), second.to(wide)
    same = torch.isclose(first, second, share, share * _typical(first), equal_nan=True)
    return (first - second).abs().nan_to_num(torch.inf).masked_fill(same, 0)


def _comparable(weights: Tensors) -> Tensors:
    """A few integers are shapes and axes, and an exporter's names for those mean nothing."""
    return {
        name: weight
        for name, weight in weights.items()
        if (weight.dim() and weight.numel() and weight.dtype in OWN_SHARE)
        or (weight.numel() > FEW and weight.dtype in _WHOLE)
    }


def _partner(name: str, weight: Tensor, others: Tensors) -> tuple[str, bool] | None:
    """The nearest of those with its name or most of its values, unless one is equal to it."""
    places = torch.randint(weight.numel(), (_GLANCE,), generator=torch.Generator().manual_seed(0))
    glance, found = torch.unravel_index(places, weight.shape), {}
    for key, other in sorted(others.items(), key=lambda one: one[0] != name):
        for is_transposed in (False, True)[: 1 + (other.dim() == 2)]:
            view = other.T if is_transposed else other
            if (view.shape, view.is_floating_point()) != (weight.shape, weight.is_floating_point()):
                continue
            if key == name or _gaps(weight[glance], view[glance]).count_nonzero() < _GLANCE / 2:
                if torch.equal(weight, view) or not (count := _gaps(weight, view).count_nonzero()):
                    return None
                found[key, is_transposed] = int(count)
    return min(found, key=found.__getitem__, default=None)


def differing_weights(reference: Tensors, candidate: Tensors) -> Iterator[Difference]:
    """The weights that have a partner on the other side, and differ from it.

    Two weights of one shape, as they are or transposed, are paired by their name or by most of
    their values. Each side looks for partners, as a file may hold a tied weight twice.
    """
    ours, theirs = _comparable(reference), _comparable(candidate)
    pairs = [(name, *to) for name, one in ours.items() if (to := _partner(name, one, theirs))]
    pairs += [(to[0], n, to[1]) for n, one in theirs.items() if (to := _partner(n, one, ours))]
    for name, key, is_transposed in dict.fromkeys(pairs):
        gaps = _gaps(ours[name], theirs[key].T if is_transposed else theirs[key])
        worst = gaps.reshape(len(gaps), -1).amax(1).sort(descending=True, stable=True)
        if rows := worst.indices[worst.values > 0].tolist():
            yield Difference((name, key), (ours[name], theirs[key]), is_transposed, rows)


def require_shown(hidden: Sequence[Difference]) -> None:
    """Raise ValueError if some weights differ and no probe depends on them."""
    if hidden:
        more = f" (and so for {len(hidden) - 1:,} more weights)" * (len(hidden) > 1)
        raise ValueError(
            f"the outputs match, but the weight {hidden[0]}, and no probe depends on those values"
            f"{more}, so the match proves nothing about them; give an example that does"
        )
