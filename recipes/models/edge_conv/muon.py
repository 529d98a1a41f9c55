"""The Muon optimiser in float32.

`torch.optim.Muon` takes no convolutions, and works in bfloat16, which many CPUs only emulate.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn


def orthogonalised(matrix: Tensor) -> Tensor:
    """The same singular vectors, with singular values near 1: five Newton-Schulz steps."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    x: Tensor = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon:
    def __init__(self, weights: Iterable[Tensor], momentum: float = 0.9) -> None:
        self._averages = {weight: torch.zeros_like(weight) for weight in weights}
        self._momentum = momentum

    @torch.no_grad()
    def step(self, lr: float) -> None:
        for weight, average in self._averages.items():
            if weight.grad is not None:
                average.lerp_(weight.grad, 1 - self._momentum)
                direction = weight.grad.lerp(average, self._momentum).flatten(1)
                weight.sub_(orthogonalised(direction).reshape(weight.shape), alpha=lr)


class MuonAndAdam:
    """Muon for the hidden weights of `model`, and AdamW for the rest and for any `extra` ones."""

    def __init__(
        self, model: nn.Module, muon_lr: float, adam_lr: float, extra: Iterable[Tensor] = ()
    ) -> None:
        hidden = dict.fromkeys(p for p in model.parameters() if p.dim() > 1 and len(p) > 3)
        others = [p for p in [*model.parameters(), *extra] if p not in hidden]
        self._muon, self._muon_lr, self._adam_lr = Muon(hidden), muon_lr, adam_lr
        self._adam = torch.optim.AdamW(others, betas=(0.9, 0.98), fused=True)

    def step(self, step: int, steps: int) -> None:
        """The rates rise over the first twentieth of the `steps`, and then fall to zero."""
        pace = min(20 * (step + 1) / steps, 1 - step / steps)
        self._adam.param_groups[0]["lr"] = self._adam_lr * pace
        self._adam.step()
        self._muon.step(self._muon_lr * pace)
