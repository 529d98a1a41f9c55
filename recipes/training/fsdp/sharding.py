"""Give each rank a slice of every weight."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard


def _check_sharing(model: nn.Module, blocks: dict[str, nn.Module]) -> None:
    owners: dict[nn.Parameter, tuple[str, str]] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        owner = max((one for one in blocks if name.startswith(f"{one}.")), key=len, default="")
        first, other = owners.setdefault(weight, (name, owner))
        if other != owner:
            raise ValueError(
                f"{first} and {name} are one weight, and must not be in different blocks"
            )


def shard(
    model: nn.Module,
    blocks: type[nn.Module] | tuple[type[nn.Module], ...],
    *,
    dtype: torch.dtype | None = None,
) -> nn.Module:
    """Shard `model` in place over all ranks, and move it to this rank's device. Returns it.

    Each module of the class `blocks` is gathered only while it runs. With a `dtype`, such as
    bfloat16, the gathered copies have that type. Every rank must pass the same weights, and make
    its optimizer afterwards. Raises RuntimeError outside a process group, and ValueError if there
    is no such block or two blocks share a weight.
    """
    if not dist.is_initialized():
        raise RuntimeError("there is no process group; start the program with torchrun and join it")
    found = {name: one for name, one in model.named_modules() if name and isinstance(one, blocks)}
    if not found:
        raise ValueError("the model has no block of that class, and would be gathered all at once")
    _check_sharing(model, found)
    device = "cuda" if "nccl" in dist.get_backend_config() else "cpu"
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32 if dtype else None)
    for block in [*reversed(found.values()), model]:  # from the inside out; the model gets the rest
        fully_shard(block, mesh=mesh, mp_policy=policy)
    return model
