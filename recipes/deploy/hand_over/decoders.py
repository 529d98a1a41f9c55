"""The check of a model that generates text. The file runs its loop, and the model reads at once."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..compare_models import Eager, Signature, Tensors
from .bounds import FEW_WITNESSES, Bounded, recorded
from .decoding import Text, texts
from .folder import Check, File, opened, require_free, write
from .guards import Guards
from .modules import REFERENCE, plain
from .records import as_array
from .synthetic import synthetic


class _AtOnce(nn.Module):
    """It has no cache, so it shares no fault with the file's loop."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.takes_positions = "position_ids" in inspect.signature(model.forward).parameters

    def forward(self, tokens: Tensor, mask: Tensor, positions: Tensor, source: Tensors) -> Tensors:
        if source:
            encoded = self.model.get_encoder()(**source)
            given = {name: source[name] for name in source.keys() & {"attention_mask"}}
            given |= {"encoder_outputs": encoded, "decoder_input_ids": tokens}
            logits = self.model(**given, use_cache=False).logits
            return {"last_hidden_state": encoded[0], "logits": logits}
        given = {"position_ids": positions} if self.takes_positions else {}
        logits = self.model(input_ids=tokens, attention_mask=mask, use_cache=False, **given).logits
        return {"logits": logits.masked_fill(mask[..., None] == 0, 0)}


def _placed(text: Text, bounded: Mapping[str, Bounded]) -> dict[tuple[int, str], Bounded]:
    values, bounds = bounded["logits"]
    bounds[text.mask == 0] = np.inf
    found = {(0, name): one for name, one in bounded.items() if name != "logits"}
    for number, span in enumerate(text.spans, len(found)):
        found[number, "logits"] = values[:, span], bounds[:, span]
    return found


def own_text(example: Mapping[str, Tensor]) -> Text:
    """The user's prompts, padded on the left. Their last tokens come one at a time."""
    tokens = as_array(example["input_ids"])
    mask = as_array(example.get("attention_mask", torch.ones(tokens.shape))).astype(np.int64)
    order = mask.argsort(axis=1, kind="stable")
    tokens, mask = (np.take_along_axis(one, order, 1)[:2, -64:] for one in (tokens, mask))
    steps = min(int(mask.sum(1).min()) - 1, 4)
    return Text("sample 1", tokens, mask, range(mask.shape[1] - steps, mask.shape[1]))


def _texts(model: Any, source: Tensors, example: Tensors, samples: bool) -> list[Text]:
    config = model.config.get_text_config(decoder=True)
    if not source:
        takes_positions = _AtOnce(model).takes_positions
        limit = getattr(config, "max_position_embeddings", None) if takes_positions else None
        made = texts(config.vocab_size, 2, True, limit)
        return [own_text(example), *made] if samples else made
    rows, tables = min(len(next(iter(source.values()))), 2), {}
    if "input_ids" in source:
        tables["input_ids"] = model.get_encoder().get_input_embeddings().weight.shape[0]
    batch, row = texts(config.vocab_size, rows, False)
    pairs = [(batch, synthetic(source, tables, 0)), (row, synthetic(source, tables, 1))]
    return [
        replace(text, source={name: as_array(t[: len(text.tokens)]) for name, t in read.items()})
        for text, read in [(replace(batch, name="sample 1"), source)] * samples + pairs
    ]


def write_decoder_check(
    model: nn.Module,
    example: Mapping[str, Tensor],
    files: Sequence[File],
    folder: File,
    *,
    conditions: Sequence[str] = (),
    samples: bool = False,
    progress: Callable[[str], object] | None = None,
) -> Check:
    """Write a check to `folder` that runs the decoding loop of a transformers `model`.

    `files` are what `verified_generation` wrote: a decoder, or an encoder and then its decoder.
    `example` is what the tokenizer or processor gives. The rest is as for `write_check`.
    """
    require_free(folder)
    summaries, sessions = opened(files)
    module, example = _AtOnce(plain(model)), {n: t.detach().cpu() for n, t in example.items()}
    is_pair = module.model.config.is_encoder_decoder
    if len(files) != 1 + is_pair:
        raise ValueError("a check runs the loop of one decoder, or of an encoder and its decoder")
    source = {value.name: example[value.name] for value in summaries[0].inputs if is_pair}
    probes, guards = [], Guards(sessions, conditions)
    for text in _texts(module.model, source, example, samples):
        if progress:
            progress(text.name)
        if guards.stop(probe := text.probe(sessions)):
            continue
        positions = (text.mask.cumsum(1) - 1).clip(0) + text.first_position
        arrays = (torch.from_numpy(one) for one in (text.tokens, text.mask, positions))
        read = {name: torch.from_numpy(one) for name, one in text.source.items()}
        eager = Eager(module, signature := Signature(module, (*arrays, read)))
        placed = partial(_placed, text)
        probes.append(recorded(probe, eager, signature.inputs, placed, sessions, FEW_WITNESSES))
    facts: Any = {"reference": REFERENCE, "conditions": conditions, "samples": samples}
    return write(folder, probes + guards.probes(()), summaries, sessions, **facts)
