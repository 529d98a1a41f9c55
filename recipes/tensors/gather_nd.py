"""`gather_nd` as TensorFlow, Paddle and ONNX define it."""

import torch
from torch import Tensor

__all__ = ["gather_nd"]


def gather_nd(data: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    """The last axis of `indices` holds coordinates into `data`, after the shared batch axes.

    data (*B, D1, ..., Dk, *S), indices (*B, *Q, k) -> (*B, *Q, *S).
    A negative coordinate counts from the end. Gradients reach `data`, and never `indices`.

    `batch_dims` is the number of axes in B. Raises TypeError unless `indices` is int32 or int64,
    and ValueError if the shapes do not fit as above.
    """
    _check(data, indices, batch_dims)
    # Each sample reads from itself: its own position, broadcast, is one more coordinate.
    samples = [
        torch.arange(size, device=indices.device).view(size, *[1] * (indices.dim() - 2 - axis))
        for axis, size in enumerate(data.shape[:batch_dims])
    ]
    return data[(*samples, *indices.unbind(-1))]


def _check(data: Tensor, indices: Tensor, batch_dims: int) -> None:
    if indices.dtype not in (torch.int32, torch.int64):  # uint8 and bool would act as masks
        raise TypeError(f"indices must be int32 or int64, not {indices.dtype}; pass indices.long()")
    shapes = f"data {tuple(data.shape)} and indices {tuple(indices.shape)}"
    if not 0 <= batch_dims < min(data.dim(), indices.dim()):
        raise ValueError(f"batch_dims={batch_dims} leaves no axis to index in {shapes}")
    if data.shape[:batch_dims] != indices.shape[:batch_dims]:
        raise ValueError(f"{shapes} must agree in their first {batch_dims} axes")
    if not 1 <= indices.shape[-1] <= data.dim() - batch_dims:
        most = data.dim() - batch_dims
        raise ValueError(f"the last axis of indices must hold 1 to {most} coordinates: {shapes}")
