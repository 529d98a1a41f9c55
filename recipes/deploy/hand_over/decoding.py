"""The calls of a decoder's loop, on made-up tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from ..kv_cache import Cache, encode
from .records import Array, Record, call_of, probe_of


class _Tape:
    """Stands in for a session, and notes each call. An output is the place that it comes from."""

    def __init__(self, session: Any, file: int, calls: list[Record]) -> None:
        self.get_inputs, self._file, self._calls = session.get_inputs, file, calls

    def run(self, names: Sequence[str], feed: dict[str, Any]) -> list[Record]:
        self._calls.append(call_of(feed, self._file))
        return [{"call": len(self._calls) - 1, "output": name} for name in names]


@dataclass(frozen=True)
class Text:
    """Rows of tokens, and the places at which they are cut into calls."""

    name: str
    tokens: Array
    mask: Array
    cuts: Sequence[int]
    first_position: int = 0
    source: dict[str, Array] = field(default_factory=dict)
    """What an encoder reads."""

    @property
    def spans(self) -> list[slice]:
        return [slice(*pair) for pair in pairwise([0, *self.cuts, self.tokens.shape[1]])]

    def probe(self, sessions: Sequence[Any]) -> Record:
        """The calls that a client makes. The encoder, if there is one, comes first."""
        calls: list[Record] = []
        tapes = [_Tape(session, file, calls) for file, session in enumerate(sessions)]
        cache = Cache(tapes[-1], encode(tapes[0], self.source) if self.source else None)
        for span in self.spans:
            cache.step(self.tokens[:, span], self.mask[:, : span.stop], self.first_position)
        return probe_of(self.name, calls)


def texts(vocabulary: int, rows: int, padded: bool, limit: int | None = None) -> list[Text]:
    """A batch that goes on token by token, and one row that grows by several tokens at a time.

    The row ends at the `limit` of the positions, if one is given.
    """
    random = np.random.default_rng(vocabulary)
    mask = np.ones((rows, 12), np.int64)
    mask[1:, : 2 * padded] = 0
    batch, row = (random.integers(vocabulary, size=shape) for shape in (mask.shape, (1, 16)))
    far = max((limit or 0) - row.size, 0)
    name = "several tokens at a time" + f", from position {far}" * bool(far)
    return [
        Text("a batch, a token at a time", batch, mask, range(5 if padded else 1, 12)),
        Text(name, row, np.ones_like(row), (1, 5, 7, 14, 15), far),
    ]
