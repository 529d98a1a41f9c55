"""Give Python its answer, and keep the record of it with the tensor that tests it in the graph."""

import contextlib
import linecache
import re
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from ...compare_models import current_place, in_model_code, is_users_file
from ..sizes.conditions import Question
from .origins import Origin, Origins
from .records import Asked, Decision, Key, Run, Script
from .stand_ins import NAMES, Namespace
from .untraced import value_of

MOST_DECISIONS = 2000
_TORCHS_CHECKS = re.compile("_?check_|get_expected_")
"""With these, torch's layers check their arguments. A wrong one fails in the runtime too."""
_PASSING_THROUGH = (
    str(Path(__file__).parent),
    *(str(Path(torch.__file__).with_name(name)) for name in ("_tensor.py", "overrides.py")),
    contextlib.__file__,
)


@dataclass
class Setting:
    """What the runs of one model share. It grows as they show where numbers leave the graph."""

    stands_in: bool = True
    namespaces: dict[int, Namespace] = field(default_factory=dict)
    """The globals of the modules that need stand-ins."""
    opened: set[tuple[str, int]] = field(default_factory=set)
    """The lines whose arrays the model reads."""
    skips: set[tuple[str, int]] = field(default_factory=set)
    """The lines that only skip the work on an empty selection, which a file can do all the same."""
    formulas: Mapping[Key, Sequence[str | None]] | None = None
    """For the legacy tracer: what each look at a shape gives. Without them, no size varies."""
    measured: dict[object, Mapping[Key, Sequence[int]]] = field(default_factory=dict)
    """The sizes that they were fitted to, by run."""

    @property
    def is_own(self) -> bool:
        """Whether the user's own code needs stand-ins."""
        files = (namespace.get("__file__") or "cell" for namespace in self.namespaces.values())
        return any(map(is_users_file, files))

    def needs_stand_ins(self, frame: FrameType) -> None:
        if in_model_code(frame.f_code.co_filename):
            self.namespaces[id(frame.f_globals)] = frame.f_globals

    def could_stay(self, frame: FrameType) -> None:
        """A number leaves the graph at `frame`, which a stand-in may be able to prevent."""
        if NAMES.intersection(frame.f_code.co_names):
            self.needs_stand_ins(frame)


def caller() -> FrameType:
    """The frame that called torch."""
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_code.co_filename.startswith(_PASSING_THROUGH)
        or frame.f_code.co_name == "__torch_function__"
    ):
        frame = frame.f_back
    return frame


def site_of(frame: FrameType) -> tuple[str, int]:
    return frame.f_code.co_filename, frame.f_lineno


def is_own(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return is_users_file(file) and not file.startswith(str(Path(__file__).parents[1]))


class Decider:
    """`script` answers the decisions that it lists, and `ask` is told of those about sizes."""

    def __init__(
        self, origins: Origins, setting: Setting, script: Script, ask: Callable[[Question], object]
    ) -> None:
        self._origins, self._setting, self._script, self._ask = origins, setting, script, ask
        self.run, self.tests, self._seen = Run(), list[Tensor](), Counter[Any]()

    def key(self, kind: str) -> Key:
        site = *site_of(caller()), kind
        self._seen[site] += 1
        return Key(*site, self._seen[site] - 1)

    def pin(self, formula: str, value: float) -> None:
        """Python has learnt the value of a size."""
        frame = caller()
        self._ask(Question(f"{formula} == {value!r}", current_place(frame), is_own(frame), True))

    def decide(self, tensor: Tensor, asked: Asked) -> int:
        origin, frame = self._origins.of(tensor) or Origin(), caller()
        is_truth, has_values = asked is Asked.TRUTH, not torch.compiler.is_exporting()
        is_extreme = re.search(r"(?<![.\w])m(in|ax)\(", linecache.getline(*site_of(frame)))
        if (is_extreme or not is_truth) and (is_own(frame) or not origin.formula):
            self._setting.could_stay(frame)
        found = value_of(tensor) if has_values and asked is not Asked.VALUES else 0
        found = int(bool(found) if is_truth else found)
        if _TORCHS_CHECKS.match(frame.f_code.co_name) and not in_model_code(
            frame.f_code.co_filename
        ):
            return found
        if origin.formula and is_truth:
            text = origin.formula if tensor.dtype == torch.bool else f"{origin.formula} != 0"
            self._ask(Question(text, current_place(frame), is_own(frame)))
            return found
        if origin.formula:
            is_cut = tensor.is_floating_point() and asked is Asked.INTEGER
            self.pin(
                f"Trunc({origin.formula})" if is_cut else origin.formula,
                found if is_cut else value_of(tensor),
            )
            return found
        key = self.key(asked)
        if is_truth and origin.if_empty is not None and key[:2] in self._setting.skips:
            return not origin.if_empty
        if len(self.run.decisions) >= MOST_DECISIONS:  # a loop may never end once it is forced
            raise RuntimeError(f"Python decides more than {MOST_DECISIONS} times in one call")
        answer = self._script.get(key, found)
        if has_values and answer != found and origin.by_count and not is_truth:
            raise RuntimeError("forcing a count would not change how many elements there are")
        if origin.is_number and asked is Asked.INTEGER and not tensor.is_floating_point():
            origin.known = answer
        self.run.decisions.append(
            Decision(
                key,
                asked,
                answer,
                current_place(frame),
                is_own(frame),
                is_forced=has_values and answer != found,
                by_count=origin.by_count,
                by_sizes=origin.by_sizes,
                if_empty=origin.if_empty if is_truth else None,
                selection=origin.selection,
                choices=2 if tensor.dtype == torch.bool else origin.choices,
            )
        )
        scalar = tensor.new_zeros(()) if asked is Asked.VALUES else tensor.reshape(())
        # A copy, as the model may write to the tensor afterwards.
        self.tests.append(scalar.to(torch.bool if is_truth else torch.int64, copy=True))
        return answer
