"""Random inputs that fit a file, for when no real ones are at hand."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .axes import check_sizes
from .summary import Summary
from .values import Value

MAX_VALUES = 2**28


def _random(value: Value, shape: list[int], generator: np.random.Generator) -> NDArray[Any]:
    if math.prod(shape) > MAX_VALUES:
        raise ValueError(f"An input for {value} would have {math.prod(shape):,} values.")
    if value.dtype in ("float16", "float32", "float64"):
        return np.asarray(generator.standard_normal(shape), value.dtype)
    if value.dtype == "string":
        return np.array(generator.choice(["one", "Two", "three"], shape), object)
    # Zeros and ones are valid token ids, indices and masks alike, if no row is all zeros.
    flags = np.asarray(generator.integers(0, 2, shape))
    flags[(..., slice(1)) if shape else ...] = 1
    return flags.astype(value.dtype)


def example_inputs(
    summary: Summary,
    sizes: Mapping[str, int] | None = None,
    *,
    batch: int = 1,
    length: int = 32,
    step: int = 0,
    seed: int = 0,
) -> dict[str, NDArray[Any]]:
    """An array for each input. Axes that share a name share a size.

    A free axis that `sizes` does not name is `batch` long if it comes first. The others are
    `length`, `length + step`, and so on. The values are random. Raises ValueError if `sizes` does
    not fit `summary`, or an input is too large, of unknown rank or no plain array.
    """
    chosen, generator, arrays = dict(sizes or {}), np.random.default_rng(seed), {}
    check_sizes(chosen, summary.free_axes)
    for value in summary.inputs:
        plain = re.fullmatch(r"float(16|32|64)|u?int(8|16|32|64)|bool|string", value.dtype)
        if not plain or value.shape is None:
            lack = "its rank is unknown" if plain else "it is no plain NumPy array"
            raise ValueError(f"Cannot make up the input {value}, as {lack}. Pass real inputs.")
        for axis, name_or_size in enumerate(value.shape):
            if isinstance(name_or_size, str) and name_or_size not in chosen:
                chosen[name_or_size] = length if axis else batch
                length += step if axis else 0
        shape = [chosen[size] if isinstance(size, str) else size for size in value.shape]
        arrays[value.name] = _random(value, shape, generator)
    return arrays
