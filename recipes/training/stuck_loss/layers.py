"""What happens in each layer: units that never fire, and the sizes of gradients and updates."""

import collections
import math
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from .copies import Loss, backward, batches_of, on_a_copy, optimizer_of

_RELUS = (F.relu, F.relu6, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_)
_CONVOLUTIONS = (
    *(F.conv1d, F.conv2d, F.conv3d),
    *(F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
)


class _Firing(TorchFunctionMode):
    """Notes which units of each ReLU inside the model have been other than zero."""

    def __init__(self, model: nn.Module) -> None:
        self.fired: dict[str, Tensor] = {}
        self.calls: collections.Counter[str] = collections.Counter()
        self._inside: list[str] = []
        self._axis: int | None = None
        for name, module in model.named_modules():
            if isinstance(module, torch.jit.ScriptModule):
                raise ValueError("the units inside TorchScript cannot be watched")
            module.register_forward_pre_hook(partial(self._enter, name or type(model).__name__))
            module.register_forward_hook(self._leave)

    def _enter(self, name: str, *_: Any) -> None:
        self._inside.append(name)

    def _leave(self, *_: Any) -> None:
        self._inside.pop()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is F.linear or func in _CONVOLUTIONS:
            self._axis = -1 if func is F.linear else 1
        is_relu6 = func is F.hardtanh and (kwargs or {}).get("min_val") == 0
        if (func in _RELUS or is_relu6) and self._inside and result.dim() > 1 and result.numel():
            self._note(result)
        return result

    def _note(self, output: Tensor) -> None:
        name = self._inside[-1]
        self.calls[name] += 1
        if self.calls[name] > 1:
            name += f" (call {self.calls[name]})"
        axis = self._axis or (1 if output.dim() > 3 else -1)
        fired = (output != 0).movedim(axis, -1).flatten(0, -2).any(0)
        if self.fired.setdefault(name, fired).shape != fired.shape:
            raise ValueError(f"the width of {name} changes between batches; pass a single batch")
        self.fired[name] |= fired


def dead_units(model: nn.Module, loss_fn: Loss, data: Any, *, limit: int = 10) -> dict[str, float]:
    """For each ReLU, the share of units that were zero on all of the first `limit` batches.

    It sees ReLU and ReLU6, as modules and as functions, under the name of the module that called
    them. A unit is a channel if the latest layer was a convolution, and a feature if it was linear.
    Few samples overstate the share. `loss_fn` only decides how a batch is read.
    Raises ValueError if no ReLU ran.
    """
    with on_a_copy(model, loss_fn, data) as twin, torch.no_grad():
        firing = _Firing(twin.model)
        for batch in batches_of(data, limit):
            firing.calls.clear()
            with firing:
                twin.loss(batch)
    if not firing.fired:
        raise ValueError("the model ran no ReLU, and other activations are not measured")
    return {name: int((~fired).sum()) / len(fired) for name, fired in firing.fired.items()}


@dataclass(frozen=True)
class StepSize:
    """What one step did to one parameter."""

    state: Literal["frozen", "no gradient", "not in the optimiser", "stepped"]
    gradient: float | None
    """The root mean square of its gradient, or None if it got none."""
    update: float
    """The norm of its change over its own norm. It is infinite if it moved away from all zeros."""


def _norm(x: Tensor) -> float:
    x = x.detach().coalesce().values() if x.is_sparse else x.detach()
    return float(x.cpu().abs().double().norm())


def step_sizes(
    model: nn.Module, loss_fn: Loss, data: Any, *, optimizer: Optimizer | None = None
) -> dict[str, StepSize]:
    """Take one step on the first batch, on a copy, and measure each weight's gradient and update.

    It uses a copy of `optimizer`, or else a new Adam. Adam's first step has nearly the same size
    whatever the gradient, so read the gradients there. Raises ValueError if the loss has no graph.
    """
    with on_a_copy(model, loss_fn, data, optimizer=optimizer) as twin:
        stepper = optimizer_of(twin)
        backward(twin, stepper, next(batches_of(data, 1)))
        weights = dict(twin.model.named_parameters())
        gradients = {
            name: _norm(one.grad) / math.sqrt(max(one.numel(), 1))
            for name, one in weights.items()
            if one.grad is not None
        }
        stepper.step()
    held = {id(one) for group in stepper.param_groups for one in group["params"]}
    sizes = {}
    for name, before in model.named_parameters():
        moved, norm = _norm(weights[name].detach() - before.detach()), _norm(before)
        update = moved / norm if norm else moved and math.inf
        if not before.requires_grad:
            sizes[name] = StepSize("frozen", None, update)
        elif name not in gradients:
            sizes[name] = StepSize("no gradient", None, update)
        elif id(weights[name]) not in held:
            sizes[name] = StepSize("not in the optimiser", gradients[name], update)
        else:
            sizes[name] = StepSize("stepped", gradients[name], update)
    return sizes
