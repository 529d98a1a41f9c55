"""The values of a probe: what each kind of input meets in use, at any sizes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum

import torch
from torch import Generator, Tensor

from .signature import Axes, Sizes, Tensors, sizes_of
from .usage import Usage

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class Role(Enum):
    FLOAT = "floats"
    MASK = "masks"
    INDEX = "indices"
    INTEGER = "other integers"
    LENGTHS = "lengths"
    COUNT = "counts"


class Kind(Enum):
    """A kind of values: its words, the role of the inputs that take it, and whether it is foreign.

    Foreign values lie outside what the examples show, so the model may have no answer for them.
    """

    LIKE = "like the example", None
    STRETCHED = "the example, stretched", None
    NEGATED = "negated", Role.FLOAT, True
    SMALL = "times 0.01", Role.FLOAT, True
    LARGE = "normal, times 10", Role.FLOAT, True
    PIXELS = "positive, times 255", Role.FLOAT, True
    ZEROS = "all zeros", Role.FLOAT
    SOME_ZEROS = "some zeros", Role.FLOAT
    NAN = "some NaN", Role.FLOAT
    INFINITY = "some infinite", Role.FLOAT, True
    AT_CONSTANTS = "at and beside the model's constants", Role.FLOAT, True
    ABOVE = "all just above", Role.FLOAT, True
    BELOW = "all just below", Role.FLOAT, True
    SCALED = "normal, times", Role.FLOAT, True
    HALVES = "whole numbers and halves", Role.FLOAT, True
    PADDED_RIGHT = "padded right", Role.MASK
    PADDED_LEFT = "padded left", Role.MASK
    EMPTY_ROW = "a row with nothing kept", Role.MASK
    ONE_KEPT = "a row with one kept", Role.MASK
    HOLES = "kept at random", Role.MASK
    REPEATED = "repeated indices", Role.INDEX
    UNSORTED = "unsorted indices", Role.INDEX
    ENDS = "indices at both ends", Role.INDEX
    FROM_THE_END = "negative indices", Role.INDEX
    SPREAD = "integers in any order", Role.INTEGER
    NEGATIVE = "negative integers", Role.INTEGER
    BEYOND_FLOAT32 = "integers beyond float32", Role.INTEGER
    BEYOND_INT32 = "integers beyond int32", Role.INTEGER
    MULTIPLES = "integers at and beside the model's constants", Role.INTEGER
    SHORTER = "no length fills its axis", Role.LENGTHS
    NEIGHBOURS = "counts beside the example's", Role.COUNT
    ROWS = "at the rows where the weights differ", None
    FLAT = "nearly flat", Role.FLOAT, True
    BRIGHT = "nearly flat, times 255", Role.FLOAT, True

    def __init__(self, words: str, role: Role | None, foreign: bool = False) -> None:
        self.words, self.role, self.foreign = words, role, foreign


@dataclass(frozen=True)
class Change:
    """A kind of values, for one input or for all that take it, with the numbers that it needs."""

    kind: Kind = Kind.LIKE
    only: str | None = None
    numbers: tuple[float, ...] = ()
    draw: int = 0

    def __str__(self) -> str:
        takes_one = self.kind in (Kind.ABOVE, Kind.BELOW, Kind.SCALED)
        words = f"{self.kind.words} {self.numbers[0]:g}" if takes_one else self.kind.words
        return (
            words + f" in {self.only}" * bool(self.only) + f" ({self.draw + 1})" * bool(self.draw)
        )


def _mask_values(tensor: Tensor, additive: bool) -> tuple[float, float] | None:
    """What stands for kept and for dropped, if the tensor can be a mask."""
    if tensor.dtype == torch.bool:
        return bool(tensor.flatten()[0]), not tensor.flatten()[0]
    others = tensor[tensor != 0].unique().tolist()
    if others == [1] and tensor.dim():
        return 1, 0
    if len(others) == 1 and others[0] <= -1e4 and tensor.is_floating_point():
        return 0, others[0]
    return (0, -math.inf) if additive and not others else None


def _around(constants: Sequence[float], dtype: torch.dtype) -> Tensor:
    marks = torch.tensor(sorted({0, *constants, *(-c for c in constants)}), dtype=torch.float64)
    if not dtype.is_floating_point:
        multiples = marks[:, None] * torch.tensor([1, 2, 7, 12345])
        whole: Tensor = (multiples.reshape(-1, 1).long() + torch.tensor([0, -1, 1])).unique()
        return whole
    exact = marks.to(dtype)
    beside = [marks + side * step * marks.abs().clamp(min=1e-2) for side in (1, -1)
              for step in (4 * torch.finfo(dtype).eps, 1e-3)]  # fmt: skip
    return torch.cat([exact, *beside, (marks[1:] + marks[:-1]) / 2]).to(dtype)


class Values:
    """Makes inputs from one example. The same arguments always give the same tensors."""

    def __init__(self, example: Tensors, axes: Axes, usage: Usage, seed: int) -> None:
        self._example, self._axes, self._usage, self._seed = example, axes, usage, seed
        self._sizes = sizes_of(example, axes)
        self.roles = {name: self._roles_of(name, tensor) for name, tensor in example.items()}

    def _mask(self, name: str) -> tuple[float, float] | None:
        return _mask_values(self._example[name], name in self._usage.additive_masks)

    def _roles_of(self, name: str, tensor: Tensor) -> set[Role]:
        if not tensor.numel() or tensor.is_complex() or name in self._usage.divisors:
            return set()
        if name in self._usage.indices:
            return {Role.INDEX}
        if tensor.is_floating_point():
            if not self._mask(name):
                return {Role.FLOAT}
            # All ones may as well be a dummy image.
            return {Role.MASK, Role.FLOAT} if bool((tensor == 1).all()) else {Role.MASK}
        if tensor.dtype not in (torch.bool, *_INTEGERS):
            return set()
        if self._mask(name) and (tensor.dtype == torch.bool or tensor.numel() > 1):
            return {Role.MASK}
        others = [n for key, t in self._example.items() if key != name for n in t.shape]
        lengths = tensor.dim() == 1 and int(tensor.max()) > 1 and int(tensor.max()) in others
        if name in self._usage.counts:
            return {Role.LENGTHS if lengths else Role.COUNT}
        return {Role.INTEGER, Role.LENGTHS} if lengths else {Role.INTEGER}

    def _takes(self, name: str, kind: Kind) -> bool:
        dtype = self._example[name].dtype
        if kind is Kind.ROWS:
            return bool(self.roles[name] & {Role.INDEX, Role.INTEGER})
        return kind.role in self.roles[name] and {
            Kind.FROM_THE_END: name in self._usage.from_the_end,
            Kind.NAN: any(map(math.isnan, self._usage.constants)),
            Kind.INFINITY: any(map(math.isinf, self._usage.constants)),
            Kind.NEGATIVE: dtype.is_signed,
            Kind.BEYOND_FLOAT32: dtype.itemsize >= 4,
            Kind.BEYOND_INT32: dtype.itemsize == 8,
        }.get(kind, True)

    def takers(self, kind: Kind) -> list[str]:
        return [name for name in self._example if self._takes(name, kind)]

    def changes(self, kind: Kind, *numbers: float, draw: int = 0) -> Iterator[Change]:
        """Floats change together, and then singly. Other inputs only change singly."""
        names = self.takers(kind)
        if len(names) == 1 or (names and kind.role is Role.FLOAT):
            yield Change(kind, None, numbers, draw)
        for name in names if len(names) > 1 else ():
            yield Change(kind, name, numbers, draw)

    def draws_to_cover(self, kind: Kind, *numbers: float) -> int:
        """How many probes it takes to use each index, or each value beside a constant."""
        needed = [
            (self._usage.indices.get(name) or len(_around(numbers, self._example[name].dtype)))
            / self._example[name].numel()
            for name in self.takers(kind)
        ]
        return math.ceil(max(needed, default=0))

    def _like(self, name: str, tensor: Tensor, random: Generator) -> Tensor:
        original = self._example[name]
        if Role.FLOAT in self.roles[name]:
            finite = original[original.isfinite()].double()
            low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0, 0)
            if low == high:  # a dummy input, or one number
                return torch.rand(tensor.shape, generator=random) * (low or 1) + (low or 0) / 2
            noise = torch.randn(tensor.shape, generator=random) * finite.std() / 2
            return torch.where(tensor.isfinite(), (tensor + noise).clamp(low, high), tensor)
        drawable = self.roles[name] & {Role.INDEX, Role.INTEGER}
        if drawable and original.dim() > 1 and len(original.unique()) > 2:
            places = torch.randint(original.numel(), tensor.shape, generator=random)
            return original.flatten()[places]
        return tensor

    def _within_axis(self, name: str, tensor: Tensor, sizes: Sizes) -> Tensor:
        """Integers no larger than another input's axis may be lengths or indices that follow it."""
        largest, own = int(self._example[name].max()), self._axes.get(name, {}).values()
        length = self._usage.indices.get(name)
        bounds = {
            axis: size
            for axis, size in self._sizes.items()
            if (size == length if length else axis not in own and 1 < largest <= size)
        }
        if not bounds:
            return tensor
        axis = min(bounds, key=bounds.__getitem__)
        old, new = bounds[axis], sizes[axis]
        if new > old > largest:
            return tensor
        scaled = (tensor.long() * new // old).clamp(min=int(not length and tensor.min() > 0))
        return torch.where(tensor < 0, tensor, scaled)

    def _masked(self, name: str, shape: torch.Size, change: Change, random: Generator) -> Tensor:
        kept, dropped = self._mask(name) or (1, 0)
        length = next((size for size in reversed(shape) if size > 1), 1)
        rows = math.prod(shape) // length
        # The last row keeps about half, the first of several keeps all.
        counts = (length - torch.arange(1, rows + 1) * (length // 2 + 1) // rows + 1).clamp(1)
        counts[0] = length if rows > 1 else (length + 1) // 2
        padded = min(int(counts[-1]), length - 1) or 1
        counts[-1] = {Kind.EMPTY_ROW: 0, Kind.ONE_KEPT: 1}.get(change.kind, padded)
        keep = torch.arange(length) < counts[:, None]
        if change.kind is Kind.HOLES:
            keep = torch.rand(rows, length, generator=random) < 0.5
        keep = keep.flip(1) if change.kind is Kind.PADDED_LEFT else keep
        return torch.where(keep != bool(change.draw % 2), kept, dropped).view(shape)

    def _changed(self, name: str, x: Tensor, change: Change, random: Generator) -> Tensor:
        normal = torch.randn(x.shape, generator=random, dtype=torch.float64)
        number, length = (*change.numbers, 0)[0], self._usage.indices.get(name, 1)

        def each_of(values: Tensor) -> Tensor:
            """Successive draws go through all of `values`."""
            order = torch.randperm(len(values), generator=Generator().manual_seed(self._seed))
            places = (torch.arange(x.numel()) + change.draw * x.numel()) % len(values)
            return values[order[places]].view(x.shape)

        def between(low: int, high: int) -> Tensor:
            return torch.randint(low, high + 1, x.shape, generator=random)

        match change.kind:
            case Kind.NEGATED:
                return -x
            case Kind.SMALL:
                return x * 0.01
            case Kind.LARGE | Kind.SCALED:
                return normal * (number or 10)
            case Kind.PIXELS:
                return x.abs() * 255
            case Kind.FLAT | Kind.BRIGHT:
                # Equal terms all round one way. The odd 7% keep a variance from being zero.
                level = 0.9013 * (float(x.nan_to_num(0, 0, 0).abs().max()) or 1)
                return x.where(normal > 1.5, level) * (255 if change.kind is Kind.BRIGHT else 1)
            case Kind.ZEROS:
                return torch.zeros_like(x)
            case Kind.SOME_ZEROS:
                return x * (normal > normal.median())
            case Kind.NAN | Kind.INFINITY:
                odd = math.nan if change.kind is Kind.NAN else math.inf * normal.sign()
                rare = normal.abs() >= normal.abs().max().clamp(
                    max=1.5 if change.draw % 2 else math.inf
                )
                return torch.where(rare, odd, x)
            case Kind.AT_CONSTANTS | Kind.MULTIPLES:
                return each_of(_around(change.numbers, x.dtype))
            case Kind.ABOVE | Kind.BELOW:
                side = 1 if change.kind is Kind.ABOVE else -1
                return number + side * abs(number or 1) * (0.01 + normal.abs() / 4)
            case Kind.HALVES:
                return (normal * 4).round() / 2
            case Kind.REPEATED:
                return torch.randint(length, (2,), generator=random)[between(0, 1)]
            case Kind.UNSORTED:
                return each_of(torch.arange(length))
            case Kind.ENDS:
                return each_of(torch.tensor([0, length - 1]))
            case Kind.ROWS:
                return each_of(torch.tensor(change.numbers))
            case Kind.FROM_THE_END:
                return between(-length, -1)
            case Kind.SPREAD:
                return between(int(x.min()), max(int(x.max()), int(x.min()) + 1))
            case Kind.NEGATIVE:
                return -between(1, max(int(x.abs().max()), 9))
            case Kind.BEYOND_FLOAT32 | Kind.BEYOND_INT32:
                power = 24 if change.kind is Kind.BEYOND_FLOAT32 else 32
                return between(2**power, 2 ** (power + 2)) | 1
            case Kind.NEIGHBOURS:  # a first zero stays, as offsets need it
                return (x - 1).clamp(min=0) if change.draw % 2 else x + ((x > 0) | (x.max() == 0))
            case Kind.SHORTER:
                return x.clamp(max=max(int(x.max()) - 1, 1))
        return self._masked(name, x.shape, change, random)

    def make(self, sizes: Sizes, change: Change) -> Tensors:
        key = (self._seed, change.draw, list(Kind).index(change.kind), *sizes.values())
        random, inputs = Generator().manual_seed(hash(key) % 2**32), {}
        for name, original in self._example.items():
            x = original
            for axis, label in self._axes.get(name, {}).items():
                x = x.index_select(axis, torch.arange(sizes[label]) * x.shape[axis] // sizes[label])
            if change.kind is not Kind.STRETCHED:
                x = self._like(name, x, random).to(original.dtype)
            if change.only in (None, name) and self._takes(name, change.kind):
                x = self._changed(name, x, change, random)
            follows = change.kind.role is not Role.INTEGER or change.only not in (None, name)
            if original.dtype in _INTEGERS[3:] and self.roles[name] and follows:
                x = self._within_axis(name, x, sizes)
            x = x.sort().values if name in self._usage.ordered else x
            inputs[name] = x.to(original.dtype).contiguous()
        return inputs
