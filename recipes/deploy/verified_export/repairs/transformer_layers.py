"""torch's transformer layers, exported as they run in inference.

Under `no_grad` they take fast paths that no tracer sees, and that answer differently at masked
positions. The conditions here follow those in the layers' own `forward`.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .attention import as_fused_kernel
from .calls import Used


def _wrap(model: nn.Module, kind: type[nn.Module], wrapper: Callable[..., Any]) -> None:
    """Puts `wrapper(layer, forward, ...)` around `kind.forward`, even where a subclass calls it."""

    def forward(self: nn.Module, *args: Any, **named: Any) -> Any:
        stock = super(wrapped, self).forward  # type: ignore[arg-type]
        return wrapper(self, stock, *args, **named)

    wrapped = type(kind.__name__, (kind,), {"forward": forward})
    for layer in model.modules():
        if isinstance(layer, kind):
            own = type(layer)
            layer.__class__ = wrapped if own is kind else type(own.__name__, (own, wrapped), {})


def _may_fuse(attention: Any, x: Tensor) -> bool:
    return bool(
        torch.backends.mha.get_fastpath_enabled()
        and x.dim() == 3
        and attention.batch_first
        and attention.num_heads % 2 == 0
        and attention.in_proj_weight is not None
        and attention.in_proj_bias is not None
    )


def _attention(
    layer: nn.MultiheadAttention,
    forward: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *args: Any,
    **named: Any,
) -> Any:
    masks = [one for one in (*args, *named.values()) if isinstance(one, Tensor)]
    is_fused = (
        _may_fuse(layer, query)
        and query is key is value
        and layer.bias_k is None
        and not layer.add_zero_attn
        and not any(mask.is_floating_point() for mask in masks)
    )
    with as_fused_kernel() if is_fused else contextlib.nullcontext():
        return forward(query, key, value, *args, **named)


def _encoder_layer(
    layer: nn.TransformerEncoderLayer,
    forward: Callable[..., Any],
    src: Tensor,
    *args: Any,
    **named: Any,
) -> Any:
    is_fused = (
        isinstance(layer.self_attn, nn.MultiheadAttention)
        and _may_fuse(layer.self_attn, src)
        and layer.activation_relu_or_gelu
        and layer.norm1.eps == layer.norm2.eps
        and not any(part._forward_hooks or part._forward_pre_hooks for part in layer.modules())
    )
    with as_fused_kernel() if is_fused else contextlib.nullcontext():
        return forward(src, *args, **named)


def _encoder_zeroing_padding(
    used: Used,
    encoder: nn.TransformerEncoder,
    forward: Callable[..., Tensor],
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:
    nests = (
        getattr(encoder, "use_nested_tensor", False) and torch.backends.mha.get_fastpath_enabled()
    )
    if not nests or src.dim() != 3 or src_key_padding_mask is None:
        return forward(src, mask, src_key_padding_mask, is_causal)
    norm = encoder.norm
    encoder.use_nested_tensor = False  # or the trace would branch on the mask's values
    try:
        if mask is not None:
            return forward(src, mask, src_key_padding_mask, is_causal)
        used()
        padded = src_key_padding_mask.bool()
        tail = torch.arange(src.shape[1]) >= (~padded).long().sum(1, keepdim=True)
        if getattr(encoder, "mask_check", True):  # one row padded elsewhere, and no row is cut
            tail = tail & (tail == padded).all()
        else:
            src_key_padding_mask = tail
        encoder.norm = None
        output = forward(src, None, src_key_padding_mask, is_causal).masked_fill(tail[..., None], 0)
    finally:
        encoder.use_nested_tensor, encoder.norm = True, norm
    return output if norm is None else norm(output)


def follow_fast_paths(model: nn.Module, used: Used) -> nn.Module:
    _wrap(model, nn.MultiheadAttention, _attention)
    _wrap(model, nn.TransformerEncoderLayer, _encoder_layer)
    _wrap(model, nn.TransformerEncoder, functools.partial(_encoder_zeroing_padding, used))
    return model


def skip_causal_test(model: nn.Module, used: Used) -> nn.Module:
    """Unless told, the stacks compare their mask with a causal one, which is a branch on values.
    Saying "not causal" only makes them apply the mask that they were given."""

    def told(names: list[str], mask: str, hint: str) -> Callable[..., Any]:
        def wrapper(_: nn.Module, forward: Callable[..., Any], *args: Any, **named: Any) -> Any:
            named = dict(zip(names, args, strict=False)) | named
            if named.get(mask) is not None and named.get(hint) is None:
                used()
                named[hint] = False
            return forward(**named)

        return wrapper

    for kind, mask, hint in (
        (nn.TransformerEncoder, "mask", "is_causal"),
        (nn.TransformerDecoder, "tgt_mask", "tgt_is_causal"),
    ):
        _wrap(model, kind, told(list(inspect.signature(kind.forward).parameters)[1:], mask, hint))
    return model
