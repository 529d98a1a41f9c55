"""The user's examples: checked, cut into small batches, and parked on disk in two parts."""

import hashlib
import itertools
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..compare_models import Tensors, as_inputs, tensors_in
from ..onnx_inspect import Summary

BATCH, MOST_KEPT, MOST_READ = 8, 1800, 20_000
"""At most MOST_KEPT samples are used, drawn at random from the first MOST_READ."""
_FILLED_IN = ("past_key_values.", "position_ids")


@dataclass(frozen=True)
class Batch:
    file: Path
    rows: int

    def load(self) -> Tensors:
        tensors: Tensors = torch.load(self.file)
        return tensors


def rows_in(batches: Iterable[Batch]) -> int:
    return sum(batch.rows for batch in batches)


def is_decoder(summary: Summary) -> bool:
    return any(value.name.startswith(_FILLED_IN[0]) for value in summary.inputs)


def has_free_batch(summary: Summary) -> bool:
    firsts = {(value.shape or (1,))[0] for value in summary.inputs}
    return len(firsts) == 1 and not isinstance(firsts.pop(), int)


def _named(example: Any, names: Sequence[str], with_labels: bool) -> Tensors:
    if not isinstance(example, Mapping):
        parts = example if isinstance(example, tuple | list) else [example]
        tensors = tensors_in(list(as_inputs(dict(enumerate(parts))).values()))  # type: ignore[arg-type]
        if len(tensors) < len(names):
            raise ValueError(f"an example has {len(tensors)} tensors, and the model takes {names}")
        # A DataLoader yields its labels after the inputs.
        labels = ("label", *(f"label_{n}" for n in range(2, len(tensors) + 1)))
        return dict(zip([*names, *labels * with_labels], tensors, strict=False))
    found = {n: t for n, t in as_inputs(example).items() if isinstance(t, Tensor)}
    if missing := [name for name in names if name not in found]:
        raise ValueError(f"the examples have {list(example)}, and lack the numeric input {missing}")
    return found if with_labels else {name: found[name] for name in names}


def _checked(name: str, tensor: Tensor, declared: Any) -> Tensor:
    shape, wanted = tuple(tensor.shape), declared.shape
    if wanted is not None and (
        len(shape) != len(wanted)
        or any(isinstance(size, int) and size != n for size, n in zip(wanted, shape, strict=True))
    ):
        raise ValueError(f"{name} has the shape {shape}, and the model takes {tuple(wanted)}")
    dtype = getattr(torch, declared.dtype, None)
    # NumPy makes float64 and int64 unless told otherwise. Bytes for floats would hide a scaling.
    widths = {tensor.dtype, dtype} <= {torch.int32, torch.int64}
    if not (
        tensor.dtype == dtype or widths or (tensor.dtype, dtype) == (torch.double, torch.float)
    ):
        kind = str(tensor.dtype).removeprefix("torch.")
        raise ValueError(f"{name} is {kind}, and the model takes {declared.dtype}")
    tensor = tensor.detach().to("cpu", dtype)
    if tensor.is_floating_point() and (tensor.isnan() | tensor.isposinf()).any():
        raise ValueError(f"{name} holds NaN or infinity, which no range can be calibrated on")
    return tensor


def _digest(tensors: Iterable[Tensor]) -> bytes:
    digest = hashlib.sha1()
    for tensor in tensors:
        digest.update(tensor.flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.digest()


def _new_batches(examples: Iterable[Any], summary: Summary, labels: bool) -> Iterator[Tensors]:
    """A repeated sample is left out: it is no new evidence, and could land in both parts."""
    skipped = _FILLED_IN if is_decoder(summary) else ()
    declared = {value.name: value for value in summary.inputs if not value.name.startswith(skipped)}
    seen, read, is_free = set[bytes](), 0, has_free_batch(summary)
    for number, example in enumerate(examples, 1):
        try:
            tensors = _named(example, list(declared), labels)
            tensors |= {name: _checked(name, tensors[name], declared[name]) for name in declared}
            if is_free and len({len(t) if t.dim() else 0 for t in tensors.values()}) > 1:
                raise ValueError("its tensors differ in their number of rows")
        except ValueError as error:
            raise ValueError(f"example {number}: {error}") from None
        fresh = []
        for row in range(len(tensors[next(iter(declared))])) if is_free else [slice(None)]:
            read += 1
            digest = _digest(tensors[n][row] if is_free else tensors[n] for n in declared)
            fresh += [row] * (digest not in seen)
            seen.add(digest)
        for start in range(0, len(fresh), BATCH):
            rows = fresh[start : start + BATCH]
            yield {n: t[rows] if is_free else t.clone() for n, t in tensors.items()}
        if read >= MOST_READ:
            break
    if len(seen) < 2:
        why = "there are no examples" if not seen else "the examples are one sample, or all alike"
        raise ValueError(f"{why}; give real, varied data")


def split(
    examples: Iterable[Any], summary: Summary, folder: Path, *, labels: bool
) -> tuple[list[Batch], list[Batch]]:
    """A third for the search, and two thirds for the verdict. One batch is in memory at a time."""
    kept: list[Batch] = []
    draw, names, total = random.Random(0), itertools.count(), 0
    for count, tensors in enumerate(_new_batches(examples, summary, labels), 1):
        first = next(iter(tensors.values()))
        batch = Batch(folder / f"{next(names)}.pt", len(first) if first.dim() else 1)
        if total < MOST_KEPT:
            kept.append(batch)
            total += batch.rows
        elif (place := draw.randrange(count)) < len(kept):
            kept[place].file.unlink()
            kept[place] = batch
        else:
            continue
        torch.save(tensors, batch.file)
    search, verdict = kept[::3], [batch for number, batch in enumerate(kept) if number % 3]
    draw.shuffle(search)  # data may be sorted by class, and calibration reads only the first ones
    return search, verdict
