"""Between NumPy and PyTorch for every numeric array, with a copy only where one is needed."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

__all__ = ["to_numpy", "to_tensor", "why_not_shareable"]


def why_not_shareable(array: NDArray[Any]) -> str | None:
    """Why a tensor cannot safely use the memory of `array`, in a few words, or None if it can."""
    if any(stride < 0 for stride in array.strides):
        return "it has a negative stride"
    if not array.dtype.isnative:
        return "its bytes are in the other order"
    if any(stride % array.itemsize for stride in array.strides) or not array.flags.aligned:
        return "its elements are not aligned"
    if not array.flags.writeable:
        return "it is read-only"
    return None


def to_tensor(array: NDArray[Any] | np.generic, *, copy: bool | None = None) -> Tensor:
    """A tensor that shares the array's memory if that is safe, and otherwise a copy.

    `copy=True` always copies. `copy=False` raises ValueError rather than copy, for code that writes
    through. Raises TypeError for a masked array, and for one that does not hold numbers.
    """
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError("a tensor would lose the mask; pass array.filled(value)")
    array = np.asarray(array)
    is_bfloat16 = array.dtype.name == "bfloat16"  # from ml_dtypes, as JAX and ONNX use it
    if array.dtype.kind not in "biufc" and not is_bfloat16:
        raise TypeError(f"a tensor holds numbers, and this array holds {array.dtype}")
    obstacle = why_not_shareable(array)
    if obstacle and copy is False:
        raise ValueError(f"the array cannot be shared: {obstacle}")
    if obstacle or copy:
        # Not np.ascontiguousarray, which keeps a negative stride on an axis of length 1.
        native = array.dtype if is_bfloat16 else array.dtype.newbyteorder("=")
        array = np.array(array, native, order="C")
    if is_bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_numpy(tensor: Tensor) -> NDArray[Any]:
    """Any tensor's values. A dense CPU tensor of a type that NumPy has shares its memory.

    bfloat16 and the 8-bit floats become float32, which holds each of their values exactly.
    """
    tensor = tensor.detach().cpu().to_dense()
    if tensor.is_floating_point() and tensor.itemsize < 4 and tensor.dtype != torch.float16:
        tensor = tensor.float()
    return tensor.numpy(force=True)
