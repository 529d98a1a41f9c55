"""Undo what terminals, loggers and editors do to a message, and keep what survives them all."""

import bisect
import io
import itertools
import re
import string
from collections.abc import Iterator

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "gb18030"]
_CHUNK = 2**15

_TO_ASCII = {code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}
_TO_ASCII |= str.maketrans(dict(zip("\u3000。、【】‘’“”×", " .,[]''\"\"x", strict=True)))
_FULL_WIDTH = re.compile("[\uff01-\uff5e\u3000。、【】‘’“”×]+")
# The escape character itself is often lost or spelt out on the way.
_COLOUR = re.compile(r"\[(?:[0-9;]{1,24}+m|(?<=\x1b\[)[0-9;?]{0,24}+[A-Za-z])")
_SPELT_OUT = re.compile(r"\\(?:x1b|u001b|033)")
_ENTITY = re.compile(r"&(?:quot|apos|amp|lt|gt|nbsp|#x27);")
_FOREIGN_PUNCTUATION = re.compile(r"[^\x00-\x7f\w]+")

_PREFIX = r"""
      \[(?:rank|default|pid|worker|node|gpu)[^\]\n]{0,24}+\]      # torchrun
    | \[\d++,\d++\]<std(?:err|out)>                               # mpirun
    | \(\w{1,40}+[ ]pid=[^)\n]{1,40}+\)                           # Ray
    | \[?(?:\d\d(?:\d\d)?[-/])?\d\d[-/]\d\d[T _]\d\d:[\d:.,+-]{2,24}+Z?\]?
    | [A-Z][a-z]{2}[ ]{1,2}\d\d?[ ][\d:]{8}(?:[ ]\S{1,64}+[ ][\w.-]{1,64}+\[\d++\])?   # syslog
    | \[?\d\d:\d\d:[\d.,]{2,12}+\]?
    | \[?(?:DEBUG|INFO|WARNING|ERROR|CRITICAL|stderr|stdout)\b\]?
    | [EWI]\d{4}\b | E(?=[ \t]{2})                                # glog, pytest
    | [\w.-]{1,40}+[ ]{1,20}+\|(?=[ ])                            # docker compose
"""
_PREFIXES = re.compile(rf"(?:[ \t:|>-]{{0,12}}+(?:{_PREFIX})){{1,6}}+", re.VERBOSE)
# IPython and Rich list the source around each frame, with the messages of errors not raised.
_LISTING = re.compile(
    r"[ │|]{0,12}+(?:-{0,6}+>|❱)?[ ]{0,8}+\d{1,5}+ (?:  |│)(?!.{0,300}Error: ).{0,300}+"
)
# People call an environment "pytorch" and run anything in it, so its name is no evidence.
_NAMES = ["torch", "Torch", "TORCH", "onnx", "Onnx", "ONNX"]  # IGNORECASE is much slower
_ENDS_AN_ENVIRONMENT = r"""(?=[\w.-]{0,40}+(?:
      [/\\]{1,2}+[Ll]ib(?:64)?[/\\]{1,2}+(?:python\d|site-packages)     # its folder
    | \)[ ]?(?:PS[ ])?(?:\[?[\w.-]{1,40}+@|[A-Za-z]:\\|[$%➜][ ])        # its prompt
))"""
_IN_ENVS = rf"envs[/\\]{{1,2}}+[\w.-]{{0,40}}(?:{'|'.join(_NAMES)})[\w.-]{{0,40}}+"
_ENVIRONMENT = re.compile(
    "|".join([_IN_ENVS, *(name + _ENDS_AN_ENVIRONMENT for name in _NAMES)]), re.VERBOSE
)

_NOT_ALPHANUMERIC = bytes(b for b in range(128) if not chr(b).isalnum())
_LOOKALIKES = bytes.maketrans(b"l", b"i")  # I and l are one shape in most screenshots


def decode(raw: bytes) -> str:
    """What cannot be read is replaced."""
    import chardet  # a message on the command line is text already, and need not wait for this

    found = chardet.detect(raw, include_encodings=_ENCODINGS, no_match_encoding="utf-8")
    return io.TextIOWrapper(io.BytesIO(raw), found["encoding"], "replace").read()


def squeeze(text: str) -> bytes:
    """Only the letters and digits, in one case: no wrapping, quoting or spacing can change them."""
    text = text.casefold()
    if not text.isascii():
        text = _FOREIGN_PUNCTUATION.sub("", text)
    return text.encode().translate(_LOOKALIKES, _NOT_ALPHANUMERIC)


def without_digits(squeezed: bytes) -> bytes:
    return squeezed.translate(None, string.digits.encode())


def normalise(text: str) -> bytes:
    """`squeeze`, without colour codes, line prefixes, source listings and environments' names."""
    lines = _ENVIRONMENT.sub("", _without_litter(text)).splitlines()
    messages = {line: _message_of(line) for line in set(lines)}  # a log repeats itself
    return squeeze("".join(map(messages.__getitem__, lines)))


def plain(text: str) -> str:
    """The lines as the program wrote them, without colour codes and prefixes."""
    return "\n".join(map(_without_prefixes, _without_litter(text).splitlines()))


class Paste:
    """A text, its normalised form, and the way back from a letter of that form to its line."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._chunks = list(_chunks(text))
        pieces = [normalise(text[start:end]) for start, end in self._chunks]
        self.normalised = b"".join(pieces)
        self._letters = [0, *itertools.accumulate(len(without_digits(one)) for one in pieces)]
        self._lines: dict[int, tuple[list[int], list[int]]] = {}

    def line_at(self, letter: int) -> tuple[int, int]:
        """Where in the text the line with this letter starts and ends."""
        letter = min(letter, self._letters[-1] - 1)
        chunk = bisect.bisect_right(self._letters, letter) - 1
        if chunk not in self._lines:
            start, end = self._chunks[chunk]
            lines = self.text[start:end].splitlines(keepends=True)
            sizes = {line: len(without_digits(normalise(line))) for line in set(lines)}
            self._lines[chunk] = (
                list(itertools.accumulate(map(sizes.__getitem__, lines))),
                list(itertools.accumulate(map(len, lines), initial=start)),
            )
        letters, offsets = self._lines[chunk]
        line = bisect.bisect_right(letters, letter - self._letters[chunk])
        return offsets[line], offsets[line + 1]


def _without_litter(text: str) -> str:
    if not text.isascii():
        text = _FULL_WIDTH.sub(lambda run: run[0].translate(_TO_ASCII), text)
    for litter in (_COLOUR, _SPELT_OUT, _ENTITY):
        text = litter.sub("", text)
    return text.replace("\x1b", "")


def _without_prefixes(line: str) -> str:
    prefixes = _PREFIXES.match(line)
    return line[prefixes.end() :].removeprefix(":") if prefixes else line


def _message_of(line: str) -> str:
    line = _without_prefixes(line)
    return "" if _LISTING.fullmatch(line) else line


def _chunks(text: str) -> Iterator[tuple[int, int]]:
    """Pieces that end with a line where there is one, so that temporary copies stay small."""
    start = 0
    while start < len(text):
        end = start + _CHUNK
        if end < len(text):
            end = text.rfind("\n", start, end) + 1 or end
        yield start, end
        start = end
