"""Run a model on a batch of samples: in one call or, for a decoder, over steps with its cache."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from ..compare_models import Recording, Tensors, as_inputs
from ..kv_cache import Cache, encode, generate
from ..ort_threads import Settings, available_cpus, open_session
from .budgets import Answer, Budget, Scored
from .intervals import Scores
from .parts import Parts
from .samples import Batch, has_free_batch, is_decoder

DECODED_STEPS, ANSWERED_TOKENS = 6, 16
_OF_ENCODER = "encoder."


class Calls:
    """How samples become the calls of the `parts`. All `outputs` are fetched, if none are named."""

    def __init__(self, parts: Parts, outputs: Sequence[str] = ()) -> None:
        first, self.generation = parts.summaries[0], parts.generation
        self.names = [value.name for value in first.inputs]
        self.outputs = list(outputs) or [value.name for value in first.outputs]
        self.is_decoder, self.has_free_batch = (
            is_decoder(parts.summaries[-1]),
            has_free_batch(first),
        )


class Runner:
    """The `sessions` of a model's files, as a subject."""

    def __init__(self, sessions: Sequence[Any], calls: Calls) -> None:
        self.sessions, self.calls = sessions, calls

    @classmethod
    def open(cls, files: Sequence[Path], calls: Calls, threads: int | None = None) -> Self:
        settings = Settings(threads or available_cpus())
        return cls([open_session(file, settings) for file in files], calls)

    def prepared(self, batch: Tensors) -> Tensors:
        """A decoder's rows are padded on the left, so that they end together.

        An encoder-decoder is judged on the start of this model's own answer. That becomes the
        batch's `input_ids`, and "encoder." is put before the names of the encoder's inputs.
        """
        if self.sessions[1:]:
            settings, rows = self.calls.generation, len(batch[self.calls.names[0]])
            start = np.full((rows, 1), settings["decoder_start_token_id"])
            options: Any = {
                "max_new_tokens": ANSWERED_TOKENS,
                "encoded": encode(self.sessions[0], batch),
            }
            tokens = np.hstack([start, generate(self.sessions[1], start, **options)])
            ends = np.isin(tokens, settings.get("eos_token_id", ())) & (
                np.arange(tokens.shape[1]) > 0
            )
            answer = {
                "input_ids": tokens,
                "attention_mask": (ends.cumsum(1) - ends == 0).astype(int),
            }
            others = {_OF_ENCODER * (n in self.calls.names) + n: t for n, t in batch.items()}
            return others | as_inputs(answer)
        if not self.calls.is_decoder or "attention_mask" not in batch:
            return batch
        order = batch["attention_mask"].argsort(dim=1, stable=True)
        return batch | {n: batch[n].gather(1, order) for n in ("input_ids", "attention_mask")}

    def feed(self, batch: Tensors) -> dict[str, Any]:
        """What the first file takes, unless that is a decoder."""
        prefix = _OF_ENCODER * (len(self.sessions) > 1)
        return {name: batch[prefix + name].numpy() for name in self.calls.names}

    def __call__(self, batch: Tensors) -> Tensors:
        session = self.sessions[-1]
        if not self.calls.is_decoder:
            names = self.calls.outputs
            return as_inputs(dict(zip(names, session.run(names, self.feed(batch)), strict=True)))
        encoded = encode(self.sessions[0], self.feed(batch)) if self.sessions[1:] else None
        cache, tokens = Cache(session, encoded), batch["input_ids"].numpy()
        is_masked = "attention_mask" in batch and not encoded  # an answer's end is only not judged
        mask = batch["attention_mask"].numpy() if is_masked else np.ones_like(tokens)
        stops = range(max(tokens.shape[1] - DECODED_STEPS, 1), tokens.shape[1] + 1)
        steps = [
            cache.step(tokens[:, a:b], mask[:, :b]) for a, b in itertools.pairwise([0, *stops])
        ]
        return {"logits": torch.cat(list(map(torch.from_numpy, steps)), 1)}


class Scoring:
    """Scores candidates against the float model, which answers each batch only once."""

    budget: Budget

    def __init__(self, reference: Runner) -> None:
        self.reference, self._recording = reference, Recording()

    def _ask(self, inputs: Tensors) -> tuple[Tensors, Tensors]:
        """The outputs, and what preparing changed of the `inputs`."""
        try:
            prepared = self.reference.prepared(inputs)
            outputs = self.reference(prepared)
        except Exception as error:  # the runtime's exceptions share no base class
            raise ValueError(f"the float model fails on an example: {error}") from error
        for name, output in outputs.items():
            if not isinstance(output, torch.Tensor):
                raise ValueError(f"the output {name} is no tensor of numbers")
            if output.isnan().any():
                raise ValueError(f"the float model returns NaN in {name} for an example")
        return outputs, {} if prepared is inputs else prepared

    def answer(self, batch: Batch) -> Answer:
        inputs = batch.load()
        outputs, prepared = self._recording.entry(batch.file, lambda: self._ask(inputs))
        return outputs, prepared or inputs

    def answers(self, batches: Iterable[Batch]) -> Iterator[Answer]:
        return map(self.answer, batches)

    def outputs(self, candidate: Runner, inputs: Tensors) -> Tensors:
        """Raises RuntimeError if the candidate fails."""
        try:
            return candidate(inputs)
        except Exception as error:  # the runtime's exceptions share no base class
            raise RuntimeError(str(error)) from error

    def scores(self, candidate: Runner, batch: Batch) -> Scores:
        """Raises RuntimeError if the candidate fails."""
        wanted, inputs = self.answer(batch)
        shapes = {name: list(tensor.shape) for name, tensor in wanted.items()}
        judge = self.budget.judge(inputs, shapes, self.budget.keep(wanted, inputs))
        if not isinstance(judgement := judge({}, self.outputs(candidate, inputs), ()), Scored):
            raise RuntimeError(judgement.note)
        return [judgement.scores[row] for row in batch.counted(judgement.scores)]
