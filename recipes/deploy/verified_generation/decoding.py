"""Verify the loop: the files decode step by step, and the model reads the same tokens at once.

The model runs with no cache at all, so it shares no fault with the export. Both sides get the
model's own tokens, so a near tie cannot send them down different texts.
"""

import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..compare_models import (
    Close,
    Comparison,
    Eager,
    Finding,
    OnnxFile,
    Probe,
    Replayed,
    Result,
    Signature,
    Tensors,
    Verification,
    not_finite,
)
from ..kv_cache import Cache, encode, encode_images
from .images import (
    image_token_of,
    images_in,
    media_beside_text,
    require_plain_merge,
    without_placeholders,
)
from .steps import BATCH, cache_in, limits_of, positions_for, positions_of, with_cache

ENCODER, DECODER = "encoder_model.onnx", "decoder_model_merged.onnx"
VISION, EMBEDDING = "vision_encoder.onnx", "embed_tokens.onnx"
STEPS, CHUNK = 20, 128
_LONG_WORK, _LONGEST, _WITHOUT_LIMIT = 1e11, 4200, 200
"""The long run has as many tokens as this many multiplications by weights pay for."""


@dataclass(frozen=True)
class Run:
    """Tokens, and the places at which they are cut into calls."""

    name: str
    tokens: Tensor
    mask: Tensor
    cuts: list[int]
    source: Tensors = field(default_factory=dict)
    """What an encoder reads."""
    first_position: int = 0
    images: Tensors = field(default_factory=dict)
    """Their features replace the placeholders among the tokens."""

    @property
    def positions(self) -> Tensor:
        return positions_of(self.mask) + self.first_position

    @property
    def calls(self) -> list[slice]:
        edges = sorted({0, *self.cuts, self.tokens.shape[1]})
        return list(itertools.starmap(slice, itertools.pairwise(edges)))

    @property
    def judged(self) -> Tensor:
        """Of a long call, only the last logits: all of them would take gigabytes."""
        spans = [
            range(c.start if c.stop - c.start <= 32 else c.stop - 1, c.stop) for c in self.calls
        ]
        return torch.tensor([place for span in spans for place in span])


def files_for(model: Any) -> list[str]:
    """The names of the files that a generating model has in a folder, with the decoder last."""
    if model.config.is_encoder_decoder:
        return [ENCODER, DECODER]
    return [VISION, EMBEDDING, DECODER] if media_beside_text(model) else ["model.onnx"]


class _AtOnce(nn.Module):
    def __init__(self, model: nn.Module, run: Run) -> None:
        super().__init__()
        self.model, self.judged = model, run.judged

    def forward(self, tokens: Tensor, mask: Tensor, positions: Tensor, source: Tensors) -> Tensors:
        inputs = {
            "input_ids": tokens,
            "attention_mask": mask,
            **positions_for(self.model, positions),
        }
        is_pair = self.model.config.is_encoder_decoder  # type: ignore[union-attr]
        inputs = source | ({"decoder_input_ids": tokens} if is_pair else inputs)
        if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
            logits = self.model(**inputs, use_cache=False, logits_to_keep=self.judged).logits
        else:
            logits = self.model(**inputs, use_cache=False).logits[:, self.judged]
        return {"logits": logits[mask[:, self.judged].bool()]}


class StepByStep:
    """Feeds a file, or the files of a folder, as their clients do."""

    def __init__(self, model: nn.Module, path: Path) -> None:
        *others, last = files_for(model)
        if others and not all((path / name).is_file() for name in (*others, last)):
            raise ValueError(f"this model needs a folder with {', '.join(others)} and {last}")
        self.encoders = {name: OnnxFile(path / name) for name in others}
        self.decoder = OnnxFile(path / last if path.is_dir() else path)
        self._placeholder = image_token_of(model)

    def __call__(self, run: Run) -> Tensors:
        source = {name: tensor.numpy() for name, tensor in (run.source | run.images).items()}
        sessions = [file.session for file in self.encoders.values()]
        encoded = encode(sessions[0], source) if ENCODER in self.encoders else None
        if VISION in self.encoders:
            prompt = source | {"input_ids": run.tokens.numpy()}
            placeholder = self._placeholder if run.images else -1
            encoded = encode_images(sessions[0], sessions[1], prompt, placeholder)
        cache = Cache(self.decoder.session, encoded)
        tokens, mask, judged, parts = run.tokens.numpy(), run.mask.numpy(), run.judged, []
        for span in run.calls:
            logits = cache.step(tokens[:, span], mask[:, : span.stop], run.first_position)
            places = judged[(judged >= span.start) & (judged < span.stop)]
            parts.append(torch.from_numpy(logits)[:, places - span.start])
        return {"logits": torch.cat(parts, 1)[run.mask[:, judged].bool()]}


def prompts(model: Any, example: Mapping[str, Tensor]) -> tuple[Tensor, Tensor, Tensors]:
    if model.config.is_encoder_decoder:
        is_text = "input_ids" in example  # other encoders shorten their input, and so its mask
        source = {n: t for n, t in example.items() if is_text or n != "attention_mask"}
        start = model.generation_config.decoder_start_token_id
        start = model.config.decoder_start_token_id if start is None else start
        tokens = torch.full((len(next(iter(source.values()))), 1), start)
        return tokens, torch.ones_like(tokens), source
    tokens = example["input_ids"]
    mask = example.get("attention_mask", torch.ones_like(tokens))
    order = mask.argsort(dim=1, stable=True)
    tokens, mask = tokens.gather(1, order), mask.gather(1, order)
    # One more row, of half the first, so that the batch is always padded.
    shorter = mask[:1] * (torch.arange(mask.shape[1]) >= mask.shape[1] // 2)
    rows = len(tokens) + bool(mask.all())
    tokens = torch.cat([tokens, without_placeholders(model, tokens[:1])])
    return tokens[:rows], torch.cat([mask, shorter])[:rows], {}


def greedy_run(model: Any, example: Mapping[str, Tensor]) -> Run:
    """The example, padded on the left, and the tokens that the model itself then chooses."""
    if not getattr(model, "can_generate", bool)():
        raise ValueError(f"{type(model).__name__} is no transformers model that generates")
    example = {name: torch.as_tensor(value).cpu() for name, value in example.items()}
    tokens, mask, source = prompts(model, example)
    if images := images_in(model, example):
        require_plain_merge(model, example)
    prompt, limit, cache = tokens.shape[1], limits_of(model)[0], None
    if limit and prompt + 8 > limit:
        raise ValueError(f"the example has {prompt} tokens, and the model only {limit} positions")
    with torch.no_grad():
        encoded = {"encoder_outputs": model.get_encoder()(**source)} if source else {}
        encoded |= {name: source[name] for name in source.keys() & {"attention_mask"}}
        for count in range(min(STEPS, (limit or _LONGEST) - prompt)):
            new = slice(-1 if count else 0, None)
            inputs = {"input_ids": tokens[:, new], "attention_mask": mask}
            inputs |= positions_for(model, positions_of(mask)[:, new]) | ({} if count else images)
            inputs = {**encoded, "decoder_input_ids": tokens[:, new]} if source else inputs
            cache = cache_in(outputs := model(**inputs, **with_cache(model, cache)))
            chosen = without_placeholders(model, outputs.logits[:, -1:].argmax(-1))
            tokens = torch.cat([tokens, chosen], 1)
            mask = torch.cat([mask, torch.ones_like(mask[:, :1])], 1)
    name = f"{'a' if source else 'a left-padded'} batch, from an empty past, a token at a time"
    name += ", with images" * bool(images)
    return Run(name, tokens, mask, list(range(prompt, tokens.shape[1])), source, images=images)


def _runs(model: nn.Module, greedy: Run) -> tuple[list[Run], list[str]]:
    """The runs, and the lengths that they leave out."""
    total, (limit, window) = greedy.tokens.shape[1], limits_of(model)
    cuts = list(
        itertools.takewhile(total.__gt__, itertools.accumulate(itertools.cycle([1, 4, 2, 7])))
    )
    runs = [greedy, replace(greedy, name="several new tokens on top of a past", cuts=cuts)]
    weights = sum(weight.numel() for weight in model.parameters())
    reach = int(min(max(_LONG_WORK / weights, 2 * total), _LONGEST))
    length = min(limit or max(_WITHOUT_LIMIT, 2 * (window or 0)), reach)
    kept = greedy.tokens[greedy.mask.bool() & (greedy.tokens != image_token_of(model))]
    places = torch.randint(len(kept), (1, length), generator=torch.Generator().manual_seed(0))
    tokens = torch.cat([kept[None, :1], kept[places][:, 1:]], 1)
    edges = [edge + shift for edge in (window or 0, length - 2) for shift in range(-2, 3)]
    cuts = [cut for cut in (*range(0, length, CHUNK), *edges) if 0 < cut < length]
    source = {name: tensor[:1] for name, tensor in greedy.source.items()}
    runs.append(Run(f"one row of {length} tokens", tokens, torch.ones_like(tokens), cuts, source))
    if not limit or length == limit:
        return runs, []
    if not source and positions_for(model, tokens):
        name = f"positions up to {limit}"
        runs.append(replace(runs[1], name=name, first_position=limit - total))
    beyond = f", so not across the window of {window}" if window and window >= length else ""
    return runs, [f"a loop over more than {length} tokens{beyond} (the model is too large)"]


def reference_for(model: nn.Module, run: Run) -> tuple[Eager, Probe]:
    reference = _AtOnce(model, run)
    signature = Signature(reference, (run.tokens, run.mask, run.positions, run.source | run.images))
    sizes = {BATCH: len(run.tokens), "total_length": run.tokens.shape[1]}
    return Eager(reference, signature), Probe(sizes, run.name, signature.inputs.copy)


def _replayed(model: nn.Module, runs: list[Run], path: Path) -> Iterator[Tensors | Exception]:
    files = StepByStep(model, path)
    for run in runs:
        try:
            yield files(run)
        except Exception as error:  # the runtime's exceptions share no base class
            yield error.with_traceback(None)


def _results(model: nn.Module, runs: list[Run], path: Path) -> Iterator[Result]:
    """The files decode all runs first, and have left the memory when the model starts."""
    for run, actual in zip(runs, list(_replayed(model, runs, path)), strict=True):
        eager, probe = reference_for(model, run)
        yield Replayed(probe, eager(probe.make()), actual).judged(eager, Close())


def check_loop(
    model: nn.Module, greedy: Run, path: Path, more: Sequence[Run] = ()
) -> tuple[Comparison, Verification]:
    runs, not_tried = _runs(model, greedy)
    tried, runs = [run.name for run in runs], [*runs, *more]
    checked, findings = Verification(tuple(_results(model, runs, path))), []
    if checked.proves_nothing and not checked.failures:
        eager, probe = reference_for(model, greedy)
        why = not_finite(eager(probe.make()), {}, model.state_dict())
        why = why or "the model's logits are near zero"
        raise ValueError(f"{why}, so a match would prove nothing")
    for failure in checked.failures[:1]:
        note = (
            " ".join(failure.judgement.note.split()).rstrip(".").replace("output 0", "the logits")
        )
        cause = f"Decoding {failure.probe.values}: {note.replace('differs', 'differ')}"
        fix = "Let positions, the past's length and the mask all follow the inputs."
        findings.append(Finding.at(None, "export-loop", cause, fix, "kv_cache"))
    verdict: Any = "different" if findings else "same"
    evidence = checked.outputs(), findings, len(runs), checked.notes(), tried, not_tried
    return Comparison(verdict, *evidence), checked
