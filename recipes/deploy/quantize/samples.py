"""The user's examples: checked, cut into small batches, and parked on disk in two parts."""

import io
import itertools
import random
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..compare_models import Tensors, axes_of, map_tensors, split_example, types_of
from ..onnx_inspect import Summary, Value
from .repeats import Repeats

BATCH, MOST_READ, MOST_SEARCHED = 8, 100_000, 512
MOST_BYTES, FEWEST_KEPT, FEWEST_READ = 4_000_000_000, 2048, 20_000
"""Large samples are kept up to MOST_BYTES or a third of the free disk, but FEWEST_KEPT at least.
They are then drawn at random from the first FEWEST_READ, or three times as many as are kept."""
_FILLED_IN = ("past_key_values.", "position_ids")


@dataclass(frozen=True)
class Batch:
    file: Path
    is_new: Sequence[bool]
    """For each sample, whether it comes for the first time. Only those count."""

    @property
    def rows(self) -> int:
        return sum(self.is_new)

    def counted(self, scores: Sequence[tuple[float, ...]]) -> list[int]:
        """The places of the `scores` that count: those of new samples, and with a weight."""
        is_split = len(scores) == len(self.is_new)
        return [
            n for n, score in enumerate(scores) if score[1] and (not is_split or self.is_new[n])
        ]

    def load(self) -> Tensors:
        tensors: Tensors = torch.load(self.file)
        return tensors


def park(value: Any, file: Path) -> None:
    """On a full disk, `torch.save` itself raises an error that does not say so."""
    torch.save(value, buffer := io.BytesIO())
    file.write_bytes(buffer.getbuffer())


def rows_in(batches: Iterable[Batch]) -> int:
    return sum(batch.rows for batch in batches)


def is_decoder(summary: Summary) -> bool:
    return any(value.name.startswith(_FILLED_IN[0]) for value in summary.inputs)


def has_free_batch(summary: Summary) -> bool:
    firsts = {(value.shape or (1,))[0] for value in summary.inputs}
    return len(firsts) == 1 and not isinstance(firsts.pop(), int)


def _check(tensor: Any, declared: Value) -> None:
    name, wanted = declared.name, declared.shape
    if not isinstance(tensor, Tensor):
        raise ValueError(f"the input {name} is {declared.dtype}, and only numbers can be given")
    shape = tuple(tensor.shape)
    if wanted is not None and (
        len(shape) != len(wanted)
        or any(isinstance(size, int) and size != n for size, n in zip(wanted, shape, strict=True))
    ):
        raise ValueError(f"{name} has the shape {shape}, and the model takes {tuple(wanted)}")
    if tensor.is_floating_point() and (tensor.isnan() | tensor.isposinf()).any():
        raise ValueError(f"{name} holds NaN or infinity, which no range can be calibrated on")


def _rows(tensors: Tensors) -> set[int]:
    return {len(tensor) if tensor.dim() else 0 for tensor in tensors.values()}


def _new_batches(examples: Iterable[Any], summary: Summary) -> Iterator[tuple[Tensors, list[bool]]]:
    """Each batch, and which of its samples are new.

    A repeated sample is no new evidence, and could land in both parts. It is left out, or not
    counted if the file takes only whole batches.
    """
    skipped = _FILLED_IN if is_decoder(summary) else ()
    declared = [value for value in summary.inputs if not value.name.startswith(skipped)]
    types = {value.name: types_of(summary)[value.name] for value in declared}
    is_free, axes = has_free_batch(summary), axes_of(summary)
    repeats = Repeats(
        {n: {a - 1: label for a, label in axes.get(n, {}).items() if a} for n in types}
    )
    read = distinct = 0
    for number, example in enumerate(examples, 1):
        try:
            inputs, others = map_tensors(split_example(example, types), Tensor.cpu)
            for value in declared:
                _check(inputs[value.name], value)
            if is_free and len(_rows(inputs)) > 1:
                raise ValueError("its tensors differ in their number of rows")
        except ValueError as error:
            raise ValueError(f"example {number}: {error}") from None
        rows = max(_rows(inputs))
        if is_free or (rows and len(_rows(inputs)) == 1):
            is_new = [repeats.is_new({n: t[row] for n, t in inputs.items()}) for row in range(rows)]
        else:
            is_new = [repeats.is_new(inputs, may_be_padded=False)]
        tensors = inputs | {name: tensor.detach() for name, tensor in others.items()}
        fresh = [row for row, new in enumerate(is_new) if new]
        for start in range(0, len(fresh), BATCH) if is_free else ():
            some = fresh[start : start + BATCH]
            part = {n: t[some] if t.shape[:1] == (rows,) else t for n, t in tensors.items()}
            yield part, [True] * len(some)
        if fresh and not is_free:
            yield {name: tensor.clone() for name, tensor in tensors.items()}, is_new
        read, distinct = read + len(is_new), distinct + len(fresh)
        if read >= MOST_READ:
            break
    if distinct < 2:
        why = "the examples are one sample, or all alike" if distinct else "there are no examples"
        raise ValueError(f"{why}; give real, varied data")


def first_rows(batches: Iterable[Batch], rows: float) -> list[Batch]:
    """The first `batches`, until they have so many `rows`."""
    chosen, total = [], 0
    for batch in batches:
        chosen.append(batch)
        if (total := total + batch.rows) >= rows:
            break
    return chosen


class Samples:
    """`search` is a `share` of them, and the rest are unseen. One batch is in memory at a time.

    Data may be sorted by class, so all is read at once and put in an order in which every first
    part is spread evenly. If the examples `are_shuffled`, they are read only as they are needed.
    """

    def __init__(
        self,
        examples: Iterable[Any],
        summary: Summary,
        folder: Path,
        share: float,
        are_shuffled: bool = False,
    ) -> None:
        self._room = min(MOST_BYTES, shutil.disk_usage(folder).free // 3)
        self._stream = _new_batches(examples, summary)
        self._files = (folder / f"{number}.pt" for number in itertools.count())
        self._batches, self._rows, self._bytes = list[Batch](), 0, 0
        self._read(FEWEST_KEPT if are_shuffled else MOST_READ)
        if not are_shuffled:
            self._draw_from_the_rest()
            # Each place is taken by its binary digits in reverse: 0, 1/2, 1/4, 3/4, ...
            order = sorted(range(len(self._batches)), key=lambda place: f"{place:032b}"[::-1])
            self._batches = [self._batches[place] for place in order]
        self.search = first_rows(self._batches, min(self._rows * share, MOST_SEARCHED))

    def _park(self, tensors: Tensors, is_new: list[bool]) -> Batch:
        park(tensors, file := next(self._files))
        return Batch(file, is_new)

    def _read(self, rows: float) -> None:
        while self._rows < rows and (self._bytes < self._room or self._rows < FEWEST_KEPT):
            if not (new := next(self._stream, None)):
                break
            self._batches.append(batch := self._park(*new))
            self._rows += batch.rows
            self._bytes += batch.file.stat().st_size

    def _draw_from_the_rest(self) -> None:
        draw, kept = random.Random(0), len(self._batches)
        most = kept * max(3, FEWEST_READ // self._rows + 1)
        for count, new in zip(range(kept + 1, most), self._stream, strict=False):
            if (place := draw.randrange(count)) < kept:
                self._batches[place].file.unlink()
                self._batches[place] = self._park(*new)
        self._stream = iter(())

    def unseen(self, rows: float) -> list[Batch]:
        """So many `rows` that the search does not have, or all that there are."""
        self._read(rows + rows_in(self.search))
        return first_rows(self._batches[len(self.search) :], rows)
