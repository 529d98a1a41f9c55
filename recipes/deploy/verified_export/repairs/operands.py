"""Small steps that several rewrites share, written so that both exporters trace them."""

from typing import Any

import torch
from torch import Tensor


def is_legacy_trace() -> bool:
    """There every size is a tensor, whether or not it is dynamic."""
    return bool(torch.jit.is_tracing())  # type: ignore[attr-defined,no-untyped-call]


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def as_tensor(value: Any, dtype: torch.dtype) -> Tensor:
    """A tensor, a number or a traced size, as a tensor of `dtype`."""
    if isinstance(value, Tensor):
        return value if value.dtype == dtype else value.to(dtype)
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return torch.scalar_tensor(value, dtype=dtype)
    return torch.tensor(value, dtype=dtype)


def common_type(first: Any, second: Any) -> torch.dtype:
    """`torch.result_type`, which no tracer has to record and which fixes no traced size."""

    def stand_in(value: Any) -> Any:
        return {torch.SymInt: 1, torch.SymFloat: 1.0}.get(type(value), value)

    return torch.result_type(stand_in(first), stand_in(second))


def promoted(first: Any, second: Any) -> tuple[Tensor, Tensor]:
    dtype = common_type(first, second)
    return as_tensor(first, dtype), as_tensor(second, dtype)


def as_float(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.to(torch.get_default_dtype())


def as_size(count: Tensor) -> Any:
    """A computed number as the size of a new tensor."""
    if is_legacy_trace():
        return count
    size = count.item()
    torch._check(size >= 0)
    return size


def swap_last(x: Tensor, dim: int) -> Tensor:
    """Brings `dim` to the end, and takes it back when called again."""
    dim, last = dim % x.dim(), x.dim() - 1
    return x if dim == last else x.transpose(dim, last)


def reduced_axes(x: Tensor, dim: Any) -> list[int]:
    """The axes that a reduction's `dim` names, in rising order. None and () name all."""
    axes = [dim] if isinstance(dim, int) else dim or range(x.dim())
    return sorted(axis % x.dim() for axis in axes)
