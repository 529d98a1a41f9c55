"""Fit a cause to the paste in which it was found: its numbers, its situation and its frame."""

import re
from dataclasses import dataclass

from torchbook.why.excerpts import Frame
from torchbook.why.facts import PLACEHOLDER, Facts
from torchbook.why.matches import Match, best_matches
from torchbook.why.paste import Paste
from torchbook.why.rulebook import READINGS, expanded
from torchbook.why.store import Cause, Detail, Situation, causes


@dataclass(frozen=True)
class Answer:
    known: Cause
    cause: str
    """What the error means, with the numbers and names of this message."""
    fixes: list[str]
    """The situations that lead to it, each with its fix, the likeliest first."""
    frame: Frame | None = None
    installed: str | None = None
    """For two packages that do not fit, their versions on this machine."""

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
            "installed": self.installed,
        }


def _one_line(*parts: str) -> str:
    return " ".join(" ".join(parts).split())


def detail_pattern(detail: Detail) -> re.Pattern[str]:
    return re.compile(detail.pattern.replace(" ", r"\s*"))


def _detail(detail: Detail, match: Match) -> str:
    """Nothing, if a line break leaves it open where a number or a name ends."""
    readings = (detail_pattern(detail).search(match.value(text)) for text in READINGS["detail"])
    said = {_one_line(detail.says.format(one[0], *one.groups())) for one in readings if one}
    return said.pop() if len(said) == 1 else ""


def advice(situation: Situation) -> str:
    return _one_line(situation.when, situation.fix)


def general_situations(cause: Cause) -> list[Situation]:
    """Those that need no paste to fill them in, with the special cases last."""
    whole = (one for one in cause.situations if not PLACEHOLDER.search(advice(one)))
    return sorted(whole, key=lambda one: one.only)


def in_general(cause: Cause) -> Answer:
    return Answer(cause, _one_line(cause.meaning), list(map(advice, general_situations(cause))))


def _judged(one: Situation, match: Match) -> Facts:
    found, against = (
        re.search(expanded(pattern), match.value(one.within)) if pattern else None
        for pattern in (one.sign, one.unless)
    )
    words = match.said(advice(one), found.groupdict() if found else {})
    return Facts(words=words, only=one.only, signed=found, ruled_out=against)


def _fixes(match: Match) -> list[str]:
    judged = (_judged(one, match) for one in match.cause.situations)
    return [one.words for one in sorted(judged, key=lambda one: one.turn) if one.told]


def _installed(match: Match) -> str | None:
    if not match.drift:
        return None
    from torchbook.why.installed import versions  # its imports would slow every answer down

    return versions(match.owner_wheel, match.user_wheel, match.packages_folder)


def _answer(match: Match) -> Answer:
    cause = match.cause
    meaning = (match.weak and cause.meaning_if_weak) or cause.meaning
    detail = match.finding or next(filter(None, (_detail(d, match) for d in cause.details)), "")
    return Answer(cause, _one_line(meaning, detail), _fixes(match), match.frame, _installed(match))


def explain(text: str) -> list[Answer]:
    """What the book knows about the errors in a message or a log, best first."""
    return list(map(_answer, best_matches(Paste(text))))


def answers_to(text: str) -> list[Answer]:
    """As `explain`, but `text` may also be the id of a cause."""
    named = causes().get(text.strip()) if len(text) < 100 else None
    return [in_general(named)] if named else explain(text)
