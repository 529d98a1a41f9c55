"""Applies the table's repairs to one trace, and remembers which of them were used."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
from torch import nn

from .calls import RewritingCalls
from .onnx_functions import inline_functions
from .table import STAGES


class Repairs:
    """The repairs of one trace by one exporter, "dynamo" or "legacy".

        repairs = Repairs("dynamo")
        model = repairs.prepare(copy.deepcopy(model))
        ...  # export a wrapper whose forward calls `model` inside `repairs.tracing()`
        repairs.mend(exported)

    `keep_nan` makes maxima, sorts and clamps treat NaN and infinity as torch does, and slower.
    """

    def __init__(self, exporter: str, *, keep_nan: bool = False) -> None:
        if exporter not in ("dynamo", "legacy"):
            raise ValueError(f'exporter is "dynamo" or "legacy", not {exporter!r}')
        self.options: dict[str, Any] = {}
        """More keyword arguments for `torch.onnx.export`."""
        self._stages = [
            [
                r
                for r in stage
                if r.only_for in (None, exporter) and (keep_nan or not r.only_with_nan)
            ]
            for stage in STAGES
        ]
        self._repairs = [repair for stage in self._stages for repair in stage]
        self._modes = {repair.words: repair.mode() for repair in self._repairs if repair.mode}
        self._used: set[str] = set()

    def prepare(self, model: nn.Module) -> nn.Module:
        """Edits the modules of `model`, which must be a private copy, but never its weights."""
        for repair in self._repairs:
            if repair.prepare:
                model = repair.prepare(model, functools.partial(self._used.add, repair.words))
        return model

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Enter this around the model's call, while the exporter traces it."""
        with contextlib.ExitStack() as stack:
            for stage in reversed(self._stages):  # the mode entered last sees a call first
                for repair in reversed(stage):
                    if repair.mode:
                        stack.enter_context(self._modes[repair.words])
                    if repair.patch:
                        used = functools.partial(self._used.add, repair.words)
                        stack.enter_context(repair.patch(used))
                if calls := {repair.words: repair.calls for repair in stage if repair.calls}:
                    stack.enter_context(RewritingCalls(calls, self._used.add))
            yield

    def mend(self, model: ir.Model) -> None:
        """Completes either exporter's graph. Until then it may hold nodes that no runtime knows."""
        inline_functions(model)
        self._used |= {one.words for one in self._repairs if one.graph and one.graph(model)}

    @property
    def applied(self) -> list[str]:
        """The repairs that changed the trace, in words."""
        used = self._used | {words for words, mode in self._modes.items() if mode.replaced}
        return [repair.words for repair in self._repairs if repair.words in used]
