"""Batch samples of unequal size, and read a stream once however many workers and ranks share it."""

import copy
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import IterableDataset, default_collate, get_worker_info

__all__ = ["Padded", "RaggedCollate", "Sharded", "pad_stack"]

Item = TypeVar("Item")
_Path = tuple[Hashable, ...]


class Padded(NamedTuple):
    """Samples of unequal size as one tensor, with the sizes that tell their values from padding."""

    values: Tensor
    """(N, *the largest size along each axis)."""
    sizes: Tensor
    """(N, axes): each sample's own shape."""

    @property
    def lengths(self) -> Tensor:
        """(N,): each sample's size along its first axis."""
        return self.sizes[:, 0]

    def mask(self, axis: int = 0) -> Tensor:
        """(N, size): True where a position along the samples' `axis` is not padding."""
        positions = torch.arange(self.values.shape[1:][axis], device=self.values.device)
        return positions < self.sizes[:, axis, None].to(positions.device)


def pad_stack(samples: Sequence[Any], value: float = 0) -> Padded:
    """Stack `samples`, padding the end of every axis with `value`.

    They are tensors, arrays or lists. Raises ValueError if there are none, if they are single
    numbers, if they differ in dtype or in their number of axes, or if their dtype cannot hold
    `value`.
    """
    tensors = [s if isinstance(s, Tensor) else _as_tensor(s) for s in samples]
    shapes = [tensor.shape for tensor in tensors]
    if len(set(map(len, shapes))) != 1 or len({tensor.dtype for tensor in tensors}) != 1:
        tensors = _with_empties_matched(tensors)
        shapes = [tensor.shape for tensor in tensors]
    first = tensors[0]
    if first.dim() == 0:
        raise ValueError("single numbers have no axis to pad")
    _check_fits(value, first.dtype)
    flat = list(itertools.chain.from_iterable(shapes))
    sizes = torch.from_numpy(np.array(flat, np.int64).reshape(len(shapes), -1))
    axes = [flat[axis :: first.dim()] for axis in range(first.dim())]
    survives_as_float = isinstance(value, float) or abs(value) <= 2**53  # as pad_sequence takes it
    if survives_as_float and all(len(set(axis)) == 1 for axis in axes[1:]):
        return Padded(pad_sequence(tensors, batch_first=True, padding_value=value), sizes)
    values = first.new_full((len(tensors), *map(max, axes)), value)
    for index, tensor in enumerate(tensors):
        values[index][tuple(map(slice, tensor.shape))] = tensor
    return Padded(values, sizes)


def _as_tensor(sample: Any) -> Tensor:
    if isinstance(sample, np.ndarray):  # a flipped or read-only array cannot be shared
        return torch.from_numpy(sample.astype(sample.dtype.newbyteorder("="), order="C"))
    return torch.as_tensor(sample)


def _with_empties_matched(tensors: list[Tensor]) -> list[Tensor]:
    """`[]` becomes a float32 tensor with one axis, whatever it is an empty list of."""
    if not tensors:
        raise ValueError("there are no samples")
    filled = [tensor for tensor in tensors if tensor.numel()] or [max(tensors, key=Tensor.dim)]
    kinds = sorted({f"{tensor.dim()} axes of {tensor.dtype}" for tensor in filled})
    if len(kinds) > 1:
        raise ValueError(f"the samples differ in more than size: {', '.join(kinds)}")
    like = filled[0]
    return [
        t.to(like) if t.dim() == like.dim() else like.new_empty(0, *like.shape[1:]) for t in tensors
    ]


def _check_fits(value: float, dtype: torch.dtype) -> None:
    if dtype.is_floating_point or dtype.is_complex:
        return
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    if not low <= value <= high or value != int(value):
        raise ValueError(f"{dtype} cannot hold the padding value {value}")


class RaggedCollate:
    """A `collate_fn` that pads the fields in `pad`, lists those in `keep`, and stacks the rest.

    A field is a key of a dict or a position in a tuple; a tuple of these names a nested field.
    `pad` gives each field's padding value. A padded field is a `Padded` in every batch, also in one
    whose samples happen to be of equal size. A call raises ValueError, naming the field, if the
    samples cannot be collated.
    """

    def __init__(
        self, pad: Mapping[Any, float] | None = None, *, keep: Iterable[Hashable] = ()
    ) -> None:
        self.pad = {_path(field): value for field, value in (pad or {}).items()}
        self.keep = set(map(_path, [keep] if isinstance(keep, str) else keep))
        self._parents: dict[_Path, set[Hashable]] = {}
        for path in (*self.pad, *self.keep):
            for depth, key in enumerate(path):
                self._parents.setdefault(path[:depth], set()).add(key)

    def __call__(self, samples: Sequence[Any]) -> Any:
        if not samples:
            raise ValueError("there are no samples")
        return self._collate(list(samples), ())

    def _collate(self, samples: list[Any], path: _Path) -> Any:
        if path in self.keep:
            return samples
        first = samples[0]
        container = isinstance(first, Mapping | tuple) or (isinstance(first, list) and not path)
        try:
            if path in self.pad:
                return pad_stack(samples, self.pad[path])
            if not container and path not in self._parents:
                return default_collate(samples)
            keys = _common_keys(samples, self._parents.get(path, set()))
        except (RuntimeError, TypeError, ValueError) as error:
            named = path in self.pad or path in self._parents or container
            advice = "" if named else " (name this field in `pad` or `keep`)"
            place = "sample" + "".join(f"[{key!r}]" for key in path)
            raise ValueError(f"cannot collate {place}{advice}: {error}") from error
        fields = {key: self._collate([s[key] for s in samples], (*path, key)) for key in keys}
        return _rebuilt(first, fields)


def _path(field: Hashable) -> _Path:
    return field if isinstance(field, tuple) else (field,)


def _common_keys(samples: list[Any], wanted: set[Hashable]) -> list[Any]:
    first = samples[0]
    if isinstance(first, Mapping):
        keys = list(first)
        odd = [list(s) for s in samples if len(s) != len(keys)]
        odd = odd or [list(s) for key in keys for s in samples if key not in s]
    elif isinstance(first, tuple | list):
        keys = list(range(len(first)))
        odd = [list(range(len(s))) for s in samples if len(s) != len(keys)]
    else:
        raise TypeError(f"a {type(first).__name__} has no fields; for bare tensors use pad_stack")
    if odd:
        raise ValueError(f"one sample has the fields {keys}, and another {odd[0]}")
    if missing := wanted.difference(keys):
        raise ValueError(f"there is no field {missing.pop()!r}, only {keys}")
    return keys


def _rebuilt(like: Any, fields: dict[Any, Any]) -> Any:
    if isinstance(like, MutableMapping) and type(like) is not dict:
        clone = copy.copy(like)
        clone.update(fields)
        return clone
    if isinstance(like, Mapping):
        return fields
    return type(like)(*fields.values()) if hasattr(like, "_fields") else list(fields.values())


class Sharded(IterableDataset[Item]):
    """The items of `source`, dealt out over every DataLoader worker of every rank.

    All ranks get equally many, or DDP would wait for ever: those that would be one short repeat the
    last item. To score each item exactly once, pass `pad=False`, and use no DDP wrapper.

    `source` must give the same order wherever it is iterated. Make this after `init_process_group`:
    a spawned worker has no process group to ask for its rank. To do without a group, give both
    `rank` and `world_size`. Raises ValueError if they do not fit together, and TypeError if
    `source` is an iterator, which would be empty after one epoch.
    """

    def __init__(
        self,
        source: Iterable[Item],
        *,
        rank: int | None = None,
        world_size: int | None = None,
        pad: bool = True,
    ) -> None:
        if isinstance(source, Iterator):
            raise TypeError("an iterator is empty after one epoch; pass what it was made from")
        if rank is None and world_size is None:
            grouped = dist.is_available() and dist.is_initialized()
            rank, world_size = (dist.get_rank(), dist.get_world_size()) if grouped else (0, 1)
        if rank is None or world_size is None or not 0 <= rank < world_size:
            raise ValueError(f"need 0 <= rank < world_size, and got {rank} and {world_size}")
        self.source, self.rank, self.world_size, self.pad = source, rank, world_size, pad

    def _of_this_rank(self) -> Iterator[Item]:
        # An item is handed on before the next is read, since a source may reuse its buffer.
        place = self.world_size - 1
        for place, item in zip(itertools.cycle(range(self.world_size)), self.source):
            if place == self.rank:
                yield item
        if self.pad and place < self.rank:
            yield item

    def __iter__(self) -> Iterator[Item]:
        ours, worker = self._of_this_rank(), get_worker_info()
        return itertools.islice(ours, worker.id, None, worker.num_workers) if worker else ours
