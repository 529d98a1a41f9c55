"""See each time that the input reaches Python, in an eager run and under either exporter.

A truth or a whole number becomes a decision. Where Python needs no real number, it gets a tensor
that stands in for one, and nothing is decided.
"""

import contextlib
import math
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.overrides import TorchFunctionMode

from ...compare_models import Tensors, in_model_code, tensors_in
from ..sizes.conditions import Question
from ..sizes.formulas import formula_after
from .containing import contained
from .deciding import Decider, Setting, caller, is_own, site_of
from .fingerprints import Fingerprint
from .numbers import Numbers
from .origins import COMPARISONS, Origin, Origins, operands_in
from .records import Asked, Comparing, Run, Script
from .sealed import Sealed
from .size_reads import READS, SizeReads
from .stand_ins import standing_in
from .untraced import shape_of, untraced, value_of


def _all_close(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """The legacy exporter lacks `isclose`."""
    gap = (input - other).abs()
    close = (input == other) | ((gap <= atol + rtol * other.abs()) & (gap < math.inf))
    return (close | (input.isnan() & other.isnan()) if equal_nan else close).all()


_MOST_LISTED = 64
_TRUTHS = {"__bool__", "is_nonzero"}
_SCALARS = {*_TRUTHS, "item", "__int__", "__index__", "__float__", "__complex__"}
_ARRAYS = {"tolist", "numpy", "__array__", "__dlpack__"}
_TESTS: dict[str, Callable[..., Tensor]] = {
    "equal": lambda *args, **named: torch.eq(*args, **named).all(),
    "allclose": _all_close,
    "contains": lambda tensor, element: torch.eq(tensor, element).any(),
}
_COMPARES = re.compile(
    rf"{'|'.join(COMPARISONS)}|(clamp|clip|arg|nan|is[nif]|masked_|hard).*|.*(max|min)(imum)?"
    "|.*relu6?|where|abs|sign|round|floor.*|ceil|trunc|f?mod|remainder|threshold|sort|topk|long|int"
)


def _name_of(func: Any) -> str:
    is_property = getattr(func, "__name__", "") == "__get__"
    return str(getattr(func.__self__ if is_property else func, "__name__", "")).partition(".")[0]


class Watch(TorchFunctionMode):
    """Use it as `with watch.over(inputs)`. `script` answers the decisions that it lists."""

    def __init__(
        self,
        setting: Setting,
        script: Script,
        ask: Callable[[Question], object] = lambda question: None,
        with_fingerprint: bool = False,
    ) -> None:
        super().__init__()
        self._setting, self._origins, self._may_force = setting, Origins(), bool(script)
        self._decider = Decider(self._origins, setting, script, ask)
        self._numbers = Numbers(self._origins)
        self.fingerprint = Fingerprint(self._origins) if with_fingerprint else None
        self.sealed: list[Sealed] = []

    @property
    def run(self) -> Run:
        return self._decider.run

    @property
    def has_stood_in(self) -> bool:
        return bool(self._numbers.count)

    @contextlib.contextmanager
    def over(self, inputs: Sequence[Tensor]) -> Iterator[None]:
        for tensor in inputs:
            self._origins[tensor] = Origin()
        self._note("inputs", list(inputs))
        self._sizes = SizeReads(self._origins, self._setting, self._decider)
        namespaces = self._setting.namespaces.values() if self._setting.stands_in else ()
        safely = contained(lambda: any(one.is_forced for one in self.run.decisions))
        try:
            with (
                safely if self._may_force else contextlib.nullcontext(),
                standing_in(namespaces, self._numbers),
                self._seeing_past_the_mode(),
                self,
            ):
                yield
        finally:
            for array in self.sealed:
                array.discard_seal()

    def depends_on_values(self, value: Any) -> bool:
        return bool((origin := self._origins.of(value)) and not origin.by_sizes)

    def _note(self, step: str, arguments: Any, result: Any = None) -> None:
        if self.fingerprint:
            self.fingerprint.add(step, arguments, result)

    def plain(self, outputs: Tensors) -> Tensors:
        """The model's outputs as they would be without stand-ins."""
        self._note("outputs", outputs)
        return {
            name: one.float() if self._numbers.is_number(one) and one.is_floating_point() else one
            for name, one in outputs.items()
        }

    def with_tests(self, outputs: Tensors) -> Tensors:
        """Those outputs, and then the tensor that tests each decision."""
        tests = {f"decision.{number}": one for number, one in enumerate(self._decider.tests)}
        return self.plain(outputs) | tests

    @contextlib.contextmanager
    def _seeing_past_the_mode(self) -> Iterator[None]:
        """No mode is told of `hash`, of a symbolic `tolist`, or of a scripted function's steps."""
        stock_hash: Callable[[Tensor], int] = Tensor.__hash__
        stock_call = torch.ScriptFunction.__call__

        def hashed(tensor: Tensor) -> int:
            if not in_model_code(sys._getframe(1).f_code.co_filename):
                return stock_hash(tensor)
            origin = self._origins.of(tensor)
            if not origin or not (origin.is_number or origin.formula):
                return stock_hash(tensor)
            return hash(float(tensor) if tensor.is_floating_point() else int(tensor))

        def called(function: Any, /, *args: Any, **named: Any) -> Any:
            result = stock_call(function, *args, **named)
            if any(map(self._origins.of, tensors_in([args, named]))):
                counts = re.search("nonzero|nms|unique|masked_select", str(function.inlined_graph))
                for output in (one for one in tensors_in(result) if not self._origins.of(one)):
                    self._origins[output] = Origin(counted=frozenset([0] if counts else ()))
                self._note(function.name, [args, named], result)
            return result

        with (
            mock.patch.object(Tensor, "__hash__", hashed),
            mock.patch.object(FakeTensor, "tolist", Tensor.tolist),
            mock.patch.object(torch.ScriptFunction, "__call__", called),
        ):
            yield

    def _listed(self, tensor: Tensor) -> Any:
        if not tensor.dim():
            return self._numbers.number(tensor)
        pieces = tensor.unbind(0)
        self._origins.follow("unbind", [tensor], {}, pieces)
        self._sizes.count_pieces(tensor, 0, len(pieces))
        return list(map(self._listed, pieces))

    def _to_scalar(self, name: str, func: Callable[..., Any], tensor: Tensor) -> Any:
        frame, decide = caller(), self._decider.decide
        if not self._numbers.is_live(tensor):
            return func(tensor)  # for torch's own error
        if name in _TRUTHS or (name in ("item", "tolist") and tensor.dtype == torch.bool):
            return bool(decide(tensor, Asked.TRUTH))
        may_stay = is_own(frame) or not (self._origins.of(tensor) or Origin()).formula
        if name in ("item", "tolist") and self._may_stand_in() and may_stay:
            self._setting.needs_stand_ins(frame)
            return self._numbers.number(tensor)
        if name == "__int__" or (name != "__complex__" and not tensor.is_floating_point()):
            whole = decide(tensor, Asked.INTEGER)
            return float(whole) if name == "__float__" else whole
        decide(tensor, Asked.VALUES)
        return func(tensor)

    def _may_stand_in(self) -> bool:
        return self._setting.stands_in and in_model_code(caller().f_code.co_filename)

    def _to_array(self, name: str, func: Callable[..., Any], args: Any, named: Any) -> Any:
        tensor, site, shape = args[0], site_of(caller()), shape_of(args[0])
        if name == "tolist" and not shape:
            return self._to_scalar(name, func, tensor)
        if name in ("numpy", "tolist") and self._may_stand_in():
            if site not in self._setting.opened:
                self.sealed.append(Sealed(site))
                return self.sealed[-1]
            is_short = all(type(size) is int for size in shape) and math.prod(shape) <= _MOST_LISTED
            if name == "tolist" and is_short:
                self._setting.needs_stand_ins(caller())
                return self._listed(tensor)
        if shape or tensor.is_floating_point():
            self._decider.decide(tensor, Asked.VALUES)
            return func(*args, **named)
        answer = self._decider.decide(tensor, Asked.INTEGER)
        with untraced():
            return func(torch.tensor(answer, dtype=tensor.dtype), *args[1:], **named)

    def _test(self, name: str, args: Any, named: dict[str, Any]) -> bool:
        """Torch answers these with a Python truth at once."""
        if name == "equal" and shape_of(args[0]) != shape_of(args[1]):
            return False
        test = _TESTS[name](*args, **named)
        self._origins[test] = Origin()
        return bool(self._decider.decide(test, Asked.TRUTH))

    def _formula_of(self, value: Any) -> str | None:
        if type(value) in (int, float):
            return repr(value)
        if origin := self._origins.of(value):
            return origin.formula
        is_constant = isinstance(value, Tensor) and not shape_of(value)
        return repr(value_of(value)) if is_constant else None

    @contextlib.contextmanager
    def _noticing_frozen(self, scalars: Sequence[Tensor]) -> Iterator[None]:
        """An operator may need a plain number. Only the legacy tracer's warning tells of that."""
        with warnings.catch_warnings(record=True, action="always") as caught:
            yield
        if any(re.match("Converting a tensor to a Python (fl|nu)", str(w.message)) for w in caught):
            for one in scalars:
                self._decider.decide(
                    one, Asked.VALUES if one.is_floating_point() else Asked.INTEGER
                )

    def _operate(self, name: str, func: Callable[..., Any], args: Any, named: Any) -> Any:
        """An operation on something that depends on the input."""
        everything = [*args, *named.values()]
        live = [(t, origin) for t in operands_in(everything) if (origin := self._origins.of(t))]
        by_values = [tensor for tensor, origin in live if not origin.formula]
        formula = None if by_values else formula_after(name, args, named, self._formula_of)
        if by_values and _COMPARES.fullmatch(name):
            numbers = tuple(one for one in everything if type(one) in (int, float))
            selection = self._origins.selection_in(name, everything)
            self.run.comparisons[Comparing(*site_of(caller()), name, numbers, selection)] += 1
        if name == "setitem" and (indices := self._sizes.counted_indices(*args[1:])):
            func, args = Tensor.index_put_, (args[0], indices, args[2])
        has_numbers = any(origin.is_number for _, origin in live)
        scalars = [tensor for tensor in by_values if not shape_of(tensor)]
        with self._noticing_frozen(scalars) if scalars else contextlib.nullcontext():
            result = (
                self._numbers.call(name, func, args, named) if has_numbers else func(*args, **named)
            )
        is_number = has_numbers and self._numbers.is_arithmetic(name, args)
        self._origins.follow(name, args, named, result)
        if (origin := self._origins.of(result)) and not shape_of(result):
            origin.formula, origin.is_number = formula, is_number
        self._note(name, [args, named], result)
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        method, named = _name_of(func), kwargs or {}
        name = method.strip("_")
        if name in READS and args and isinstance(args[0], Tensor):
            return self._sizes.read(name, func, args, named)
        is_live = any(map(self._origins.of, operands_in([args, named])))
        if not is_live or name in ("format", "repr", "str"):
            result = func(*args, **named)
            self._origins.follow(name, args, named, result)
            return result
        if method in _SCALARS:
            return self._to_scalar(method, func, args[0])
        if method in _ARRAYS:
            return self._to_array(method, func, args, named)
        known = (self._origins.of(args[0]) or Origin()).known if name in COMPARISONS else None
        if known is not None and type(args[1]) in (int, float):
            return COMPARISONS[name](known, args[1])
        if method == "data":  # the legacy tracer would take it for a constant
            func = Tensor.detach
        if name in _TESTS:
            return self._test(name, args, named)
        result = self._operate(name, func, args, named)
        if name == "unbind" or (
            name == "split" and not isinstance(args[1:2] and args[1], tuple | list)
        ):
            axis = [*args[1 + (name == "split") :], named.get("dim", 0)][0]
            self._sizes.count_pieces(args[0], axis, len(result))
        return result
