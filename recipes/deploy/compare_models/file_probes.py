"""Probes for a file that comes with no model."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..onnx_inspect import Summary, example_inputs
from .examples import Types
from .onnx_file import OnnxFile, RunError
from .probes import Probe, ProbeMaker
from .signature import Axes, Tensors, sizes_of
from .trees import from_numpy
from .values import Kind

# Odd and unequal sizes find the most. Networks that halve and double an image take only round ones.
_SIZES = [(1, 32, 0), (3, 37, 2), (2, 64, 32)]
_SPARE_SIZES = [(2, 3, 0), (1, 7, 0), (1, 96, 0)]


def axes_of(summary: Summary) -> Axes:
    """The free axes that the file declares, as {input: {axis: name}}."""
    return {
        value.name: {axis: size for axis, size in enumerate(value.shape) if isinstance(size, str)}
        for value in summary.inputs
        if value.shape
    }


def types_of(summary: Summary) -> Types:
    """The dtype of each input that the file declares, for `split_example`."""
    return {value.name: getattr(torch, value.dtype, None) for value in summary.inputs}


def unvaried_axes(summary: Summary, examples: Iterable[Tensors]) -> list[tuple[str, int]]:
    """The free axes that have one size in all the examples, each with that size."""
    sizes = [sizes_of(example, axes_of(summary)) for example in examples]
    return [(axis, n) for axis, n in sizes[0].items() if all(one[axis] == n for one in sizes)]


def as_inputs(example: Mapping[str, Any]) -> Tensors:
    """`example` with its arrays of numbers as tensors. Strings and sequences stay as they are."""
    return {name: from_numpy(value) for name, value in example.items()}


def made_up_examples(file: OnnxFile, summary: Summary) -> list[Tensors]:
    """Random inputs that the file runs on, at several sizes.

    Raises ValueError if it runs on none.
    """
    examples, failure = list[Tensors](), None
    for seed, (batch, length, step) in enumerate(_SIZES + _SPARE_SIZES):
        if seed >= len(_SIZES) and examples and not unvaried_axes(summary, examples):
            break
        try:
            arrays = example_inputs(summary, batch=batch, length=length, step=step, seed=seed)
            file(inputs := as_inputs(arrays))
            examples.append(inputs)
        except (ValueError, RunError) as error:
            failure = failure or error
    if not examples:
        raise ValueError(f"No random input runs, so pass examples or sizes. {failure}")
    return examples


def file_probes(
    file: OnnxFile, summary: Summary, examples: Sequence[Tensors], *, skip: Iterable[Kind] = ()
) -> Sequence[Probe]:
    """The examples, and every kind of values but `skip` at the sizes of the first.

    Only the probes that the file runs on are returned.
    """
    axes = axes_of(summary)
    if not all(isinstance(value, Tensor) for value in examples[0].values()):
        return [Probe.given(example, axes) for example in examples]
    maker = ProbeMaker(file, examples, axes, file.usage)
    maker.add_values(skip)
    return maker.accepted
