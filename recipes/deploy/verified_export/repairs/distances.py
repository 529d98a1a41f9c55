"""`cdist` and `pdist` for every norm."""

import math

import torch
from torch import Tensor

from .calls import Rewrites


def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: object = None) -> Tensor:
    if p == 2 and x1.dtype != torch.float64:
        # A product needs no tensor of all differences, and in float64 its cancellation is harmless.
        a, b = x1.double(), x2.double().transpose(-1, -2)
        squares = (a * a).sum(-1, keepdim=True) + (b * b).sum(-2, keepdim=True) - 2 * (a @ b)
        return squares.masked_fill(squares < 0, 0).sqrt().to(x1.dtype)
    gaps = (x1.unsqueeze(-2) - x2.unsqueeze(-3)).abs()
    if p == 0:
        return (gaps != 0).to(gaps.dtype).sum(-1)
    if p == math.inf:
        return gaps.amax(-1)
    return gaps.sum(-1) if p == 1 else gaps.pow(p).sum(-1).pow(1 / p)


def _pdist(input: Tensor, p: float = 2.0) -> Tensor:
    size = input.shape[0]
    places = torch.arange(size)
    # Row i starts after i * (2 * size - i - 1) / 2 pairs. The others are written to a spare place.
    starts, pairs = places * (2 * size - places - 1) // 2, size * (size - 1) // 2
    targets = (starts - places - 1)[:, None] + places
    targets = torch.where(places[:, None] < places, targets, -1) + 1
    distances = _cdist(input, input, p).reshape(-1)
    packed = input.new_zeros(pairs + 1).scatter(0, targets.reshape(-1), distances)
    return packed.index_select(0, torch.arange(pairs) + 1)


REWRITES: Rewrites = {"cdist": _cdist, "pdist": _pdist}
