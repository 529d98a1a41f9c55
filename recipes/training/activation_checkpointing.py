"""Checkpoint a model's blocks without changing its code, its state dict or what it learns."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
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


def _checkpointed(
    block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)

    def run(
        *tensors: Any,
    ) -> Any:  # or `checkpoint` would take keywords such as `debug` for its own
        return forward(
            *tensors[: len(args)], **dict(zip(kwargs, tensors[len(args) :], strict=True))
        )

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
    BatchNorm's statistics are those of the plain model. A block inside another is left alone.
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
