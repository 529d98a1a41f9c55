"""Find the layers and tensors that a model holds, but that PyTorch does not know about."""

import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

__all__ = ["Unregistered", "find_unregistered"]

_BOOKKEEPING = frozenset(vars(nn.Module()))


@dataclass(frozen=True)
class Unregistered:
    """A layer or tensor that the model holds but has not registered, and how to register it."""

    path: str
    """From the model, such as `encoder.blocks[0]`."""
    kind: str
    """One of "module", "parameter", "computed tensor" and "tensor"."""
    fix: str


def find_unregistered(model: nn.Module) -> list[Unregistered]:
    """What `parameters()`, `state_dict()`, `to()` and `eval()` would all pass over.

    Looks at every submodule's attributes, and inside lists, tuples, sets, deques, mappings,
    dataclasses and namespaces. A second reference to something registered is not reported. Call it
    on a model that has not run yet, or outputs that it keeps are listed too.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    registered = itertools.chain(model.modules(), model.parameters(), model.buffers())
    # Holding each object keeps its id from being reused.
    seen: dict[int, object] = {id(one): one for one in registered}
    return [
        finding
        for prefix, module in model.named_modules()
        for name, value in vars(module).items()
        if name not in _BOOKKEEPING and not _is_derived(module, name)
        for finding in _search(value, f"{prefix}.{name}" if prefix else name, seen)
    ]


def _is_derived(module: nn.Module, name: str) -> bool:
    """Pruning and the older weight and spectral norms rebuild a plain `weight` at each call."""
    hooks = module._forward_pre_hooks.values()
    return any(name == getattr(h, "name", getattr(h, "_tensor_name", None)) for h in hooks)


def _search(value: Any, path: str, seen: dict[int, object]) -> Iterator[Unregistered]:
    if isinstance(value, str | int | float | None) or id(value) in seen:
        return
    seen[id(value)] = value
    if isinstance(value, nn.Module):
        yield Unregistered(path, "module", "keep it in an nn.ModuleList or nn.ModuleDict")
    elif isinstance(value, nn.Parameter):
        yield Unregistered(path, "parameter", "keep it in an nn.ParameterList or nn.ParameterDict")
    elif isinstance(value, Tensor) and value.grad_fn is not None:
        yield Unregistered(
            path, "computed tensor", "wrap in nn.Parameter last, or compute in forward"
        )
    elif isinstance(value, Tensor):
        yield Unregistered(
            path, "tensor", f"wrap in nn.{'Parameter' if value.requires_grad else 'Buffer'}"
        )
    else:
        for step, item in _contents(value):
            yield from _search(item, path + step, seen)


def _contents(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        yield from ((f"[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple | deque):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, set | frozenset):
        yield from (("{...}", item) for item in value)
    elif isinstance(value, SimpleNamespace) or is_dataclass(type(value)):
        for name in getattr(value, "__dataclass_fields__", None) or vars(value):
            yield f".{name}", getattr(value, name, None)
