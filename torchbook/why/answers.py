"""Fit a cause to the paste in which it was found: its numbers, its situation and its frame."""

import re
from dataclasses import dataclass

from torchbook.why.matches import Match, best_matches
from torchbook.why.paste import Paste, plain
from torchbook.why.store import Cause, Detail, causes
from torchbook.why.tracebacks import Frame, last_own_frame, traceback_above

_MESSAGE = 1000
"""Characters after the matching line that may still belong to its message."""


@dataclass(frozen=True)
class Answer:
    known: Cause
    cause: str
    """What the error means, with the numbers and names of this message."""
    fixes: list[str]
    """The situations that lead to it, each with its fix, the likeliest first."""
    frame: Frame | None = None

    @property
    def id(self) -> str:
        return self.known.id

    @property
    def evidence(self) -> str:
        return self.known.evidence

    def describe(self) -> dict[str, object]:
        return {
            "id": self.id,
            "topic": self.known.topic,
            "cause": self.cause,
            "fix": " ".join(self.fixes),
            "evidence": self.evidence,
            "broken": self.known.broken,
            "fixed": self.known.fixed,
            "source": self.known.source,
            "frame": self.frame and self.frame._asdict(),
        }


def _one_line(*parts: str) -> str:
    return " ".join(" ".join(parts).split())


def _said(detail: Detail, message: str) -> str:
    """Nothing, if a line break leaves it open where a number or a name ends."""
    pattern = re.compile(detail.pattern.replace(" ", r"\s*"))
    readings = (pattern.search(message.replace("\n", joint)) for joint in ("", " "))
    said = {_one_line(detail.says.format(one[0], *one.groups())) for one in readings if one}
    return said.pop() if len(said) == 1 else ""


def in_general(cause: Cause) -> Answer:
    fixes = [_one_line(one.when, one.fix) for one in cause.situations]
    return Answer(cause, _one_line(cause.meaning), fixes)


def _answer(match: Match, paste: Paste) -> Answer:
    cause = match.cause
    start, end = paste.line_at(match.span.start)
    message = plain(paste.text[start : end + _MESSAGE])
    traceback = traceback_above(paste.text, end)
    meaning = cause.meaning_if_weak if match.is_weak and cause.meaning_if_weak else cause.meaning
    detail = next(filter(None, (_said(one, message) for one in cause.details)), "")
    situations = sorted(
        cause.situations,
        key=lambda one: not (one.sign and re.search(one.sign, f"{traceback}\n{message}")),
    )
    fixes = [_one_line(one.when, one.fix) for one in situations]
    return Answer(cause, _one_line(meaning, detail), fixes, last_own_frame(traceback))


def explain(text: str) -> list[Answer]:
    """What the book knows about the errors in a message or a log, best first."""
    paste = Paste(text)
    return [_answer(match, paste) for match in best_matches(paste)]


def answers_to(text: str) -> list[Answer]:
    """As `explain`, but `text` may also be the id of a cause."""
    named = causes().get(text.strip()) if len(text) < 100 else None
    return [in_general(named)] if named else explain(text)
