"""Run the model under a watch, with no exporter, to learn which way each probe takes it."""

import contextlib
import dis
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from ...compare_models import Eager, Probe, Signature, Tensors, outputs_of, tensors_in
from ...onnx_export import quietly
from ..repairs import Repairs
from ..sizes.formulas import fit_formulas
from ..trials import Trials
from .deciding import Setting
from .records import Ending, Run, Script
from .sealed import Opened
from .untraced import value_of
from .watch import Watch

_MEASURED_SIZES = 8


class _Finished(BaseException):
    """Ends a trace before the tracer works on its graph, which nobody needs."""


def _cond(pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    """The exporter writes both sides of `torch.cond` itself, so it is no decision."""
    return (true_fn if (value_of(pred) if torch.is_tensor(pred) else pred) else false_fn)(*operands)


class _Scripted(nn.Module):
    """`model`, with the decisions of `script` taken whatever the values are."""

    def __init__(self, model: nn.Module, signature: Signature, watch: Callable[[], Watch]) -> None:
        super().__init__()
        self.model, self._watch = model, watch
        self._call = lambda model, tensors: signature.call(model, tensors)  # and is never copied

    def forward(self, *args: Any, **named: Any) -> Tensors:
        watch, tensors = self._watch(), tensors_in([args, named])
        with watch.over(tensors), mock.patch.object(torch, "cond", _cond):
            outputs = outputs_of(self._call(self.model, tensors))
        return watch.plain(outputs)


def _is_deliberate(error: Exception) -> bool:
    """Whether a `raise` or an `assert` made it, and no operator that met the wrong values."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] != "RAISE_VARARGS":
        return False
    inside_an_operator = any(
        frame.f_code.co_name == "__torch_function__"
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )
    return not inside_an_operator


class Rehearsals:
    """With `as_legacy`, the runs are under the legacy tracer, which libraries ask about."""

    def __init__(self, trials: Trials, setting: Setting, as_legacy: bool) -> None:
        self._trials, self.setting, self._as_legacy = trials, setting, as_legacy
        self._runs: dict[Any, Run] = {}

    def _call(self, probe: Probe, watch: Watch) -> None:
        eager = self._trials.eager
        model, inputs = eager.fresh(), probe.make()
        if not self._as_legacy:
            eager.run(inputs, model=_Scripted(model, eager.signature, lambda: watch))
            return
        model = Repairs("legacy").prepare(model).requires_grad_(False)
        scripted = _Scripted(model, eager.signature, lambda: watch)

        def traced(*tensors: Tensor) -> None:
            eager.signature.call(scripted, tensors)
            raise _Finished

        with (
            contextlib.suppress(_Finished),
            mock.patch.object(torch.onnx, "is_in_onnx_export", lambda: True),
        ):
            copies = tuple(tensor.clone() for tensor in inputs.values())
            torch.jit.trace(traced, copies, check_trace=False)  # type: ignore[no-untyped-call]

    def _rehearse(self, probe: Probe, script: Script, setting: Setting) -> Run:
        """A run may show that a module needs stand-ins, or that an array is read. Then it is redone."""
        while True:
            self._trials.tell(None, "")
            learnt, watch = (len(setting.namespaces), len(setting.opened)), Watch(setting, script)
            try:
                with quietly():
                    self._call(probe, watch)
            except Opened as opened:
                setting.opened.add(opened.args[0])
            except Exception as error:  # the model's own, or an operator's
                watch.run.ending = Ending.RAISED if _is_deliberate(error) else Ending.BROKE
                setting.opened.update(array.made_at for array in watch.sealed[-1:])
            if learnt == (len(setting.namespaces), len(setting.opened)):
                return watch.run
            self._runs.clear()

    def run(self, probe: Probe, script: Script | None = None) -> Run:
        natural = self._runs.get((probe,))
        if natural and natural.follows(script or {}):
            return natural
        key = (probe, *(script or {}).items())
        if key not in self._runs:
            self._runs[key] = self._rehearse(probe, script or {}, self.setting)
        return self._runs[key]

    def taking(self, script: Script, among: Sequence[Probe]) -> Iterator[Probe]:
        """The probes whose own values lead along `script`."""
        runs = ((probe, self.run(probe)) for probe in among)
        return (p for p, run in runs if run.ending is Ending.RETURNED and run.follows(script))

    def measure_sizes(self, at: Probe, script: Script) -> bool:
        """Learn the formula of each size that the model looks at on this path. True if one is new."""
        known = self.setting.formulas
        if not self._as_legacy or not at.sizes:
            return False
        if known is not None and self.run(at, script).sizes.keys() <= known.keys():
            return False
        plain = (probe for probe in reversed(self._trials.probes) if not probe.foreign)
        by_sizes = {tuple(probe.sizes.values()): probe for probe in plain}
        others = sorted(by_sizes.values(), key=lambda probe: probe.volume)
        nearest = sorted(others, key=lambda probe: abs(probe.volume - at.volume))[:4]
        ends = [
            pick(others, key=lambda p: p.sizes[axis]) for axis in at.sizes for pick in (min, max)
        ]  # noqa: B023
        spread = others[:: len(others) // _MEASURED_SIZES + 1]
        unmeasured = replace(self.setting, formulas=None)
        first = self._rehearse(at, script, unmeasured)
        chosen = dict.fromkeys([*nearest, *ends, *spread] if first.sizes else [])
        runs = [(p.sizes, self._rehearse(p, script, unmeasured).sizes) for p in chosen]
        found = fit_formulas([(at.sizes, first.sizes), *runs])
        self.setting.formulas = {**(known or {}), **found}
        self._runs.clear()
        return True

    def forced(self, script: Script) -> Eager:
        """The eager model, held to one path."""
        eager, setting = self._trials.eager, replace(self.setting, formulas=None)
        scripted = _Scripted(eager.fresh(), eager.signature, lambda: Watch(setting, script))
        return Eager(scripted, eager.signature)
