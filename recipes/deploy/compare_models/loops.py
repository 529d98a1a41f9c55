"""A model that carries state from call to call, run as the loop that it will live in."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from .eager import Eager
from .probes import Probe, Ranges
from .signature import Signature, Tensors, outputs_of, sizes_of
from .values import Change, Kind, Values
from .verification import Subject, Verification, verify

Feeds = Mapping[str, str]
"""{output: the input that it becomes in the next call}"""
FEWEST_CALLS, MOST_CALLS, _OPERATORS = 12, 150, 3000


def carry(
    step: Subject, feeds: Feeds, state: Tensors, calls: Iterable[Tensors]
) -> Iterator[tuple[Tensors, Tensors]]:
    """Yield the inputs and outputs of each of `calls`, made with the state of the one before.

    `feeds` is {output: the input that it becomes}, and `state` has those inputs for the first call.
    """
    for call in calls:
        outputs = step(inputs := state | call)
        state = state | {feeds[name]: outputs[name] for name in feeds if name in outputs}
        yield inputs, outputs


class _Unrolled(nn.Module):
    def __init__(self, model: nn.Module, signature: Signature, feeds: Feeds) -> None:
        super().__init__()
        self.model, self._signature, self._feeds = model, signature, feeds

    def step(self, inputs: Tensors) -> Tensors:
        ordered = (inputs[name].clone() for name in self._signature.inputs)
        return outputs_of(self._signature.call(self.model, ordered), inputs)

    def forward(self, state: Tensors, calls: Sequence[Tensors]) -> list[Tensors]:
        return [outputs for _, outputs in carry(self.step, self._feeds, state, calls)]


class Loop:
    """Runs of `eager` in which some outputs feed the next call, to `verify` a candidate on.

    `feeds` is {output: input}, and `ranges` limits how far a free axis may grow. The runs start
    from the example's state, from zeros and, if the state grows, from an empty one. Raises
    ValueError if the state does not fit its input.
    """

    def __init__(self, eager: Eager, feeds: Feeds, ranges: Ranges | None = None) -> None:
        signature, example = eager.signature, eager.signature.inputs
        outputs = eager(example)
        for output, name in feeds.items():
            if output not in outputs or name not in example:
                raise ValueError(
                    f"the state {output}={name} must pair one of the outputs "
                    f"({', '.join(outputs)}) with one of the inputs ({', '.join(example)})"
                )
        try:
            signature.flatten(
                signature.example_with((example | {feeds[n]: outputs[n] for n in feeds}).values())
            )
        except ValueError as error:
            raise ValueError(f"the returned state does not fit the next call: {error}") from None
        self._eager, self._feeds, self._ranges = eager, feeds, ranges or {}
        self._unrolled = _Unrolled(eager.fresh(), signature, feeds)
        count = min(max(_OPERATORS // (eager.usage.operators + 1), FEWEST_CALLS), MOST_CALLS)
        values = Values(example, signature.axes, eager.usage, seed=0)
        drawn = (
            values.make(signature.sizes, Change(Kind.UNSORTED, draw=draw)) for draw in range(count)
        )
        self._calls = [{n: t for n, t in one.items() if n not in feeds.values()} for one in drawn]
        state = {name: example[name] for name in feeds.values()}
        zeros = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
        empty = {feeds[n]: _emptied(zeros[feeds[n]], outputs[n]) for n in feeds}
        self._starts = {"the example's state": state, "a state of zeros": zeros}
        if any(empty[name].shape != zeros[name].shape for name in state):
            self._starts["an empty state"] = empty
        if len(self._met(state)) < 2:
            raise ValueError("the model, or a range, refuses a second call on the returned state")

    def _met(self, state: Tensors) -> list[Tensors]:
        """The inputs of each call. A model with a table of positions takes only so many."""
        met: list[Tensors] = []
        with torch.no_grad(), contextlib.suppress(Exception):
            for inputs, _ in carry(self._unrolled.step, self._feeds, state, self._calls):
                sizes = sizes_of(inputs, self._eager.signature.axes)
                if any(not low <= sizes[n] <= high for n, (low, high) in self._ranges.items()):
                    break
                met.append({name: inputs[name] for name in self._eager.signature.inputs})
        return met

    def inputs_met(self) -> Iterator[tuple[str, Tensors]]:
        """Some of the calls of the reference's own runs, with the states that it really reaches."""
        for start, state in self._starts.items():
            met = self._met(state)
            for number in sorted({0, 1, 2, len(met) // 2, len(met) - 1} & {*range(len(met))}):
                yield f"call {number + 1} from {start}", met[number]

    def verify(self, candidate: Subject) -> Verification:
        """Judge every output of every call, while each side feeds on its own state."""
        results = []
        for start, state in self._starts.items():
            if not (calls := self._calls[: len(self._met(state))]):
                continue
            signature = Signature(self._unrolled, (state, calls))

            def looped(_: Tensors, state: Tensors = state, calls: list[Tensors] = calls) -> Tensors:
                return outputs_of([one for _, one in carry(candidate, self._feeds, state, calls)])

            probe = Probe.given(signature.inputs, name=f"{len(calls)} calls from {start}")
            (result,) = verify(Eager(self._unrolled, signature), looped, [probe]).results
            names = itertools.cycle(self._eager(self._eager.signature.inputs))
            named = (replace(one, name=next(names)) for one in result.judgement.measurements)
            results.append(
                replace(result, judgement=replace(result.judgement, measurements=tuple(named)))
            )
        return Verification(tuple(results))


def _emptied(before: Tensor, after: Tensor) -> Tensor:
    """`before`, with no length along the axes that a call makes longer."""
    return before.new_zeros(
        [0 if b < a else b for b, a in zip(before.shape, after.shape, strict=True)]
    )
