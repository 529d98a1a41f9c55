"""Decide what fits, load it, and account for every name on both sides."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .files import CheckpointError, read_checkpoint
from .names import Entry, best_pairing, dotted, entries, leftovers
from .writing import write

Shape = tuple[int, ...]


@dataclass(frozen=True)
class LoadReport:
    """Each name in the model's state dict is in one of `loaded`, `missing` and `mismatched`."""

    loaded: list[str]
    missing: list[str]
    """In the model only."""
    unexpected: list[str]
    """In the checkpoint only."""
    mismatched: dict[str, tuple[Shape, Shape]]
    """In both, and left alone: the checkpoint's shape, then the model's."""
    removed_prefix: str
    added_prefix: str

    def __str__(self) -> str:
        total = len(self.loaded) + len(self.missing) + len(self.mismatched)
        shapes = [f"{name} {old} -> {new}" for name, (old, new) in self.mismatched.items()]
        groups = {"missing": self.missing, "unexpected": self.unexpected, "mismatched": shapes}
        heading = f"Loaded {len(self.loaded)} of {total} tensors"
        heading += f" from {self.removed_prefix}*" if self.removed_prefix else ""
        heading += f" into {self.added_prefix}*" if self.added_prefix else ""
        lines = [
            f"  {len(names)} {kind}: {_some(names)}" for kind, names in groups.items() if names
        ]
        return "\n".join([heading, *lines])


def load_matching(
    model: nn.Module,
    source: str | os.PathLike[str] | Mapping[str, Any],
    *,
    prefix: str | None = None,
) -> LoadReport:
    """Load each tensor of `source`, a file or a mapping, whose name and shape fit `model`.

    Nesting, wrappers and attribute prefixes are found; `prefix`, such as "state_dict.ema.", says
    where the weights are instead. The model keeps its devices and dtypes. If nothing fits, or on
    any other `CheckpointError`, the model is as it was.
    """
    found = _entries_of(source)
    state = model.state_dict(keep_vars=True)

    def counts(name: str, entry: Entry) -> bool:  # BatchNorm's counter fits any BatchNorm
        return _fits(state[name], entry.value) and not name.endswith("num_batches_tracked")

    pairing = best_pairing(found, list(state), counts, prefix)
    offered = {name: pairing.pairs[name].value for name in state if name in pairing.pairs}
    values = {name: value for name, value in offered.items() if _fits(state[name], value)}
    mismatched = {n: (_shape(v), _shape(state[n])) for n, v in offered.items() if n not in values}
    if not any(counts(name, entry) for name, entry in pairing.pairs.items()):
        raise CheckpointError(_why_nothing_fits(found, state, mismatched))

    loaded = _with_tied_names(state, values)
    write(model, state, values)
    return LoadReport(
        loaded=[name for name in state if name in loaded],
        missing=[name for name in state if name not in loaded and name not in mismatched],
        unexpected=leftovers(found, pairing),
        mismatched={name: shapes for name, shapes in mismatched.items() if name not in loaded},
        removed_prefix=dotted(pairing.removed),
        added_prefix=dotted(pairing.added),
    )


def _entries_of(source: object) -> list[Entry]:
    if not isinstance(source, str | os.PathLike | Mapping):
        hint = "; pass its state_dict()" if isinstance(source, nn.Module) else ""
        raise TypeError(f"source must be a path or a mapping, not {type(source).__name__}{hint}")
    checkpoint = source if isinstance(source, Mapping) else read_checkpoint(source)
    if found := list(entries(checkpoint)):
        return found
    raise CheckpointError(
        f"The checkpoint holds no named weights (it is of type {type(checkpoint).__name__}). "
        "Save model.state_dict()."
    )


def _shape(value: Any) -> Shape:
    return tuple(value.shape) if isinstance(value, Tensor) and not is_lazy(value) else ()


def _fits(target: Any, value: Any) -> bool:
    if not isinstance(target, Tensor) or is_lazy(target):  # extra state, or no shape as yet
        return True
    return isinstance(value, Tensor) and _shape(value) == _shape(target)


def _with_tied_names(state: Mapping[str, Any], values: Mapping[str, Any]) -> set[str]:
    """The names that change when `values` are loaded: a tied tensor has several."""
    first: dict[int, str] = {}
    for name, value in values.items():
        if isinstance(state[name], Tensor):
            other = first.setdefault(id(state[name]), name)
            if other != name and not _same(value, values[other]):
                raise CheckpointError(
                    f"{other} and {name} are one tensor in the model, but differ in the "
                    "checkpoint. Untie them, or leave one out of the checkpoint."
                )
    return {name for name, target in state.items() if name in values or id(target) in first}


def _same(a: Tensor, b: Tensor) -> bool:
    if a.is_meta or b.is_meta:  # refused later, with the real reason
        return True
    b = b.to(a)
    return torch.equal(a, b) or torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)


def _some(names: Iterable[str], limit: int = 3) -> str:
    listed = list(names)
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return (", ".join(listed[:limit]) or "no tensors") + more


def _why_nothing_fits(
    found: list[Entry], state: Mapping[str, Any], mismatched: Mapping[str, tuple[Shape, Shape]]
) -> str:
    if mismatched:
        name, (theirs, ours) = next(iter(mismatched.items()))
        return (
            f"Nothing matches: {len(mismatched)} names agree, but none of their shapes. "
            f"{name} is {theirs} in the checkpoint and {ours} in the model."
        )
    return (
        f"Nothing matches. The checkpoint has {_some('.'.join(e.parts) for e in found)}; the model "
        f"has {_some(state)}. Rename the keys, give a prefix=, or pass a submodule."
    )
