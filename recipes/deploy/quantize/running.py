"""Run a file on a batch of samples: in one call or, for a decoder, over steps with its cache."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from ..compare_models import Recording, Tensors, as_inputs
from ..kv_cache import Cache
from ..onnx_inspect import Summary
from ..ort_threads import Settings, open_session
from .budgets import Answer, Budget, Scored
from .intervals import Scores
from .samples import Batch, has_free_batch, is_decoder

DECODED_STEPS, _SURVEYED_ROWS = 6, 128


class Calls:
    """How samples become the calls of a file with the inputs of `summary`."""

    def __init__(self, summary: Summary) -> None:
        self.names = [value.name for value in summary.inputs]
        self.is_decoder, self.has_free_batch = is_decoder(summary), has_free_batch(summary)

    def prepared(self, batch: Tensors) -> Tensors:
        """A decoder's rows are padded on the left, so that they end together."""
        if not self.is_decoder or "attention_mask" not in batch:
            return batch
        order = batch["attention_mask"].argsort(dim=1, stable=True)
        return batch | {n: batch[n].gather(1, order) for n in ("input_ids", "attention_mask")}


class Runner:
    """A file as a subject, in a session like those that it will be served in."""

    def __init__(self, file: Path, calls: Calls, threads: int) -> None:
        self._session, self._calls = open_session(file, Settings(threads)), calls
        self._outputs = [output.name for output in self._session.get_outputs()]

    def feed(self, batch: Tensors) -> dict[str, Any]:
        """The whole `batch` as one call. A decoder's has an empty past."""
        if self._calls.is_decoder:
            return Cache(self._session).inputs(*_tokens_and_mask(batch))
        return {name: batch[name].numpy() for name in self._calls.names}

    def __call__(self, batch: Tensors) -> Tensors:
        if not self._calls.is_decoder:
            outputs = self._session.run(None, self.feed(batch))
            return as_inputs(dict(zip(self._outputs, outputs, strict=True)))
        cache, (tokens, mask) = Cache(self._session), _tokens_and_mask(batch)
        stops = range(max(tokens.shape[1] - DECODED_STEPS, 1), tokens.shape[1] + 1)
        steps = [
            cache.step(tokens[:, a:b], mask[:, :b]) for a, b in itertools.pairwise([0, *stops])
        ]
        return {"logits": torch.cat(list(map(torch.from_numpy, steps)), 1)}


def _tokens_and_mask(batch: Tensors) -> tuple[Any, Any]:
    tokens = batch["input_ids"]
    return tokens.numpy(), batch.get("attention_mask", torch.ones_like(tokens)).numpy()


class Scoring:
    """Scores candidates against the float file, which answers each batch only once."""

    def __init__(self, reference: Runner, calls: Calls, budget: Budget) -> None:
        self._reference, self._calls, self.budget = reference, calls, budget
        self._recording = Recording()

    def scores(self, candidate: Runner, batch: Batch) -> Scores:
        """Raises RuntimeError if the candidate fails."""
        inputs = self._calls.prepared(batch.load())

        def record() -> tuple[Any, Any]:
            outputs = float_outputs(self._reference, inputs)
            shapes = {name: list(tensor.shape) for name, tensor in outputs.items()}
            return shapes, self.budget.keep(outputs, inputs)

        judge = self.budget.judge(inputs, *self._recording.entry(batch.file, record))
        try:
            outputs = candidate(inputs)
        except Exception as error:  # the runtime's exceptions share no base class
            raise RuntimeError(str(error)) from error
        if not isinstance(judgement := judge({}, outputs, ()), Scored):
            raise RuntimeError(judgement.note)
        scores = list(judgement.scores)
        if len(scores) == len(batch.is_new):
            scores = list(itertools.compress(scores, batch.is_new))
        return [score for score in scores if score[1]]


def answers(reference: Runner, calls: Calls, batches: Iterable[Batch]) -> Iterator[Answer]:
    """Enough of them to show what the outputs are."""
    rows = 0
    for batch in batches:
        yield float_outputs(reference, example := calls.prepared(batch.load())), example
        if (rows := rows + batch.rows) >= _SURVEYED_ROWS:
            break


def float_outputs(reference: Runner, inputs: Tensors) -> Tensors:
    try:
        outputs = reference(inputs)
    except Exception as error:  # the runtime's exceptions share no base class
        raise ValueError(f"the float model fails on an example: {error}") from error
    for name, output in outputs.items():
        if not isinstance(output, torch.Tensor):
            raise ValueError(f"the output {name} is no tensor of numbers")
        if output.isnan().any():
            raise ValueError(f"the float model returns NaN in {name} for an example")
    return outputs
