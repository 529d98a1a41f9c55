"""The letters of a text, which no wrapping, quoting or spacing can change."""

import re
import string

FOREIGN_PUNCTUATION = re.compile(r"[^\x00-\x7f\w]+")
NOT_ALPHANUMERIC = bytes(b for b in range(128) if not chr(b).isalnum())
LOOKALIKES = bytes.maketrans(b"l", b"i")  # I and l are one shape in most screenshots


def squeeze(text: str) -> bytes:
    """Only the letters and digits, in one case."""
    text = text.casefold()
    if not text.isascii():
        text = FOREIGN_PUNCTUATION.sub("", text)
    return text.encode().translate(LOOKALIKES, NOT_ALPHANUMERIC)


def without_digits(squeezed: bytes) -> bytes:
    return squeezed.translate(None, string.digits.encode())
