"""Catches the model's calls to torch by operator name, however they were spelt."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

Rewrite = Callable[..., Any]
"""Takes the operator's arguments under torch's names. Returns None to leave the call as it is."""
Rewrites = Mapping[str, Rewrite]
Used = Callable[[], object]
"""Called by a repair when it changes the trace."""

_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}
_SYNONYMS = {
    "__floordiv__": "floor_divide",
    "__ifloordiv__": "floor_divide_",
    "__mod__": "remainder",
    "__imod__": "remainder_",
    "__pow__": "pow",
    "__ipow__": "pow_",
    "__lshift__": "bitwise_left_shift",
    "__ilshift__": "bitwise_left_shift_",
    "__rshift__": "bitwise_right_shift",
    "__irshift__": "bitwise_right_shift_",
}


def operator_name(func: Any) -> str:
    """`div` for `torch.div`, `Tensor.div` and `aten.div.Tensor`; empty for a custom operator."""
    module = getattr(func, "__module__", None) or "torch"
    is_custom = module.startswith("torch._ops.") and module != "torch._ops.aten"
    if is_custom or module.partition(".")[0] != "torch":
        return ""
    name = getattr(func, "__name__", "").partition(".")[0]
    return _SYNONYMS.get(name, name)


def only_if(fits: Callable[..., bool], rewrite: Rewrite) -> Rewrite:
    """`rewrite`, for the calls whose tensor arguments, in order, satisfy `fits`."""

    @functools.wraps(rewrite)
    def checked(*args: Any, **named: Any) -> Any:
        tensors = [one for one in (*args, *named.values()) if isinstance(one, Tensor)]
        return rewrite(*args, **named) if tensors and fits(*tensors) else None

    return checked


def on_real_numbers(rewrites: Rewrites) -> Rewrites:
    def are_real(*tensors: Tensor) -> bool:
        return not any(tensor.is_complex() for tensor in tensors)

    return {name: only_if(are_real, rewrite) for name, rewrite in rewrites.items()}


class RewritingCalls(TorchFunctionMode):
    """Runs the rewrites of several repairs, each given under its words, and reports those used."""

    def __init__(self, repairs: Mapping[str, Rewrites], report: Callable[[str], object]) -> None:
        super().__init__()
        self._report = report
        self._rewrites = {
            name: (words, rewrite)
            for words, rewrites in repairs.items()
            for name, rewrite in rewrites.items()
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operator_name(func)
        in_place = name.endswith("_") and not name.endswith("__")
        found = self._rewrites.get(name[:-1] if in_place else name)
        if found is None or kwargs.get("out") is not None:
            return func(*args, **kwargs)
        words, rewrite = found
        named = {
            _NUMPY_NAMES.get(k, k): v for k, v in kwargs.items() if k not in ("out", "inplace")
        }
        result = rewrite(*args, **named) if _accepts(rewrite, args, named) else None
        if result is None:
            return func(*args, **kwargs)
        self._report(words)
        return args[0].copy_(result) if in_place or kwargs.get("inplace") else result


def _accepts(rewrite: Rewrite, args: Any, kwargs: Any) -> bool:
    try:
        inspect.signature(rewrite).bind(*args, **kwargs)
    except TypeError:
        return False
    return True
