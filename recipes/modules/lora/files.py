"""peft's adapter folder: adapter_config.json and adapter_model.safetensors."""

import json
import os
import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from ...environment.scratch_beside import replacing
from .adapting import adapters_of, install, new_adapters, unwrapped_modules
from .layer import LoraLinear, Settings, is_transposed

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_KEY = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
_READ = {"peft_type", "r", "lora_alpha", "lora_dropout", "use_rslora"}
# The tensors themselves say which layers are adapted, and whether there is anything else.
_WITHOUT_EFFECT = {
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision"),
    *("task_type", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("fan_in_fan_out", "megatron_core", "qalora_group_size", "runtime_config"),
}
_ALLOWED: dict[str, list[object]] = {
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "orthogonal"],
}


def _weights_of(adapters: dict[str, LoraLinear]) -> dict[str, Tensor]:
    return {
        f"base_model.model.{name}.{part}.weight": adapter.get_parameter(f"{part}.weight").detach()
        for name, adapter in adapters.items()
        for part in ("lora_A", "lora_B")
    }


def save_adapter(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Write the adapters of `model` to `folder`, as peft does. The folder appears all at once.

    The names are those of the plain model, also if it is compiled or wrapped in DDP. Raises
    FileExistsError unless the folder is new or empty. Raises ValueError if the model has no
    adapter, or trains a weight that an adapter would not hold.
    """
    adapters, folder = adapters_of(model), Path(folder).resolve()
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} is in use; save each adapter to a new folder")
    weights = _weights_of(adapters)
    ours = {id(one) for a in adapters.values() for one in (a.lora_A.weight, a.lora_B.weight)}
    for name, weight in model.named_parameters():
        if weight.requires_grad and id(weight) not in ours:
            raise ValueError(
                f"{name} is being trained, and an adapter would not hold it; save it yourself "
                "and freeze it, or save the state dict of merge_lora(model)"
            )
    first, (_, bare) = next(iter(adapters.values())), next(unwrapped_modules(model))
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": getattr(bare, "name_or_path", None),
        "r": first.settings.rank,
        "lora_alpha": first.settings.alpha,
        "lora_dropout": first.settings.dropout,
        "use_rslora": first.settings.rslora,
        "target_modules": "|".join(map(re.escape, adapters)),  # a list would match by endings
        "fan_in_fan_out": is_transposed(first.base_layer),
    }
    with replacing(folder) as draft:
        draft.mkdir()
        (draft / _CONFIG).write_text(json.dumps(config, indent=2) + "\n", "utf-8")
        save_file(
            {k: v.contiguous() for k, v in weights.items()}, draft / _WEIGHTS, {"format": "pt"}
        )


def _settings(path: Path) -> Settings:
    try:
        config: Any = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(config, dict) or config.get("peft_type") != "LORA":
        raise ValueError(f"{path} does not describe a LoRA adapter")
    for key, value in config.items():
        if value and key not in _READ | _WITHOUT_EFFECT and value not in _ALLOWED.get(key, []):
            raise ValueError(f"{path} has {key}={value!r}, which only peft itself can apply")
    rank, alpha = config.get("r", 8), config.get("lora_alpha", 8)
    return Settings(rank, alpha, config.get("lora_dropout", 0), bool(config.get("use_rslora")))


def load_adapter(model: nn.Module, folder: str | os.PathLike[str]) -> list[str]:
    """Add the adapters in `folder`, which peft may have written, and return their layers' names.

    Every tensor must find its layer. If anything does not fit, the model is left as it was. Raises
    ValueError then, and also for a damaged file or an option that only peft can apply.
    """
    settings, path = _settings(Path(folder, _CONFIG)), Path(folder, _WEIGHTS)
    try:
        stored = load_file(path)
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    matches = {key: _KEY.fullmatch(key) for key in stored}
    if others := [key for key, match in matches.items() if not match]:
        raise ValueError(f"{path} also holds {others[0]}, which only peft itself can apply")
    if not stored:
        raise ValueError(f"{path} holds no tensor")
    adapters = new_adapters(model, dict.fromkeys(m[1] for m in matches.values() if m), settings)
    for key, weight in _weights_of(adapters).items():
        if key not in stored or stored[key].shape != weight.shape:
            found = tuple(stored[key].shape) if key in stored else "missing"
            raise ValueError(f"{key} is {found} in {path}, and must be {tuple(weight.shape)}")
        weight.copy_(stored[key])
    install(model, adapters)
    return list(adapters)
