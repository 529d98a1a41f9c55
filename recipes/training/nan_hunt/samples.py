"""Which samples are to blame? No axis is assumed to be the batch: an experiment must show it."""

from collections.abc import Iterator

from torch import Tensor

from .replay import Replay
from .tracing import Birth


def _readings(where: Tensor, size: int) -> Iterator[set[int]]:
    """The bad samples under each way in which an axis could hold the batch."""
    for axis, length in enumerate(where.shape):
        if length % size == 0:
            bad = where.movedim(axis, 0).reshape(length, -1).any(1).nonzero().flatten()
            yield set((bad // (length // size)).tolist())
            yield set((bad % size).tolist())


def _that_move_along(replay: Replay, blamed: list[Birth]) -> set[int]:
    """Move each sample one place on. Bad values that belong to samples move with them."""
    size, birth = replay.size, blamed[0]
    moved = replay.trace([(place - 1) % size for place in range(size)])
    before, after = ([b for b in one if b.site == birth.site] for one in (blamed, moved))
    if len(before) != 1 or len(after) != 1 or birth.where.shape != after[0].where.shape:
        return set()
    pairs = zip(_readings(birth.where, size), _readings(after[0].where, size), strict=True)
    fitting = {frozenset(old) for old, new in pairs if {(i + 1) % size for i in old} == new}
    telling = [one for one in fitting if len(one) < size]
    return set(telling[0]) if len(telling) == 1 else set()


def _that_fail_alone(replay: Replay, birth: Birth) -> set[int]:
    """For loops and selections, in which a sample has no fixed place."""
    failing = {sample for sample in range(replay.size) if replay.fails([sample])}
    rest = [sample for sample in range(replay.size) if sample not in failing]
    if not failing or not rest or replay.fails(rest):
        return set()
    return {s for s in failing if any(b.site == birth.site for b in replay.trace([s]))}


def samples_behind(replay: Replay, blamed: list[Birth]) -> tuple[int, ...]:
    """Those behind the first of the births."""
    if replay.size < 2:
        return ()
    try:
        found = _that_move_along(replay, blamed) or _that_fail_alone(replay, blamed[0])
    except Exception:  # the model may refuse a batch that it was never meant to get
        return ()
    return tuple(sorted(found))
