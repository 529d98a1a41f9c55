"""The tensors inside whatever torch's pytree can flatten, and inside any mapping or dataclass."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

KeyPath = tuple[str | int, ...]
Example = Tensor | tuple[Any, ...] | list[Any] | Mapping[str, Any]
"""One argument (a tensor or a list), a tuple of arguments, or a mapping of keyword arguments."""


class UnsupportedOutput(TypeError):
    """A model returns something that is neither a number nor a container of tensors."""


def _one_level(tree: Any) -> tuple[list[Any], Any]:
    return pytree.tree_flatten(tree, is_leaf=lambda node: node is not tree)


def _children(tree: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(tree, Tensor):
        return None
    if isinstance(tree, Mapping):
        return list(tree.items())
    if isinstance(tree, tuple | list):
        return list(enumerate(tree))
    if node := pytree.SUPPORTED_NODES.get(type(tree)):
        if node.flatten_with_keys_fn is None:
            return list(enumerate(_one_level(tree)[0]))
        keyed = node.flatten_with_keys_fn(tree)[0]
        return [(str(key).strip(".[]'"), child) for key, child in keyed]
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return [(field.name, getattr(tree, field.name)) for field in dataclasses.fields(tree)]
    return None


def _rebuilt(tree: Any, children: dict[Any, Any]) -> Any:
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))(list(children.values()))
    if type(tree) in pytree.SUPPORTED_NODES:
        return _one_level(tree)[1].unflatten(list(children.values()))
    if isinstance(tree, MutableMapping):
        # A shallow copy could share the dict that the mapping wraps.
        mapping = copy.deepcopy(tree, {id(value): value for value in tree.values()})
        mapping.update(children)
        return mapping
    if isinstance(tree, Mapping):
        return type(tree)(children)  # type: ignore[call-arg]
    rebuilt = copy.copy(tree)
    for key, child in children.items():
        object.__setattr__(rebuilt, key, child)  # the dataclass may be frozen
    return rebuilt


def leaves(tree: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    children = _children(tree)
    if children is None:
        yield path, tree
    for key, child in children or []:
        yield from leaves(child, (*path, key))


def tensors_in(tree: Any) -> list[Tensor]:
    """The nested tensors, in the order in which a file takes or returns them."""
    return [leaf for _, leaf in leaves(tree) if isinstance(leaf, Tensor)]


def map_tensors(tree: Any, function: Callable[[Tensor], Any]) -> Any:
    """A copy of `tree` with `function` applied to each tensor, in order."""
    children = _children(tree)
    if children is None:
        return function(tree) if isinstance(tree, Tensor) else tree
    return _rebuilt(tree, {key: map_tensors(child, function) for key, child in children})


def call(model: Callable[..., Any], example: Example) -> Any:
    if isinstance(example, Mapping):
        return model(**example)
    return model(*example) if isinstance(example, tuple) else model(example)


def from_numpy(leaf: Any) -> Any:
    """An array of numbers as a tensor. Anything else is returned as it is."""
    if not isinstance(leaf, np.ndarray | np.generic) or leaf.dtype.kind in "OSU":
        return leaf
    if leaf.dtype.name == "bfloat16":
        return torch.from_numpy(np.array(leaf, np.float32)).bfloat16()
    return torch.from_numpy(np.array(leaf, leaf.dtype.newbyteorder("=")))


def named_outputs(result: Any) -> list[tuple[KeyPath, Tensor]]:
    """The parts of a model's `result`, each with its path, as a file would return them.

    Numbers become tensors, and None and text are left out. Raises UnsupportedOutput for anything
    else.
    """
    outputs = []
    for path, leaf in leaves(result):
        if isinstance(leaf, Tensor) or isinstance(leaf := from_numpy(leaf), Tensor):
            outputs.append((path, leaf))
        elif isinstance(leaf, int | float | torch.SymInt | torch.SymFloat):
            outputs.append((path, torch.tensor(leaf)))
        elif not isinstance(leaf, str | None):
            raise UnsupportedOutput(
                f"the model returns a {type(leaf).__name__}, which a file cannot hold; "
                "return tensors, alone or in tuples, lists, dicts or dataclasses"
            )
    return outputs


def storage_of(tensor: Tensor) -> int:
    """The address of the memory that `tensor` and its views share, or 0 if it has none."""
    try:
        return tensor.untyped_storage().data_ptr() if not tensor.is_nested and tensor.numel() else 0
    except (RuntimeError, NotImplementedError, ValueError):  # sparse, lazy, or only a wrapper
        return 0
