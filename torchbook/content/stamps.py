"""The comment that tells where a copied file came from and what it held then."""

import hashlib
import re
from pathlib import PurePosixPath
from typing import NamedTuple

from torchbook import __version__

_COMMENTS = {".py": "# {}", ".toml": "# {}", ".md": "<!-- {} -->"}
_STAMP = re.compile(
    r"^.*Copied from Torchbook \S+ \(MIT\): (\S+)(?: as (\S+))?.*\n.*sha256:([0-9a-f]{64}).*\n?",
    re.MULTILINE,
)


class Stamp(NamedTuple):
    target: str
    """Where the file was put, relative to the destination of its copy."""
    digest: str


def _usual_target(origin: str) -> str:
    return re.sub(r"^(tests/)?recipes/\w+/", "", origin)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()


def stamp(text: str, origin: str, target: PurePosixPath) -> str:
    comment = _COMMENTS.get(target.suffix, "// {}")
    if str(target) != _usual_target(origin):
        origin += f" as {target}"
    lines = [f"Copied from Torchbook {__version__} (MIT): {origin}", f"sha256:{digest(text)}"]
    return "".join(comment.format(line) + "\n" for line in lines) + text


def unstamp(raw: bytes) -> tuple[str, Stamp | None]:
    """A file's text without its stamp, and that stamp if there is one.

    Line endings and a byte-order mark, which git and editors change unasked, are no edit.
    """
    text = raw.decode("utf-8-sig", errors="surrogateescape").replace("\r\n", "\n")
    match = _STAMP.search(text)
    if match is None:
        return text, None
    found = Stamp(match[2] or _usual_target(match[1]), match[3])
    return text[: match.start()] + text[match.end() :], found
