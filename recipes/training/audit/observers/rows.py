"""Tell samples apart by their values."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..tensors import as_array, values_of

MOST_ROWS = 20_000
_WIDEST = 2048


def main_input(inputs: list[Tensor]) -> Tensor | None:
    return next((one for one in inputs if not one.is_nested and one.ndim > 1), None)


def rows_of(inputs: list[Tensor]) -> NDArray[Any]:
    """Up to 2,048 evenly spread values of each sample. The array must not be kept."""
    tensor = main_input(inputs)
    values = None if tensor is None or tensor.is_sparse else values_of(tensor)
    if values is None or not values.numel() or values.is_complex():
        return np.empty((0, 0))
    rows = values[:MOST_ROWS].flatten(1)
    if rows.shape[1] > _WIDEST:
        rows = rows[:, :: rows.shape[1] // _WIDEST + 1 | 1]
    return as_array(rows)


def hashes_of(rows: NDArray[Any]) -> list[int]:
    """Zeros at the end are left out, so that the length of a batch's padding does not matter."""
    data = rows.tobytes()
    width = len(data) // len(rows)
    return [hash(data[start : start + width].rstrip(b"\0")) for start in range(0, len(data), width)]


def joint_hashes(first: list[int], inputs: list[Tensor]) -> list[int]:
    """A sample may be a pair, such as a drug and a protein, whose `first` part others share."""
    main, parts = main_input(inputs), [first]
    for tensor in inputs[:8]:
        if (
            main is not None
            and tensor is not main
            and not tensor.is_nested
            and tensor.shape[:1] == main.shape[:1]
        ):
            rows = rows_of([tensor if tensor.ndim > 1 else tensor.detach()[:, None]])
            parts += [hashes_of(rows)] if rows.size else []
    return first if len(parts) == 1 else list(map(hash, zip(*parts, strict=True)))


class SampleSet:
    """The hashes of up to 131,072 samples, in a fixed megabyte."""

    def __init__(self) -> None:
        self._hashes = np.empty(2**17, np.int64)
        self._used, self._tidy_at = 0, 512
        self.added = self.distinct = 0
        self.is_full = False

    @property
    def is_complete(self) -> bool:
        """Whether samples have come back so often that no new ones are to be expected."""
        return not self.is_full and self.added > 4 * self.distinct > 0

    def add(self, hashes: list[int]) -> None:
        fitting = hashes[: len(self._hashes) - self._used]
        self._hashes[self._used : self._used + len(fitting)] = fitting
        self._used += len(fitting)
        self.added += len(fitting)
        if self._used >= self._tidy_at:
            self.tidy()

    def tidy(self) -> NDArray[np.int64]:
        distinct = np.unique(self._hashes[: self._used])
        self._used = self.distinct = len(distinct)
        self._hashes[: self._used] = distinct
        self._tidy_at = min(max(2 * self._used, 512), len(self._hashes))
        self.is_full = self._used > 0.9 * len(self._hashes)
        return distinct
