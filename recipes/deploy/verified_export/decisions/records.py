"""What was observed in one run of a model. It is plain data, and holds no tensor."""

from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from ...compare_models import Place


class Key(NamedTuple):
    """The `number`-th event of its `kind` on one line, in one call of the model."""

    file: str
    line: int
    kind: str
    number: int


Script = dict[Key, int]
"""The answers that Python gets, whatever the values are."""


class Asked(StrEnum):
    TRUTH = "truth"
    """As in `if x.max() > 1`."""
    INTEGER = "integer"
    """As in `range(n)` or `layers[n]`."""
    VALUES = "values"
    """Floats or whole arrays, which have too many answers for a file to hold."""


@dataclass(frozen=True)
class Decision:
    """One time that something which depends on the input reached Python."""

    key: Key
    asked: Asked
    answer: int
    place: Place | None = field(compare=False)
    is_own: bool = False
    """The user's code asked, and not a library."""
    is_forced: bool = field(default=False, compare=False)
    """The values gave another answer."""
    by_count: bool = False
    """It depends on how many elements a selection kept."""
    by_sizes: bool = False
    """It depends on sizes alone, though by no known formula."""
    if_empty: bool | None = None
    """If it only asks whether a selection is empty: the answer when that is so."""
    selection: int | None = field(default=None, compare=False)
    choices: int | None = field(default=None, compare=False)
    """The answer is an index into an axis of this length."""

    @property
    def where(self) -> str:
        """The line, without its folder, which a file must not hold."""
        return (self.place if self.place and self.place.line else Place("", self.key[:2])).label


class Comparing(NamedTuple):
    """A step that compares values, and so can act on rare ones alone."""

    file: str
    line: int
    operation: str
    numbers: tuple[float, ...]
    selection: int | None


class Ending(StrEnum):
    RETURNED = "returned"
    RAISED = "raised"
    """The model's own `raise` or `assert`: it has no answer on this path."""
    BROKE = "broke"


@dataclass
class Run:
    decisions: list[Decision] = field(default_factory=list)
    comparisons: Counter[Comparing] = field(default_factory=Counter)
    sizes: dict[Key, tuple[int, ...]] = field(default_factory=dict)
    """What each look at a shape gave."""
    written: frozenset[object] = frozenset()
    """Where the model stored something that outlives the call. It is kept only with a script."""
    ending: Ending = Ending.RETURNED

    @property
    def answers(self) -> Script:
        return {one.key: one.answer for one in self.decisions}

    def follows(self, script: Script) -> bool:
        return script.items() <= self.answers.items()


@dataclass(frozen=True)
class Guard:
    """A decision that a file tests, as it holds only some of the ways on from there."""

    decision: Decision
    answers: tuple[int, ...]
    why: str
    """Why the other ways are missing. It is empty if the model itself raises an error there."""

    def __str__(self) -> str:
        decision = self.decision
        if decision.asked is Asked.TRUTH:
            what, allowed = "test", "true" if self.answers[0] else "false"
        else:
            what, allowed = "number", " or ".join(map(str, sorted(self.answers)))
        turn = f" on pass {decision.key.number + 1}" * bool(decision.key.number)
        return f"the {what} at {decision.where} must be {allowed}{turn}"
