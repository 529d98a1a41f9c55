"""The layers that models are composed of. Each maps (batch, length, WIDTH) to the same shape."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTH, VOCABULARY = 8, 50


class Layer(nn.Module):
    """Calls `function(self, h, ids, mask)`, which reads `self.part` and `self.setting`."""

    def __init__(self, recipe: "Recipe") -> None:
        super().__init__()
        self.function, self.setting = recipe.function, recipe.settings[0]
        self.part: Any = recipe.part() if recipe.part else None
        for name, tensor in self.state_dict().items():
            if tensor.dim() == 1 and tensor.is_floating_point():  # norms start as identities
                tensor += torch.rand_like(tensor) * 0.4 - 0.2 * ("var" not in name)

    def forward(self, h: Tensor, ids: Tensor, mask: Tensor) -> Tensor:
        return self.function(self, h, ids, mask)


@dataclass(frozen=True)
class Recipe:
    function: Callable[[Layer, Tensor, Tensor, Tensor], Tensor]
    settings: tuple[Any, ...] = (None,)
    """The right one, and then any that an exporter might write by mistake."""
    part: Callable[[], nn.Module] | None = None


def _plain(function: Callable[[Tensor, Any], Tensor], *settings: Any) -> Recipe:
    return Recipe(lambda layer, h, ids, mask: function(h, layer.setting), settings or (None,))


def _with(
    part: Callable[[], nn.Module], function: Callable[[Tensor, Any, Any], Tensor], *settings: Any
) -> Recipe:
    return Recipe(lambda s, h, ids, mask: function(h, s.part, s.setting), settings or (None,), part)


def _linear(times: int = 1) -> nn.Module:
    return nn.Linear(WIDTH, times * WIDTH)


def _convolution(h: Tensor, part: Any, padding: tuple[int, int, str]) -> Tensor:
    padded = F.pad(h.transpose(1, 2), padding[:2], padding[2])
    return F.conv1d(padded, part.weight, part.bias, groups=2).transpose(1, 2)


def _batch_norm(h: Tensor, part: Any, eps: float) -> Tensor:
    statistics = part.running_mean, part.running_var, part.weight, part.bias
    return F.batch_norm(h.transpose(1, 2), *statistics, eps=eps).transpose(1, 2)


def _attention(layer: Layer, h: Tensor, ids: Tensor, mask: Tensor) -> Tensor:
    q, k, v = layer.part(h).chunk(3, -1)
    scale, filler = layer.setting
    scores = (q @ k.transpose(1, 2) * scale).masked_fill(~mask[:, None], filler)
    return h + scores.softmax(-1) @ v  # type: ignore[no-any-return]


def _causal_attention(h: Tensor, part: Any, causal: bool) -> Tensor:
    q, k, v = part(h)[:, None].chunk(3, -1)
    return h + F.scaled_dot_product_attention(q, k, v, is_causal=causal)[:, 0]


def _masked_mean(layer: Layer, h: Tensor, ids: Tensor, mask: Tensor) -> Tensor:
    kept = mask[..., None].to(h.dtype)
    return h + (h * kept).sum(1, keepdim=True) / kept.sum(1, keepdim=True).clamp(min=layer.setting)


def _positions(layer: Layer, h: Tensor, ids: Tensor, mask: Tensor) -> Tensor:
    counted = mask if layer.setting else torch.ones_like(mask)
    return h + ((counted.long().cumsum(1) * mask).to(h.dtype) / 4).sin()[..., None]


def _pyramid(h: Tensor, mode: str) -> Tensor:
    pooled = F.max_pool1d(h.transpose(1, 2), 3, 2, 1)
    return h + F.interpolate(pooled, scale_factor=2.0, mode=mode).transpose(1, 2)[:, : h.shape[1]]


def _experts(h: Tensor, part: Any, count: int) -> Tensor:
    scores, chosen = part(h).softmax(-1).topk(count)
    return h + (scores * h.gather(-1, chosen)).sum(-1, keepdim=True)  # type: ignore[no-any-return]


def _repeated(h: Tensor, part: Any, times: int) -> Tensor:
    for _ in range(times):
        h = h + part(h).tanh() / 2
    return h


def _by_length(h: Tensor, factor: float) -> Tensor:
    return h * factor if h.shape[1] > 16 else h


LAYERS = {
    "linear": _with(_linear, lambda h, part, _: part(h)),
    "gated": _with(lambda: _linear(2), lambda h, part, _: h + F.glu(part(h))),
    "convolution": _with(
        lambda: nn.Conv1d(WIDTH, WIDTH, 3, groups=2),
        _convolution,
        (1, 1, "constant"),
        (2, 0, "constant"),
        (1, 1, "replicate"),
    ),
    "layer norm": _with(
        lambda: nn.LayerNorm(WIDTH),
        lambda h, part, eps: F.layer_norm(h, (WIDTH,), part.weight, part.bias, eps),
        1e-5,
        1e-3,
        1e-12,
    ),
    "batch norm": _with(lambda: nn.BatchNorm1d(WIDTH), _batch_norm, 1e-5, 1e-2),
    "rms norm": _plain(lambda h, eps: h * (h.square().mean(-1, True) + eps).rsqrt(), 1e-6, 1e-4),
    "normalize": _plain(lambda h, dim: F.normalize(h, dim=dim) * 3, -1, 1),
    "gru": _with(lambda: nn.GRU(WIDTH, WIDTH, batch_first=True), lambda h, gru, _: h + gru(h)[0]),
    "embedding": Recipe(
        lambda s, h, ids, mask: h + s.part(ids), part=lambda: nn.Embedding(VOCABULARY, WIDTH)
    ),
    "buckets": Recipe(
        lambda s, h, ids, mask: h + (ids // s.setting % 3).to(h.dtype)[..., None], (7, 8)
    ),
    "attention": Recipe(_attention, ((0.35, -1e9), (0.5, -1e9), (0.35, -5.0)), lambda: _linear(3)),
    "causal attention": _with(lambda: _linear(3), _causal_attention, True, False),
    "masked mean": Recipe(_masked_mean, (1.0, 2.0, 0.0)),
    "positions": Recipe(_positions, (True, False)),
    "pyramid": _plain(_pyramid, "linear", "nearest"),
    "experts": _with(_linear, _experts, 2, 3),
    "loop": _with(_linear, _repeated, 3, 2),
    "branch on length": _plain(_by_length, 0.5, 0.55),
    "branch on values": _plain(lambda h, at: torch.where(h.mean() > at, h / 2, h), 0.75, 1.5),
    "relu": _plain(lambda h, _: h.relu()),
    "leaky relu": _plain(lambda h, slope: F.leaky_relu(h, slope), 0.1, 0.01),
    "gelu": _plain(lambda h, how: F.gelu(h, approximate=how), "none", "tanh"),
    "silu": _plain(lambda h, _: F.silu(h)),
    "hardswish": _plain(lambda h, _: F.hardswish(h)),
    "softplus": _plain(lambda h, beta: F.softplus(h, beta), 1.0, 1.1),
    "tanh": _plain(lambda h, _: h.tanh()),
    "clamp": _plain(lambda h, high: h.clamp(-6, high), 6.0, 8.0),
    "softmax": _plain(lambda h, dim: h.softmax(dim) * 4, -1, 1),
    "log softmax": _plain(lambda h, dim: h.log_softmax(dim), -1, 1),
    "running sum": _plain(lambda h, dim: h.cumsum(dim) / 3, 1, 2),
    "sort": _plain(lambda h, down: h.sort(-1, descending=down).values, False, True),
    "roll": _plain(lambda h, by: h + h.roll(by, 2), 1, -1),
    "flip": _plain(lambda h, dim: h - h.flip(dim) / 2, 1, 0),
    "standardise": _plain(
        lambda h, less: (h - h.mean(-1, True)) / (h.std(-1, correction=less, keepdim=True) + 0.1),
        1,
        0,
    ),
    "fake quantise": _plain(lambda h, step: (h / step).round() * step, 0.25, 0.2),
}
