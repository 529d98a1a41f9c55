"""A model's inputs and outputs as a file sees them: named tensors with named axes."""

import inspect
import keyword
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from .trees import Example, KeyPath, call, leaves, map_tensors, named_outputs

Tensors = dict[str, Tensor]
Sizes = Mapping[str, int]
Axes = Mapping[str, Mapping[int, str]]
"""{input: {axis: name}}, for the axes that are free. Axes with one name are tied."""
DynamicAxes = Mapping[str | int, Mapping[int, str]]
"""As `Axes`, but by an argument's name or position. A nested argument stands for each tensor in
it, and "batch.image" for one of them."""


def unique_names(paths: Iterable[KeyPath], taken: Iterable[str] = ()) -> list[str]:
    used, names = set(taken), []
    for path in paths:
        name = re.sub(r"\W", "_", "_".join(map(str, path)))
        while name in used:
            name += "_"
        used.add(name)
        names.append(name)
    return names


def outputs_of(result: Any, taken: Iterable[str] = ()) -> Tensors:
    """Flatten a nested result of tensors, arrays and numbers, and name each part by its path.

    No part gets one of the names in `taken`. Raises UnsupportedOutput for any other kind of part.
    """
    found = named_outputs(result)
    paths = [path if path and isinstance(path[0], str) else ("output", *path) for path, _ in found]
    return dict(zip(unique_names(paths, taken), (tensor for _, tensor in found), strict=True))


def sizes_of(inputs: Mapping[str, Any], axes: Axes) -> dict[str, int]:
    """The size of each free axis, by its name. `axes` is {input: {axis: name}}."""
    return {n: inputs[key].shape[axis] for key in axes for axis, n in sorted(axes[key].items())}


class Signature:
    """How to call `model` on named tensors, given one `example` of its arguments.

    `inputs` are the example's tensors, `axes` their free axes, and `sizes` the sizes of those.
    `dynamic` declares the free axes, as {argument's name or position: {axis: name}}. Raises
    ValueError if the example holds no tensor, or if `dynamic` does not fit it.
    """

    def __init__(self, model: nn.Module, example: Example, dynamic: DynamicAxes | None = None):
        self.example = example
        try:
            parameters = list(inspect.signature(model.forward).parameters.values())
        except ValueError:  # TorchScript
            parameters = []
        self._positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        found = {p: leaf for p, leaf in self._leaves(example).items() if isinstance(leaf, Tensor)}
        if not found:
            raise ValueError("the example holds no tensor")
        self._paths = dict(zip(unique_names(found), found, strict=True))
        self.inputs: Tensors = {name: found[path] for name, path in self._paths.items()}
        self.axes: dict[str, dict[int, str]] = {name: {} for name in self.inputs}
        for key, axes in (dynamic or {}).items():
            for name in self._inputs_named(str(key)):
                self._declare(name, axes)
        self.sizes = sizes_of(self.flatten(example), self.axes)

    def _arguments(self, example: Example) -> Mapping[str, Any]:
        if isinstance(example, Mapping):
            return example
        values, names = example if isinstance(example, tuple) else (example,), self._positional
        return {names[i] if i < len(names) else f"input_{i}": v for i, v in enumerate(values)}

    def _leaves(self, example: Example) -> dict[KeyPath, Any]:
        return dict(leaves(self._arguments(example)))

    def path_of(self, name: str) -> str:
        """Where an input lies among the arguments, such as "batch.image"."""
        return ".".join(map(str, self._paths[name]))

    def _inputs_named(self, key: str) -> list[str]:
        arguments, (first, *rest) = list(self._arguments(self.example)), key.split(".")
        if first.isdecimal() and int(first) < len(arguments):
            first = arguments[int(first)]
        prefix = ".".join([first, *rest, ""])
        dotted = {name: self.path_of(name) for name in self._paths}
        found = [name for name, path in dotted.items() if f"{path}.".startswith(prefix)]
        if not found and key not in self.inputs:
            known = ", ".join(dotted.values())
            raise ValueError(f"the example has no tensor input {key!r}; it has {known}")
        return found or [key]

    def _declare(self, name: str, axes: Mapping[int, str]) -> None:
        shape = tuple(self.inputs[name].shape)
        for axis, label in axes.items():
            if not -len(shape) <= axis < len(shape):
                raise ValueError(f"{name} has shape {shape}, and no axis {axis}")
            if not str(label).isidentifier() or keyword.iskeyword(label):
                raise ValueError(f"name an axis like a Python variable, not {label!r}")
            if shape[axis] == 0:
                raise ValueError(f"the axis {label} is empty in the example")
            if self.axes[name].setdefault(axis % len(shape), label) != label:
                raise ValueError(f"axis {axis} of {name} is given two names")

    def flatten(self, example: Example) -> Tensors:
        """Another example's tensors. It may differ from the first only in values and free axes.

        Raises ValueError if it differs in anything else.
        """
        found, first = self._leaves(example), self._leaves(self.example)
        if found.keys() != first.keys():
            raise ValueError("every example must have the same arguments as the first")
        for path, value in first.items():
            is_tensor = isinstance(found[path], Tensor)
            constant = isinstance(value, bool | int | float | str | None)
            if is_tensor != isinstance(value, Tensor) or (constant and found[path] != value):
                raise ValueError(f"{path[0]} is fixed in the file, and the examples differ in it")
        inputs, sizes = {name: found[path] for name, path in self._paths.items()}, dict[str, int]()
        for name, new in inputs.items():
            old, axes = self.inputs[name], self.axes[name]
            fixed = [[n for i, n in enumerate(t.shape) if i not in axes] for t in (old, new)]
            if (old.dtype, old.dim(), fixed[0]) != (new.dtype, new.dim(), fixed[1]):
                raise ValueError(
                    f"{name} is {old.dtype} {tuple(old.shape)} in the first example and "
                    f"{new.dtype} {tuple(new.shape)} in another; only dynamic axes may differ"
                )
            for axis, label in sorted(axes.items()):
                if sizes.setdefault(label, new.shape[axis]) != new.shape[axis]:
                    both = f"{sizes[label]} and {new.shape[axis]}"
                    raise ValueError(f"axes named {label} are tied, but have the sizes {both}")
        return inputs

    def example_with(self, tensors: Iterable[Tensor]) -> Example:
        """The example, with `tensors` in place of its own."""
        remaining = iter(tensors)
        example: Example = map_tensors(self.example, lambda _: next(remaining))
        return example

    def call(self, model: Callable[..., Any], tensors: Iterable[Tensor]) -> Any:
        """Call `model` as the example does, but on `tensors`."""
        return call(model, self.example_with(tensors))
