"""One correct mixed-precision step, and a search for what would overflow float16."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["MixedPrecision", "Peak", "Step", "Update", "float16_peaks"]

_HALVES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Update:
    """What one call of `MixedPrecision.update` did."""

    gradient_norm: float
    """Of the true gradients, before clipping."""
    skipped: bool
    """A gradient was not finite, so the optimizer and the scheduler did not step."""
    scale: float
    """What the loss was multiplied by. It is always 1 for bfloat16."""


@dataclass(frozen=True)
class Step:
    """What one call of `MixedPrecision.step` did: the loss, and the fields of its `Update`."""

    loss: float
    gradient_norm: float
    skipped: bool
    scale: float


class MixedPrecision:
    """Computes in 16 bits and updates float32 weights, with every call in its right order.

        amp = MixedPrecision(optimizer, torch.float16, max_norm=1.0)
        for x, y in loader:
            step = amp.step(lambda: F.cross_entropy(model(x), y))

    To accumulate, clear the gradients, call `backward` for each micro-batch, and then `update`.
    A `NanGuard(model, optimizer, amp=amp)` makes those calls in its own `backward` and `step`.

    `max_norm` clips the true gradients, and `scheduler` advances after each update that was made.
    After `patience` skipped steps in a row, it raises FloatingPointError. Raises ValueError
    unless `dtype` is float16 or bfloat16 and `max_norm` is positive, and TypeError if a trained
    weight is in 16 bits.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        dtype: torch.dtype = torch.bfloat16,
        *,
        max_norm: float | None = None,
        scheduler: torch.optim.lr_scheduler.LRScheduler | None = None,
        patience: int = 30,
    ) -> None:
        if dtype not in _HALVES:
            raise ValueError(f"dtype must be torch.float16 or torch.bfloat16, not {dtype!r}")
        if max_norm is not None and not max_norm > 0:
            raise ValueError(f"max_norm must be positive, not {max_norm}")
        self._optimizer, self._dtype, self._scheduler = optimizer, dtype, scheduler
        self._max_norm, self._patience, self._skipped = max_norm, patience, 0
        self._device = self._weights()[0].device.type
        self.scaler = torch.amp.GradScaler(self._device, enabled=dtype == torch.float16)
        self._loss: Tensor | None = None

    def _weights(self) -> list[Tensor]:
        groups = self._optimizer.param_groups
        weights = [one for group in groups for one in group["params"] if one.requires_grad]
        if not weights:
            raise ValueError("the optimizer has no weight that requires a gradient")
        if half := {one.dtype for one in weights} & set(_HALVES):
            raise TypeError(
                f"some trained weights are {half.pop()}, in which small updates round away; "
                "keep them in float32, and autocast will make the 16-bit copies"
            )
        return weights

    def autocast(self) -> torch.autocast:
        """The context for a forward pass."""
        return torch.autocast(self._device, self._dtype)

    def scale(self, loss: Tensor) -> Tensor:
        """The loss to call `backward()` on. Raises TypeError unless it has a gradient."""
        if not (isinstance(loss, Tensor) and loss.requires_grad):
            raise TypeError(
                "the loss must be a tensor with a gradient, whose backward() has not been called; "
                "use accumulate(..., backward=amp.backward) or NanGuard(model, optimizer, amp=amp)"
            )
        self._loss = loss.detach()
        return self.scaler.scale(loss.float())

    def backward(self, compute_loss: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        """Add the scaled gradient of `compute_loss(*args, **kwargs)`, and return the plain loss."""
        with self.autocast():
            loss = compute_loss(*args, **kwargs)
        self.scale(loss).backward()
        return loss.detach()

    def update(self) -> Update:
        """Unscale and clip the gradients, and step the optimizer and scheduler if they are finite.

        Raises RuntimeError if no loss has been scaled since the last update, and ValueError if it
        depends on none of the optimizer's weights.
        """
        loss, self._loss = self._loss, None
        if loss is None:
            raise RuntimeError(
                "no loss has been scaled since the last update; use amp.backward(compute_loss), "
                "accumulate(..., backward=amp.backward) or NanGuard(model, optimizer, amp=amp)"
            )
        weights, scale = self._weights(), self.scaler.get_scale()
        gradients = [one.grad for one in weights if one.grad is not None]
        if not gradients:
            raise ValueError("the loss depends on none of the optimizer's weights")
        self.scaler.unscale_(self._optimizer)
        values = [one.coalesce().values() if one.is_sparse else one for one in gradients]
        norm = nn.utils.get_total_norm(values)
        skipped = not math.isfinite(norm)
        if not skipped:
            if self._max_norm is not None:
                nn.utils.clip_grads_with_norm_(weights, self._max_norm, norm)
            self.scaler.step(self._optimizer)
            if self._scheduler:
                self._scheduler.step()
        self.scaler.update()
        self._skipped = self._skipped + 1 if skipped else 0
        if self._skipped >= self._patience and skipped:
            raise FloatingPointError(
                f"the gradients were not finite in {self._skipped} steps in a row, the last with "
                f"a loss of {loss.item():g} at a scale of {scale:g}; nothing is being learned"
            )
        return Update(float(norm), skipped, scale)

    def step(self, compute_loss: Callable[[], Tensor]) -> Step:
        """A whole step: clear the gradients, then `backward(compute_loss)` and `update()`."""
        self._optimizer.zero_grad()
        loss = self.backward(compute_loss)
        return Step(loss.item(), **vars(self.update()))

    def state_dict(self) -> dict[str, Any]:
        """The loss scale, which belongs in a checkpoint."""
        return self.scaler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the loss scale from what `state_dict` returned."""
        self.scaler.load_state_dict(state)


@dataclass(frozen=True)
class Peak:
    """The largest magnitude that a module's own code holds in 16 bits."""

    module: str
    operator: str
    largest: float

    @property
    def overflows(self) -> bool:
        """Whether that magnitude would be infinite in float16."""
        return self.largest > torch.finfo(torch.float16).max


class _Peaks(TorchDispatchMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.found: dict[str, Peak] = {}
        self._inside = [type(model).__name__]
        for name, module in model.named_modules():
            if name:
                module.register_forward_pre_hook(lambda *_, name=name: self._inside.append(name))
                module.register_forward_hook(self._leave)

    def _leave(self, *_: object) -> None:
        self._inside.pop()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        operator, module = func.overloadpacket.__name__, self._inside[-1]
        if func.is_view or "empty" in operator:
            return result
        for one in tree_leaves(result):
            if isinstance(one, Tensor) and one.dtype == torch.bfloat16 and one.numel():
                sizes = one.detach().abs()
                # A mask's -inf or finfo(dtype).min is no overflow: it follows the dtype.
                largest = float(sizes.where(sizes < 1e38, 0).max())
                if module not in self.found or largest > self.found[module].largest:
                    self.found[module] = Peak(module, operator, largest)
        return result


def float16_peaks(model: nn.Module, example: Any) -> list[Peak]:
    """How large each module's 16-bit values get under autocast, in the order of running.

    A copy of the model runs in bfloat16, which has the range that float16 lacks, so that one
    overflow does not hide the next. `example` is a tensor, a tuple of arguments or a dict of them.
    Raises TypeError if the model is in float16 already, and ValueError if there is no tensor at
    all.
    """
    tensors = [*model.parameters(), *model.buffers()]
    if any(one.dtype == torch.float16 for one in tensors):
        raise TypeError("the model is in float16 already; pass it in float32")
    weights = {id(one): one for one in model.parameters()}
    # deepcopy refuses the computed weight that weight_norm keeps as an attribute.
    kept = [t for layer in model.modules() for t in vars(layer).values() if torch.is_tensor(t)]
    twin = copy.deepcopy(model, weights | {id(one): one for one in kept if not one.is_leaf})
    example = dict(example) if isinstance(example, Mapping) else example
    example = tree_map_only(Tensor, Tensor.clone, example)
    kwargs = example if isinstance(example, dict) else {}
    args = example if isinstance(example, tuple) else () if kwargs else (example,)
    device = next((t.device for t in [*tensors, *tree_leaves(example)] if torch.is_tensor(t)), None)
    if device is None:
        raise ValueError("neither the model nor the example holds a tensor")
    # With gradients on, transformer layers avoid the fused path that hides their insides.
    with torch.enable_grad(), torch.autocast(device.type, torch.bfloat16), _Peaks(twin) as peaks:
        twin(*args, **kwargs)
    return list(peaks.found.values())
