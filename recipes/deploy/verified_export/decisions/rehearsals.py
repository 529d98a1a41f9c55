"""Run the model under a watch, with no exporter, to learn which way each probe takes it."""

import contextlib
import dis
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from ...compare_models import (
    Eager,
    Probe,
    Signature,
    Tensors,
    is_users_file,
    outputs_of,
    tensors_in,
)
from ...onnx_export import quietly
from ..repairs import Repairs
from ..sizes.conditions import Question
from ..sizes.formulas import fit_formulas
from ..state import cells_of, left_as_found
from ..tracing.deadline import deadline
from ..trials import Trials
from .containing import Stopped
from .deciding import Setting
from .records import Ending, Key, Run, Script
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
        # A function is shared by copies of this module, and the signature's tensors with it.
        self._call: Callable[..., Any] = lambda *args: signature.call(*args)

    def forward(self, *args: Any, **named: Any) -> Tensors:
        watch, tensors = self._watch(), tensors_in([args, named])
        with watch.over(tensors), mock.patch.object(torch, "cond", _cond):
            outputs = outputs_of(self._call(self.model, tensors))
        return watch.plain(outputs)


def _is_deliberate(error: Exception, script: Script) -> bool:
    """Whether the code that decided raised it, and not something that met the wrong values."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or isinstance(error, Stopped):
        return True
    code = last.tb_frame.f_code
    is_raise = dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return is_raise and any(key.file == code.co_filename for key in script)


class Rehearsals:
    """With `as_legacy`, the runs are under the legacy tracer, which libraries ask about."""

    def __init__(
        self, trials: Trials, setting: Setting, as_legacy: bool, time_limit: float
    ) -> None:
        self._time_limit = time_limit
        self._trials, self.setting, self._as_legacy = trials, setting, as_legacy
        self._runs: dict[Any, Run] = {}

    def _call(self, model: nn.Module, probe: Probe, watch: Watch) -> None:
        eager, inputs = self._trials.eager, probe.make()
        if not self._as_legacy:
            eager.run(inputs, model=_Scripted(model, eager.signature, lambda: watch))
            return
        scripted = _Scripted(model, eager.signature, lambda: watch)

        def traced(*tensors: Tensor) -> None:
            eager.signature.call(scripted, tensors)
            raise _Finished

        with (
            contextlib.suppress(_Finished),
            mock.patch.object(torch.onnx, "is_in_onnx_export", lambda: True),
        ):
            copies = tuple(tensor.clone() for tensor in inputs.values())
            torch.jit.trace(traced, copies, check_trace=False)

    def _watched(self, probe: Probe, watch: Watch, is_undone: bool) -> None:
        model = self._trials.eager.fresh()
        if self._as_legacy:
            model = Repairs("legacy").prepare(model).requires_grad_(False)
        if not is_undone:
            self._call(model, probe, watch)
            return
        with left_as_found(model) as found:
            with deadline(self._time_limit):
                self._call(model, probe, watch)
            watch.run.written = frozenset(found.changes(cells_of(model)))

    def stored_from_values(self, probe: Probe) -> list[Any]:
        """Where in the model a call leaves something that it made from `probe`'s values."""
        if self.run(probe).ending is not Ending.RETURNED:
            return []
        with left_as_found(model := self._trials.eager.fresh()), quietly():
            self._call(model, probe, watch := Watch(self.setting, {}))
            cells = cells_of(model, lambda tensor: True).items()
            return [path for path, cell in cells if watch.depends_on_values(cell.value)]

    def computes_alike(self, probe: Probe, first: Script, second: Script) -> bool:
        """Whether both paths would give one trace. Only the legacy tracer sees all they assume."""
        if not self._as_legacy:
            return False
        seen = []
        for script in (first, second):
            asked: list[Question] = []
            watch = Watch(self.setting, script, asked.append, with_fingerprint=True)
            with quietly():
                self._watched(probe, watch, is_undone=True)
            seen.append((str(watch.fingerprint), asked, list(watch.run.answers)))
        return seen[0] == seen[1]

    def stores_more(self, probe: Probe, script: Script) -> bool:
        """Whether the model, when forced, stores something that it otherwise leaves alone."""
        written = self.run(probe, script).written
        return (
            bool(written) and not written <= self._rehearse(probe, {}, self.setting, True).written
        )

    def _rehearse(
        self, probe: Probe, script: Script, setting: Setting, is_undone: bool = False
    ) -> Run:
        """A run is redone if it shows that a module needs stand-ins, or that an array is read."""
        while True:
            self._trials.tell("legacy" if self._as_legacy else None, "")
            learnt, watch = (len(setting.namespaces), len(setting.opened)), Watch(setting, script)
            try:
                with quietly():
                    self._watched(probe, watch, is_undone or bool(script))
            except Opened as opened:
                setting.opened.add(opened.args[0])
            except Exception as error:  # the model's own, or an operator's
                watch.run.ending = Ending.RAISED if _is_deliberate(error, script) else Ending.BROKE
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

    def _measured(self, probe: Probe, script: Script) -> Mapping[Key, Sequence[int]]:
        measured, key = self.setting.measured, (probe, *self.setting.skips, *script.items())
        if key not in measured:
            measured[key] = self._rehearse(
                probe, script, replace(self.setting, formulas=None)
            ).sizes
        return measured[key]

    def measure_sizes(self, at: Probe, script: Script) -> bool:
        """Learn the formula of each size that this path looks at. True if one is new."""
        known = self.setting.formulas
        if not self._as_legacy or not at.sizes:
            return False
        if known is not None and self.run(at, script).sizes.keys() <= known.keys():
            return False
        plain = (probe for probe in reversed(self._trials.probes) if not probe.foreign)
        by_sizes = {tuple(probe.sizes.values()): probe for probe in plain}
        others = sorted(by_sizes.values(), key=lambda probe: probe.volume)
        first = self._measured(at, script)
        # A formula may choose between the user's branches, and so is held to more sizes.
        count = _MEASURED_SIZES * (5 if any(is_users_file(key.file) for key in first) else 1)
        chosen = sorted(others, key=lambda probe: abs(probe.volume - at.volume))[:4]
        for axis in at.sizes:
            along = sorted((probe.sizes[axis], index) for index, probe in enumerate(others))
            chosen += [others[along[0][1]], others[along[-1][1]]]
        chosen = [*dict.fromkeys(chosen + others[:: len(others) // count + 1])] * bool(first)
        runs = [(p.sizes, self._measured(p, script)) for p in chosen]
        found = fit_formulas([(at.sizes, first), *runs])
        self.setting.formulas = {**(known or {}), **found}
        self._runs.clear()
        return True

    def forced(self, script: Script) -> Eager:
        """The eager model, held to one path."""
        eager, setting = self._trials.eager, replace(self.setting, formulas=None)
        scripted = _Scripted(eager.fresh(), eager.signature, lambda: Watch(setting, script))
        return Eager(scripted, eager.signature)
