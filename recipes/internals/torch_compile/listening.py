"""Reads what TORCH_LOGS=graph_breaks,recompiles would print, and keeps it off the screen."""

import contextlib
import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from unittest import mock

from torch._dynamo import utils
from torch._logging._internal import log_state

from ...deploy.compare_models import in_model_code
from .causes import Cause, Problem, cause_of

_ARTIFACTS = ("graph_breaks", "recompiles")
_Line = tuple[str, int]


def _innermost(stack: str, otherwise: _Line) -> _Line:
    lines = [(file, int(line)) for file, line in re.findall(r'File "(.+)", line (\d+)', stack)]
    for index in reversed(range(len(lines))):
        if lines[index][0].startswith(__file__.rpartition("listening")[0]):
            lines = lines[index + 1 :]  # what came before only asked for the report
            break
    return next((line for line in reversed(lines) if in_model_code(line[0])), otherwise)


class Listener(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.gave_up = False
        self._found: dict[object, Problem] = {}
        self._broken_at: set[tuple[_Line, str]] = set()

    @property
    def problems(self) -> list[Problem]:
        return sorted(self._found.values(), key=lambda problem: problem.kind)

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if text.startswith("torch._dynamo hit config."):
            self.gave_up = True
        elif place := re.match(r"Graph break.* in user code at (.+):(\d+)\n", text):
            self._note_break(text[place.end() :], (place[1], int(place[2])))
        elif place := re.match(r"Recompiling function \S+ in (.+):(\d+)\n", text):
            self._note_recompile(text[place.end() :], (place[1], int(place[2])))

    def _note_break(self, text: str, place: _Line) -> None:
        reason, _, stack = text.partition("User code traceback:")
        explained = re.search(r"^(?:Graph Break Reason: )?(.+)\n +Explanation: (.+)", reason, re.M)
        title = explained[1] if explained else reason.strip().partition("\n")[0]
        if "recompile limit" in title or (not stack and (place, title) in self._broken_at):
            return
        self._broken_at.add((place, title))
        detail = f"{title}: {explained[2]}" if explained else title
        line = _innermost(stack, place)
        problem = Problem("break", cause_of("break", detail), detail, *line)
        self._found.setdefault((line, title), problem)

    def _note_recompile(self, text: str, place: _Line) -> None:
        # Each compiled version gives a reason. The first is about the one that was last used.
        _, *reasons = re.split(r"^ +- \S*\d+/\d+\S*: ", text, flags=re.M)
        first, _, stack = (reasons[0] if reasons else text).partition("\n")
        guard = first.partition("  #")[0].strip()
        cause, line = cause_of("recompile", guard), _innermost(stack, place)
        # One new size recompiles every piece of a broken graph, and is still one problem.
        subject = re.sub(r" == .*|\d+", "", guard)
        key = cause if cause in (Cause.SIZE, Cause.AFTER_BREAK) else (line, subject)
        earlier = self._found.get(key, Problem("recompile", cause, guard, *line, count=0))
        self._found[key] = replace(earlier, count=earlier.count + 1)


def _totals() -> dict[str, int]:
    return {
        "break": utils.counters["graph_break"].total(),
        "recompile": sum(map(len, utils.guard_failures.values())),
    }


@contextlib.contextmanager
def listening() -> Iterator[Listener]:
    listener, before = Listener(), _totals()
    endings = tuple(f".__{name}" for name in _ARTIFACTS)
    names = [name for name in logging.root.manager.loggerDict if name.endswith(endings)]
    with contextlib.ExitStack() as stack:
        # Not torch._logging.set_logs, which would undo the user's settings, or yield to them.
        enabled = log_state.artifact_names | set(_ARTIFACTS)
        stack.enter_context(mock.patch.object(log_state, "artifact_names", enabled))
        dynamo = logging.getLogger("torch._dynamo")
        stack.enter_context(mock.patch.object(dynamo, "handlers", [listener]))
        for logger in map(logging.getLogger, names):
            stack.enter_context(mock.patch.object(logger, "propagate", True))
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.DEBUG)
        yield listener
    for kind, total in _totals().items():
        if total > before[kind] and not any(one.kind == kind for one in listener.problems):
            raise RuntimeError(
                f"torch counted a {kind} that its log did not explain, so no report can be made; "
                "run the model with TORCH_LOGS=graph_breaks,recompiles"
            )
