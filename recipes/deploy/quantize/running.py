"""Run a file on a batch of samples: in one call or, for a decoder, over steps with its cache."""

import itertools
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import torch

from ..compare_models import Probe, Tensors, as_inputs, carry, verify
from ..onnx_inspect import Summary
from ..ort_threads import Settings, open_session
from .budgets import Answer, Budget, Scored
from .intervals import Scores
from .samples import Batch, has_free_batch, is_decoder, park

DECODED_STEPS, _SURVEYED_ROWS = 6, 128


class Calls:
    """How samples become the calls of a file with the inputs of `summary`."""

    def __init__(self, summary: Summary) -> None:
        self.names = [value.name for value in summary.inputs]
        self.is_decoder, self.has_free_batch = is_decoder(summary), has_free_batch(summary)
        self._past = {
            v.name: v.shape for v in summary.inputs if v.name.startswith("past_key_values.")
        }
        self.feeds = {name.replace("past_key_values", "present"): name for name in self._past}

    def prepared(self, batch: Tensors) -> Tensors:
        """A decoder's rows are padded on the left, so that they end together."""
        if not self.is_decoder or "attention_mask" not in batch:
            return batch
        order = batch["attention_mask"].argsort(dim=1, stable=True)
        return batch | {n: batch[n].gather(1, order) for n in ("input_ids", "attention_mask")}

    def of(self, batch: Tensors, steps: int = DECODED_STEPS) -> list[Tensors]:
        """The first call holds the empty past. The last `steps` tokens come one at a time."""
        if not self.is_decoder:
            return [{name: batch[name] for name in self.names}]
        tokens = batch["input_ids"]
        mask, length = batch.get("attention_mask", torch.ones_like(tokens)), tokens.shape[1]
        positions, calls, start = (mask.cumsum(1) - 1).clamp(min=0), [], 0
        for stop in range(max(length - steps, 1), length + 1):
            call = {"input_ids": tokens[:, start:stop], "attention_mask": mask[:, :stop]}
            call["position_ids"], start = positions[:, start:stop], stop
            calls.append({name: call[name] for name in call if name in self.names})
        for name, shape in self._past.items():
            calls[0][name] = torch.zeros(len(tokens), shape[1], 0, shape[3])  # type: ignore[arg-type, index]
        return calls


class Runner:
    """A file as a subject, in a session like those that it will be served in."""

    def __init__(self, file: Path, calls: Calls, threads: int) -> None:
        self._session, self._calls = open_session(file, Settings(threads)), calls
        self._outputs = [output.name for output in self._session.get_outputs()]

    def step(self, inputs: Tensors) -> Tensors:
        feed = {name: tensor.numpy() for name, tensor in inputs.items()}
        return as_inputs(dict(zip(self._outputs, self._session.run(None, feed), strict=True)))

    def __call__(self, batch: Tensors) -> Tensors:
        if not self._calls.is_decoder:
            return self.step(self._calls.of(batch)[0])
        steps = carry(self.step, self._calls.feeds, {}, self._calls.of(batch))
        return {"logits": torch.cat([outputs["logits"] for _, outputs in steps], 1)}


class _Recorded:
    """The float file's answers are on disk, and the budget's judge holds them."""

    def __call__(self, inputs: Tensors) -> Tensors:
        return {}

    def witnesses(self, inputs: Tensors) -> object:
        return iter(())


class Scoring:
    """Scores candidates against the float file, which answers each batch only once."""

    def __init__(self, reference: Runner, calls: Calls, budget: Budget) -> None:
        self._reference, self._calls, self.budget = reference, calls, budget

    def scores(self, candidate: Runner, batch: Batch) -> Scores:
        """Raises RuntimeError if the candidate fails."""
        inputs, answer = self._calls.prepared(batch.load()), batch.file.with_suffix(".answer")
        if not answer.exists():
            outputs = float_outputs(self._reference, inputs)
            shapes = {name: list(tensor.shape) for name, tensor in outputs.items()}
            park((shapes, self.budget.keep(outputs, inputs)), answer)
        judge = self.budget.judge(inputs, *torch.load(answer))
        probe = Probe({}, "a batch", partial(dict, inputs))
        judgement = verify(_Recorded(), candidate, [probe], judge).results[0].judgement  # type: ignore[arg-type]
        if not isinstance(judgement, Scored):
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
