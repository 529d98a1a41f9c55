"""A frozen linear layer, plus the product of two thin matrices."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


def is_transposed(layer: nn.Module) -> bool:
    """GPT-2's `Conv1D` is a linear layer that stores its weight as (in, out)."""
    return type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")


def is_linear(layer: nn.Module) -> bool:
    """A subclass with a forward of its own, such as a quantised layer, may compute anything."""
    return type(layer).forward is nn.Linear.forward or is_transposed(layer)


@dataclass(frozen=True)
class Settings:
    rank: int
    alpha: float
    dropout: float
    rslora: bool

    def __post_init__(self) -> None:
        if not isinstance(self.rank, int) or self.rank < 1:
            raise ValueError(f"the rank must be a positive integer, not {self.rank!r}")
        if not isinstance(self.alpha, int | float) or not math.isfinite(self.alpha):
            raise ValueError(f"alpha must be a number, not {self.alpha!r}")
        if not isinstance(self.dropout, int | float) or not 0 <= self.dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, not {self.dropout!r}")

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rslora else self.rank)


class LoraLinear(nn.Module):
    """`base_layer(x) + scale * lora_B(lora_A(x))`. `add_lora` makes these.

    `lora_B` starts at zero, so a new adapter changes no output.
    """

    def __init__(self, base_layer: Any, settings: Settings) -> None:
        super().__init__()
        weight = base_layer.weight.T if is_transposed(base_layer) else base_layer.weight
        self.out_features, self.in_features = weight.shape
        # At least float32, even beside 16-bit weights, in which small updates would round away.
        like = {"device": weight.device, "dtype": torch.promote_types(weight.dtype, torch.float32)}
        self.base_layer, self.settings = base_layer, settings
        self.dropout = nn.Dropout(settings.dropout)
        self.lora_A = nn.Linear(self.in_features, settings.rank, bias=False, **like)
        self.lora_B = nn.Linear(settings.rank, self.out_features, bias=False, **like)
        nn.init.zeros_(self.lora_B.weight)
        self.train(base_layer.training)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.base_layer(x)
        change: Tensor = self.lora_B(self.lora_A(self.dropout(x.to(self.lora_A.weight.dtype))))
        return (result + change * self.settings.scale).to(result.dtype)

    @property
    def weight(self) -> Tensor:
        """The adapted weight. Torch's attention reads its layers' weights and never calls them."""
        base: Tensor = self.base_layer.weight
        change = self.lora_B.weight @ self.lora_A.weight * self.settings.scale
        return (base + (change.T if is_transposed(self.base_layer) else change)).to(base.dtype)

    @property
    def bias(self) -> Tensor | None:
        """The base layer's bias, which an adapter leaves alone."""
        bias: Tensor | None = self.base_layer.bias
        return bias
