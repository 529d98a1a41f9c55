"""Something that an observer says about a line, as data and as text."""

import linecache
import os
import textwrap
from dataclasses import dataclass
from pathlib import Path

from .places import Place

_STARTED_IN = Path.cwd()


def wrapped(mark: str, text: str) -> str:
    """Lines of 100 columns. The first starts with `mark`, and the rest are indented as far."""
    text = "".join(c if c.isprintable() else " " for c in text)  # names must not steer a terminal
    return textwrap.fill(
        text,
        100,
        initial_indent=mark,
        subsequent_indent=" " * len(mark),
        break_long_words=False,
        break_on_hyphens=False,
    )


@dataclass(frozen=True)
class Finding:
    """What is wrong, where, and what to do about it. A note has the same fields."""

    id: str
    module: str | None
    file: str | None
    line: int | None
    cause: str
    fix: str
    topic: str
    """The Torchbook page that explains it."""

    def __str__(self) -> str:
        lines = [self.id]
        if self.file and self.line:
            code = linecache.getline(self.file, self.line).strip()[:300]
            file = self.file.removeprefix(f"{_STARTED_IN}{os.sep}")
            file = "" if Place(self.file, self.line).is_in_a_cell else f"{file}:"
            lines += [wrapped("  Line:  ", f"{file}{self.line}")]
            lines += [wrapped(" " * 11, code)] * bool(code)
        fields = {"  Seen:  ": self.cause, "  Fix:   ": self.fix, "  Page:  ": self.topic}
        return "\n".join([*lines, *(wrapped(*pair) for pair in fields.items())])
