"""How much memory this rank holds."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor


@dataclass(frozen=True)
class Memory:
    """The bytes that one rank holds for each kind of tensor, as `memory_of` measures them."""

    weights: int
    gradients: int
    optimizer: int
    peak: int
    """On a GPU, the most that torch has allocated. On a CPU, the most that the process has had
    resident, which includes Python and its libraries."""


def _bytes(values: Iterable[object]) -> int:
    local = [one.to_local() if isinstance(one, DTensor) else one for one in values]
    storages = (one.untyped_storage() for one in local if isinstance(one, Tensor))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def memory_of(model: nn.Module, optimizer: torch.optim.Optimizer) -> Memory:
    """The bytes that this rank holds in weights, gradients and the optimizer's state.

    Call it between `optimizer.step()` and `zero_grad()`, when all of them exist.
    """
    weights = list(model.parameters())
    state = [value for entry in optimizer.state.values() for value in entry.values()]
    if weights[0].is_cuda:
        peak = torch.cuda.max_memory_allocated(weights[0].device)
    elif sys.platform == "win32":
        import psutil

        peak = psutil.Process().memory_info().peak_wset
    else:
        import resource  # Windows has none

        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return Memory(_bytes(weights), _bytes(one.grad for one in weights), _bytes(state), peak)
