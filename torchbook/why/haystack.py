"""Find phrases in a normalised paste: exactly anywhere, and with wrong letters near its ends."""

import itertools
import operator
from collections.abc import Iterable, Iterator
from functools import cache, cached_property, reduce
from typing import NamedTuple

from torchbook.why.letters import squeeze, without_digits

TOLERANT_REGION = 12_000
"""Letters at each end of a paste in which damage is forgiven. A screenshot holds far fewer."""
_LETTERS_PER_MISTAKE, _SHORTEST_ALONE, _SHORTEST_LITERAL = 7, 14, 19
_OCCURRENCES = 100
"""Tried from each end of a paste, so that a phrase repeated a million times costs no more."""
_BLOCK = 4096
_SECTION, _LONGEST_PHRASE = 2**16, 512


class Phrase(NamedTuple):
    letters: bytes
    """With its digits, if it was written in backticks."""
    has_digits: bool
    allowed: int
    """How many letters may be wrong."""
    is_literal: bool = False

    @classmethod
    def parse(cls, text: str, alone: bool = True) -> "Phrase":
        """A short phrase is forgiven a mistake only where another part or a spelling backs it."""
        squeezed = squeeze(text)
        letters = without_digits(squeezed)
        if text.startswith("`"):
            has_digits = squeezed != letters
            allowed = len(letters) >= _SHORTEST_LITERAL and not has_digits
            return cls(squeezed, has_digits, allowed, is_literal=True)
        too_short = alone and len(letters) < _SHORTEST_ALONE
        return cls(letters, False, 0 if too_short else len(letters) // _LETTERS_PER_MISTAKE)


@cache
def _pieces(phrase: Phrase) -> dict[int, bytes]:
    """By where each starts. With the mistakes that are allowed, one of them is whole."""
    letters, count = without_digits(phrase.letters), phrase.allowed + 1
    cuts = [len(letters) * n // count for n in range(count + 1)]
    return {left: letters[left:right] for left, right in itertools.pairwise(cuts)}


class Span(NamedTuple):
    start: int
    end: int
    mistakes: int = 0


def closest(phrase: bytes, window: bytes) -> tuple[int, int]:
    """The least edit distance from `phrase` to a part of `window`, and where that part ends.

    This is Myers' bit-parallel form of the usual table (J. ACM 46(3), 1999).
    """
    places: dict[int, int] = {}
    for position, letter in enumerate(phrase):
        places[letter] = places.get(letter, 0) | 1 << position
    full, top = (1 << len(phrase)) - 1, 1 << len(phrase) - 1
    rises, falls, distance = full, 0, len(phrase)
    best = distance, 0
    for end, letter in enumerate(window, 1):
        equal = places.get(letter, 0) | falls
        diagonal = (((equal & rises) + rises) ^ rises) | equal
        up, down = falls | ~(diagonal | rises), rises & diagonal
        distance += bool(up & top) - bool(down & top)
        rises, falls = (down << 1 | ~(diagonal | up << 1)) & full, up << 1 & diagonal & full
        best = min(best, (distance, end))
    return best


def _occurrences(needle: bytes, text: bytes, start: int, end: int) -> Iterator[int]:
    for _ in range(_OCCURRENCES):
        if (start := text.find(needle, start, end)) < 0:
            return
        yield start
        start += 1
    for _ in range(_OCCURRENCES):
        if (found := text.rfind(needle, start, end)) < 0:
            return
        yield found
        end = found + len(needle) - 1


class Haystack:
    """Positions count letters only."""

    def __init__(self, normalised: bytes) -> None:
        self.with_digits, self.letters = normalised, without_digits(normalised)
        self._sections_with: dict[int, int] | None = None
        """For each 8-byte word of a phrase, a bit for each section of the paste that has it."""
        self._found: dict[Phrase, list[Span]] = {}

    def prepare(self, phrases: Iterable[Phrase]) -> None:
        """One pass over a long paste that rules out most phrases, each of which would need one."""
        if len(self.letters) <= 10 * TOLERANT_REGION:
            return
        wanted = {w for p in phrases for words in _alignments(p.letters) for w in words}
        self._sections_with = dict.fromkeys(wanted, 0)
        for number, section in enumerate(self._sections):
            for word in wanted.intersection(_words(section)):
                self._sections_with[word] |= 1 << number

    def lacks(self, phrase: Phrase) -> bool:
        """A quick test for a short paste. It may be false although the phrase is not there."""
        is_short = len(self.letters) <= 2 * TOLERANT_REGION
        return is_short and not any(map(self.letters.__contains__, _pieces(phrase).values()))

    def find(self, phrase: Phrase) -> list[Span]:
        if phrase not in self._found:
            spans = {span.end: span for span in self._damaged(phrase)}
            spans |= {span.end: span for span in self._exact(phrase)}
            self._found[phrase] = sorted(spans.values(), key=lambda s: (s.mistakes, s.start))
        return self._found[phrase]

    def _may_hold(self, phrase: Phrase) -> bool:
        """False only if the phrase is nowhere exactly."""
        if self._sections_with is None:
            return True
        letters, possible = without_digits(phrase.letters), 0
        for words in _alignments(letters):
            possible |= reduce(operator.and_, map(self._sections_with.__getitem__, words), -1)
        return any(possible >> n & 1 and letters in one for n, one in enumerate(self._sections))

    def _exact(self, phrase: Phrase) -> Iterator[Span]:
        if not self._may_hold(phrase):
            return
        text = self.with_digits if phrase.has_digits else self.letters
        length = len(without_digits(phrase.letters))
        for found in _occurrences(phrase.letters, text, 0, len(text)):
            start = self._letters_before(found) if phrase.has_digits else found
            yield Span(start, start + length)

    def _damaged(self, phrase: Phrase) -> Iterator[Span]:
        wanted, size, allowed = phrase.letters, len(phrase.letters), phrase.allowed
        if not allowed:
            return
        starts = {
            max(found - left - allowed, 0)
            for left, piece in _pieces(phrase).items()
            if piece in self._tolerant_letters
            for region in self._tolerant_regions
            for found in _occurrences(piece, self.letters, *region)
        }
        triples = [wanted[i : i + 3] for i in range(size - 2)] if starts else []
        windows = {self.letters[s : s + size + 2 * allowed]: s for s in sorted(starts)[::-1]}
        for window, start in windows.items():
            if wanted in window or sum(map(window.__contains__, triples)) < size - 2 - 3 * allowed:
                continue
            mistakes, end = closest(wanted, window)
            if mistakes <= allowed:
                yield Span(max(start + end - size, start), start + end, mistakes)

    @cached_property
    def _sections(self) -> list[bytes]:
        """They overlap, so that each occurrence of a phrase lies whole in one of them."""
        starts = range(0, len(self.letters), _SECTION)
        return [self.letters[start : start + _SECTION + _LONGEST_PHRASE] for start in starts]

    @cached_property
    def _tolerant_regions(self) -> list[tuple[int, int]]:
        size = len(self.letters)
        if size <= 2 * TOLERANT_REGION:
            return [(0, size)]
        return [(0, TOLERANT_REGION), (size - TOLERANT_REGION, size)]

    @cached_property
    def _tolerant_letters(self) -> bytes:
        return b" ".join(self.letters[start:end] for start, end in self._tolerant_regions)

    @cached_property
    def _letters_before_block(self) -> list[int]:
        starts = range(0, len(self.with_digits), _BLOCK)
        sizes = (len(without_digits(self.with_digits[s : s + _BLOCK])) for s in starts)
        return [0, *itertools.accumulate(sizes)]

    def _letters_before(self, position: int) -> int:
        block = position // _BLOCK
        rest = without_digits(self.with_digits[block * _BLOCK : position])
        return self._letters_before_block[block] + len(rest)


def _words(letters: bytes) -> memoryview:
    return memoryview(letters)[: len(letters) // 8 * 8].cast("Q")


def _alignments(letters: bytes) -> list[memoryview]:
    """The whole 8-byte words of a phrase, for each place where it could start within a word."""
    letters = without_digits(letters)
    return [_words(letters[offset:]) for offset in range(8)]
