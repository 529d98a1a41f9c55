"""Fit the examples, whose sizes and names nobody chose, to the axes that were asked for."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..compare_models import Ranges, Signature, find_axes
from ..onnx_inspect import Summary


def with_tied_axes(model: nn.Module, examples: list[Any], dynamic: Any) -> Any:
    """An axis that is freed on one input is freed on those that must follow it, such as a mask."""
    axes = Signature(model, examples[0], dynamic).axes
    if all(axes.values()) or not any(axes.values()):
        return dynamic
    free: Any = find_axes(model, *examples).dynamic
    first = Signature(model, examples[0], free)
    ties = {(name, axis): tie for name in axes for axis, tie in first.axes[name].items()}
    labels = {ties.get((name, axis)): label for name in axes for axis, label in axes[name].items()}
    for (name, axis), tie in ties.items():
        if tie in labels:
            axes[name].setdefault(axis, labels[tie])
    return {first.path_of(name): found for name, found in axes.items()}


def _resized(tensor: Tensor, axis: int, size: int) -> Tensor:
    return tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])


def fitted_to_file(example: Mapping[str, Tensor], summary: Summary) -> dict[str, Tensor]:
    """The example, cut or repeated to the sizes that the file fixes."""
    by_name = {value.name: value for value in summary.inputs}
    declared = (
        by_name if by_name.keys() & example else dict(zip(example, summary.inputs, strict=False))
    )
    found = dict(example)
    for name in found.keys() & declared:
        for axis, size in enumerate((declared[name].shape or ())[: found[name].dim()]):
            if isinstance(size, int):
                found[name] = _resized(found[name], axis, size)
    return found


def fitted(model: nn.Module, examples: list[Any], dynamic: Any, ranges: Ranges) -> list[Any]:
    """Cut or repeated, so that fixed axes have the first one's sizes and free ones fit."""
    if dynamic == "auto" and not ranges:
        return examples
    found: Any = find_axes(model, *examples).dynamic if dynamic == "auto" else dynamic
    first = Signature(model, examples[0], found)

    def fit(name: str, tensor: Tensor) -> Tensor:
        for axis, size in enumerate(tensor.shape):
            wanted = first.inputs[name].shape[axis]
            if label := first.axes[name].get(axis):
                low, high = ranges.get(label, (size, size))
                wanted = max(low, min(size, high), 1)
            tensor = _resized(tensor, axis, wanted)
        return tensor

    each = (Signature(model, example) for example in examples)
    return [one.example_with(fit(*item) for item in one.inputs.items()) for one in each]


def shapes_in_words(model: nn.Module, example: Any, dynamic: Any) -> str:
    signature = Signature(model, example, dynamic)
    shapes = {
        name: ", ".join(str(signature.axes[name].get(*pair)) for pair in enumerate(tensor.shape))
        for name, tensor in signature.inputs.items()
    }
    return ", ".join(f"{name} ({shape})" for name, shape in shapes.items())
