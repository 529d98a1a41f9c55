"""Undo what terminals, loggers and editors do to a message, and keep what survives them all."""

import bisect
import io
import itertools
from collections.abc import Iterator

from torchbook.why.facts import through
from torchbook.why.letters import squeeze, without_digits
from torchbook.why.rulebook import CLEANING, TO_ASCII, WIDE_RUN

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "gb18030"]
_CHUNK = 2**15


def decode(raw: bytes) -> str:
    """What cannot be read is replaced."""
    import chardet  # a message on the command line is text already, and need not wait for this

    found = chardet.detect(raw, include_encodings=_ENCODINGS, no_match_encoding="utf-8")
    return io.TextIOWrapper(io.BytesIO(raw), found["encoding"], "replace").read()


def _evidence(text: str) -> Iterator[str]:
    """Each line without litter and without what is no evidence, such as a project's name."""
    text = "\n".join(text.splitlines())  # or litter between \r and \n would take a line with it
    lines = through(CLEANING["no_evidence"], _without_litter(text)).split("\n")
    steps = CLEANING["litter_of_a_line"] + CLEANING["no_evidence_in_a_line"]
    messages = {line: through(steps, line) for line in set(lines)}  # a log repeats itself
    return map(messages.__getitem__, lines)


def normalise(text: str) -> bytes:
    return squeeze("".join(_evidence(text)))


def plain(text: str) -> str:
    """The lines as the program wrote them, without colour codes and prefixes."""
    lines = _without_litter(text).splitlines()
    return "\n".join(through(CLEANING["litter_of_a_line"], line) for line in lines)


class Paste:
    """A text, its normalised form, and the way back from a letter of that form to its line."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._chunks = list(_chunks(text))
        pieces = [normalise(text[start:end]) for start, end in self._chunks]
        self.normalised = b"".join(pieces)
        self.letters = without_digits(self.normalised)
        self._letters = [0, *itertools.accumulate(len(without_digits(one)) for one in pieces)]
        self._lines: dict[int, tuple[list[int], list[int]]] = {}
        self._plain: dict[tuple[int, int], str] = {}

    def plain(self, start: int, end: int) -> str:
        """In a log without line breaks, one match after another asks for the same long line."""
        if (start, end) not in self._plain:
            self._plain[start, end] = plain(self.text[max(start, 0) : end])
        return self._plain[start, end]

    def line_at(self, letter: int) -> tuple[int, int]:
        """Where in the text the line with this letter starts and ends."""
        if not self.letters:
            return 0, len(self.text)
        letter = min(letter, self._letters[-1] - 1)
        chunk = bisect.bisect_right(self._letters, letter) - 1
        if chunk not in self._lines:
            start, end = self._chunks[chunk]
            lines = self.text[start:end].splitlines(keepends=True)
            sizes = (len(without_digits(squeeze(one))) for one in _evidence(self.text[start:end]))
            self._lines[chunk] = (
                list(itertools.accumulate(sizes)),
                list(itertools.accumulate(map(len, lines), initial=start)),
            )
        letters, offsets = self._lines[chunk]
        line = bisect.bisect_right(letters, letter - self._letters[chunk])
        return offsets[line], offsets[line + 1]


def _without_litter(text: str) -> str:
    if not text.isascii():
        text = WIDE_RUN.sub(lambda run: run[0].translate(TO_ASCII), text)
    return through(CLEANING["litter"], text)


def _chunks(text: str) -> Iterator[tuple[int, int]]:
    """Pieces that end with a line where there is one, so that temporary copies stay small."""
    start = 0
    while start < len(text):
        end = start + _CHUNK
        if end < len(text):
            end = text.rfind("\n", start, end) + 1 or end
        yield start, end
        start = end
