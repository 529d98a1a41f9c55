"""A signature: the words by which an error is known. docs/causes.md has the syntax."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from torchbook.why.haystack import Haystack, Phrase, Span
from torchbook.why.letters import without_digits
from torchbook.why.rulebook import Condition, condition

_GAP, _NEAR, _CONTEXT = 120, 200, 4000
"""In letters: between parts, to a phrase that forbids, and to a phrase that is required."""
_SHORTEST_CUT = 18
_ERROR, _OPENING, _SHORTEST_REST = Phrase.parse("error").letters, 26, 9
"""An opening such as "RuntimeError: CUDA error:" is common to many errors, and tells nothing."""
_LAST_NAME, _WHOLE_NAME = re.compile(r" '([\w.]+)'`$"), r"(?im)(?<![a-z_]){}(?:[^\w\s.]|\s*$)"
"""By letters alone, "no attribute 'to'" would also be found in "no attribute 'tolist'"."""
_OPEN_NAME = re.compile(r" '(\w+)`$")
"""This one may go on, but a shorter name is not it, cut off."""


class Signature(NamedTuple):
    parts: tuple[Phrase, ...]
    required: tuple[Phrase, ...]
    forbidden: tuple[Phrase, ...]
    spellings: tuple[str, ...]
    """Regular expressions for what letters alone cannot tell, such as torch from torch_scatter."""
    conditions: tuple[Condition, ...]
    """What the rules must find to be true of the match."""

    @classmethod
    def parse(cls, text: str) -> "Signature":
        main, *conditions = text.split(" + ")
        parts = main.split(" ... ")
        spellings = tuple(one[4:] for one in conditions if one.startswith("re: "))
        spellings += tuple(map(_WHOLE_NAME.format, _LAST_NAME.findall(main)))
        spellings += tuple(f"(?i){name}" for name in _OPEN_NAME.findall(main))
        facts = tuple(condition(one[4:]) for one in conditions if one.startswith("if: "))
        conditions = [one for one in conditions if not one.startswith(("re: ", "if: "))]
        signature = cls(
            tuple(Phrase.parse(part, alone=len(parts) + len(spellings) == 1) for part in parts),
            tuple(Phrase.parse(one) for one in conditions if not one.startswith("not: ")),
            tuple(Phrase.parse(one[5:]) for one in conditions if one.startswith("not: ")),
            spellings,
            facts,
        )
        if not all(phrase.letters for phrase in signature.phrases):
            raise ValueError(f"a part of the signature {text!r} has no letters")
        return signature

    @property
    def phrases(self) -> tuple[Phrase, ...]:
        return self.parts + self.required + self.forbidden

    def whole(self, paste: Haystack) -> Iterator[Span]:
        if not any(map(paste.lacks, self.parts)):
            yield from (one for one in _chains(self.parts, paste) if self._in_context(one, paste))

    def cuts(self) -> list[tuple[int, int]]:
        """Each part in which a paste may end, with the fewest letters that must be left of it.

        The end of a paste may take less than half of a signature, and no literal part.
        """
        sizes = [len(without_digits(part.letters)) for part in self.parts]
        needed = max(_SHORTEST_CUT, sum(sizes) // 2)
        if (opening := self.parts[0].letters.rfind(_ERROR, 0, _OPENING)) >= 0:
            needed = max(needed, opening + len(_ERROR) + _SHORTEST_REST)
        return [
            (index, max(needed - sum(sizes[:index]), 4))
            for index in range(len(sizes))
            if not any(later.is_literal for later in self.parts[index + 1 :])
        ]

    def cut_off(self, paste: Haystack) -> Iterator[Span]:
        if not any(paste.letters[-3:] in without_digits(part.letters) for part in self.parts):
            return
        end = len(paste.letters)
        for index, least in self.cuts():
            part = self.parts[index]
            text = paste.with_digits if part.has_digits else paste.letters
            lengths = range(len(part.letters), least - 1, -1)
            kept = next((n for n in lengths if text.endswith(part.letters[:n])), 0)
            if not kept:
                continue
            before = _chains(self.parts[:index], paste) if index else [Span(end - kept, end - kept)]
            for head in before:
                span = Span(head.start, end, head.mistakes)
                if 0 <= end - kept - head.end <= _GAP and self._in_context(span, paste):
                    yield span

    def _in_context(self, span: Span, paste: Haystack) -> bool:
        def within(reach: int, phrase: Phrase) -> bool:
            low, high = max(span.start - reach, 0), span.end + reach
            if not phrase.has_digits and paste.letters.find(phrase.letters, low, high) >= 0:
                return True
            return any(low <= other.start <= high for other in paste.find(phrase))

        return all(within(_CONTEXT, phrase) for phrase in self.required) and not any(
            within(_NEAR, phrase) for phrase in self.forbidden
        )


def _chains(parts: tuple[Phrase, ...], paste: Haystack) -> list[Span]:
    """Places where the parts follow one another."""
    # The longest part is the quickest to rule out, and short ones cost a pass over the paste.
    if not all(map(paste.find, sorted(parts, key=lambda part: -len(part.letters)))):
        return []
    chains = paste.find(parts[0])
    for part in parts[1:]:
        extended = ((chain, _following(chain, part, paste)) for chain in chains)
        chains = [Span(a.start, b.end, a.mistakes + b.mistakes) for a, b in extended if b]
    return chains


def _following(chain: Span, part: Phrase, paste: Haystack) -> Span | None:
    size = len(part.letters)
    found = paste.letters.find(part.letters, chain.end, chain.end + _GAP + size)
    if found >= 0 and not part.has_digits:
        return Span(found, found + size)
    low, high = chain.end - chain.mistakes, chain.end + _GAP
    return next((s for s in paste.find(part) if low - s.mistakes <= s.start <= high), None)
