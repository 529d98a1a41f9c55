"""The function, as compiled kernels and as plain PyTorch."""

import itertools

from torch import Tensor

from . import operators
from .checks import check_inputs, check_kernels_apply

__all__ = ["trilinear_interpolate", "trilinear_reference"]


def trilinear_interpolate(feats: Tensor, points: Tensor) -> Tensor:
    """Blend each cell's eight corners: feats (N, 8, F), points (N, 3) in [-1, 1] -> (N, F).

    Corner `4*x + 2*y + z` lies at -1 where its bit is 0, and at +1 where it is 1, with x, y and z
    along the columns of `points`. A point outside its cell is extrapolated. The first call on a
    kind of device compiles the kernels, unless they are cached, and raises BuildError if it cannot.

    Both tensors must be dense floats of one dtype on one device, and the CPU takes only float32 and
    float64. Anything else raises TypeError or ValueError.
    """
    check_inputs(feats, points)
    check_kernels_apply(feats, points)
    result: Tensor = operators.interpolate(feats, points)
    return result


def trilinear_reference(feats: Tensor, points: Tensor) -> Tensor:
    """`trilinear_interpolate` in plain PyTorch: slower, but for any device, with no compiler.

    feats (N, 8, F), points (N, 3) -> (N, F). Raises ValueError if the shapes or devices do not fit,
    and TypeError unless both are dense floats of one dtype.
    """
    check_inputs(feats, points)
    x, y, z = [((1 - p) / 2, (1 + p) / 2) for p in points.split(1, dim=1)]
    weights = [wx * wy * wz for wx, wy, wz in itertools.product(x, y, z)]
    result: Tensor = weights[0] * feats[:, 0]
    for corner in range(1, 8):
        result = result + weights[corner] * feats[:, corner]
    return result
