"""Put adapters into a model, take them out, or fold them in."""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import nn
from torch.nn.utils import parametrize

from .layer import LoraLinear, Settings, is_linear

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def unwrapped_modules(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each module under the name that it had before torch.compile, DDP or their kin wrapped it."""
    is_parallel = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
    children = dict(module.named_children())
    if inner := next((key for key in children if is_parallel or key in _WRAPPED), None):
        yield from unwrapped_modules(children[inner], name)
        return
    yield name, module
    for key, child in children.items():
        yield from unwrapped_modules(child, f"{name}.{key}".lstrip("."))


def adapters_of(model: nn.Module) -> dict[str, LoraLinear]:
    found: dict[str, LoraLinear] = {}
    for name, one in unwrapped_modules(model):
        if isinstance(one, LoraLinear) and one not in found.values():
            found[name] = one
    if not found:
        raise ValueError("the model has no adapter")
    return found


def new_adapters(
    model: nn.Module, names: Iterable[str], settings: Settings
) -> dict[str, LoraLinear]:
    """Made and checked, but not yet in the model."""
    modules = dict(unwrapped_modules(model)) | dict(model.named_modules())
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


def _untie_embeddings(model: nn.Module) -> None:
    """Or transformers would put the embedding back in the merged head's place."""
    seen: set[nn.Parameter] = set()
    configs = [getattr(module, "config", None) for module in model.modules()]
    if not (tying := [one for one in configs if getattr(one, "tie_word_embeddings", False)]):
        return
    if any(getattr(one, "is_encoder_decoder", False) for one in tying):
        raise ValueError(
            "the head is tied to the embedding, and in an encoder-decoder tie_word_embeddings may "
            "also scale the outputs; keep this adapter separate, or train one without the head"
        )
    for config in filter(None, tying):
        config.tie_word_embeddings = False
    for module in model.modules():
        getattr(module, "all_tied_weights_keys", {}).clear()
        # That one flag stands for every tie, so all of them must now be saved as two weights.
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight in seen:
                setattr(module, name, copy.deepcopy(weight))
            seen.add(weight)


def merge_lora(model: nn.Module) -> nn.Module:
    """A copy with the adapters folded into its weights, which has the base model's state dict.

    `model` is left as it is, so there is nothing to unmerge. The weights without an adapter share
    their memory with it. An adapted weight that was tied to another is no longer tied, and a
    transformers config then says so. Raises ValueError if there is no adapter, or one is on the
    tied head of an encoder-decoder.
    """
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    adapters = adapters_of(twin).values()
    embeddings = {one.weight for one in twin.modules() if isinstance(one, nn.Embedding)}
    unties = any(adapter.base_layer.weight in embeddings for adapter in adapters)
    for adapter in adapters:
        with torch.no_grad():
            adapter.base_layer.weight = nn.Parameter(adapter.weight.contiguous(), False)
    remove_lora(twin)
    if unties:
        _untie_embeddings(twin)
    return twin
