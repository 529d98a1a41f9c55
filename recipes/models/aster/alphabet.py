"""The 36 symbols, and strings as rows of indices."""

import string
from collections.abc import Sequence

import torch
from torch import Tensor

SYMBOLS = string.digits + string.ascii_uppercase
END = len(SYMBOLS)
"""Closes a string, pads it, and is what a decoder is given to start."""
MAX_LENGTH = 8


def encode(texts: Sequence[str]) -> Tensor:
    """`texts` as tokens (N, MAX_LENGTH + 1), padded with END so that every row holds one.

    Raises ValueError for a text that is too long, or has anything but digits and capitals A to Z.
    """
    for text in texts:
        if len(text) > MAX_LENGTH or set(text) - set(SYMBOLS):
            raise ValueError(f"{text!r} is not up to {MAX_LENGTH} digits and capitals A to Z")
    rows = [[*map(SYMBOLS.index, text)] + [END] * (MAX_LENGTH + 1 - len(text)) for text in texts]
    return torch.tensor(rows)


def decode(tokens: Tensor) -> list[str]:
    """The text of each row of `tokens`, which is (N, length), up to its first END."""
    rows = ([*row, END] for row in tokens.tolist())
    return ["".join(SYMBOLS[token] for token in row[: row.index(END)]) for row in rows]
