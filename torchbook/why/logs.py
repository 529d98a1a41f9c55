"""What the words after `torchbook why` stand for: a message, standard input, or log files."""

import glob
import gzip
import io
import os
import re
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from torchbook.errors import UsageError
from torchbook.why.paste import decode

LIMIT = 32 * 2**20
_GZIP = b"\x1f\x8b"
_FILE_NAME = re.compile(
    r"(?:[A-Za-z]:)?[^\s:]{1,255}\.(?:log|txt|out|err|gz)|[.~]{0,2}/[^\s:]+"
    r"|[.~]{0,2}/[^:\n]{1,255}\.(?:log|txt|out|err|gz)"
)


class Log(NamedTuple):
    file: str | None
    text: str


def _within_limit(file: IO[bytes] | gzip.GzipFile, name: str) -> bytes:
    if len(raw := file.read(LIMIT + 1)) <= LIMIT:
        return raw
    raise UsageError(
        f"{name} is over the limit of {LIMIT // 2**20} MiB. "
        "Pass its end: zcat -f FILE | tail -c 10000000 | torchbook why"
    )


def _read(file: IO[bytes], name: str) -> str:
    raw = _within_limit(file, name)
    if raw.startswith(_GZIP):
        try:
            raw = _within_limit(gzip.GzipFile(fileobj=io.BytesIO(raw)), f"{name}, unpacked,")
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise UsageError(f"{name} is a damaged gzip file: {error}.") from None
    return decode(raw)


def _files(word: str) -> list[str]:
    """None if the word is not meant as a file. A Windows shell leaves `*.log` to the program."""
    path = os.path.expanduser(word)  # noqa: PTH111 (Path raises on a message that starts with ~)
    if os.path.exists(path):  # noqa: PTH110 (and on a long one)
        return [path]
    return (sorted(glob.glob(path)) or [path]) if _FILE_NAME.fullmatch(word) else []  # noqa: PTH207


def read_logs(words: list[str]) -> Iterator[Log]:
    """The words are files only if each one is: a message may well mention a file."""
    text = " ".join(words)
    if text == "-" or (not words and sys.stdin and not sys.stdin.isatty()):
        yield Log(None, _read(sys.stdin.buffer, "the input"))
        return
    each = [_files(word) for word in words]
    paths = [path for some in each for path in some] if all(each) else _files(text)
    for path in paths:
        with Path(path).open("rb") as file:
            yield Log(path, _read(file, path))
    if not paths:
        raw = os.fsencode(text)
        yield Log(None, text if raw.isascii() else decode(raw))
