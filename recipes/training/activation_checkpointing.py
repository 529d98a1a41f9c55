"""Checkpoint a model's blocks without changing its code, its state dict or what it learns."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

__all__ = ["checkpoint_blocks"]

_Buffers = dict[tuple[nn.Module, str], Tensor]


def _buffers_of(block: nn.Module) -> _Buffers:
    return {
        (module, name): buffer
        for module in block.modules()
        for name, buffer in module.named_buffers(recurse=False)
    }


class _OnCopies:
    """The repeat finds the buffers as the first pass did, and what it writes is thrown away."""

    def __init__(self, block: nn.Module) -> None:
        self._block = block
        self._before = {place: one.clone() for place, one in _buffers_of(block).items()}

    def __enter__(self) -> None:
        self._real = _buffers_of(self._block)
        for (module, name), buffer in self._before.items():
            setattr(module, name, buffer.clone())

    def __exit__(self, *_: object) -> None:
        for (module, name), buffer in self._real.items():
            setattr(module, name, buffer)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _checkpoint_on_copies(block: nn.Module, run: Callable[..., Any], *args: Any) -> Any:
    contexts = contextlib.nullcontext(), _OnCopies(block)
    return checkpoint(run, *args, use_reentrant=False, context_fn=lambda: contexts)


def _reachable(*values: Any) -> list[Any]:
    """What is inside `values`, through containers and attributes. Torch skips a dataclass."""
    found, pending = {}, list(values)
    while pending:
        if id(one := pending.pop()) in found or callable(one) or isinstance(one, ModuleType):
            continue
        found[id(one)] = one
        if isinstance(one, dict | list | tuple):
            pending += one.values() if isinstance(one, dict) else one
        if not isinstance(one, Tensor):
            pending += [vars(one)] if hasattr(one, "__dict__") else []
            pending += [getattr(one, name, None) for name in getattr(type(one), "__slots__", ())]
    return list(found.values())


def _items(holder: Any) -> list[Any]:
    return list(itertools.chain(*holder.items()) if isinstance(holder, dict) else holder)


class _Moment:
    """What a block may change and torch may not put back: dicts, lists and GPUs' generators."""

    def __init__(self, holders: Iterable[Any], devices: Iterable[torch.device]) -> None:
        self.contents = [(holder, _items(holder)) for holder in holders]
        self.generators = {one: torch.get_device_module(one).get_rng_state(one) for one in devices}

    def _restore(self) -> None:
        for holder, items in self.contents:
            if len(now := _items(holder)) == len(items) and all(map(operator.is_, now, items)):
                continue
            holder.clear()
            if isinstance(holder, list):
                holder += items
            else:
                for key, value in zip(items[::2], items[1::2], strict=True):
                    holder[key] = value
        for device, state in self.generators.items():
            torch.get_device_module(device).set_rng_state(state, device)

    @contextlib.contextmanager
    def revisited(self) -> Iterator[None]:
        now = _Moment((holder for holder, _ in self.contents), self.generators)
        try:
            self._restore()
            yield
        finally:
            now._restore()


def _moment_of(block: nn.Module, arguments: Any) -> _Moment:
    attributes = [vars(module) for module in block.modules()]
    # Those that start with _ hold weights and hooks, which wrappers such as FSDP swap on purpose.
    own = (value for one in attributes for name, value in one.items() if name[0] != "_")
    found = [*_reachable(*arguments, *own), *attributes, *block.parameters(), *block.buffers()]
    devices = {one.device for one in found if isinstance(one, Tensor)}
    gpus = [device for device in devices if device.type not in ("cpu", "meta")]
    return _Moment((one for one in found if isinstance(one, dict | list)), gpus)


def _checkpointed(
    block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)

    first_pass: list[_Moment] = []

    def run(*values: Any) -> Any:  # or `checkpoint` would take keywords such as `debug` for its own
        given, named = values[: len(args)], dict(zip(kwargs, values[len(args) :], strict=True))
        if first_pass:
            with first_pass[0].revisited():
                return forward(*given, **named)
        if not torch.compiler.is_compiling():
            first_pass.append(_moment_of(block, values))
        return forward(*given, **named)

    if _buffers_of(block):
        return _checkpoint_on_copies(block, run, *args, *kwargs.values())
    return checkpoint(run, *args, *kwargs.values(), use_reentrant=False)


def _outermost(
    module: nn.Module, name: str, chosen: Callable[[nn.Module], bool]
) -> Iterator[tuple[str, nn.Module]]:
    if chosen(module):
        yield name, module
    else:
        for key, child in module.named_children():
            yield from _outermost(child, f"{name}.{key}".lstrip("."), chosen)


def checkpoint_blocks(model: nn.Module, blocks: type[nn.Module] | Iterable[nn.Module]) -> list[str]:
    """Make the blocks keep only their inputs, and compute the rest again in the backward pass.

        checkpoint_blocks(model, nn.TransformerEncoderLayer)    # every block of a class
        checkpoint_blocks(model, model.layers[::2])             # or these blocks

    The model is changed in place, and the blocks' names are returned. Gradients, dropout and
    BatchNorm's statistics are those of the plain model, also if a block changes its attributes, or
    a cache that it is passed. A block inside another is left alone.
    Raises ValueError if no block is chosen, or one is not in the model or is a list that is never
    called.
    """
    if isinstance(blocks, type):
        given = {module for module in model.modules() if isinstance(module, blocks)}
    elif not (given := set(blocks)) <= set(model.modules()):
        raise ValueError("some of the blocks are not modules of the model")
    if not given:
        kinds = sorted({type(module).__name__ for module in model.modules()})
        raise ValueError(f"no block was chosen; the model has {', '.join(kinds)}")
    found = dict(_outermost(model, "", given.__contains__))
    for name, block in found.items():
        if type(block).forward is nn.Module.forward:
            raise ValueError(
                f"{name} is a {type(block).__name__}, which is never called; pass its items"
            )
    for block in found.values():
        if getattr(block.forward, "func", None) is not _checkpointed:
            block.forward = partial(_checkpointed, block, block.forward)
    return list(found)
