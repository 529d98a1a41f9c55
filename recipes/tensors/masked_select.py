"""Select a different number of rows from each sample of a batch, and put them back.

`data[mask]` joins the kept rows of all samples into one list. These functions keep the samples
apart, as a padded batch with lengths. Both are differentiable and keep the rows in order.
"""

import torch
from torch import Tensor

__all__ = ["restore_padded", "select_padded"]


def select_padded(data: Tensor, mask: Tensor, *, fill: float = 0) -> tuple[Tensor, Tensor]:
    """Move each sample's kept rows to the front, and pad the rest with `fill`.

    data (B, N, ...), mask (B, N) -> padded (B, L, ...), lengths (B,); L is the largest length.
    Raises TypeError unless `mask` is bool, and ValueError if the shapes do not fit.
    """
    _check_mask(mask)
    if data.shape[:2] != mask.shape:
        raise ValueError(f"data {tuple(data.shape)} must start with mask {tuple(mask.shape)}")
    lengths = mask.sum(1)
    longest = _longest(lengths)
    padded = data.new_full((len(data), longest, *data.shape[2:]), fill)
    padded[_occupied(lengths, longest)] = data[mask]
    return padded, lengths


def restore_padded(padded: Tensor, mask: Tensor, *, fill: float = 0) -> Tensor:
    """Undo `select_padded`: each row returns to its place, and dropped rows become `fill`.

    padded (B, L, ...), mask (B, N) -> (B, N, ...). The trailing axes may have changed in between.
    Raises TypeError unless `mask` is bool, and ValueError if `padded` cannot hold what it keeps.
    """
    _check_mask(mask)
    lengths = mask.sum(1)
    longest = _longest(lengths)
    if padded.dim() < 2 or len(padded) != len(mask) or padded.shape[1] < longest:
        raise ValueError(
            f"padded {tuple(padded.shape)} cannot hold what this mask keeps: "
            f"{len(mask)} samples of up to {longest} rows"
        )
    restored = padded.new_full((*mask.shape, *padded.shape[2:]), fill)
    restored[mask] = padded[_occupied(lengths, padded.shape[1])]
    return restored


def _check_mask(mask: Tensor) -> None:
    if mask.dtype != torch.bool:
        # As an index, integer zeros and ones would pick rows 0 and 1.
        raise TypeError(f"mask must be torch.bool, not {mask.dtype}; pass mask.bool()")
    if mask.dim() != 2:
        raise ValueError(f"mask must be (batch, rows), not {tuple(mask.shape)}")


def _longest(lengths: Tensor) -> int:
    return int(lengths.max()) if len(lengths) else 0


def _occupied(lengths: Tensor, width: int) -> Tensor:
    return torch.arange(width, device=lengths.device) < lengths[:, None]
