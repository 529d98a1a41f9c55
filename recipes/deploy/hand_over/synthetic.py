"""Inputs that hold nothing of an example but its shapes, its rounded range and its structure."""

import math

import numpy as np
import torch
from scipy.ndimage import gaussian_filter

from ..compare_models import Tensors
from .records import Array, tiled

ATTEMPTS = 12
_SEED = 0x5EED_C4EC
_SMALL = 100
"""Whole numbers up to this are counts and classes. A larger one may identify someone."""


def _rounded(number: float, outward: int = 0) -> float:
    """To one digit, and up or down if `outward` has a sign."""
    unit = 10.0 ** math.floor(math.log10(abs(number) or 1))
    return {0: round, 1: math.ceil, -1: math.floor}[outward](number / unit) * unit  # type: ignore[operator,no-any-return]


def _mask_values(x: Array) -> tuple[float, float] | None:
    """What stands for kept and for dropped, if `x` can be a mask."""
    if x.dtype == bool:
        return x.flat[0], not x.flat[0]
    others = np.unique(x[x != 0])
    if len(others) != 1 or x.size < 2:
        return None
    if others[0] == 1 and (x.dtype.kind != "f" or not x.all()):
        return 1, 0
    return (0, others[0]) if others[0] <= -1e4 else None


def _mask(x: Array, kept: float, dropped: float, random: np.random.Generator, full: bool) -> Array:
    """Every row but the first is padded at its end."""
    length = x.shape[-1] if x.ndim else 1
    counts = random.integers((length + 1) // 2, length + 1, (x.size // length, 1))
    counts[: len(counts) if full else 1] = length
    return np.where(np.arange(length) < counts, kept, dropped).reshape(x.shape)


def _whole_numbers(x: Array, sizes: set[int], random: np.random.Generator, attempt: int) -> Array:
    low, high = int(x.min()), int(x.max())
    is_size = bool({high, high + 1} & sizes)
    if x.shape[-1:] == (high + 1,) and (np.sort(x) == np.arange(high + 1)).all():
        return random.permuted(np.broadcast_to(np.arange(high + 1), x.shape), axis=-1)
    if low == high and not is_size and attempt < ATTEMPTS / 2:
        low, high = sorted((high // 2 + (high > 0), high))
    high = high if abs(high) <= _SMALL or is_size else int(_rounded(high, -1))
    low = low if abs(low) <= _SMALL else int(_rounded(low, 1))
    low, high = sorted((low, high))
    drawn = np.asarray(random.integers(low, high, x.shape, endpoint=True))
    if is_size:  # the longest of some lengths fills its axis
        drawn.flat[0] = high
    if low == 0 and x.size > 1:  # offsets start there
        drawn.flat[-1] = 0
    return drawn


def _floats(x: Array, random: np.random.Generator, attempt: int) -> Array:
    finite = x[np.isfinite(x)].astype(float) if np.isfinite(x).any() else np.zeros(1)
    noise = random.standard_normal(x.shape)
    if finite.min() == finite.max():  # a dummy input, or one number
        return np.asarray((_rounded(finite[0]) or 1) * (0.25 + 0.75 * random.random(x.shape)))
    if attempt % 2 == 0 and max(x.shape[2:], default=0) >= 16:
        # White noise averages out in an image or a sound, and leaves many filters silent.
        for width in (2, 8):
            widths = [width * (axis > 1) for axis in range(x.ndim)]
            smooth = gaussian_filter(random.standard_normal(x.shape), widths, truncate=2)
            noise = noise / 2 + smooth / smooth.std()
        noise /= noise.std()
    spread = _rounded(finite.std())
    middle = round(finite.mean() / spread * 2) * spread / 2
    low, high = _rounded(finite.min(), -1), _rounded(finite.max(), 1)
    # Folded back, since clipping would make ties.
    drawn = high - abs((middle + spread * noise - low) % (2 * (high - low)) - (high - low))
    if x.ndim > 1 and x.shape[-1] == x.shape[-2] <= 512 and np.allclose(x, x.swapaxes(-1, -2)):
        return spread * (noise @ noise.swapaxes(-1, -2) / x.shape[-1] + np.eye(x.shape[-1]))  # type: ignore[no-any-return]
    for power in (1, 2):  # probabilities, and directions
        if np.allclose((abs(x.astype(float)) ** power).sum(-1), 1, atol=1e-3):
            return drawn / (abs(drawn) ** power).sum(-1, keepdims=True) ** (1 / power)  # type: ignore[no-any-return]
    return np.asarray(drawn.round() if (finite == finite.round()).all() else drawn)


def _ordered(drawn: Array, x: Array, attempt: int) -> Array:
    """Sorted as `x` is. Later attempts sort anyway, which gives boxes their corners in order."""
    if not x.ndim or x.shape[-1] < 2 or x.min() == x.max():
        return drawn
    is_telling = x.size > 3 or x.dtype.kind != "f"
    if is_telling and (x[..., 1:] <= x[..., :-1]).all():
        return np.sort(drawn)[..., ::-1]
    is_rising = is_telling and (x[..., 1:] >= x[..., :-1]).all()
    return np.sort(drawn) if is_rising or attempt % 4 == 3 else drawn


def synthetic(example: Tensors, tables: dict[str, int], attempt: int) -> Tensors:
    """Random tensors in place of those of `example`. Each `attempt` gives others.

    `tables` has the inputs that are indices, each with the length of what it indexes. They range
    over all of it at first, and in later attempts only as far as the example's do.
    """
    random, found = np.random.default_rng([_SEED, attempt]), {}
    sizes = {size for tensor in example.values() for size in tensor.shape}
    for name, tensor in example.items():
        x = tensor.numpy(force=True)
        if not x.size:
            drawn = x
        elif name in tables and attempt < ATTEMPTS / 2:
            drawn = random.integers(tables[name], size=x.shape)
            drawn = _ordered(drawn, x, attempt) if x.ndim == 1 else drawn
        elif mask := _mask_values(x):
            drawn = _mask(x, *mask, random, full=attempt % 3 == 2)
        elif x.dtype.kind == "f":
            drawn = _ordered(_floats(x, random, attempt), x, attempt)
        else:
            drawn = _ordered(_whole_numbers(x, sizes, random, attempt), x, attempt)
        found[name] = torch.from_numpy(np.array(drawn, x.dtype, order="C"))
    return tiled(found)
