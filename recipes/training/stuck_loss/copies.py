"""Run the caller's model, loss and batches without changing any of them."""

import contextlib
import copy
import inspect
import itertools
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

Loss = Callable[[Any, Any], Tensor] | None

_TARGETS = ("labels", "label", "targets", "target", "y")
_LOSSES = (
    F.cross_entropy,
    F.nll_loss,
    F.binary_cross_entropy,
    F.binary_cross_entropy_with_logits,
    F.mse_loss,
    F.l1_loss,
)


@dataclass(frozen=True)
class LossCall:
    """One call of a loss of `torch.nn.functional`, with all of its arguments by name."""

    name: str
    arguments: dict[str, Any]
    result: Tensor


class _Listener(TorchFunctionMode):
    def __init__(self) -> None:
        self.calls: list[LossCall] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.l1_loss and (kwargs or {}).get("weight") is None:
            kwargs = {**(kwargs or {}), **_lost_weight()}
        result = func(*args, **kwargs or {})
        if func in _LOSSES:
            bound = inspect.signature(func).bind(*args, **kwargs or {})
            bound.apply_defaults()
            self.calls.append(LossCall(func.__name__, dict(bound.arguments), result))
        return result


def _lost_weight() -> dict[str, Tensor]:
    """`l1_loss` does not pass its weight on to a mode, so it is read from the waiting call."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not F.l1_loss.__code__:
        frame = frame.f_back
    weight = frame.f_locals.get("weight") if frame else None
    return {} if weight is None else {"weight": weight}


def _plain(batch: Any) -> Any:
    """A tokenizer's output is a Mapping and no dict, and would be taken for a single value."""
    if isinstance(batch, Mapping):
        return {key: _plain(value) for key, value in batch.items()}
    return type(batch)(map(_plain, batch)) if type(batch) in (list, tuple) else batch


def _field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


@dataclass(frozen=True)
class Copy:
    """A model, its loss function and its optimiser, which may be run and trained freely."""

    model: nn.Module
    loss_fn: Loss
    optimizer: Optimizer | None

    def loss(self, batch: Any) -> Tensor:
        """The loss of a batch. Raises ValueError if it has no target or gives no single number."""
        tensors = itertools.chain(self.model.parameters(), self.model.buffers())
        device = next((one.device for one in tensors), None)
        batch = tree_map_only(Tensor, lambda x: x.detach().to(device, copy=True), _plain(batch))
        if self.loss_fn is None:
            output = self._call(batch)
            loss = output if isinstance(output, Tensor) else _field(output, "loss")
        else:
            inputs, target = self.split(batch)
            output = self._call(inputs)
            logits = _field(output, "logits")
            loss = self.loss_fn(output if logits is None else logits, target)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            if self.loss_fn is None:
                raise ValueError("the model returned no loss: give it labels, or pass a loss_fn")
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise ValueError(f"loss_fn must return a tensor with one number, and returned {got}")
        return loss.reshape(())

    def loss_and_calls(self, batch: Any) -> tuple[Tensor, list[LossCall]]:
        """The loss, and the calls of cross-entropy, NLL, BCE, MSE and L1 that were made for it."""
        with _Listener() as listener:
            return self.loss(batch), listener.calls

    @staticmethod
    def split(batch: Any) -> tuple[Any, Any]:
        """A batch's inputs and its target. Raises ValueError if it has no target."""
        if isinstance(batch, list | tuple) and len(batch) > 1:
            return tuple(batch[:-1]), batch[-1]
        if isinstance(batch, Mapping) and (keys := [key for key in _TARGETS if key in batch]):
            return {key: batch[key] for key in batch if key != keys[0]}, batch[keys[0]]
        raise ValueError(f"a batch must be (*inputs, target), or a dict with one of {_TARGETS}")

    def _call(self, inputs: Any) -> Any:
        if isinstance(inputs, list | tuple) and len(inputs) == 1:
            inputs = inputs[0]
            return self.model(**inputs) if isinstance(inputs, Mapping) else self.model(inputs)
        if isinstance(inputs, Mapping):
            return self.model(**inputs)
        return self.model(*inputs) if isinstance(inputs, list | tuple) else self.model(inputs)


@contextlib.contextmanager
def generators_kept(*loaders: Any) -> Iterator[None]:
    """Put back the generators of Python, NumPy and torch, and those that `loaders` shuffle with."""
    owners = [
        owner
        for loader in loaders
        for part in (loader, getattr(loader, "batch_sampler", None))
        for owner in (part, getattr(part, "sampler", None))
    ]
    held = [getattr(owner, "generator", None) for owner in owners]
    states = [(one, one.get_state()) for one in held if isinstance(one, torch.Generator)]
    python, numpy = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        for generator, state in states:
            generator.set_state(state)


def _refuse(*_: Any) -> None:
    raise ValueError(
        "the copy reaches the original model, through a lambda, a hook or a loss function that "
        "refers to it. Make that code a method of the model, so that it is copied too"
    )


@contextlib.contextmanager
def on_a_copy(
    model: nn.Module, loss_fn: Loss, *loaders: Any, optimizer: Optimizer | None = None
) -> Iterator[Copy]:
    """Copies to experiment on, in a block that leaves the random generators as they were.

    The copy is in training mode. If the model already was, layers that it keeps in eval mode stay
    so. Raises ValueError for lazy parameters, and if the copy calls or trains the original.
    """
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("the model has lazy parameters; run it once first")
    held = (one for module in model.modules() for one in tree_leaves(vars(module)))
    # deepcopy refuses a computed tensor, such as an output that a layer has kept.
    memo = {id(x): x.detach().clone() for x in held if isinstance(x, Tensor) and not x.is_leaf}
    with generators_kept(*loaders), contextlib.ExitStack() as guards:
        twin = Copy(*copy.deepcopy((model, loss_fn, optimizer), memo))
        if not model.training:
            twin.model.train()
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                guards.enter_context(module.register_forward_pre_hook(_refuse))
        for weight in model.parameters():
            if weight.requires_grad:
                guards.enter_context(weight.register_hook(_refuse))
        yield twin


def _is_batch(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return any(isinstance(part, Tensor) for part in data)
    return isinstance(data, Mapping | Tensor)


def batches_of(data: Any, count: int | None = None, *, repeat: bool = False) -> Iterator[Any]:
    """The batches of `data`, which is a loader or a single batch: all, or at most `count`.

    With `repeat`, the loader is started again until there are enough. Raises ValueError if it is
    empty.
    """
    if count is not None and count < 1:
        raise ValueError(f"at least one batch is needed, not {count}")
    given = 0
    while True:
        before = given
        for batch in [data] if _is_batch(data) else data:
            yield batch
            if (given := given + 1) == count:
                return
        if given == before:
            raise ValueError("the loader gave no batch")
        if not repeat:
            return


def optimizer_of(twin: Copy) -> Optimizer:
    if isinstance(twin.optimizer, torch.optim.LBFGS):
        raise ValueError("LBFGS cannot be copied; leave the optimizer out to use Adam")
    weights = [one for one in twin.model.parameters() if one.requires_grad]
    if not weights:
        raise ValueError("no parameter of the model requires a gradient")
    return twin.optimizer or torch.optim.Adam(weights)


@torch.enable_grad()
def backward(twin: Copy, optimizer: Optimizer, batch: Any) -> float:
    twin.model.zero_grad()
    optimizer.zero_grad()
    loss = twin.loss(batch)
    if not loss.requires_grad:
        raise ValueError("the loss has no graph: look for detach(), item(), argmax or no_grad")
    loss.backward()
    return loss.item()
