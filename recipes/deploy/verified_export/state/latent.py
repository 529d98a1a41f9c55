"""State that every probe leaves as it was, such as a running maximum that starts high."""

from collections import deque
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ...compare_models import Eager, Probe, differ
from .cells import Path, cells_of, write
from .observing import left_as_found

_OTHER_VALUES = (0, 100, 1e6, -1e6)


def _is_read(eager: Eager, probe: Probe, path: Path, number: float) -> bool:
    """Whether the outputs change when the call finds `number` at `path`."""
    expected = eager(inputs := probe.make())
    with left_as_found(model := eager.fresh()):
        cell = cells_of(model).get(path)
        if cell is None or not isinstance(cell.value, Tensor | int | float):
            return False
        old: Any = cell.value
        try:
            other = torch.full_like(old, number) if torch.is_tensor(old) else type(old)(number)
            if isinstance(cell.home, list | deque):
                cell.home[cell.key] = other
            else:
                write(cell.home, cell.key, other)
            return differ(expected, eager.run(inputs, model=model))
        except Exception:  # the type cannot hold the number, or the model refuses it
            return False


def latent_state(eager: Eager, probe: Probe, stored: Collection[Path]) -> list[Path]:
    """`stored` are the places into which a call on `probe` puts something made from its values.

    Returns those that it happens to leave equal, although their old value reaches an output.
    """
    if not stored:
        return []
    with left_as_found(model := eager.fresh()) as found:
        eager.run(probe.make(), model=model)
        changed = found.changes(cells_of(model))
    equal = (path for path in stored if path not in changed)
    return [path for path in equal if any(_is_read(eager, probe, path, n) for n in _OTHER_VALUES)]
