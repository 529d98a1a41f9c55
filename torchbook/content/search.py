"""Rank pages by their words: BM25 over weighted fields, forgiving of typos, and fit for Chinese."""

import difflib
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from functools import cache

from torchbook.content.catalogue import Page, source_of
from torchbook.why.store import symptoms

MAX_WORDS = 64
_CHINESE = "\u3400-\u9fff"
_TOKEN = re.compile(rf"[{_CHINESE}]+|c\+\+|[^\W_{_CHINESE}]+")
_ENDING = re.compile(r"(?<=[a-z]{3})(?:ing|ed|es|e|(?<!s)s)$")
_FILLER = (
    "a an and are can do does for from how i in is it my not of on or the to what when why with "
    "怎么 如何 什么 问题"
)
_GOOD_ENOUGH = 0.25
"""A page is listed if it scores this share of the best one."""


def _tokens(text: str) -> Iterator[str]:
    """Chinese has no spaces, so each pair of characters counts as a word."""
    for token in _TOKEN.findall(unicodedata.normalize("NFKC", text).casefold()):
        if "\u3400" <= token[0] <= "\u9fff":
            yield from (token[i : i + 2] for i in range(max(len(token) - 1, 1)))
        else:
            yield token


@cache
def _stem(word: str) -> str:
    return _ENDING.sub("", word)


def _fields(page: Page) -> list[tuple[float, str]]:
    prose = "\n".join(map(source_of, page.cells("markdown")))
    return [
        (5, " ".join({page.topic, *page.recipes})),
        (3, page.title),
        (3, " ".join(page.keywords)),
        (1.5, page.summary),
        (1, " ".join(symptoms(page.topic))),
        (1, re.sub(r"\]\([^)]*\)", " ", prose)),
    ]


class _Index:
    def __init__(self, book: list[Page], forgive_typos: bool) -> None:
        self.size, self.forgive_typos = len(book), forgive_typos
        self.scores: dict[str, dict[int, float]] = {}
        self.words: set[str] = set()
        for number, page in enumerate(book):
            for weight, text in _fields(page):
                words = list(_tokens(text))
                self.words.update(words)
                for stem, count in Counter(map(_stem, words)).items():
                    pages = self.scores.setdefault(stem, {})
                    pages[number] = pages.get(number, 0) + weight * count / (count + 1.2)

    def readings(self, word: str) -> dict[str, float]:
        """The stems that a word may stand for, and how sure each is."""
        if _stem(word) in self.scores:
            return {_stem(word): 1}
        if not self.forgive_typos:
            return {}
        if not word.isascii():
            return {known: 0.5 for known in self.words if len(word) == 1 and word in known}
        if len(word) < 3:
            return {}
        close = difflib.get_close_matches(word, self.words, n=3, cutoff=0.78)
        close += [w for w in self.words if len(w) == len(word) and _one_slip(w, word)]
        close += [w for w in self.words if len(word) > 3 and w.startswith(word)]
        return {_stem(w): difflib.SequenceMatcher(None, w, word).ratio() for w in sorted(close)}

    def matches(self, word: str) -> dict[int, float]:
        best: dict[int, float] = {}
        for stem, sureness in self.readings(word).items():
            rarity = math.log(1.5 + self.size / len(self.scores[stem]))
            for number, score in self.scores[stem].items():
                best[number] = max(best.get(number, 0), sureness * rarity * score)
        return best


def _one_slip(known: str, typed: str) -> bool:
    """Two neighbouring letters swapped, or in a word of four or more, one letter wrong."""
    wrong = [i for i, (a, b) in enumerate(zip(known, typed, strict=True)) if a != b]
    if len(wrong) == 2 and wrong[1] == wrong[0] + 1:
        return known[wrong[0]] == typed[wrong[1]] and known[wrong[1]] == typed[wrong[0]]
    return len(wrong) == 1 and len(typed) > 3


def search(query: str, book: list[Page], *, forgive_typos: bool = True) -> list[Page]:
    """The pages that match, best first. Only the first `MAX_WORDS` different words count."""
    typed = list(dict.fromkeys(_tokens(query)))
    words = [word[:60] for word in typed if word not in _FILLER.split()][:MAX_WORDS]
    index = _Index(book, forgive_typos)
    matches = [index.matches(word) for word in words]
    totals = {}
    for number, page in enumerate(book):
        scores = [match[number] for match in matches if number in match]
        named = typed in [list(_tokens(name)) for name in (page.topic, *page.recipes)]
        keyword = typed in [list(_tokens(keyword)) for keyword in page.keywords]
        totals[number] = sum(scores) * len(scores) ** 0.5 * (3 if named else 1.5 if keyword else 1)
    floor = _GOOD_ENOUGH * max(totals.values(), default=0)
    ranked = sorted(totals, key=lambda number: -totals[number])
    return [book[number] for number in ranked if totals[number] > floor]
