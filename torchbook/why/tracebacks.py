"""The structure of the text around a message: its traceback, and the user's last frame in it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from torchbook.why.paste import plain

REACH = 20_000
"""Characters of a traceback that are read. Messages further apart are taken for unrelated."""
_MESSAGE_LINES = 6
"""How far below the exception's name its message may still go on."""

_KINDS = "Error|Exception|Failed|Fail|Unsupported|InvalidArgument|InvalidGraph|NotImplemented"
_EXCEPTION = re.compile(rf"^[ \t│|`]{{0,12}}+[\w.]{{0,120}}(?:{_KINDS}) ?:.*", re.MULTILINE)
_LANDMARK = re.compile(
    r"(?P<chain>During handling of the above|direct cause of the following|Original Traceback"
    r"|terminated with the following error)"
    rf"|(?P<opening>Traceback ?\(most recent call)|{_EXCEPTION.pattern}",
    re.MULTILINE,
)
_WARNING = re.compile(r"Warning\b|\bWARN|\[W[\d :]")
_FRAMES = [
    r"""File "(?P<file>[^"\n]+)", line (?P<line>\d+).*(?:\n {3,}(?!File ")(?P<code>\S.*))?""",
    r"^(?:File )?(?P<file>\S[^\n]{0,250}?\.py):(?P<line>\d+)(?:,|:)? in .*",  # IPython 8, pytest
    r"^│ (?P<file>\S+\.py):(?P<line>\d+) in .*",  # Rich
    r"^(?P<file>Cell In ?\[\d+\]), line (?P<line>\d+)",
    r"^(?P<file><ipython-input-\d+\S*>|\S+\.py) in .*\n(?:.*\n){0,4}?-+> (?P<line>\d+) ",
]
_LIBRARY = (
    r"(?:site|dist)-packages|/lib(?:64)?/python\d|python[\d.]*/lib/|/envs/[^/]+/lib/|conda\d?/lib/"
    r"|(?:^|/)torch(?:vision)?/|/torchinductor_|^<(?!ipython|stdin)"
)


class Frame(NamedTuple):
    file: str
    line: int
    code: str | None


def _openings(text: str) -> Iterator[int]:
    """Where a traceback starts that is not chained to the exception before it."""
    ended = False
    for mark in _LANDMARK.finditer(text):
        if ended and not mark["chain"]:
            yield mark.start()
        # torch.compile reports another exception inside its own, after "backend=... raised:".
        ended = not mark.lastgroup and not mark[0].rstrip().endswith("raised:")


def in_one_traceback(text: str, first_end: int, second_end: int) -> bool:
    """Whether the lines that end at these two places belong to one chain of exceptions."""
    first_end, second_end = sorted((first_end, second_end))
    if second_end - first_end > REACH:
        return False
    before = plain(text[max(first_end - REACH // 10, 0) : first_end])
    both = f"{before}\n{plain(text[first_end:second_end])}"
    return all(opening <= len(before) for opening in _openings(both))


def traceback_above(text: str, line_end: int) -> str:
    """The traceback that ends in the line that ends here. A warning or a log line has none."""
    above = plain(text[max(line_end - REACH, 0) : line_end])
    last_lines = above.splitlines()[-_MESSAGE_LINES:]
    if not any(map(_EXCEPTION.match, last_lines)) or is_warning(last_lines[-1]):
        return ""
    return above[max(_openings(above), default=0) :]


def last_own_frame(traceback: str) -> Frame | None:
    """The innermost frame that is not in Python's own library or an installed package."""
    if not traceback:
        return None
    own = [
        found
        for pattern in _FRAMES
        for found in re.finditer(pattern, traceback, re.MULTILINE)
        if not re.search(_LIBRARY, found["file"].replace("\\", "/"), re.IGNORECASE)
    ]
    if not own:
        return None
    last = max(own, key=lambda found: found.start())
    code = last.groupdict().get("code")
    return Frame(last["file"], int(last["line"][:9]), code and code.strip())


def last_exception(text: str) -> str | None:
    """The line that names the last exception, if one is near the end of the text."""
    lines: list[str] = _EXCEPTION.findall(plain(text[-REACH:]))
    return lines[-1] if lines else None


def is_warning(line: str) -> bool:
    return bool(_WARNING.search(line)) and not _EXCEPTION.match(line)
