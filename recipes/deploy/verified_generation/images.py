"""A decoder whose prompt has placeholder tokens, which the features of images replace."""

import inspect
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..compare_models import Tensors, shallow_twin
from .steps import BATCH, NEW, Part, Step, positions_for, positions_of

_MEDIA = ("pixel_values", "input_features", "input_values", "audio_values", "flattened_patches")


def media_beside_text(model: nn.Module) -> list[str]:
    """The arguments for images, videos or sounds of a `model` that also takes `input_ids`."""
    names = inspect.signature(model.forward).parameters
    return [n for n in names if "input_ids" in names and any(word in n for word in _MEDIA)]


def image_token_of(model: Any) -> int:
    """The token that stands for an image's feature, or -1 if the model reads only text.

    Raises ValueError if it reads images or sounds in any other way.
    """
    if not (media := media_beside_text(model)):
        return -1
    token = getattr(model.config, "image_token_id", None)
    is_decoder = model.can_generate() and not model.config.is_encoder_decoder
    if token is None or not (is_decoder and hasattr(model, "get_image_features")):
        raise ValueError(
            f"{type(model).__name__} takes {media[0]} beside its text, and is no decoder whose "
            "placeholder tokens an image replaces. A file of its text alone would be another "
            "model; use FILE.py:FUNC"
        )
    return int(token)


def without_placeholders(model: nn.Module, tokens: Tensor) -> Tensor:
    placeholder = image_token_of(model)
    return tokens.masked_fill(tokens == placeholder, int(placeholder == 0))


def images_in(model: Any, example: Mapping[str, Tensor]) -> Tensors:
    """What the vision encoder reads. A mask is boolean, as Transformers.js makes it."""
    if image_token_of(model) < 0:
        return {}
    if "pixel_values" not in example:
        raise ValueError(f"{type(model).__name__} reads images, so an example needs pixel_values")
    names = [n for n in inspect.signature(model.get_image_features).parameters if n in example]
    return {name: example[name].bool() if "mask" in name else example[name] for name in names}


class _Projected(Exception):
    """Carries the features out."""


def _stop(module: nn.Module, inputs: Any, features: Tensor) -> NoReturn:
    raise _Projected(features)


class _KeepingPadding(TorchFunctionMode):
    """Idefics3 drops the images that only pad a batch, and then values decide every later shape.

    So a trace keeps them, and drops their features.
    """

    kept: Tensor | slice = slice(None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_traced = torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
        index = args[1] if func is Tensor.__getitem__ and is_traced else None
        if isinstance(index, Tensor) and index.dtype == torch.bool and index.dim() == 1:
            self.kept = index
            return args[0]
        # The legacy exporter unfolds only an axis whose size it knows.
        if func is Tensor.unfold and kwargs and kwargs["size"] == kwargs["step"]:
            x, axis = args[0], kwargs["dimension"]
            cut = x.reshape(*x.shape[:axis], -1, kwargs["size"], *x.shape[axis + 1 :])
            return cut.permute([n for n in range(cut.dim()) if n != axis + 1] + [axis + 1])
        if func is torch.full and kwargs and type(kwargs.get("fill_value")) is int:
            kwargs = {"dtype": torch.int64, **kwargs}  # the legacy exporter would take float32
        return func(*args, **(kwargs or {}))


class _Vision(Step):
    """It stops at the projector. Transformers goes on to a list, whose length a trace would fix."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(shallow_twin(model))
        for name, module in self.model.named_modules():
            if name.endswith(("multi_modal_projector", "connector")):
                module.register_forward_hook(_stop)

    def forward(self, **images: Tensor) -> Tensors:
        try:
            with _KeepingPadding() as mode:
                features = self.model.get_image_features(**images).pooler_output  # type: ignore[operator]
        except _Projected as projected:
            features = projected.args[0][mode.kept]
        return {"image_features": features if torch.is_tensor(features) else torch.cat(features)}


class _Embedding(Step):
    def forward(self, input_ids: Tensor) -> Tensors:
        return {"inputs_embeds": self.model(input_ids)}


@torch.no_grad()
def require_plain_merge(model: Any, example: Mapping[str, Tensor]) -> None:
    """The whole model gets all that its processor made, and chooses its own positions and mask."""
    mask = example.get("attention_mask", torch.ones_like(example["input_ids"]))
    order = mask.argsort(dim=1, descending=True, stable=True)
    given = {n: t.gather(1, order) if t.shape == mask.shape else t for n, t in example.items()}
    tokens, mask = given["input_ids"], mask.gather(1, order)
    whole = model(**given, use_cache=False).logits[mask.bool()]
    try:
        merged = model.get_input_embeddings()(tokens)
        features = _Vision(model)(**images_in(model, example))["image_features"]
        merged[tokens == image_token_of(model)] = features.flatten(0, -2)
        inputs = {"attention_mask": mask, **positions_for(model, positions_of(mask))}
        parts = model(inputs_embeds=merged, use_cache=False, **inputs).logits[mask.bool()]
        torch.testing.assert_close(parts, whole, rtol=0, atol=0, equal_nan=True)
    except Exception as error:  # whatever a part raises, the model does not come apart there
        raise ValueError(
            f"{type(model).__name__} does more with an image than to put its features in place of "
            "placeholder tokens, as those steps do not give its logits. It may rearrange the "
            "features, attend to them in both directions, or give them positions of their own. "
            "These files cannot follow that; use FILE.py:FUNC"
        ) from error


def image_parts(model: Any, images: Tensors, tokens: Tensor) -> list[Part]:
    """The vision encoder, most of whose probes have one image, and the embedding."""
    free = dict(enumerate(["image_batch_size", "num_images"][: images["pixel_values"].dim() - 3]))
    first = {name: tensor[(slice(1),) * len(free)] for name, tensor in images.items()}
    embedding, axes = _Embedding(model.get_input_embeddings()), {0: BATCH, 1: NEW}
    return [
        Part("vision encoder", _Vision(model), first, dict.fromkeys(images, free), [images]),
        Part("embedding", embedding, {"input_ids": tokens}, {"input_ids": axes}),
    ]
