"""Whether a probe at the far end of a range fits the memory, found without running it."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

from .rounding import Watcher
from .signature import Sizes
from .trees import tensors_in

LARGEST_RUN = 2_000_000_000
"""The bytes that all steps of one run may write. Few of them are held at once, but a search for a
fault holds them all, for both sides."""
OPERATOR_WORK = 40_000
"""What calling an operator costs, in bytes that could be written meanwhile."""


class _Cost(Watcher):
    written: int = 0

    def run(self, func: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if not func.is_view:
            self.written += OPERATOR_WORK + sum(t.numel() * t.itemsize for t in tensors_in(result))
        if (
            "attention" in name or "transformer" in name
        ):  # a file holds the scores, as torch need not
            positions = args[0].shape[-2] if not args[0].is_nested else 0
            self.written += 8 * args[0].numel() * positions // 32  # heads are 32 wide, or more
        return result


def _cost_of(run: Callable[[Sizes], object], sizes: Sizes) -> int | None:
    """None if the model rejects these sizes, and the nearest multiples of a usual stride too."""
    for stride in (1, 32, 14):
        with contextlib.suppress(Exception), _Cost() as cost:
            run({axis: size // stride * stride or size for axis, size in sizes.items()})
            return int(cost.written)
    return None


def is_within_reach(run: Callable[[Sizes], object], start: Sizes, end: Sizes) -> bool:
    """Whether `run(end)` should cost at most `LARGEST_RUN`, judging by runs on the way to it.

    The cost of attention grows with the square of a size, so the growth is measured too. Each step
    multiplies the volume by up to four, and is taken only if the last two say that the end fits.
    """
    growth = math.prod(end[axis] / start[axis] for axis in end)
    steps = max(math.ceil(math.log(max(growth, 1), 4)), 2)
    before, rate = 0, 0.0
    for step in range(steps):
        sizes = {
            axis: round(start[axis] * (end[axis] / start[axis]) ** (step / steps)) for axis in end
        }
        if (cost := _cost_of(run, sizes)) is None:
            return False
        before, rate = cost, max(cost / before, 1) if before else 0
        if cost * max(rate, 1) ** (steps - step) > LARGEST_RUN:
            return False
    return before > 0 and before * (rate or 16) <= LARGEST_RUN  # a remembered answer costs nothing
