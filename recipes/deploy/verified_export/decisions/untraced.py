"""Look at a tensor without a tracer or a watcher noticing. This needs torch's private API."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    core: Any = torch._C
    state = core._get_tracing_state()
    core._set_tracing_state(None)
    try:
        with core.DisableTorchFunction():
            yield
    finally:
        core._set_tracing_state(state)


def shape_of(tensor: Tensor) -> tuple[Any, ...]:
    """A symbolic size is given as its text, so that comparing it assumes nothing."""
    with untraced():
        sizes = () if tensor.is_nested else tensor.shape
        return tuple(size if type(size) is int else str(size) for size in sizes)


def value_of(tensor: Tensor) -> Any:
    with untraced():
        return tensor.item()
