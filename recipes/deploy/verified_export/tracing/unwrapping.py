"""The model as it is exported: a copy in eval mode, on the CPU, with no wrapper around it."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ...compare_models import map_tensors, shallow_twin, tensors_in
from .torch_internals import undo_compile_in_place, unwrap_compiled


def _unwrapped(module: nn.Module, repairs: list[str]) -> nn.Module:
    while True:
        if isinstance(module, nn.DataParallel | DistributedDataParallel):
            repairs.append(f"unwrapped {type(module).__name__}")
            module = module.module
        elif (inner := unwrap_compiled(module)) is not None:
            repairs.append("unwrapped torch.compile")
            module = inner
        else:
            return module


def plain_copy(model: nn.Module) -> tuple[nn.Module, list[str]]:
    """The copy, and in words what was done to it."""
    repairs: list[str] = []
    model = shallow_twin(_unwrapped(model, repairs))
    for module in list(model.modules()):
        if undo_compile_in_place(module):
            repairs.append("unwrapped torch.compile")
        for name, child in list(module.named_children()):
            if (inner := _unwrapped(child, repairs)) is not child:
                setattr(module, name, inner)
    if any(module.training for module in model.modules()):
        repairs.append("switched to eval mode")
    model.eval()
    model.cpu()
    for module in model.modules():  # `cpu` moves only parameters and buffers
        for name, value in vars(module).items():
            if not all(tensor.is_cpu for tensor in tensors_in(value)):
                vars(module)[name] = map_tensors(value, lambda tensor: tensor.cpu())
    return model, list(dict.fromkeys(repairs))
