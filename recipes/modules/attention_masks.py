"""Build an attention mask once, convert it for each layer, and test any model for leaks.

keep = keep_mask(attention_mask, causal=True)       # True where a query may look
F.scaled_dot_product_attention(q, k, v, attn_mask=keep)
attention(x, x, x, attn_mask=for_multihead(keep, attention.num_heads))
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

__all__ = ["Leak", "find_leaks", "for_multihead", "from_additive", "keep_mask", "to_additive"]


def keep_mask(tokens: Tensor, *, causal: bool = False, queries: int | None = None) -> Tensor:
    """From `tokens`, (batch, keys) with 0 for padding, to a mask (batch, 1, queries, keys).

    With fewer `queries` than keys, they are the last positions, as on top of a cache. A query with
    nothing to look at sees its own position, so that no softmax divides by zero. True means that a
    query may look at a key, and `causal` hides the keys after it. Raises ValueError unless `tokens`
    holds only 0 and 1 and there are 1 to `keys` queries.
    """
    if tokens.dim() != 2 or not ((tokens == 0) | (tokens == 1)).all():
        raise ValueError(
            f"tokens must be (batch, keys) of 0 and 1; the shape is {tuple(tokens.shape)}"
        )
    keys = tokens.shape[1]
    queries = keys if queries is None else queries
    if not 0 < queries <= keys:
        raise ValueError(
            f"there are {keys} keys, so the queries must be 1 to {keys}, not {queries}"
        )
    places = torch.arange(keys, device=tokens.device)
    own = places[keys - queries :, None]
    keep = tokens.bool()[:, None, None, :] & ((places <= own) | (not causal))
    return keep | ((places == own) & ~keep.any(-1, keepdim=True))


def _require_bool(keep: Tensor) -> None:
    if keep.dtype != torch.bool:
        raise TypeError(
            f"the mask must be bool, with True where a query may look, not {keep.dtype}"
        )


def to_additive(keep: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """What to add to the scores: 0 where `keep` is True, else the lowest finite number of `dtype`.

    Raises TypeError unless `keep` is bool.
    """
    _require_bool(keep)
    return torch.zeros_like(keep, dtype=dtype).masked_fill(~keep, torch.finfo(dtype).min)


def from_additive(mask: Tensor) -> Tensor:
    """From an additive mask to a bool one that is True where a query may look.

    It also reads -10000, -1e9 and -inf. Raises ValueError unless every value is a float that is 0,
    or -1000 or less.
    """
    if not mask.is_floating_point() or not ((mask == 0) | (mask <= -1000)).all():
        raise ValueError("an additive mask holds only 0 and large negative floats")
    return mask == 0


def for_multihead(keep: Tensor, heads: int) -> Tensor:
    """The `attn_mask` of `nn.MultiheadAttention` and `nn.Transformer`, where True blocks.

    `keep` is (batch, 1, queries, keys), as `keep_mask` gives it, and the result is
    (batch * heads, queries, keys). Raises TypeError unless `keep` is bool.
    """
    _require_bool(keep)
    return ~keep.expand(-1, heads, -1, -1).flatten(0, 1)


@dataclass(frozen=True)
class Leak:
    """An output that moved although it should not have."""

    kind: Literal["padding", "future", "position"]
    """It depends on the padding's values, on a later token, or on the amount of padding."""
    row: int
    position: int | None
    """None for an output that has no position, such as a pooled one."""
    size: float
    """The change, as a share of the largest output. It is infinite for NaN."""


def find_leaks(
    run: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    tokens: Tensor,
    *,
    causal: bool = False,
    tolerance: float = 1e-4,
) -> list[Leak]:
    """The largest leak of each kind in `run(x, tokens)`, which should be in eval mode.

    `x` is (batch, length, ...) and `tokens` is (batch, length), with 0 for padding. The output is
    taken to have positions if it starts with those two sizes. Raises ValueError where a check could
    not fail: with no padding and not `causal`, or if all of `x` is alike. A change counts if it
    exceeds `tolerance`, as a share of the largest output. An empty list means that nothing leaks.
    """
    if x.shape[:2] != tokens.shape:
        raise ValueError(f"x has the shape {tuple(x.shape)}, and tokens {tuple(tokens.shape)}")
    kept, choices = tokens.bool(), x.flatten(0, 1).unique(dim=0)
    if len(choices) < 2 or (kept.all() and not causal) or not kept.any(1).all():
        raise ValueError("give a varied x, with some padding and at least one token in each row")
    with torch.no_grad():
        clean = run(x, tokens)
        has_positions = clean.shape[:2] == tokens.shape
        if causal and not has_positions:
            raise ValueError("a causal model needs an output for each position")
        if not torch.equal(run(x, tokens).nan_to_num(), clean.nan_to_num()):
            raise ValueError("two runs differ; put the model in eval mode")
        counted = kept if has_positions else kept.any(1, keepdim=True)
        scale = float(clean[kept if has_positions else ...].nan_to_num(0, 0, 0).abs().max()) or 1

        def changes(other: Tensor) -> Tensor:
            moved = (other - clean).abs().nan_to_num(torch.inf, torch.inf) / scale
            return moved.reshape(*counted.shape, -1).amax(-1).where(counted, 0)

        # The next of x's own values is always another one, and always a valid one.
        _, index = x.flatten(0, 1).unique(dim=0, return_inverse=True)
        others = choices[(index + 1) % len(choices)].view_as(x)

        def replacing(where: Tensor) -> Tensor:
            where = where.expand_as(kept).view(*kept.shape, *[1] * (x.dim() - 2))
            return changes(run(torch.where(where, others, x), tokens))

        alone = clean.clone()
        for row, mine in enumerate(kept):
            result = run(x[row, mine][None], tokens[row, mine][None])[0]
            alone[(row, mine) if has_positions else row] = result
        found: dict[Literal["padding", "future", "position"], Tensor] = {
            "padding": replacing(~kept)
        }
        if not found["padding"].max() > tolerance:
            found["position"] = changes(alone)
        if causal:
            places = torch.arange(x.shape[1], device=x.device)
            cuts = places[1:][:: max(len(places) // 32, 1)]
            moved = [replacing((places >= cut) & kept).where(places < cut, 0) for cut in cuts]
            found["future"] = torch.stack([torch.zeros_like(found["padding"]), *moved]).amax(0)
    leaks = []
    for kind, sizes in found.items():
        row, position = divmod(int(sizes.argmax()), sizes.shape[1])
        if sizes.max() > tolerance:
            leaks.append(Leak(kind, row, position if has_positions else None, float(sizes.max())))
    return leaks
