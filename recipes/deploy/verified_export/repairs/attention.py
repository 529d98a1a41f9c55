"""Attention for a row that may attend to nothing: torch answers zeros, an export NaN or a mean."""

import contextlib
import contextvars
import types
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_in_fused_kernel = contextvars.ContextVar("in_fused_kernel", default=False)


@contextlib.contextmanager
def as_fused_kernel() -> Iterator[None]:
    """Marks a layer that eager runs as one kernel, which answers NaN just as the export does."""
    token = _in_fused_kernel.set(True)
    try:
        yield
    finally:
        _in_fused_kernel.reset(token)


def _masked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *more: Any,
    **named: Any,
) -> Tensor | None:
    if attn_mask is None:
        return None
    attended = F.scaled_dot_product_attention(query, key, value, attn_mask, *more, **named)
    allowed = attn_mask if attn_mask.dtype == torch.bool else attn_mask != -torch.inf
    return torch.where(allowed.any(-1, keepdim=True), attended, attended.new_zeros(()))


def _multi_head_attention(*args: Any, **named: Any) -> Any:
    """A mode is switched off inside the function that it caught, so this runs the function's own
    code with another `scaled_dot_product_attention` in scope."""
    masks = named.get("attn_mask"), named.get("key_padding_mask")
    if _in_fused_kernel.get() or named.get("need_weights", True) or all(m is None for m in masks):
        return None

    def attend(*arguments: Any) -> Tensor:
        repaired = _masked_attention(*arguments)
        return F.scaled_dot_product_attention(*arguments) if repaired is None else repaired

    stock = F.multi_head_attention_forward
    scope = vars(F) | {
        "scaled_dot_product_attention": attend,
        "has_torch_function": lambda _: False,
    }
    return types.FunctionType(stock.__code__, scope, None, stock.__defaults__)(*args, **named)


def _attention_of_any_rank(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *more: Any,
    **named: Any,
) -> Tensor | None:
    rank = max(query.dim(), key.dim(), value.dim())
    if query.dim() == key.dim() == value.dim() == 4:
        return None
    if rank <= 4:
        query, key, value = (t[(None,) * (4 - t.dim())] for t in (query, key, value))
        attended = F.scaled_dot_product_attention(query, key, value, attn_mask, *more, **named)
        return attended[(0,) * (4 - rank)]
    batch = torch.broadcast_shapes(*(t.shape[:-3] for t in (query, key, value)))

    def merged(t: Tensor) -> Tensor:
        return t.expand(*batch, *t.shape[-3:]).flatten(0, rank - 4)

    mask = merged(attn_mask) if attn_mask is not None and attn_mask.dim() > 3 else attn_mask
    query, key, value = map(merged, (query, key, value))
    attended = F.scaled_dot_product_attention(query, key, value, mask, *more, **named)
    return attended.reshape(*batch, *attended.shape[1:])


MASKED_ROWS = {
    "scaled_dot_product_attention": _masked_attention,
    "multi_head_attention_forward": _multi_head_attention,
}
OTHER_RANKS = {"scaled_dot_product_attention": _attention_of_any_rank}
