"""One trace by one exporter, with what it decided and what it assumed about sizes."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...compare_models import Place, Probe, causes_of, place_of_error
from ...onnx_export import NO_ROOM, Exporter, to_onnx
from ..decisions.deciding import Setting
from ..decisions.paths import Path
from ..decisions.records import Asked, Script
from ..decisions.sealed import Opened
from ..decisions.watch import Watch
from ..repairs import Repairs
from ..sizes.conditions import Condition, Question
from ..trials import Trials
from .deadline import deadline
from .torch_internals import NEEDS_A_VALUE, place_of_failed_node, recording_shape_conditions

Learn = Callable[[Iterable[Question], Probe], list[Condition]]


@dataclass(frozen=True)
class ExportFailure:
    exporter: str
    kind: type[BaseException]
    """The type of the innermost exception."""
    message: str
    place: Place | None

    @property
    def lacks_a_value(self) -> bool:
        return issubclass(self.kind, NEEDS_A_VALUE)


@dataclass(frozen=True)
class Tracer:
    trials: Trials
    exporter: Exporter
    setting: Setting
    is_watched: bool
    """The default exporter needs no watch unless Python decides: it stops where that happens."""
    keep_nan: bool
    time_limit: float
    learn: Learn

    def _failure(self, error: BaseException) -> ExportFailure:
        root = error if isinstance(error, TimeoutError) else causes_of(error)[-1]
        place = place_of_error(error) or place_of_failed_node(error)
        self.trials.tell(self.exporter, f"{self.exporter} exporter failed: {type(root).__name__}")
        return ExportFailure(self.exporter, type(root), str(root), place)

    def trace(self, at: Probe, script: Script) -> Path | ExportFailure:
        signature, questions = self.trials.signature, list[Question]()
        repairs = Repairs(self.exporter, keep_nan=self.keep_nan)
        watch = Watch(self.setting, script, questions.append)

        @contextlib.contextmanager
        def during_trace(tensors: Sequence[Tensor]) -> Iterator[None]:
            with contextlib.ExitStack() as stack:
                stack.enter_context(repairs.tracing())
                if self.exporter == "dynamo":
                    axes, report = list(signature.axes.values()), questions.append
                    pinned = self.setting.could_stay
                    stack.enter_context(recording_shape_conditions(tensors, axes, report, pinned))
                if self.is_watched:
                    stack.enter_context(watch.over(tensors))
                yield

        options: dict[str, Any] = {"optimize": False} if self.exporter == "dynamo" else {}
        try:
            with deadline(self.time_limit):
                model = repairs.prepare(self.trials.eager.fresh())
                options |= {"during_trace": during_trace, "finish": watch.with_tests}
                options |= repairs.options
                traced = to_onnx(model, signature, at.make(), self.exporter, **options)
                repairs.mend(traced)
        except (Exception, Opened) as error:
            if isinstance(error, OSError) and error.errno in NO_ROOM:
                raise
            self.learn(questions, at)
            return self._failure(error)
        assumed, decisions = self.learn(questions, at), watch.run.decisions
        if frozen := [one for one in decisions if one.asked is Asked.VALUES]:
            return ExportFailure(self.exporter, Opened, "", frozen[0].place)
        kept = ["kept a Python number in the graph"] * watch.has_stood_in
        return Path(traced, decisions, at, assumed, [*repairs.applied, *kept])
