"""Put adapters into a model, take them out, or fold them in."""

import copy
import re
from collections.abc import Iterable, Mapping

import torch
from torch import nn
from torch.nn.utils import parametrize

from .layer import LoraLinear, Settings, is_linear


def adapters_of(model: nn.Module) -> dict[str, LoraLinear]:
    found = {name: one for name, one in model.named_modules() if isinstance(one, LoraLinear)}
    if not found:
        raise ValueError("the model has no adapter")
    return found


def new_adapters(
    model: nn.Module, names: Iterable[str], settings: Settings
) -> dict[str, LoraLinear]:
    """Made and checked, but not yet in the model."""
    modules = dict(model.named_modules())
    if any(isinstance(one, LoraLinear) for one in modules.values()):
        raise ValueError("the model has adapters already; use merge_lora or remove_lora first")
    adapters = {}
    for name in names:
        if (layer := modules.get(name)) is None:
            raise ValueError(
                f"the model has no layer {name}; its parts are {', '.join(model._modules)}"
            )
        if not is_linear(layer) or parametrize.is_parametrized(layer):
            raise TypeError(f"{name} is a {type(layer).__name__}, and not a plain linear layer")
        adapters[name] = LoraLinear(layer, settings)
    return adapters


def _replace(model: nn.Module, swaps: Mapping[nn.Module, nn.Module]) -> None:
    """Under every name: one layer may be used in several places."""
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if child is not None and child in swaps:
                parent._modules[name] = swaps[child]


def install(model: nn.Module, adapters: Mapping[str, LoraLinear]) -> None:
    model.requires_grad_(False).zero_grad()
    _replace(model, {adapter.base_layer: adapter for adapter in adapters.values()})


def _matches(name: str, target: str, is_pattern: bool) -> bool:
    return bool(re.fullmatch(target, name)) if is_pattern else f".{name}".endswith(f".{target}")


def add_lora(
    model: nn.Module,
    targets: str | Iterable[str],
    *,
    rank: int = 8,
    alpha: float = 8,
    dropout: float = 0.0,
    rslora: bool = False,
) -> list[str]:
    """Freeze `model`, give the targets adapters, and return their names. No output changes yet.

    As in peft, `targets` is a list of endings of names, or one regular expression for whole names.
    Unlike there, each must match. An adapter is scaled by `alpha / rank`, or with `rslora` by
    `alpha / sqrt(rank)`. `dropout` applies to its input. Raises ValueError if a target matches
    nothing or the model has adapters already, and TypeError if a target is not a plain linear
    layer.
    """
    is_pattern = isinstance(targets, str)
    wanted = [targets] if isinstance(targets, str) else list(targets)
    modules = {name: module for name, module in model.named_modules() if name}
    missed = [one for one in wanted if not any(_matches(name, one, is_pattern) for name in modules)]
    if missed or not wanted:
        endings = sorted(
            {name.rpartition(".")[2] for name, one in modules.items() if is_linear(one)}
        )
        raise ValueError(f"no layer matches {missed}; targets can be a list of any of {endings}")
    names = [name for name in modules if any(_matches(name, one, is_pattern) for one in wanted)]
    install(model, new_adapters(model, names, Settings(rank, alpha, dropout, rslora)))
    return names


def remove_lora(model: nn.Module) -> None:
    """Take the adapters out, which leaves exactly the model that was there, still frozen.

    Raises ValueError if `model` has no adapter.
    """
    _replace(model, {adapter: adapter.base_layer for adapter in adapters_of(model).values()})


def merge_lora(model: nn.Module) -> nn.Module:
    """A copy with the adapters folded into its weights, which has the base model's state dict.

    `model` is left as it is, so there is nothing to unmerge. The weights without an adapter share
    their memory with it. An adapted weight that was tied to another is no longer tied. Raises
    ValueError if there is no adapter.
    """
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    for adapter in adapters_of(twin).values():
        with torch.no_grad():
            adapter.base_layer.weight = nn.Parameter(adapter.weight.contiguous(), False)
    remove_lora(twin)
    return twin
