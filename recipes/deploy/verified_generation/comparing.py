"""Hold someone's file with a cache to a model: over decoding loops, and weight by weight."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..compare_models import Comparison, Eager, Tensors, differing_weights, require_shown
from .decoding import Run, StepByStep, check_loop, greedy_run, prompts, reference_for
from .images import images_in
from .steps import limits_of, positions_for

_ROWS, _LENGTH = 16, 8
"""The shape of a batch of the tokens whose weights differ."""


@dataclass(frozen=True)
class _ByOwnNames:
    """The reference, with the names that its weights have in the user's model."""

    eager: Eager

    def __call__(self, inputs: Tensors) -> Tensors:
        return self.eager(inputs)

    def weights(self) -> Tensors:
        return {name.removeprefix("model."): one for name, one in self.eager.weights().items()}

    def with_weight(self, name: str, value: Tensor) -> Callable[[Tensors], Tensors]:
        return self.eager.with_weight(f"model.{name}", value)


def _given(model: nn.Module, example: Mapping[str, Tensor], number: int) -> Run:
    """An example as it is, with its last tokens through the cache."""
    tokens, mask, source = prompts(model, example)
    cuts = list(range(max(tokens.shape[1] - 3, 1), tokens.shape[1]))
    return Run(f"example {number}", tokens, mask, cuts, source, images=images_in(model, example))


def _reading(model: Any, greedy: Run, rows: Sequence[int], name: str) -> Iterator[Run]:
    """Runs that may read these `rows` of a table, as tokens or as positions."""
    vocabulary = model.get_input_embeddings().num_embeddings
    if known := [row for row in rows if row < vocabulary]:
        tokens = torch.tensor(known)[torch.arange(_ROWS * _LENGTH) % len(known)].view(_ROWS, -1)
        tokens = tokens[: len(known)]
        mask = torch.ones_like(tokens)
        source = {
            key: one[:1].expand(len(tokens), *one.shape[1:]) for key, one in greedy.source.items()
        }
        if "input_ids" in source:
            source = {"input_ids": tokens, "attention_mask": mask}
        yield Run(name, tokens, mask, [_LENGTH - 1], source)
    total, limit = greedy.tokens.shape[1], limits_of(model)[0]
    if limit and not greedy.source and positions_for(model, greedy.tokens):
        first = max(min(rows[0] - total // 2, limit - total), 0)
        yield replace(greedy, name=name, first_position=first)


def compare_generation(
    model: nn.Module,
    example: Mapping[str, Tensor],
    path: str | os.PathLike[str],
    *,
    more_examples: Sequence[Mapping[str, Tensor]] = (),
) -> Comparison:
    """Does a file with a cache, or a folder of several, decode as `model` does?

    `example` is what the model's tokenizer or processor gives, and `model` is in eval mode. The
    loops start from `example`, and `more_examples` are compared as they are. Raises ValueError if
    the model does not generate, the example is too long for it, its logits are near zero, or a
    weight differs where no run depends on it.
    """
    path, greedy = Path(path), greedy_run(model, example)
    runs = [_given(model, one, number) for number, one in enumerate(more_examples, 2)]
    files, reference = StepByStep(model, path), _ByOwnNames(reference_for(model, greedy)[0])
    theirs = files.decoder.weights()
    for file, encoder in files.encoders.items():
        part = file.removesuffix(".onnx").removesuffix("_model")
        theirs |= {f"{part}:{name}": one for name, one in encoder.weights().items()}

    def shows(difference: Any, among: Sequence[Run]) -> bool:
        pairs = (reference_for(model, run) for run in among)
        return any(difference.shows(_ByOwnNames(eager), [probe]) for eager, probe in pairs)

    hidden = []
    for difference in differing_weights(reference.weights(), theirs):
        if not shows(difference, [greedy]):
            name = f"where the weight {difference}"
            runs += _reading(model, greedy, difference.rows, name)
            hidden += [difference] * (not shows(difference, runs[::-1]))
    del theirs
    comparison = check_loop(model, greedy, path, runs)[0]
    require_shown([] if comparison.findings else hidden)
    return comparison
