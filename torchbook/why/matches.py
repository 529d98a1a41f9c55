"""Find the known causes in a paste, drop those that another explains, and rank the rest."""

import re
from collections.abc import Iterator
from enum import IntEnum
from functools import cache, lru_cache
from typing import NamedTuple

from torchbook.why.haystack import Haystack, Span
from torchbook.why.paste import Paste, plain, squeeze
from torchbook.why.signature import Signature
from torchbook.why.store import Cause, causes
from torchbook.why.tracebacks import REACH, in_one_traceback, is_warning, last_exception

_OURS = [squeeze(name) for name in ("torch", "onnx", "aten::native", "tensorboardX")]
_FRAMEWORKS = """
    tensorflow paddle mxnet mindspore oneflow jittor megengine chainer jaxlib jax._src keras.src
    keras.callbacks keras.engine packages/keras ggml ollama llama.cpp cupy.cuda cupy_backends
    packages/cupy numba.cuda pycuda xgboost lightgbm darknet
    ExternalError stream_executor ctranslate2
"""
_OTHERS = [squeeze(name) for name in _FRAMEWORKS.split()]
"""They word some errors as PyTorch does."""
_TRACEBACK, _SPELT = 3000, 80
"""In letters: how far a library's name, and an exact spelling, may be from a match."""
_FULL_STOP = re.compile(r"[a-z]\.\s*$")
_PLACES = 12
"""Of the places where one cause matches, the best so many are looked at."""


class Strength(IntEnum):
    ERROR = 0
    CUT_ERROR = 1
    GENERAL = 2
    WEAK = 3
    CUT_WEAK = 4


class Match(NamedTuple):
    cause: Cause
    strength: Strength
    span: Span

    @property
    def is_weak(self) -> bool:
        return self.strength >= Strength.WEAK

    @property
    def rank(self) -> tuple[int, bool, int]:
        """The stronger first, and then the intact before the damaged.

        Of two errors the earlier comes first, as the likely cause of the later. Of two warnings
        the later does, as the nearer to whatever went wrong.
        """
        place = -self.span.end if self.is_weak else self.span.start
        return self.strength, self.span.mistakes > 0, place


@cache
def _signatures() -> list[tuple[Cause, Signature, Strength, Strength]]:
    """Each with the strength of a whole match, and of one that is cut off."""
    table = []
    for cause in causes().values():
        strong = (Strength.GENERAL,) * 2 if cause.general else (Strength.ERROR, Strength.CUT_ERROR)
        table += [(cause, Signature.parse(text), strong[0], strong[1]) for text in cause.match]
        table += [
            (cause, Signature.parse(text), Strength.WEAK, Strength.CUT_WEAK) for text in cause.weak
        ]
    return table


def names_only_another_library(letters: bytes) -> bool:
    return not any(name in letters for name in _OURS) and any(name in letters for name in _OTHERS)


def _holds(match: Match, signature: Signature, haystack: Haystack, paste: Paste) -> bool:
    """The checks that cost too much to be made wherever a signature's words are."""
    start, end, _ = match.span
    around = haystack.letters[max(start - _TRACEBACK, 0) : end + _TRACEBACK // 10]
    if not match.cause.any_library and names_only_another_library(around):
        return False
    if not signature.spellings:
        return True
    first, last = paste.line_at(max(start - _SPELT, 0))[0], paste.line_at(end + _SPELT)[1]
    return _is_spelt_in(signature, paste.text[first:last])


@lru_cache(maxsize=1)
def _is_spelt_in(signature: Signature, lines: str) -> bool:
    """In a log without line breaks, one match after another asks about the same long line."""
    return signature.is_spelt_in(plain(lines))


def _candidates(paste: Paste) -> Iterator[Match]:
    haystack = Haystack(paste.normalised)
    if not haystack.letters:
        return
    haystack.prepare(phrase for _, one, _, _ in _signatures() for phrase in one.phrases)
    may_be_cut = not _FULL_STOP.search(paste.text[-_SPELT:])
    by_cause: dict[str, list[tuple[Match, Signature]]] = {}
    for cause, signature, whole, cut in _signatures():
        if not signature.may_be_in(haystack):
            continue
        found = [Match(cause, whole, span) for span in signature.whole(haystack)]
        if may_be_cut:
            found += [Match(cause, cut, span) for span in signature.cut_off(haystack)]
        by_cause.setdefault(cause.id, []).extend((match, signature) for match in found)
    for places in by_cause.values():
        kept: list[Match] = []
        for match, signature in sorted(places, key=lambda place: place[0].rank):
            is_new = len(kept) < _PLACES and not any(_overlap(match, other) for other in kept)
            if is_new and _holds(match, signature, haystack, paste):
                kept.append(match)
        yield from kept


def _overlap(one: Match, other: Match) -> bool:
    return one.span.start < other.span.end and other.span.start < one.span.end


def _reads_better(other: Match, match: Match) -> bool:
    """Whether `other` is the better reading of the words that `match` only resembles."""
    if other is match or not _overlap(match, other):
        return False
    if other.cause.id in match.cause.hides and match.span.mistakes <= other.span.mistakes:
        return match.strength is Strength.CUT_ERROR and match.span.end <= other.span.end
    if match.strength is other.strength is Strength.CUT_ERROR:
        return other.span.start <= match.span.start  # if both fit equally, neither is an answer
    return (other.strength, other.span.mistakes) < (match.strength, match.span.mistakes)


def _hides(other: Match, match: Match, paste: Paste) -> bool:
    gives_way = match.cause.general and other.strength < Strength.GENERAL
    if not (gives_way or match.cause.id in other.cause.hides):
        return False
    return _overlap(other, match) or (
        abs(other.span.start - match.span.start) < REACH
        and in_one_traceback(paste.text, *(paste.line_at(m.span.start)[1] for m in (other, match)))
    )


def _warns_before_an_exception(match: Match, paste: Paste) -> bool:
    start, end = paste.line_at(match.span.start)
    return is_warning(paste.text[start:end]) and last_exception(paste.text[end:]) is not None


def _rank(match: Match, paste: Paste) -> tuple[int, bool, int]:
    """A vague exception is no worse than a general one, such as the launcher's report of it."""
    if match.is_weak and last_exception(paste.text[slice(*paste.line_at(match.span.start))]):
        return match._replace(strength=Strength.GENERAL).rank
    return match.rank


def best_matches(paste: Paste) -> list[Match]:
    """One match for each cause that the paste shows, best first."""
    candidates = list(_candidates(paste))
    matches = [
        match
        for match in candidates
        if (match.strength is Strength.ERROR and not match.span.mistakes)
        or not any(_reads_better(other, match) for other in candidates)
    ]
    best: dict[str, Match] = {}
    ranks: dict[str, tuple[int, bool, int]] = {}
    for match in sorted(matches, key=lambda match: match.rank):
        if match.cause.id in best:
            continue
        # A specific cause takes the place of the general one that it hides.
        heir = next((other for other in matches if _hides(other, match, paste)), match)
        ranks.setdefault(heir.cause.id, _rank(match, paste))
        if heir is match:
            best[match.cause.id] = match
    found = sorted(best.values(), key=lambda match: ranks[match.cause.id])
    if all(match.is_weak for match in found):
        # The program went on after the warning and died of something that the book does not know.
        return [match for match in found if not _warns_before_an_exception(match, paste)]
    return found
