"""What a model does with its inputs, which tells what values are worth trying."""

import contextlib
import math
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from .places import owner_of
from .rounding import Watcher
from .signature import Tensors
from .trees import storage_of, tensors_in

_COMPARES = {"eq", "ne", "lt", "le", "gt", "ge", "clamp", "clamp_min", "clamp_max", "hardtanh"}
_COMPARES |= {"threshold", "maximum", "minimum", "searchsorted", "bucketize", "isin"}
_DIVIDES = {"div", "floor_divide", "remainder", "fmod"}
_TESTS = {"isnan": [math.nan], "nansum": [math.nan], "nan_to_num": [math.nan, math.inf]}
_TESTS |= {name: [math.inf] for name in ("isinf", "isposinf", "isneginf")}
_SIZES_FROM = {"_local_scalar_dense", "_pack_padded_sequence", "repeat_interleave", "bincount"}
_SIZES_FROM |= {"_embedding_bag", "_embedding_bag_forward_only", "segment_reduce"}
_DECIDES = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "_unique2"}
_COPIES = {"_to_copy", "clone", "repeat", "_unsafe_view", "flip", "cat"}
_INDEXES_A_DIM = {"gather", "index_select", "index_add", "index_copy", "index_fill", "index_reduce"}
_INDEXES_A_DIM |= {"scatter", "scatter_add", "scatter_reduce"}
FEW = 16
"""A tensor of more elements is a weight, not a set of thresholds."""


@dataclass
class Usage:
    """What one run of a model showed, or what its graph says."""

    indices: dict[str, int] = field(default_factory=dict)
    """The inputs that are indices, each with the length of what it indexes."""
    from_the_end: set[str] = field(default_factory=set)
    """Those of them that may be negative."""
    counts: set[str] = field(default_factory=set)
    """Integer inputs that become sizes, so that a large one would exhaust the memory."""
    divisors: set[str] = field(default_factory=set)
    """Integer inputs that a graph divides by. They stay as given: a zero kills the process."""
    ordered: set[str] = field(default_factory=set)
    additive_masks: set[str] = field(default_factory=set)
    constants: list[float] = field(default_factory=list)
    """The numbers that values are compared with, NaN and infinity among them."""
    whole_constants: list[int] = field(default_factory=list)
    """Those that integers, and so perhaps sizes, are compared with or divided by."""
    read: set[int] = field(default_factory=set)
    """The addresses of the memory that operators read."""
    decides: bool = False
    """Values reach Python, so another input may read other weights."""
    activation_bytes: int = 0
    operators: int = 0

    def note_constants(self, value: Any, whole: bool) -> None:
        numbers = value.flatten().tolist() if hasattr(value, "flatten") else [value]
        for number in numbers if len(numbers) <= FEW else ():
            if type(number) is int and whole:
                self.whole_constants.append(number)
            elif type(number) in (int, float):
                self.constants.append(float(number))

    def may_read(self, weight: Tensor) -> bool:
        return self.decides or storage_of(weight) in self.read

    def note_index(self, name: str, length: int) -> None:
        self.indices[name] = min(length, self.indices.get(name, length))


class WritesToWeights(BaseException):
    """Raised before the write. It is no Exception, so that the model's own handlers let it pass."""


class _Survey(Watcher):
    def __init__(self, inputs: Tensors, weights: list[Tensor]) -> None:
        super().__init__()
        self.usage, self._weights = Usage(), set(map(storage_of, weights)) - {0}
        # By memory, so that views count too. Each entry keeps its tensor, and so its address.
        self._copies = {storage_of(t): ({name}, t) for name, t in inputs.items() if t.numel()}
        self._derived = {at: one for at, one in self._copies.items() if _is_integer(one[1])}

    def _sources(self, table: Mapping[int, tuple[set[str], Tensor]], value: Any) -> set[str]:
        return {name for t in tensors_in(value) for name in table.get(storage_of(t), [()])[0]}

    def becomes_a_size(self, value: Any) -> None:
        self.usage.counts |= self._sources(self._derived, value)

    def _note_indices(self, name: str, args: list[Any]) -> None:
        uses: list[tuple[Any, int]] = []
        if name == "embedding" or name.startswith("_embedding_bag"):
            uses = [(args[1], len(args[0]))]
        elif name in _INDEXES_A_DIM and args[0].dim():
            uses = [(args[2], args[0].shape[args[1]])]
        elif name in ("index", "index_put"):
            uses = list(zip(args[1], args[0].shape, strict=False))
        for index, length in uses:
            for source in self._sources(self._copies, index) if _is_integer(index) else ():
                self.usage.note_index(source, length)
                if name in ("index", "index_put"):
                    self.usage.from_the_end.add(source)

    def run(self, func: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        usage, operands = self.usage, [*args, *kwargs.values()]
        if func._schema.is_mutable and {*map(storage_of, tensors_in(args[:1]))} & self._weights:
            raise WritesToWeights
        result = func(*args, **kwargs)
        if func.is_view:
            return result
        outputs = [t for t in tensors_in(result) if storage_of(t)]
        usage.operators += 1
        usage.read.update(map(storage_of, tensors_in(operands)))
        usage.decides |= name in _DECIDES
        usage.activation_bytes += sum(t.nbytes for t in outputs if not func._schema.is_mutable)
        self._note_indices(name, args)
        usage.constants += _TESTS.get(name, [math.nan] * (name in ("eq", "ne") and _twice(args)))
        whole = any(map(_is_integer, args))
        if name in _COMPARES or (name in _DIVIDES and whole):
            for operand in operands[name not in ("searchsorted", "maximum", "minimum") :]:
                if not isinstance(operand, Tensor) or operand.numel() <= FEW:
                    usage.note_constants(operand, whole)
        if name in _SIZES_FROM:
            self.becomes_a_size(args[2:] if "bag" in name else args)
        if name in ("searchsorted", "bucketize"):
            usage.ordered |= self._sources(self._copies, args[name == "bucketize"])
        if "attention" in name:
            usage.additive_masks |= self._sources(self._copies, operands[3:])
        for table, follows in ((self._copies, name in _COPIES), (self._derived, True)):
            if follows and (sources := self._sources(table, operands)):
                kept = [t for t in outputs if table is self._copies or _is_integer(t)]
                table.update((storage_of(t), (sources, t)) for t in kept)
        return result


def _twice(args: list[Any]) -> bool:
    return args[0] is args[1]


def _is_integer(value: Any) -> bool:
    if not isinstance(value, Tensor):
        return False
    return not (value.is_floating_point() or value.is_complex() or value.dtype == torch.bool)


@contextlib.contextmanager
def surveying(inputs: Tensors, weights: list[Tensor]) -> Iterator[Usage]:
    """Watch a run on `inputs`. A write to one of `weights` raises `WritesToWeights`."""
    survey, seen = _Survey(inputs, weights), set()

    def on_call(frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and function.__name__ in ("tolist", "numpy"):
            survey.becomes_a_size(function.__self__)
            survey.usage.decides = True
        elif event == "call" and frame.f_code not in seen:
            seen.add(code := frame.f_code)
            # A threshold in an `if` never reaches an operator, but it stands in the bytecode.
            if owner_of(code.co_filename) == "user":
                for constant in code.co_consts:
                    survey.usage.note_constants(constant, whole=True)

    previous = sys.getprofile()
    sys.setprofile(on_call)
    try:
        with survey:
            yield survey.usage
    finally:
        if enable := getattr(previous, "enable", None):  # cProfile is not callable
            enable()
        else:
            sys.setprofile(previous)
