"""The many spellings of a maximum or a minimum, for the repairs that rewrite all of them."""

import functools
from typing import Any

import torch
from torch import Tensor

from .calls import Rewrite


def every_spelling(clamp: Rewrite, extreme: Rewrite, place: Rewrite) -> dict[str, Rewrite]:
    """`extreme` and `place` take "max" or "min", and then the arguments of `amax` and `argmax`."""

    def max_or_min(
        name: str, input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Any = None
    ) -> Any:
        if isinstance(dim, Tensor) or other is not None:
            bound = dim if other is None else other
            return clamp(input, min=bound) if name == "max" else clamp(input, max=bound)
        values = extreme(name, input, dim, keepdim)
        if values is None or dim is None:
            return values
        return getattr(torch.return_types, name)((values, place(name, input, dim, keepdim)))

    return {
        "clamp": clamp,
        "clip": clamp,
        "clamp_min": lambda input, min: clamp(input, min=min),
        "clamp_max": lambda input, max: clamp(input, max=max),
        "maximum": lambda input, other: clamp(input, min=other),
        "minimum": lambda input, other: clamp(input, max=other),
        "relu": lambda input: clamp(input, min=0),
        "amax": functools.partial(extreme, "max"),
        "amin": functools.partial(extreme, "min"),
        "max": functools.partial(max_or_min, "max"),
        "min": functools.partial(max_or_min, "min"),
    }
