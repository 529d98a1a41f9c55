"""Refuse a model that is not the one in its checkpoint."""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..compare_models import tensors_in
from .sources import Source, library


def checkpoint_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))


def _dependence(model: Any, example: Mapping[str, Tensor]) -> Callable[[Iterable[Tensor]], bool]:
    """Gives a test of whether an output changes when some of the model's tensors are spoilt."""
    if model.config.is_encoder_decoder and model.can_generate():
        rows = len(example[model.main_input_name])
        example = {**example, "decoder_input_ids": torch.zeros(rows, 2, dtype=torch.long)}

    def outputs() -> list[Tensor]:
        with torch.random.fork_rng(devices=[]):
            return tensors_in(model(**example))

    @torch.no_grad()
    def depends_on(tensors: Iterable[Tensor]) -> bool:
        saved = {tensor: tensor.clone() for tensor in tensors}
        try:
            usual = outputs()
            for tensor, values in saved.items():
                tensor.copy_(values * torch.nan if values.is_floating_point() else ~values)
            torch.testing.assert_close(outputs(), usual, rtol=0, atol=0, equal_nan=True)
        except Exception:  # a model that does not run shows nothing to be unused
            return True
        finally:
            for tensor, values in saved.items():
                tensor.copy_(values)
        return False

    return depends_on


def _with_siblings(key: str, state: Mapping[str, Tensor]) -> list[Tensor]:
    """An expert that the example does not reach is used if the experts beside it are."""
    pattern = re.sub(r"(?<=[._])\d+(?=\\\.\D*$)", r"\\d+", re.escape(key))
    return [tensor for name, tensor in state.items() if re.fullmatch(pattern, name)]


def _owner(model: Any, key: str) -> tuple[nn.Module, list[str]]:
    """The innermost module on the way to `key`, and the parts of the key that lead nowhere."""

    def walk(module: nn.Module, parts: list[str]) -> tuple[nn.Module, list[str]]:
        child = getattr(module, parts[0], None)
        return (
            walk(child, parts[1:])
            if parts[1:] and isinstance(child, nn.Module)
            else (module, parts)
        )

    inner = key.removeprefix(f"{model.base_model_prefix}.").split(".")
    return min(walk(model, key.split(".")), walk(model.base_model, inner), key=lambda f: len(f[1]))


def _stored(key: str, checkpoint: Mapping[str, Tensor]) -> Tensor | None:
    """Transformers reports a key under its new name, so take the one that ends most like it."""
    parts = key.split(".")
    endings = ("." + ".".join(parts[start:]) for start in range(len(parts)))
    return next(
        (t for end in endings for n, t in checkpoint.items() if f".{n}".endswith(end)), None
    )


def _belongs_in_a_layer(model: Any, key: str, checkpoint: Mapping[str, Tensor]) -> bool:
    """False for what older versions stored and newer ones compute, and for another task's head."""
    (owner, rest), value = _owner(model, key), _stored(key, checkpoint)
    if value is None:
        return True
    if not value.is_floating_point() or rest[0] in dict(owner.named_buffers(recurse=False)):
        return False
    is_whole = isinstance(owner, library("transformers").PreTrainedModel)
    if not is_whole and any(True for _ in owner.parameters(recurse=False)) and not rest[1:]:
        return True
    is_stack = isinstance(owner, nn.ModuleList | nn.Sequential)
    if is_whole or not (is_stack or owner in model.base_model.modules()):
        # Heads are attached here. Each has a matrix, which a normalisation of the trunk lacks.
        group = [t for name, t in checkpoint.items() if rest[0] in name.split(".")]
        return rest[1:] == ["weight"] and all(tensor.dim() == 1 for tensor in group)
    is_mask = value.dim() > 1 and bool(((value == 0) | (value == 1)).all())
    return bool(rest[1:]) or not (is_mask or value.dim() == 0)


def _listed(keys: list[str]) -> str:
    return keys[0] + f" and {len(keys) - 1} more" * (len(keys) > 1)


def _refuse_unused(model: Any, source: Source, keys: list[str], depends_on: Any) -> None:
    read = library("transformers.modeling_utils").load_state_dict
    files = checkpoint_files(source.folder)
    checkpoint = {name: tensor for file in files for name, tensor in read(str(file)).items()}
    inside = [key for key in keys if _belongs_in_a_layer(model, key, checkpoint)]
    for owner in dict.fromkeys(_owner(model, key)[0] for key in inside):
        if not (weights := list(owner.parameters())) or depends_on(weights):
            raise ValueError(
                f"the checkpoint of {source} has {_listed(inside)}, for which the "
                f"{type(model).__name__} that its config.json describes has no place. Without them "
                "it would be another model; correct config.json, or use FILE.py:FUNC"
            )


def check_weights(
    model: Any, source: Source, loading: Mapping[str, Any], example: Mapping[str, Tensor]
) -> list[str]:
    """Notes on what `loading`, the record of `from_pretrained`, lists and does not matter.

    Raises ValueError if the model would compute something else than its checkpoint does.
    """
    for key, stored, needed in sorted(loading["mismatched_keys"]):
        raise ValueError(
            f"the checkpoint of {source} has {key} in the shape {tuple(stored)}, and its "
            f"config.json asks for {tuple(needed)}"
        )
    notes, depends_on = [], _dependence(model, example)
    if missing := sorted(loading["missing_keys"]):
        state = model.state_dict()
        for key in missing:  # some are left as the memory was
            state[key].nan_to_num_(0, 0, 0)
        if depends_on(tensor for key in missing for tensor in _with_siblings(key, state)):
            used = next((k for k in missing if depends_on(_with_siblings(k, state))), missing[0])
            raise ValueError(
                f"the checkpoint of {source} lacks {_listed([used, *set(missing) - {used}])}, so "
                f"the outputs of {type(model).__name__} would come from made-up weights. Use a "
                "whole checkpoint, or name its own class under architectures in config.json"
            )
        for key in missing:  # or two loads of one checkpoint would differ in them
            state[key].zero_()
        notes.append(f"The checkpoint lacks {_listed(missing)}, which no output uses.")
    if unused := sorted(loading["unexpected_keys"]):
        _refuse_unused(model, source, unused, depends_on)
        notes.append(f"{type(model).__name__} does not use the checkpoint's {_listed(unused)}.")
    return notes
