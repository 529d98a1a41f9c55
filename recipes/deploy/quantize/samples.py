"""The user's examples: checked, cut into small batches, and parked on disk in two parts."""

import io
import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..compare_models import Tensors, axes_of, map_tensors, split_example, types_of
from ..onnx_inspect import Summary, Value
from .repeats import Repeats

BATCH, MOST_KEPT, MOST_READ = 8, 1800, 20_000
"""At most MOST_KEPT samples are used, drawn at random from the first MOST_READ."""
_FILLED_IN = ("past_key_values.", "position_ids")


@dataclass(frozen=True)
class Batch:
    file: Path
    is_new: Sequence[bool]
    """For each sample, whether it comes for the first time. Only those count."""

    @property
    def rows(self) -> int:
        return sum(self.is_new)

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


def split(
    examples: Iterable[Any], summary: Summary, folder: Path
) -> tuple[list[Batch], list[Batch]]:
    """A third for the search, and two thirds for the verdict. One batch is in memory at a time."""
    kept: list[Batch] = []
    draw, names, total = random.Random(0), itertools.count(), 0
    for count, (tensors, is_new) in enumerate(_new_batches(examples, summary), 1):
        batch = Batch(folder / f"{next(names)}.pt", is_new)
        if total < MOST_KEPT:
            kept.append(batch)
            total += batch.rows
        elif (place := draw.randrange(count)) < len(kept):
            kept[place].file.unlink()
            kept[place] = batch
        else:
            continue
        park(tensors, batch.file)
    search, verdict = kept[::3], [batch for number, batch in enumerate(kept) if number % 3]
    draw.shuffle(search)  # data may be sorted by class, and calibration reads only the first ones
    return search, verdict
