"""The steps that turn the vectors of a text's tokens into one embedding, as modules that export."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .sources import library

MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
"""Each with its switch in an older config, in the order in which those are joined."""


def _pooled(mode: str, tokens: Tensor, kept: Tensor) -> Tensor:
    place, count = kept.cumsum(1), kept.sum(1).clamp(min=1)
    if mode == "max":
        return tokens.masked_fill(kept == 0, -torch.inf).amax(1).masked_fill(kept.sum(1) == 0, 0)
    if mode in ("cls", "lasttoken"):  # the padding may be on either side
        return (tokens * (kept * (place == (1 if mode == "cls" else count[:, None])))).sum(1)
    if mode == "weightedmean":
        kept = kept * place.clamp(max=1).cumsum(1)
        count = kept.sum(1).clamp(min=1)
    total, count = (tokens * kept).sum(1), count.to(tokens.dtype)
    return total / (count.sqrt() if mode == "mean_sqrt_len_tokens" else count)


class Dense(nn.Module):
    """Its weights have the names that sentence-transformers saves."""

    def __init__(self, linear: nn.Linear, activation: nn.Module, use_residual: bool) -> None:
        super().__init__()
        self.linear, self.activation_function = linear, activation
        self.residual: nn.Module | None = nn.Identity() if use_residual else None
        if use_residual and linear.in_features != linear.out_features:
            self.residual = nn.Linear(linear.in_features, linear.out_features, bias=False)

    def forward(self, x: Tensor) -> Any:
        y = self.activation_function(self.linear(x))
        return y if self.residual is None else y + self.residual(x)


class Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x, dim=-1)


class SentenceEmbedding(nn.Module):
    """Pools in each of the `modes`, runs the `steps`, and keeps the first `width` numbers."""

    def __init__(self, modes: Sequence[str], steps: Sequence[nn.Module], width: int | None) -> None:
        super().__init__()
        self.modes, self.steps, self.width = tuple(modes), nn.Sequential(*steps), width

    def forward(self, tokens: Tensor, mask: Tensor) -> Any:
        wide = tokens.to(torch.promote_types(tokens.dtype, torch.float32))  # a sum can overflow
        kept = (mask != 0).long()[:, :, None]
        pooled = torch.cat([_pooled(mode, wide, kept) for mode in self.modes], 1)
        embedding = self.steps(pooled.to(tokens.dtype))
        return embedding if self.width is None else embedding[:, : self.width]


def _with_embedding(model: Any, args: Any, kwargs: Any, output: Any) -> Any:
    names = inspect.signature(model.forward).parameters
    mask = (dict(zip(names, args, strict=False)) | kwargs).get("attention_mask")
    mask = torch.ones_like(output[0][:, :, 0]) if mask is None else mask
    embedding = model.sentence_embedding(output[0], mask)
    if isinstance(output, tuple):
        return *output, embedding
    return library("transformers.utils").ModelOutput(**output, sentence_embedding=embedding)


def add_embedding(model: Any, embedding: SentenceEmbedding) -> None:
    """By a hook, as a wrapper would change the model's class and the names of its layers."""
    model.sentence_embedding = embedding.to(model.dtype).eval()
    model.config.return_dict = True
    model.register_forward_hook(_with_embedding, with_kwargs=True)
