"""Find the input sizes at which an ONNX file stops matching its model.

    failing_sizes(model, "model.onnx", lambda n: torch.randn(1, 3, 32, n), range(1, 65))

An axis that is declared dynamic accepts any size. Whether the graph behind it is right at that size
is another matter, and the pattern of the failures usually names the cause.
"""

import os
from collections.abc import Callable, Iterable
from typing import TypeVar

from torch import nn

from .onnx_compare import Example, Mismatch, compare, onnx_runner

__all__ = ["failing_sizes"]

Size = TypeVar("Size", int, tuple[int, ...])


def failing_sizes(
    model: nn.Module,
    file: str | os.PathLike[str] | bytes,
    example_of: Callable[[Size], Example],
    sizes: Iterable[Size],
    *,
    tolerance: float | None = None,
) -> dict[Size, Mismatch]:
    """Compare on `example_of(size)` for each size, and return what went wrong where.

    A size is a number, or a tuple for several axes. The file is loaded once. A size that the model
    itself rejects is an error, so an empty result means that every size was compared. `tolerance`
    is as for `compare`. Raises ValueError for fewer than two different `sizes`.
    """
    distinct = list(dict.fromkeys(sizes))
    if len(distinct) < 2:
        raise ValueError(f"a dynamic axis needs two or more different sizes, not {distinct}")
    runner, failures = onnx_runner(file), {}
    for size in distinct:
        try:
            compare(model, runner, example_of(size), tolerance=tolerance)
        except Mismatch as mismatch:
            # Its traceback would keep this size's tensors alive.
            failures[size] = Mismatch(mismatch.kind, str(mismatch))
        except Exception as error:
            error.add_note(f"Size {size} could not be compared; this is no fault of the file.")
            raise
    return failures
