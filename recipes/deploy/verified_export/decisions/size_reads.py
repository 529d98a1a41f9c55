"""What a look at a tensor's shape gives the model, and what those sizes depend on."""

import functools
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from ...compare_models import in_model_code
from .deciding import Decider, Setting, caller
from .origins import Origin, Origins
from .records import Asked
from .untraced import value_of

READS = {"size", "shape", "numel", "nelement", "len"}


@functools.lru_cache(1024)
def _columns(code: CodeType) -> list[int | None]:
    return [position[3] for position in code.co_positions()]


def _column(frame: FrameType) -> int | None:
    """It tells apart the looks on one line, of which a branch may skip some."""
    return _columns(frame.f_code)[frame.f_lasti // 2]


def _is_whole(part: Any) -> bool:
    return isinstance(part, slice) and part.start is part.stop is part.step is None


class SizeReads:
    def __init__(self, origins: Origins, setting: Setting, decider: Decider) -> None:
        self._origins, self._setting, self._decider = origins, setting, decider
        self._is_legacy = torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]

    def _formulas(self, sizes: Sequence[Any]) -> Sequence[str | None]:
        """A number for a size that is fixed, and None for one that no formula is known to fit."""
        if not self._is_legacy:
            return ["0"] * len(sizes)
        key, known = self._decider.key(f"size at {_column(caller())}"), self._setting.formulas
        found = tuple(value_of(size) if isinstance(size, Tensor) else size for size in sizes)
        self._decider.run.sizes[key] = found
        if known is None:
            return list(map(str, found))
        return known[key] if len(known.get(key, ())) == len(sizes) else [None] * len(sizes)

    def _marked(self, size: Any, of: Origin, formula: str | None, is_counted: bool) -> Any:
        """`size`, with its origin. One that values decide is always a tensor."""
        if torch.compiler.is_exporting():
            is_counted = isinstance(size, torch.SymInt) and not size.node.has_hint()
        if is_counted:
            symbol = size if isinstance(size, torch.SymInt) else None
            size = (
                size if isinstance(size, Tensor) else torch.scalar_tensor(size, dtype=torch.int64)
            )
            self._origins[size] = Origin(
                is_number=True,
                by_count=True,
                selection=of.selection,
                if_empty=None if of.selection is None else False,
                is_tally=True,
                symbol=symbol,
            )
        elif isinstance(size, Tensor) and not (formula or "").isdecimal():
            self._origins[size] = Origin(formula, by_sizes=True)
        return size

    def read(self, name: str, func: Callable[..., Any], args: Any, named: dict[str, Any]) -> Any:
        tensor, result = args[0], func(*args, **named)
        if not self._is_legacy and not in_model_code(caller().f_code.co_filename):
            return result
        of = self._origins.of(tensor) or Origin()
        sizes = list(result) if isinstance(result, tuple) else [result]
        formulas = self._formulas(sizes)
        if isinstance(result, tuple):
            sizes = [self._marked(n, of, formulas[i], i in of.counted) for i, n in enumerate(sizes)]
            return result if all(a is b for a, b in zip(sizes, result, strict=True)) else (*sizes,)
        axis = 0 if name == "len" else [*args[1:], *named.values(), None][0]
        is_counted = bool(of.counted) if axis is None else axis % tensor.dim() in of.counted
        return self._marked(result, of, formulas[0], is_counted)

    def count_pieces(self, tensor: Tensor, axis: int, pieces: int) -> None:
        """Python learns a length from how many pieces `tensor` is cut into."""
        of, (formula,) = self._origins.of(tensor) or Origin(), self._formulas([pieces])
        if (is_counted := axis % tensor.dim() in of.counted) or formula is None:
            size = self._marked(tensor.size(axis), of, None, is_counted)
            self._decider.decide(size, Asked.INTEGER)
        elif not formula.isdecimal():
            self._decider.pin(formula, pieces)

    def counted_indices(self, index: Any, values: Any) -> tuple[Tensor, ...]:
        """The indices of `out[index] = values`, if that must be traced as `index_put_`.

        The legacy tracer drops the first axis of `values` when a selection happens to keep one row.
        """
        parts = list(index) if isinstance(index, tuple) else [index]
        while parts and (parts[-1] is ... or _is_whole(parts[-1])):
            parts.pop()
        is_counted = self._is_legacy and (self._origins.of(values) or Origin()).counted
        return tuple(parts) if is_counted and all(map(torch.is_tensor, parts)) else ()
