"""The checks that run in every step."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .replay import Replay
from .report import NonFiniteError, Origin, Phase
from .samples import samples_behind
from .tracing import bad_ones, kind_of, values_of


def _is_tame(tensors: Iterable[Tensor | None]) -> bool:
    """Whether the sum of squares is finite: one read of the memory, and one wait for a GPU."""
    flat = [values_of(one.detach()).reshape(-1) for one in tensors if one is not None]
    squares = [torch.vdot(one, one).abs().to(flat[0].device, torch.float32) for one in flat]
    return not squares or bool(torch.stack(squares).isfinite().all())


class NanGuard:
    """Stands in for `loss.backward()` and `optimizer.step()`, and raises NonFiniteError.

    A healthy step computes exactly what it would without the guard. `optimizer` may be left out if
    `step` is never called. Raises TypeError for a `model` inside DDP, whose other ranks would wait
    during a replay.
    """

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> None:
        if any(isinstance(one, nn.parallel.DistributedDataParallel) for one in model.modules()):
            raise TypeError(
                "a replay on one rank would leave the others waiting; "
                "hunt in a single process, on the model without its DDP wrapper"
            )
        self._model, self._optimizer = model, optimizer
        self._steps, self._huge_gradients = 0, False

    def _named_weights(self) -> dict[Tensor, str]:
        named: dict[Tensor, str] = {one: name for name, one in self._model.named_parameters()}
        for number, group in enumerate(self._optimizer.param_groups if self._optimizer else []):
            for index, one in enumerate(group["params"]):
                named.setdefault(one, f"weight {index} of group {number}")
        return {one: name for one, name in named.items() if one.requires_grad}

    def backward(self, compute_loss: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        """Call `compute_loss(*args, **kwargs)` and its `backward()`, and return the detached loss.

        Pass the batch as arguments, with the samples along the first axis. After a failure,
        `compute_loss` is called again, so it should only compute. The weights and buffers are then
        as they were before the batch, which you can skip with `optimizer.zero_grad()`. Raises
        TypeError unless the loss is a tensor of one element.
        """
        weights = list(self._named_weights())
        replay = Replay(self._model, weights, compute_loss, (args, kwargs))
        loss = compute_loss(*args, **kwargs)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise TypeError("compute_loss must return the loss, as a tensor of one element")
        loss.backward()
        results = [loss, *(one.grad for one in weights)]
        if not _is_tame(results):
            self._huge_gradients = True
            if bad_ones(results):
                replay.start.restore_buffers()
                raise NonFiniteError(self._hunt(replay, loss), self._steps)
        return loss.detach()

    def _hunt(self, replay: Replay, loss: Tensor) -> list[Origin]:
        try:
            blamed = replay.trace()
        except Exception as error:  # the NaN is the news, and this must not replace it
            return [Origin(Phase.UNKNOWN, f"the replay raised {type(error).__name__}: {error}")]
        if not blamed:
            what = (
                "the replay was finite. Either the gradients were bad before this batch, or the "
                "step depends on more than its arguments, the buffers and torch's generators"
            )
            return [Origin(Phase.UNKNOWN, what)]
        first = blamed[0]
        samples = () if first.phase is Phase.WEIGHTS else samples_behind(replay, blamed)
        others = dict.fromkeys(one.site for one in blamed if one.site != first.site)
        hidden = first.phase is not Phase.BACKWARD and not bad_ones(loss)
        note = ", which missed the loss and reached a gradient" if hidden else ""
        return [
            Origin(first.phase, first.what + note, *first.place, samples),
            *(Origin(phase, what, *place) for phase, what, place in others),
        ]

    def step(self) -> None:
        """Call `optimizer.step()`, and check it. After a failure here, go back to a checkpoint.

        Raises ValueError if the guard was made without an optimizer.
        """
        if self._optimizer is None:
            raise ValueError(
                "step() needs the optimizer: make the guard as NanGuard(model, optimizer)"
            )
        self._optimizer.step()
        groups, state = self._optimizer.param_groups, self._optimizer.state
        updated = [
            (one, group) for group in groups for one in group["params"] if one.grad is not None
        ]
        # A running square can overflow while its weight stays finite, and stops learning.
        if self._huge_gradients or not _is_tame(one for one, _ in updated):
            for weight, group in updated:
                if what := _spoilt(weight, state.get(weight, {}), group):
                    name, caller = self._named_weights()[weight], sys._getframe(1)
                    is_ours = any(weight is one for one in self._model.parameters())
                    module = name.rpartition(".")[0] if is_ours else None
                    place = module, caller.f_code.co_filename, caller.f_lineno
                    raise NonFiniteError(
                        [Origin(Phase.OPTIMIZER, f"{name}: {what}", *place)], self._steps
                    )
        self._steps, self._huge_gradients = self._steps + 1, False


def _spoilt(weight: Tensor, state: dict[str, Any], group: dict[str, Any]) -> str | None:
    parts = {"the weight": weight, **{f"its {key}": value for key, value in state.items()}}
    found = [
        f"{kind_of(bad[0])} in {name}" for name, one in parts.items() if (bad := bad_ones(one))
    ]
    if not found:
        return None
    if bad_ones(weight.grad):
        return "its gradient was spoilt outside backward(), and the update passed that on"
    options = ", ".join(
        f"{key}={float(group[key]):g}"
        for key in ("lr", "eps")
        if isinstance(group.get(key), int | float | Tensor)
    )
    return f"after the update there is {' and '.join(found)} ({weight.dtype}, {options})"
