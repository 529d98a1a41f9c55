"""The known causes, read from causes/*/*.toml. docs/causes.md describes the fields."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import rtoml  # tomllib would take a quarter of the time that an answer may take

from torchbook.errors import TorchbookError
from torchbook.files import CAUSES


class Situation(NamedTuple):
    fix: str
    when: str = ""
    sign: str = ""
    """A regular expression. If the traceback has it, this situation is listed first."""
    only: bool = False
    """Whether it is left out when the sign is absent."""
    unless: str = ""
    """A regular expression. If the traceback has it, this situation is left out."""
    within: str = "report"
    """The text of the rules in which both are sought."""


class Detail(NamedTuple):
    pattern: str
    says: str


class Cause(NamedTuple):
    id: str
    topic: str
    meaning: str
    situations: Sequence[Situation]
    symptom: str = ""
    title: str = ""
    """What it is called, if it has no message."""
    command: str = ""
    """For a finding, the command that reports it."""
    match: Sequence[str] = ()
    weak: Sequence[str] = ()
    meaning_if_weak: str = ""
    details: Sequence[Detail] = ()
    hides: Sequence[str] = ()
    general: bool = False
    wraps: bool = False
    about_versions: bool = False
    any_library: bool = False
    see_also: Sequence[str] = ()
    evidence: str = "finding"
    source: str | None = None
    program: str = ""
    needs: Sequence[str] = ()

    @property
    def heading(self) -> str:
        return self.symptom or self.title

    @property
    def broken(self) -> str | None:
        return self._program_without("+")

    @property
    def fixed(self) -> str | None:
        return self._program_without("-")

    def _program_without(self, mark: str) -> str | None:
        lines = self.program.splitlines()
        return "".join(f"{line[2:]}\n" for line in lines if not line.startswith(mark)) or None


def _cause(id: str, topic: str, entry: dict[str, Any]) -> Cause:
    entry["situations"] = [Situation(**one) for one in entry.get("situations", [])]
    entry["details"] = [Detail(**one) for one in entry.get("details", [])]
    entry.setdefault("topic", topic)
    return Cause(id, **entry)


def read_causes(folder: Path) -> dict[str, Cause]:
    found: dict[str, Cause] = {}
    homes: dict[str, Path] = {}
    for path in sorted(folder.glob("*/*.toml")):
        try:
            for id, entry in rtoml.loads(path.read_text("utf-8")).items():
                if homes.setdefault(id, path) != path:
                    raise ValueError(f"{id} is also in {homes[id].name}")
                found[id] = _cause(id, path.stem, entry)
        except (TypeError, ValueError) as error:
            raise TorchbookError(f"{path} is not a file of causes: {error}") from None
    return found


@cache
def causes() -> Mapping[str, Cause]:
    """Every cause, by its id."""
    return read_causes(CAUSES)


def symptoms(topic: str) -> list[str]:
    """A typical wording of each error that belongs to a page."""
    return [one.symptom for one in causes().values() if one.topic == topic and one.symptom]
