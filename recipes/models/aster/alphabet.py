"""A reader's symbols, and strings as rows of indices."""

import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

SYMBOLS = string.digits + string.ascii_uppercase
MAX_LENGTH = 8
LONGEST = 20
"""The encoder has 25 columns, and a symbol needs one or more."""


@dataclass(frozen=True)
class Alphabet:
    """Strings of at most `max_length` of these `symbols`."""

    symbols: str = SYMBOLS
    max_length: int = MAX_LENGTH

    def __post_init__(self) -> None:
        if not self.symbols.strip():
            raise ValueError("an alphabet needs a symbol")
        symbol, count = Counter(self.symbols).most_common(1)[0]
        if count > 1:
            raise ValueError(f"the alphabet has {symbol!r} more than once")
        if not 1 <= self.max_length <= LONGEST:
            raise ValueError(f"a text can have 1 to {LONGEST} symbols, not {self.max_length}")

    @property
    def end(self) -> int:
        """The token that closes a string, pads it, and is what a decoder is given to start."""
        return len(self.symbols)

    def encode(self, texts: Sequence[str]) -> Tensor:
        """Tokens (N, max_length + 1), so that every row holds an `end`.

        Raises ValueError for a text that is too long, or has another symbol.
        """
        for text in texts:
            if len(text) > self.max_length:
                raise ValueError(
                    f"{text!r} is too long: a text has up to {self.max_length} symbols"
                )
            if foreign := [symbol for symbol in text if symbol not in self.symbols]:
                raise ValueError(f"{text!r} is not in the alphabet, which has no {foreign[0]!r}")
        padding = [self.end] * (self.max_length + 1)
        return torch.tensor([[*map(self.symbols.index, t), *padding[len(t) :]] for t in texts])

    def decode(self, tokens: Tensor) -> list[str]:
        """The text of each row of `tokens`, up to its first `end`."""
        rows = ([*row, self.end] for row in tokens.tolist())
        return ["".join(self.symbols[i] for i in row[: row.index(self.end)]) for row in rows]


DIGITS_AND_CAPITALS = Alphabet()
encode, decode = DIGITS_AND_CAPITALS.encode, DIGITS_AND_CAPITALS.decode
