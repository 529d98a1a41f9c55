"""Copies of a model, and a place to call them with no output and no random draw."""

import contextlib
import copy
import io
import logging
import random
import sys
import warnings
from collections.abc import Iterator
from types import CellType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..script_runner import has_other_threads
from .variables import Refused, Undo

LARGEST = 2**30
"""Bytes of weights."""
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_MISSING = object()


def weights_of(module: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """`module.named_parameters()`, which may be overridden, without those that are lazy."""
    for prefix, inner in module.named_modules():
        for name, tensor in inner._parameters.items():
            if isinstance(tensor, nn.Parameter) and not nn.parameter.is_lazy(tensor):
                yield f"{prefix}.{name}" if prefix else name, tensor


def unwrapped(module: nn.Module) -> nn.Module:
    """The model inside DDP, DataParallel or the result of `torch.compile`."""
    while True:
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            module = module.module
        elif "_orig_mod" in module._modules:
            module = module.get_submodule("_orig_mod")
        else:
            return module


def _rebound(function: FunctionType, memo: dict[int, Any]) -> FunctionType:
    """deepcopy leaves a lambda as it is, so it would go on calling the original's layers."""
    cells = [
        CellType(memo.get(id(cell.cell_contents), cell.cell_contents))
        for cell in function.__closure__ or ()
    ]
    twin = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, tuple(cells)
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def copied(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """A deep copy of `module` in eval mode, without the user's hooks. `memo` is `deepcopy`'s.

    Raises Refused for a model that is too large, sharded, or on neither a CPU nor CUDA.
    """
    weights = [*(one for _, one in weights_of(module)), *module.buffers()]
    if any(type(one) not in (Tensor, nn.Parameter) for one in weights) or any(
        "FullySharded" in type(inner).__name__ for inner in module.modules()
    ):
        raise Refused("its weights are sharded or quantised")
    if any(one.device.type not in ("cpu", "cuda") for one in weights):
        raise Refused("only the generators of the CPU and of CUDA can be put back")
    size = sum(one.nbytes for one in weights)
    free = [
        torch.cuda.mem_get_info(d)[0] for d in {one.device for one in weights} if d.type == "cuda"
    ]
    if size > min([LARGEST, *(bytes_ // 4 for bytes_ in free)]):
        raise Refused(f"a copy of its weights would take {size / 2**30:.1f} GiB")
    for inner in module.modules():
        for name, value in vars(inner).items():
            if name in _HOOKS:  # torch's own compute a weight, as weight_norm does
                own = {k: h for k, h in value.items() if type(h).__module__.startswith("torch.nn.")}
                memo[id(value)] = type(value)(own)
            elif name in ("forward", "_compiled_call_impl"):  # it is bound to the original
                memo[id(value)] = _MISSING
            else:
                for item in value if isinstance(value, list | tuple) else [value]:
                    if isinstance(item, Tensor) and item.grad_fn:
                        memo[id(item)] = item.detach().clone()
    twin = copy.deepcopy(module, memo)
    for inner in twin.modules():
        for name in [name for name, value in vars(inner).items() if value is _MISSING]:
            del vars(inner)[name]
        for name, value in vars(inner).items():
            if isinstance(value, FunctionType) and value.__closure__:
                vars(inner)[name] = _rebound(value, memo)
        inner.training = False
    return twin


@contextlib.contextmanager
def _generators_kept() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state(legacy=False)
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices=devices):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextlib.contextmanager
def unnoticed() -> Iterator[None]:
    """A block that prints, logs and warns nothing, and leaves the random generators as they were.

    Raises Refused if a profiler or another thread of the program could see it.
    """
    if sys.getprofile() is not None or torch._C._autograd._profiler_enabled():
        raise Refused("a profiler is running")
    if has_other_threads():
        raise Refused("the program has another thread, which could see it")
    level = logging.root.manager.disable
    with (
        _generators_kept(),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
    ):
        logging.disable()
        try:
            yield
        finally:
            logging.disable(level)


@contextlib.contextmanager
def copy_of(module: nn.Module) -> Iterator[nn.Module]:
    """A copy of `module` to `call` without gradients, in a block that is `unnoticed`."""
    with unnoticed(), torch.no_grad():
        yield copied(module, {})


def call(twin: nn.Module, args: Any, kwargs: Any) -> Any:
    """Call a twin from `copy_of`, always on the same random numbers."""
    undo = Undo([twin])
    try:
        with _generators_kept(), undo.saving():
            return twin(*args, **kwargs)
    finally:
        undo.restore()
