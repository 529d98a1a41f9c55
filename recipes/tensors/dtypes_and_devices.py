"""Find a model's device, and move a whole batch there."""

import copy
import dataclasses
import itertools
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

__all__ = ["device_of", "move"]


def device_of(model: nn.Module, *, default: torch.device | str | None = None) -> torch.device:
    """The one device of all parameters and buffers; `default` if the model has neither.

    Raises ValueError if they lie on several devices, or if there are none and no `default`.
    """
    first_on: dict[torch.device, str] = {}
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        first_on.setdefault(tensor.device, name)
    if len(first_on) > 1:
        places = ", ".join(f"{name} is on {device}" for device, name in first_on.items())
        raise ValueError(f"the model is on several devices: {places}")
    if first_on:
        return next(iter(first_on))
    if default is None:
        raise ValueError("the model has no parameters or buffers, so no device; pass default=")
    return torch.device(default)


def move(
    batch: Any,
    device: torch.device | str,
    *,
    dtype: torch.dtype | None = None,
    non_blocking: bool = False,
) -> Any:
    """A batch of the same structure with every tensor on `device`. The original is unchanged.

    It looks inside tuples, lists, mappings and dataclasses. `dtype` applies to floats only, so
    labels and masks keep their types. Raises ValueError if `dtype` is not a floating-point type.
    """
    if dtype is not None and not dtype.is_floating_point:
        raise ValueError(f"dtype is for the floating-point tensors, and cannot be {dtype}")

    def moved(item: Any) -> Any:
        if isinstance(item, Tensor):
            wanted = dtype if item.is_floating_point() else None
            return item.to(device, wanted, non_blocking=non_blocking)
        if isinstance(item, PackedSequence):  # its batch_sizes must stay on the CPU
            data, sizes, *orders = item
            return PackedSequence(moved(data), sizes, *map(moved, orders))
        if isinstance(item, tuple | list):
            return getattr(item, "_make", type(item))([moved(one) for one in item])
        if isinstance(item, Mapping):
            rebuilt = copy.copy(item) if isinstance(item, MutableMapping) else {}
            for key, value in item.items():
                rebuilt[key] = moved(value)
            return rebuilt
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            twin = copy.copy(item)
            for field in dataclasses.fields(item):  # the dataclass may be frozen
                object.__setattr__(twin, field.name, moved(getattr(item, field.name)))
            return twin
        return item

    return moved(batch)
