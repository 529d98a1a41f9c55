"""Probes as the plain data that `replay` reads, with large tensors made small."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]
Record = dict[str, Any]
INPUT_VALUES, OUTPUT_VALUES = 160_000, 100_000
"""How many values one probe may store, beyond those that cover an output's axes."""
LONGEST_COVERED = 300_000
_PERIODS = (1, 3, 7, 13, 31, 61, 127, 251, 509, 1021, 4093, 16381, 65521)
"""They are primes, so that no stride or window of a model meets the same values at each step."""


def as_array(tensor: Tensor) -> Array:
    """As a file holds it, where a complex number is a pair."""
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return real.numpy(force=True)


def tiled(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`inputs`, in which each large tensor has become repeats of its own corner."""
    found, large = {}, sum(one.numel() > INPUT_VALUES / len(inputs) for one in inputs.values())
    for name, tensor in inputs.items():
        tile = list(tensor.shape)
        while math.prod(tile) > INPUT_VALUES / max(large, 1):
            axis = tile.index(max(tile))
            tile[axis] = max(period for period in _PERIODS if period < tile[axis])
            tensor = tensor.index_select(axis, torch.arange(tensor.shape[axis]) % tile[axis])
        found[name] = tensor
    return found


def stored_input(array: Array) -> Record:
    """The smallest tile that gives `array` when it is repeated."""
    tile = array
    for axis, size in enumerate(array.shape if array.size > 1000 else ()):
        for period in (one for one in _PERIODS if one < size):
            rows = np.moveaxis(tile, axis, 0)
            if np.array_equal(rows[period:], rows[:-period]):
                tile = tile.take(np.arange(period), axis)
                break
    return {"tile": tile, "shape": list(array.shape)}


def call_of(inputs: Mapping[str, Any], file: int = 0) -> Record:
    """One call of a file. An input is a tensor, or {"call": number, "output": name}."""
    stored = {
        name: one if isinstance(one, dict) else stored_input(as_array(torch.as_tensor(one)))
        for name, one in inputs.items()
    }
    return {"file": file, "inputs": stored, "expected": {}}


def probe_of(name: str, calls: list[Record], guard: str = "") -> Record:
    """With a `guard`, the file must refuse the calls."""
    return {"name": name, "calls": calls, "guard": guard}


def _places(bounds: Array, count: int) -> Array:
    """At least `count` flat places. Each index of each axis that is no longer is among them."""
    if bounds.size <= 2 * count:
        return np.arange(bounds.size)
    random, longest = np.random.default_rng(bounds.size), int(np.argmax(bounds.shape))
    indices = np.stack([random.permutation(max(count, n))[:count] % n for n in bounds.shape])
    found = [np.ravel_multi_index(tuple(indices), bounds.shape)]
    for _ in range(16):  # a place that is left open, as padding is, covers nothing
        indices = indices[:, np.isinf(bounds[tuple(indices)])]
        for axis in {*range(bounds.ndim)} - {longest}:
            indices[axis] = random.integers(bounds.shape[axis], size=indices.shape[1])
        found.append(np.ravel_multi_index(tuple(indices), bounds.shape))
    places = np.unique(np.concatenate(found))
    return places[np.isfinite(bounds.flat[places])]


def _expectation(values: Array, bounds: Array, count: int, rms: float) -> Record:
    places = _places(bounds, count)
    # Rounded up to three binary digits, the bounds compress to about a byte each.
    fraction, power = np.frexp(bounds.reshape(-1)[places].astype(float))
    rounded = np.ldexp(np.ceil(fraction * 8) / 8, power)
    steps = np.diff(places, prepend=0)
    with np.errstate(over="ignore"):
        rounded = rounded.astype(float if values.dtype == float else np.float32)
    return {
        "shape": list(values.shape),
        "steps": steps.astype(np.min_scalar_type(steps.max(initial=0))),
        "values": values.reshape(-1)[places],
        "bounds": rounded,
        "finite": bool(np.isfinite(values).all() and np.isfinite(bounds).all()),
        "rms": min(rms * (1 + 4 / math.sqrt(len(places) or 1)), 1),  # few values scatter more
    }


def expect(
    probe: Record, outputs: Mapping[tuple[int, str], tuple[Array, Array]], rms: float = 1
) -> Record:
    """Give `probe` the values and bounds of `outputs`, which go by their call and name.

    The root mean square of the errors may be `rms` of the bounds. The first and the last call
    that return an output cover all its axes, as the two may take other branches of the file.
    """
    for call in probe["calls"]:
        call["expected"] = {}
    for (number, name), (values, bounds) in outputs.items():
        calls = [call for call, other in outputs if other == name]
        count = OUTPUT_VALUES // (2 * len(outputs)) + 1
        if number in (calls[0], calls[-1]):
            count = max(count, min(max(values.shape, default=1), LONGEST_COVERED))
        probe["calls"][number]["expected"][name] = _expectation(values, bounds, count, rms)
    return probe
