"""One cross-entropy value per sample, for classes, sequences and segmentation alike."""

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = ["per_sample_cross_entropy"]


def per_sample_cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """Each sample's mean loss over its positions that are not ignored; 0 if there are none.

    logits (N, C, ...), target (N, ...) of class indices or (N, C, ...) of probabilities -> (N,).
    `weight` scales the losses and leaves the count alone, so it is not divided out again.
    Raises ValueError if the shapes do not fit, and TypeError for class indices that are not
    integers.
    """
    target = _checked_target(logits, target)
    losses = F.cross_entropy(
        logits,
        target,
        weight,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        reduction="none",
    )
    if losses.dim() == 1:
        return losses
    positions = tuple(range(1, losses.dim()))
    count: Tensor | int
    if target.is_floating_point():
        count = max(losses.shape[1:].numel(), 1)
    else:
        count = (target != ignore_index).sum(positions, dtype=torch.int32).clamp_(min=1)
    if losses.element_size() == 2:  # half precision cannot hold the sum over an image
        return (losses.sum(positions, dtype=torch.float32) / count).to(losses.dtype)
    return losses.sum(positions) / count


def _checked_target(logits: Tensor, target: Tensor) -> Tensor:
    def shapes() -> str:
        return f"logits {tuple(logits.shape)} and target {tuple(target.shape)}"

    if logits.dim() < 2:
        raise ValueError(f"logits must be (N, C, ...), with a batch axis; got {shapes()}")
    if target.is_floating_point() and target.shape == logits.shape:
        return target
    expected = (logits.shape[0], *logits.shape[2:])
    if target.shape != expected:
        classes_last = target.shape == logits.shape[:-1]
        hint = "; if classes are last, pass logits.movedim(-1, 1)" if classes_last else ""
        raise ValueError(f"got {shapes()}, but class indices must be {expected}{hint}")
    if target.is_floating_point():
        raise TypeError(f"class indices must be integers, not {target.dtype}; pass target.long()")
    return target.long()  # masks are often uint8, which cannot be compared with -100
