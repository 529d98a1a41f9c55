"""Turn a matrix of weights, with a row for each output, into whole numbers and scales."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

INT4_BLOCK, _STORED_BLOCK = 32, 128
_PAIR = 128
"""Without VNNI, x86 adds the products of two neighbours in 16 bits. 255 * 128 still fits."""
_TINY, _DAMPING, _PANEL = 1e-30, 0.03, 128


@dataclass(frozen=True)
class Rounded:
    whole: Tensor
    scales: Tensor
    """One for each `block` of a row."""
    block: int

    def values(self) -> Tensor:
        return self.whole * _each(self.scales, self.block, self.whole.shape[1])


def _each(scales: Tensor, block: int, columns: int) -> Tensor:
    return scales if scales.shape[1] == 1 else scales.repeat_interleave(block, 1)[:, :columns]


def feedback_of(samples: Tensor) -> Tensor:
    """How much of each input's rounding error each later input can make up for.

    Inputs that rise and fall together can stand in for each other. `samples` has a row for each
    observation. This is the method of GPTQ, in the form that needs no inverse.
    """
    samples = samples.flip(1) / samples.abs().max().clamp(min=_TINY)
    gram = samples.T @ samples
    # Each input is damped by its own size, or one outlier would drown all the others.
    damping = _DAMPING * (1 + 5 * len(gram) / len(samples))  # few samples show false likenesses
    gram.diagonal().mul_(1 + damping).add_(damping * gram.diagonal().median() + 1e-9)
    upper: Tensor = torch.linalg.cholesky(gram).flip(0, 1)
    return upper / upper.diagonal()


def _whole(
    matrix: Tensor,
    steps: Tensor,
    feedback: Tensor | None,
    limited: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """With `feedback`, a column at a time. `limited` gets a column, and the one before it."""
    if feedback is None:
        return limited((matrix / steps).round(), torch.zeros(())).to(torch.int8)
    errors, steps = matrix.T.contiguous().clone(), steps.expand_as(matrix).T
    whole = torch.zeros_like(errors)
    for start in range(0, len(errors), _PANEL):
        panel = slice(start, start + _PANEL)
        wanted = errors[panel].addmm(feedback[:start, panel].T, errors[:start])
        for at, column in enumerate(wanted, start):
            column.addmv_(errors[start:at].T, feedback[start:at, at])
            whole[at] = limited((column / steps[at]).round(), whole[at - 1])
            errors[at] -= whole[at] * steps[at]
    return whole.T.to(torch.int8)


def for_int8_kernels(
    matrix: Tensor, portable: bool, least: Tensor | None = None, feedback: Tensor | None = None
) -> Rounded:
    """If `portable`, no two neighbours add up to more than 128, so that no CPU saturates.

    That costs less than giving up a bit for all, as large weights are seldom neighbours. `least` is
    the smallest scale that each row may have.
    """
    peaks = matrix.abs().amax(1)
    if portable and matrix.shape[1] > 1:
        peaks = peaks.maximum((matrix[:, 1:] + matrix[:, :-1]).abs().amax(1))
    scales = (peaks / 127).clamp(min=_TINY)
    scales = (scales if least is None else scales.maximum(least))[:, None]

    def limited(column: Tensor, before: Tensor) -> Tensor:
        column = column.clamp(-127, 127)
        return column.clamp(-_PAIR - before, _PAIR - before) if portable else column

    return Rounded(_whole(matrix, scales, feedback, limited), scales, matrix.shape[1])


def for_storage(matrix: Tensor, has_blocks: bool = True, feedback: Tensor | None = None) -> Rounded:
    """int8 that is turned back to float. A large weight coarsens only its own block."""
    row = matrix.shape[1]
    block = next((n for n in range(_STORED_BLOCK, row) if has_blocks and row % n == 0), row)
    blocks = matrix.unflatten(1, (-1, block))
    scales = (blocks.abs().amax(2) / 127).clamp(min=_TINY)
    whole = _whole(matrix, _each(scales, block, row), feedback, lambda x, _: x.clamp(-127, 127))
    return Rounded(whole, scales, block)


def in_blocks(matrix: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(matrix, (0, -matrix.shape[1] % INT4_BLOCK))
    return padded.reshape(len(matrix), -1, INT4_BLOCK)


def to_int4(matrix: Tensor, feedback: Tensor | None = None) -> Rounded:
    """A block's largest weight becomes -8, whatever its sign, so that all 16 values are used."""
    blocks = in_blocks(matrix)
    scales = blocks.gather(2, blocks.abs().argmax(2, keepdim=True))[..., 0] / -8
    scales = scales.where(scales.abs() > _TINY, _TINY)
    steps = _each(scales, INT4_BLOCK, matrix.shape[1])
    return Rounded(_whole(matrix, steps, feedback, lambda x, _: x.clamp(-8, 7)), scales, INT4_BLOCK)
