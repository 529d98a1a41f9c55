"""The parts of a paste that the rules are given to read, around one place in it."""

from functools import cached_property
from typing import NamedTuple

from torchbook.why.facts import Facts
from torchbook.why.paste import Paste

REACH, MESSAGE = 20_000, 1000
"""In characters: how much of a traceback is read, and how much of a message after its line."""
LETTERS_BEFORE, LETTERS_AFTER, NEAR = 3000, 300, 80


class Frame(NamedTuple):
    file: str
    line: int
    code: str | None


class Excerpts(Facts):
    paste: Paste
    start: int
    end: int
    """In letters."""

    @classmethod
    def at_end_of(cls, text: str) -> "Excerpts":
        paste = Paste(text[-REACH:])
        return cls(paste=paste, start=len(paste.letters), end=len(paste.letters))

    @cached_property
    def bounds(self) -> tuple[int, int]:
        return self.paste.line_at(self.start)

    @cached_property
    def line(self) -> str:
        return self.paste.plain(*self.bounds)

    @cached_property
    def above(self) -> str:
        return self.paste.plain(self.bounds[1] - REACH, self.bounds[1])

    @cached_property
    def message(self) -> str:
        return self.paste.plain(self.bounds[0], self.bounds[1] + MESSAGE)

    @cached_property
    def rest(self) -> str:
        size = len(self.paste.text)
        return self.paste.plain(max(self.bounds[1], size - REACH), size)

    @cached_property
    def near(self) -> str:
        first, last = map(self.paste.line_at, (max(self.start - NEAR, 0), self.end + NEAR))
        return self.paste.plain(first[0], last[1])

    @cached_property
    def letters(self) -> str:
        start = max(self.start - LETTERS_BEFORE, 0)
        return self.paste.letters[start : self.end + LETTERS_AFTER].decode("latin-1")

    @cached_property
    def next_letters(self) -> str:
        return self.paste.letters[self.end : self.end + NEAR].decode("latin-1")

    @property
    def frame(self) -> Frame | None:
        """The innermost one in the user's own code."""
        if not self.own_frame:
            return None
        return Frame(self.own_file, int(self.own_line), self.own_code or None)


class Pair(Facts):
    it: Excerpts
    other: Excerpts

    def __init__(self, it: Excerpts, other: Excerpts) -> None:
        self.it, self.other = it, other

    @cached_property
    def both(self) -> str:
        """Nothing, if they are too far apart to be related."""
        if abs(self.it.start - self.other.start) > REACH:
            return ""
        first, second = sorted((self.it.bounds[1], self.other.bounds[1]))
        before = self.it.paste.plain(first - REACH // 10, first)
        return f"{before}\0\n{self.it.paste.plain(first, second)}" * (second - first <= REACH)
