"""An eager module as a subject."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from .closures import attributes_of, copy_with_closures
from .judge import Witness
from .locate import Step, StepWatch
from .recording import Recording, digest_of
from .rounding import TRIALS, Disturbed, InFloat64, without_tf32
from .signature import Signature, Tensors, outputs_of
from .trees import tensors_in
from .usage import Usage, WritesToWeights, surveying

_HEAVY_BYTES = 20_000_000


def _weights(model: nn.Module) -> Tensors:
    """Parameters, buffers and plain tensors, each once."""
    found: dict[Tensor, str] = {}
    for prefix, module in model.named_modules():
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for name, value in [*own, *vars(module).items()]:
            if isinstance(value, Tensor) and value.layout == torch.strided:
                found.setdefault(value, f"{prefix}.{name}".lstrip("."))
    return {name: tensor for tensor, name in found.items()}


def _uncopyable(model: nn.Module) -> Iterator[Any]:
    """Locks, open files and the like."""
    known = [*model.modules(), *model.parameters(), *model.buffers()]
    for value in attributes_of(model):
        try:
            copy.deepcopy(value, {id(one): one for one in [*known, *tensors_in(value)]})
        except (TypeError, RuntimeError):
            yield value


def shallow_twin(model: nn.Module) -> nn.Module:
    """A deep copy whose weights share their memory with the original's."""
    # A cached activation, or a weight that weight_norm computed, refuses to be copied.
    memo: dict[int, Any] = {
        id(t): t.detach().clone() for t in tensors_in(attributes_of(model)) if not t.is_leaf
    }
    for weight in model.parameters():
        if type(weight) is nn.Parameter:
            memo[id(weight)] = nn.Parameter(weight.detach(), weight.requires_grad)
            vars(memo[id(weight)]).update(vars(weight))
    with torch.no_grad():  # or a scripted submodule's weights come out as computed tensors
        try:
            return copy_with_closures(model, dict(memo))
        except (TypeError, RuntimeError):
            return copy_with_closures(model, memo | {id(one): one for one in _uncopyable(model)})


def plain_cond() -> AbstractContextManager[Any]:
    """In this block `torch.cond` is an `if`. It would compile its branches anew for each copy."""

    def cond(pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
        return (true_fn if pred else false_fn)(*operands)

    return mock.patch.object(torch, "cond", cond)


class Eager:
    """Runs `model` on named tensors. Each run has a copy, so none sees what another one cached.

    Inputs and outputs are named as in the signature. It can be the reference or the candidate of
    `verify`.
    """

    def __init__(self, model: nn.Module, signature: Signature) -> None:
        self.signature, self._model = signature, shallow_twin(model)
        self._copies_weights, self._unused = False, set[str]()
        self._recording, self._has_gates = Recording(), False
        self.reset_shared: Callable[[], object] = lambda: None
        """Puts back what all copies share, such as a cache in a global, before each new copy."""

    @cached_property
    def usage(self) -> Usage:
        """How the model uses each input, as seen in one run on the example."""
        inputs = {name: tensor.clone() for name, tensor in self.signature.inputs.items()}
        held = _weights(model := shallow_twin(self._model))
        try:
            with (
                torch.no_grad(),
                plain_cond(),
                surveying(inputs, list(self._model.parameters())) as usage,
            ):
                self.signature.call(model, inputs.values())
        except WritesToWeights:
            self._copies_weights = True
            held = _weights(model := self._twin())
            with torch.no_grad(), plain_cond(), surveying(inputs, []) as usage:
                self.signature.call(model, inputs.values())
        self._unused = {name for name, weight in held.items() if not usage.may_read(weight)}
        return usage

    def weights(self) -> Tensors:
        """The model's tensors by name, but for those that it has no way to read."""
        _ = self.usage
        held = _weights(self._model).items()
        return {name: weight.detach().cpu() for name, weight in held if name not in self._unused}

    def with_weight(self, name: str, value: Tensor) -> Callable[[Tensors], Tensors]:
        """A subject that has `value` in place of one of the `weights`."""
        weight = _weights(model := self.fresh())[name]
        weight.data = value.to(weight.device)
        return Eager(model, self.signature).run

    def _twin(self) -> nn.Module:
        twin = shallow_twin(self._model)
        for weight in twin.parameters() if self._copies_weights else ():
            weight.data = weight.data.clone()
        return twin

    def fresh(self) -> nn.Module:
        """A copy of the model as it arrived. Running it cannot change the original."""
        _ = self.usage  # that run shows whether the weights may be shared
        self.reset_shared()
        return self._twin()

    def run(
        self,
        inputs: Tensors,
        mode: AbstractContextManager[Any] | None = None,
        model: nn.Module | None = None,
    ) -> Tensors:
        """The outputs of `model`, or of a fresh copy, run inside `mode`."""
        branches = plain_cond() if model is None else contextlib.nullcontext()
        model = self.fresh() if model is None else model
        devices = (tensor.device for tensor in self.signature.inputs.values())
        copies = [t.to(to, copy=True) for t, to in zip(inputs.values(), devices, strict=True)]
        precision, mode = without_tf32(copies[0].device), mode or contextlib.nullcontext()
        with torch.no_grad(), precision, branches, mode:
            result = self.signature.call(model, copies)
        return {name: t.detach().cpu() for name, t in outputs_of(result, inputs).items()}

    def __call__(self, inputs: Tensors) -> Tensors:
        return self._recording.entry(digest_of(inputs), partial(self.run, inputs))

    def _witness(self, inputs: Tensors, trial: int) -> Witness:
        if trial < 0:
            return Witness(self.run(inputs, InFloat64()), in_float64=True)
        outputs = self.run(inputs, mode := Disturbed(trial, approximates=trial >= TRIALS))
        self._has_gates |= mode.met_a_gate
        return Witness(outputs, may_jump=mode.may_jump, approximates=trial >= TRIALS)

    def _trials(self) -> Iterator[int]:
        # The order changes no verdict, and widening heavy weights takes longer than a run.
        is_heavy = sum(weight.nbytes for weight in self._model.parameters()) > _HEAVY_BYTES
        for trial in (0, 1, -1, *range(2, TRIALS)) if is_heavy else range(-1, TRIALS):
            yield trial
            if self._has_gates and trial % 2 == 0:
                yield TRIALS + trial

    def witnesses(self, inputs: Tensors) -> Iterator[Witness]:
        """A run in float64, and disturbed runs. Each is made only when it is asked for."""
        digest = digest_of(inputs)
        for trial in self._trials():
            try:
                yield self._recording.entry((digest, trial), partial(self._witness, inputs, trial))
            except Exception:  # the model may check its own arithmetic; that excuses nothing
                continue

    def steps(self, inputs: Tensors) -> list[Step]:
        """Every tensor that the model computes, in order, with its module and line."""
        self.run(inputs, watch := StepWatch())
        return watch.steps
