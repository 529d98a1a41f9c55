"""Edge convolution: each vertex learns from its nearest neighbours in feature space."""

import itertools
from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_DISTANCES_AT_ONCE = 2**22
_EDGES_AT_ONCE = 2048
"""Few enough that their features stay in a CPU's cache from one dense layer to the next."""


def _is_traced() -> bool:
    """A loop over chunks would fix the number of vertices in an exported graph."""
    return bool(torch.jit.is_tracing() or torch.compiler.is_compiling())  # type: ignore[attr-defined, no-untyped-call]


def _checked_mask(x: Tensor, mask: Tensor | None) -> Tensor:
    if x.dim() != 3:
        raise ValueError(f"x must be (batch, vertices, features), not {tuple(x.shape)}")
    if mask is None:
        return torch.ones(x.shape[:2], dtype=torch.bool, device=x.device)
    if mask.dtype != torch.bool or mask.shape != x.shape[:2]:
        given = f"{mask.dtype} {tuple(mask.shape)}"
        raise ValueError(f"mask must be bool {tuple(x.shape[:2])}, True where real, not {given}")
    return mask


def nearest_neighbours(x: Tensor, mask: Tensor | None = None, *, k: int = 30) -> Tensor:
    """(B, N, F) -> indices (B, N, k), nearest first. A vertex counts as its own neighbour.

    Padding is never chosen. Where real vertices run out, the vertex itself fills the list: a repeat
    does not change a maximum. `x` holds the features, and `mask` (B, N) is True for real vertices.
    Raises ValueError for other shapes, or a `k` below 1.
    """
    mask = _checked_mask(x, mask)
    if k < 1:
        raise ValueError(f"k must be at least 1, not {k}")
    padding = ~mask[..., None]
    x = x.detach().masked_fill(padding, 0)
    # Far from the origin, the products below would round small distances away.
    x = x - x.sum(1, keepdim=True) / mask.sum(1).clamp(min=1)[:, None, None]
    # k more columns of padding let topk work for any N, with no branch for an export to freeze.
    others = F.pad(x, (0, 0, 0, k)).transpose(1, 2)
    norms = F.pad(x.square().sum(2).masked_fill(~mask, torch.inf), (0, k), value=torch.inf)
    rows = max(1, _DISTANCES_AT_ONCE // max(1, norms.numel())) if not _is_traced() else 0
    found = [
        # |a - b|² less |a|², which is the same along a row.
        torch.baddbmm(norms[:, None], chunk, others, alpha=-2).topk(k, largest=False)[1]
        for chunk in (x.split(rows, 1) if rows else [x])
    ]
    itself = torch.arange(x.shape[1], device=x.device)[:, None]
    is_real = torch.arange(k, device=x.device) < mask.sum(1)[:, None, None]
    return torch.where(is_real & ~padding, torch.cat(found, 1), itself)


class EdgeConv(nn.Module):
    """The maximum, over k neighbours, of dense layers on [centre, centre - neighbour].

    Each vertex has so many `features`, and `widths` are the sizes of the dense layers. Raises
    ValueError for a size below 1, or for inputs of other shapes than `forward` names.
    """

    def __init__(self, features: int, widths: Sequence[int] = (64, 64, 64), *, k: int = 30) -> None:
        super().__init__()
        if not widths or min(features, k, *widths) < 1:
            raise ValueError(f"sizes must be at least 1: {features=}, {widths=}, {k=}")
        self.features, self.k = features, k
        sizes = itertools.pairwise([2 * features, *widths])
        self.dense = nn.ModuleList(nn.Linear(*size) for size in sizes)
        for weight in (p for p in self.parameters() if p.dim() == 2):
            nn.init.kaiming_normal_(weight, nonlinearity="relu")

    def _pool(self, centres: Tensor, offered: Tensor, neighbours: Tensor) -> Tensor:
        """centres (V, C), offered (B * N, C), neighbours (V, k) -> (V, widths[-1])"""
        edges = F.embedding(neighbours, offered).add_(centres[:, None])
        for dense in list(self.dense)[1:]:
            edges = dense(edges.relu_())
        return edges.amax(1).relu()  # ReLU keeps the order, so it can wait for the maximum

    def forward(
        self, x: Tensor, mask: Tensor | None = None, neighbours: Tensor | None = None
    ) -> Tensor:
        """x (B, N, features) -> (B, N, widths[-1]), zero where `mask` (B, N) is False.

        `neighbours` (B, N, k), if given, must name real vertices of the same sample.
        """
        mask = _checked_mask(x, mask)
        if x.shape[2] != self.features:
            raise ValueError(f"x has {x.shape[2]} features, and the layer takes {self.features}")
        if neighbours is None:
            neighbours = nearest_neighbours(x, mask, k=self.k)
        elif neighbours.dim() != 3 or neighbours.shape[:2] != x.shape[:2]:
            raise ValueError(f"neighbours must be (B, N, k), not {tuple(neighbours.shape)}")
        elif not _is_traced() and ((neighbours < 0) | (neighbours >= x.shape[1])).any():
            raise ValueError(f"neighbours must be from 0 to {x.shape[1] - 1}")
        vertices = x.masked_fill(~mask[..., None], 0).flatten(0, 1)
        first_vertex = x.shape[1] * torch.arange(x.shape[0], device=x.device)
        neighbours = (neighbours + first_vertex[:, None, None]).flatten(0, 1)

        # [c, c - n] @ [A, B] = c @ (A + B) - n @ B: two products per vertex, and none per edge.
        first = cast(nn.Linear, self.dense[0])
        weight, bias = first.weight, first.bias
        on_centre, on_difference = weight[:, : self.features], weight[:, self.features :]
        centres = F.linear(vertices, on_centre + on_difference, bias)
        offered = F.linear(vertices, -on_difference)

        if _is_traced() or torch.is_grad_enabled() or not x.is_cpu:
            pooled = self._pool(centres, offered, neighbours)
        else:
            rows = max(1, _EDGES_AT_ONCE // neighbours.shape[1])
            chunks = zip(centres.split(rows), neighbours.split(rows), strict=True)
            pooled = torch.cat([self._pool(own, offered, near) for own, near in chunks])
        return pooled.view(*x.shape[:2], pooled.shape[1]).masked_fill(~mask[..., None], 0)
