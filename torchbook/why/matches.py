"""Find the known causes in a paste, and sift and order them as rules/ranking.toml says."""

import re
from collections.abc import Iterator
from functools import cache

from torchbook.why.excerpts import NEAR, Excerpts, Pair
from torchbook.why.haystack import Haystack
from torchbook.why.paste import Paste
from torchbook.why.rulebook import ORDERS, READINGS
from torchbook.why.signature import Signature
from torchbook.why.store import Cause, causes

FULL_STOP = re.compile(r"[a-z]\.\s*$")
PLACES = 12
"""Of the places where one cause matches, the best so many are looked at."""


class Match(Excerpts):
    cause: Cause
    signature: Signature
    mistakes: int
    weak: bool
    cut: bool

    def rank(self, order: str = "places") -> list[int]:
        return list(map(self.value, ORDERS[order]))

    def holds(self) -> bool:
        """The checks that cost too much to be made wherever a signature's words are."""
        is_spelt = all(
            any(re.search(spelling, text) for text in set(map(self.value, READINGS["spelling"])))
            for spelling in self.signature.spellings
        )
        return is_spelt and self.meets(self.signature.conditions) and not self.ignored


@cache
def signatures() -> list[tuple[Cause, Signature, bool]]:
    """Each with whether it is a weak one."""
    return [
        (cause, Signature.parse(text), weak)
        for cause in causes().values()
        for weak, texts in ((False, cause.match), (True, cause.weak))
        for text in texts
    ]


def _candidates(paste: Paste) -> Iterator[Match]:
    haystack = Haystack(paste.normalised)
    if not haystack.letters:
        return
    haystack.prepare(phrase for _, one, _ in signatures() for phrase in one.phrases)
    may_be_cut = not FULL_STOP.search(paste.text[-NEAR:])
    by_cause: dict[str, list[Match]] = {}
    for cause, signature, weak in signatures():
        spans = [(span, False) for span in signature.whole(haystack)]
        if may_be_cut:
            spans += [(span, True) for span in signature.cut_off(haystack)]
        if not spans:
            continue
        by_cause.setdefault(cause.id, []).extend(
            Match(paste=paste, cause=cause, signature=signature, weak=weak, cut=cut, **s._asdict())
            for s, cut in spans
        )
    for places in by_cause.values():
        kept: list[Match] = []
        for match in sorted(places, key=Match.rank):
            is_new = len(kept) < PLACES and not any(Pair(match, other).overlap for other in kept)
            if is_new and match.holds():
                kept.append(match)
        yield from kept


def _first(fact: str, match: Match, others: list[Match]) -> Match | None:
    """The first other match that has this relation to it."""
    return next((one for one in others if one is not match and Pair(match, one).value(fact)), None)


def best_matches(paste: Paste) -> list[Match]:
    """One match for each cause that the paste shows, best first."""
    candidates = list(_candidates(paste))
    matches = [match for match in candidates if not _first("misread", match, candidates)]
    best: dict[str, Match] = {}
    ranks: dict[str, list[int]] = {}
    for match in sorted(matches, key=Match.rank):
        if match.cause.id not in best:
            heir = _first("gives_way", match, matches) or match
            ranks.setdefault(heir.cause.id, match.rank("answers"))
            if heir is match:
                best[match.cause.id] = match
    found = sorted(best.values(), key=lambda match: ranks[match.cause.id])
    has_company = any(match.company for match in found)
    return [match for match in found if has_company or not match.needs_company]
