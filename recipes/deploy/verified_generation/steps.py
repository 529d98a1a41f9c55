"""One step of generation as a module of tensors alone, with an example and its free axes."""

# Needs from pip: transformers
import inspect
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..compare_models import Tensors, map_tensors, tensors_in

Layers = list[Tensors]
"""For each layer, {"key": ..., "value": ...}, each (batch, heads, length, head size)."""
BATCH, NEW, PAST, SOURCE = (
    "batch_size", "sequence_length", "past_sequence_length", "encoder_sequence_length"
)  # fmt: skip
_LONG_PAST_BYTES = 60_000_000
_NO_CACHE = "the model's state is not one key and one value for each layer"


@dataclass(frozen=True)
class Part:
    """The arguments of one `verified_export`."""

    name: str
    module: nn.Module
    example: dict[str, Any]
    dynamic: Any
    more_examples: list[dict[str, Any]] = field(default_factory=list)


def _cache(layers: Layers) -> Any:
    """Every layer keeps its whole past. A sliding window is then applied by the mask alone."""
    from transformers import DynamicCache

    cache = DynamicCache([(one["key"], one["value"]) for one in layers] or None)
    for layer, one in zip(cache.layers, layers, strict=True):
        layer.keys, layer.values = one["key"], one["value"]  # or the graph copies the past twice
    return cache


def _layers(cache: Any) -> Layers:
    found = [
        {"key": getattr(layer, "keys", None), "value": getattr(layer, "values", None)}
        for layer in getattr(cache, "layers", ())
    ]
    if not found or not all(
        isinstance(t, Tensor) and t.dim() == 4 for o in found for t in o.values()
    ):
        raise ValueError(_NO_CACHE)
    return found  # type: ignore[return-value]


def with_cache(model: nn.Module, cache: Any) -> dict[str, Any]:
    """The arguments that pass a cache. Newer versions of transformers have renamed one."""
    is_new = "cache" in inspect.signature(model.forward).parameters
    return {"cache" if is_new else "past_key_values": cache, "use_cache": True}


def cache_in(outputs: Any) -> Any:
    from transformers import Cache

    if not (caches := [value for value in outputs.values() if isinstance(value, Cache)]):
        raise ValueError(_NO_CACHE)
    return caches[0]


def positions_for(model: nn.Module, position_ids: Tensor) -> Tensors:
    takes = "position_ids" in inspect.signature(model.forward).parameters
    return {"position_ids": position_ids} if takes else {}


def positions_of(mask: Tensor) -> Tensor:
    """Padding takes up no position."""
    return (mask.cumsum(1) - 1).clamp(min=0)


def limits_of(model: Any) -> tuple[int | None, int | None]:
    """The most positions, and the sliding window, as far as the config states them."""
    config = model.config.get_text_config(decoder=True)
    limit = getattr(config, "max_target_positions", None)
    limit = limit or getattr(config, "max_position_embeddings", None)
    return limit, getattr(config, "sliding_window", None)


class Step(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.training = model, False


class _Decoder(Step):
    """Its mask comes in two parts, so that no axis is the sum of two others.

    `input_ids` may be embeddings already.
    """

    def forward(
        self,
        input_ids: Tensor,
        past_mask: Tensor,
        new_mask: Tensor,
        position_ids: Tensor,
        past_key_values: Layers,
    ) -> dict[str, Any]:
        outputs = self.model(
            **{"inputs_embeds" if input_ids.is_floating_point() else "input_ids": input_ids},
            attention_mask=torch.cat([past_mask, new_mask], 1),
            **with_cache(self.model, _cache(past_key_values)),
            **positions_for(self.model, position_ids),
        )
        return {"logits": outputs.logits, "present": _layers(cache_in(outputs))}


def _with_long_past(model: nn.Module, example: dict[str, Any]) -> list[dict[str, Any]]:
    """One step at the model's limit or past its window. It costs little but memory."""
    limit, window = limits_of(model)
    row = map_tensors(example, lambda tensor: tensor[:1])
    short, new = row["past_mask"].shape[1], row["input_ids"].shape[1]
    per_token = sum(tensor.nbytes for tensor in tensors_in(row["past_key_values"])) / short
    weights = sum(weight.nbytes for weight in model.parameters())
    reach = int(max(_LONG_PAST_BYTES, weights / 16) / per_token)
    length = min(limit - new if limit else reach, reach, max(2 * (window or 0), 8192))
    places = torch.arange(length) % short
    row["past_key_values"] = map_tensors(row["past_key_values"], lambda t: t[:, :, places])
    row["past_mask"] = row["past_mask"].new_ones(1, length)
    return [row | {"position_ids": torch.arange(length, length + new)[None]}]


def decoder_part(model: nn.Module, tokens: Tensor, mask: Tensor) -> Part:
    """The last three tokens on top of a past of the others."""
    positions, new = positions_of(mask), {0: BATCH, 1: NEW}
    with torch.no_grad():
        start = tokens[:, :-3], mask[:, :0], mask[:, :-3], positions[:, :-3]
        past = _Decoder(model)(*start, [])["present"]
    example = {"input_ids": tokens[:, -3:], "past_mask": mask[:, :-3], "new_mask": mask[:, -3:]}
    example |= {"position_ids": positions[:, -3:], "past_key_values": past}
    dynamic = {"input_ids": new, "new_mask": new, "position_ids": new}
    dynamic |= {"past_mask": {0: BATCH, 1: PAST}, "past_key_values": {0: BATCH, 2: PAST}}
    return Part("decoder", _Decoder(model), example, dynamic, _with_long_past(model, example))


class _Encoder(Step):
    def forward(self, **source: Tensor) -> Tensors:
        return {"last_hidden_state": self.model(**source)[0]}


class _CrossDecoder(Step):
    """With no past it also returns the encoder's keys and values, which later steps only read."""

    def forward(
        self,
        input_ids: Tensor,
        encoder_hidden_states: Tensor,
        encoder_attention_mask: Tensor | None = None,
        past_key_values: list[dict[str, Tensors]] | None = None,
    ) -> dict[str, Any]:
        from transformers import EncoderDecoderCache
        from transformers.modeling_outputs import BaseModelOutput

        past, sides = past_key_values or [], ("decoder", "encoder")
        cache = EncoderDecoderCache(*(_cache([one[side] for one in past]) for side in sides))
        mask = {} if encoder_attention_mask is None else {"attention_mask": encoder_attention_mask}
        logits = self.model(
            encoder_outputs=BaseModelOutput(last_hidden_state=encoder_hidden_states),
            decoder_input_ids=input_ids,
            **with_cache(self.model, cache),
            **mask,
        ).logits
        own, cross = _layers(cache.self_attention_cache), _layers(cache.cross_attention_cache)
        pairs = zip(own, cross, strict=True)
        present = [{"decoder": a} if past else {"decoder": a, "encoder": b} for a, b in pairs]
        return {"logits": logits, "present": present}


def encoder_decoder_parts(model: Any, source: Tensors, tokens: Tensor) -> list[Part]:
    """The encoder, the first step, and the later steps."""
    encoder, decoder = _Encoder(model.get_encoder()), _CrossDecoder(model)
    with torch.no_grad():
        given = {"encoder_hidden_states": encoder(**source)["last_hidden_state"]}
        if "attention_mask" in source:
            given["encoder_attention_mask"] = source["attention_mask"]
        else:  # nothing ties the decoder to the encoder's length, and a short one is quicker
            given["encoder_hidden_states"] = given["encoder_hidden_states"][:, :23].contiguous()
        first = {"input_ids": tokens[:, :5], **given}
        later = {
            **first,
            "input_ids": tokens[:, 5:8],
            "past_key_values": decoder(**first)["present"],
        }
    dynamic = {"input_ids": {0: BATCH, 1: NEW}} | {name: {0: BATCH, 1: SOURCE} for name in given}
    past = {
        f"past_key_values.{layer}.{side}": {0: BATCH, 2: length}
        for layer in range(len(later["past_key_values"]))
        for side, length in (("decoder", PAST), ("encoder", SOURCE))
    }
    # An image or a sound is long and cannot be cut, so most probes have only one.
    examples = [{n: t[:1] for n, t in source.items()}] * ("input_ids" not in source) + [source]
    return [
        Part("encoder", encoder, examples[0], "auto", examples[1:]),
        Part("first step", decoder, first, dynamic),
        Part("later steps", decoder, later, dynamic | past),
    ]
