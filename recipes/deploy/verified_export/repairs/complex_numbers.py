"""Complex arithmetic on real and imaginary parts, since ONNX computes with real tensors only.

A complex tensor made during the trace remembers its two parts, and each operator known here reads
those. So nothing uses the complex tensor itself, and the exporters drop it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .calls import operator_name
from .elementwise import atan2, hypot

Parts = tuple[Any, Any]
_PARTS = "_real_and_imaginary"
_LINEAR = {
    *("__getitem__", "select", "narrow", "index_select", "gather", "chunk", "split", "unbind"),
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "repeat"),
    *("transpose", "permute", "movedim", "swapaxes", "T", "mT", "flip", "roll", "pad"),
    *("cat", "concat", "stack", "clone", "contiguous", "detach", "neg", "sum", "mean", "cumsum"),
    *("fft_fftshift", "fft_ifftshift", "zeros_like"),
}
"""Operators that treat the two parts alike, and each apart from the other."""
_BILINEAR = {"mul", "multiply", "matmul", "bmm", "mm", "einsum", "outer"}


def _is_complex(value: Any) -> bool:
    return isinstance(value, complex) or (isinstance(value, Tensor) and value.dtype.is_complex)


def _joined(real: Tensor, imaginary: Tensor) -> Tensor:
    if tuple(map(str, real.shape)) != tuple(map(str, imaginary.shape)):
        real, imaginary = torch.broadcast_tensors(real, imaginary)
    number = torch.complex(real, imaginary)
    setattr(number, _PARTS, (real, imaginary))
    return number


def _parts(value: Any) -> Parts:
    if not isinstance(value, Tensor):
        return (value.real, value.imag) if isinstance(value, complex) else (value, 0)
    if not value.is_complex():
        return value, torch.zeros_like(value)
    if hasattr(value, _PARTS):
        return getattr(value, _PARTS)  # type: ignore[no-any-return]
    pairs = torch.view_as_real(value.resolve_conj() if value.is_conj() else value)
    return pairs[..., 0], pairs[..., 1]


def _polar(abs: Tensor, angle: Tensor) -> Tensor:
    return _joined(abs * angle.cos(), abs * angle.sin())


def _sum(a: Any, b: Any, alpha: float = 1) -> Tensor:
    return _joined(*(p + alpha * q for p, q in zip(_parts(a), _parts(b), strict=True)))


def _quotient(a: Any, b: Any) -> Tensor:
    (p, q), (r, s) = _parts(a), _parts(b)
    if not _is_complex(b):
        return _joined(p / r, q / r)
    size = hypot(r, s) if isinstance(b, Tensor) else abs(b)
    r, s = r / size, s / size
    return _joined((p * r + q * s) / size, (q * r - p * s) / size)


def _conjugate(z: Tensor) -> Tensor:
    real, imaginary = _parts(z)
    return _joined(real, -imaginary)


_MAKERS: dict[str, Callable[..., Tensor]] = {
    "complex": lambda real, imag: _joined(real.clone(), imag.clone()),
    "polar": _polar,
    "view_as_complex": lambda input: _joined(input[..., 0], input[..., 1]),
}
_FORMULAS: dict[str, Callable[..., Any]] = {
    "real": lambda z: _parts(z)[0],
    "imag": lambda z: _parts(z)[1],
    "view_as_real": lambda z: torch.stack(_parts(z), -1),
    "abs": lambda z: hypot(*_parts(z)),
    "angle": lambda z: atan2(*reversed(_parts(z))),
    "conj": _conjugate,
    "exp": lambda z: _polar(_parts(z)[0].exp(), _parts(z)[1]),
    "add": _sum,
    "sub": lambda a, b: _sum(a, b, -1),
    "__rsub__": lambda a, b: _sum(b, a, -1),
    "div": _quotient,
    "__rdiv__": lambda a, b: _quotient(b, a),
    "shape": lambda z: _parts(z)[0].shape,
    "size": lambda z, *dim: _parts(z)[0].size(*dim),
}


def _linear(func: Any, args: Any, kwargs: Any) -> Any:
    """The first argument, a tensor or a list of them, holds the numbers."""
    real, imaginary = (
        func(tree_map_only(Tensor, lambda t, i=i: _parts(t)[i], args[0]), *args[1:], **kwargs)  # type: ignore[misc]
        for i in (0, 1)
    )
    if isinstance(real, Tensor):
        return _joined(real, imaginary)
    return tuple(map(_joined, real, imaginary))


def _bilinear(func: Any, args: Any) -> Tensor:
    """Splits the first complex factor: f(p + iq, ...) is f(p, ...) + i f(q, ...)."""
    at = next((i for i, one in enumerate(args) if _is_complex(one)), None)
    if at is None:
        return func(*args)  # type: ignore[no-any-return]
    first, second = (_bilinear(func, (*args[:at], p, *args[at + 1 :])) for p in _parts(args[at]))
    if not _is_complex(first):
        return _joined(first, second)
    (p, q), (r, s) = _parts(first), _parts(second)
    return _joined(p - s, q + r)


def _assign(target: Tensor, place: Any, value: Any) -> None:
    parts = [part.clone() for part in _parts(target)]
    for part, new in zip(parts, _parts(value), strict=True):
        part[place] = new
    target[place] = value  # for operators that are not known here
    setattr(target, _PARTS, tuple(parts))


class ComplexAsParts(TorchFunctionMode):
    replaced = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operator_name(func)
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        lists = (one if isinstance(one, list | tuple) else [one] for one in args)
        has_complex = any(_is_complex(one) for some in lists for one in some)
        result = NotImplemented
        if has_complex or name in _MAKERS or getattr(kwargs.get("dtype"), "is_complex", False):
            result = self._on_parts(name, func, args, kwargs)
        if result is not NotImplemented:
            self.replaced += 1
            return result
        if has_complex and name.endswith("_") and not name.endswith("__"):
            return self._in_place(name[:-1], func, args, kwargs)
        return func(*args, **kwargs)

    def _on_parts(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        options = tree_leaves((args[1:], kwargs))
        if name == "zeros":
            zeros = func(*args, **kwargs | {"dtype": kwargs["dtype"].to_real()})
            return _joined(zeros, zeros.clone())
        if "out" in kwargs or any(isinstance(one, torch.dtype) for one in options):
            return NotImplemented
        if name in _MAKERS:
            return _MAKERS[name](*args, **kwargs)
        if name == "__setitem__":
            return _assign(*args)
        if name in _LINEAR and not (name == "pad" and kwargs.get("value")):
            return _linear(func, args, kwargs)
        if name in _BILINEAR and not kwargs:
            spread = (args[0], *args[1]) if isinstance(args[1], list | tuple) else args
            return _bilinear(torch.mul if name.startswith("mul") else func, spread)
        return _FORMULAS[name](*args) if name in _FORMULAS and not kwargs else NotImplemented

    def _in_place(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        changed = NotImplemented
        if name in ("add", "sub", "mul", "div"):
            changed = self._on_parts(name, func, args, kwargs)
        result = func(*args, **kwargs)
        vars(result).pop(_PARTS, None)
        if changed is not NotImplemented:
            setattr(result, _PARTS, _parts(changed))
        return result
