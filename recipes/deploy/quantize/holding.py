"""Hold a file that something else has quantised to a budget."""

import math
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from ..compare_models import Finding
from ..onnx_inspect import Value
from .bench import Bench
from .budgets import Budget
from .parts import Parts
from .pipeline import FIXES
from .running import Runner
from .samples import is_decoder, rows_in

_FIRST_ROWS, _MORE = 1000, 16


@dataclass(frozen=True)
class Held:
    """Whether a file meets a budget. `str(held)` is the text to show.

    The verdict is "same" if the whole interval is within the budget, "different" if all of it is
    outside, and "undecided" if the samples are too few to tell. The fields are those of a `Report`.
    """

    verdict: Literal["same", "different", "undecided"]
    budget: str
    result: str | None = None
    before: float | None = None
    after: float | None = None
    score: float | None = None
    interval: tuple[float, float] | None = None
    samples: int = 0
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        heading = {"same": "Within the budget", "different": "Outside the budget"}
        lines = [f"{heading.get(self.verdict, 'No verdict on the budget')}: {self.budget}."]
        lines += [f"Result: on {self.samples:,} samples, {self.result}."] * bool(self.result)
        return "\n".join(
            [*lines, *(f"Note: {one}" for one in self.notes), *map(str, self.findings)]
        )


def _held(bench: Bench, candidate: Runner) -> Held:
    def finding(id: str, cause: str) -> list[Finding]:
        return [Finding.at(None, id, cause, FIXES[id], "quantize")]

    budget, samples, notes = bench.budget, bench.samples, bench.notes()
    rows = max(_FIRST_ROWS, 2 * bench.fewest_rows())
    batches = samples.search + samples.unseen(rows)
    try:
        scores = bench.scores(candidate, batches)
        if not budget.is_met(scores) and not budget.is_missed(scores):  # the second of two looks
            more = (samples.search + samples.unseen(rows * _MORE))[len(batches) :]
            scores, batches = (
                scores + (bench.scores(candidate, more) if more else []),
                batches + more,
            )
    except RuntimeError as error:
        cause = f"The file fails on a sample: {error}"
        return Held(
            "different", str(budget), findings=finding("quantize-budget", cause), notes=notes
        )
    found, result, count = budget.estimate(scores), budget.result(scores), rows_in(batches)
    verdict: Any = "same"
    findings = []
    if budget.is_missed(scores):
        verdict, findings = "different", finding("quantize-budget", "The file misses the budget")
    elif not budget.is_met(scores) or count < budget.fewest_samples:
        times = next((n for n in (2, 4, 8, 16, 64) if budget.is_met(scores, n)), math.inf)
        more_words = f"; about {count * times:,} like them would" * (times < math.inf)
        cause = f"These {count:,} samples cannot show whether it meets the budget{more_words}"
        verdict, findings = "undecided", finding("quantize-too-few", cause)
    figures = result.words, result.before, result.after, found.mean, (found.low, found.high), count
    return Held(verdict, str(budget), *figures, findings, notes)


class _Renamed:
    """Stands in for a `session` whose inputs and outputs have other names than the float file's."""

    def __init__(self, session: Any, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> None:
        self._session, self._inputs, self._outputs = session, inputs, outputs

    def run(self, names: Sequence[str], feed: Mapping[str, Any]) -> Any:
        feed = {new: feed[old] for old, new in self._inputs.items()}
        return self._session.run([self._outputs[name] for name in names], feed)


def _paired(old: Sequence[Value], new: Sequence[Value]) -> dict[str, str]:
    """By name or, if no name is shared and they are equally many, by their order."""
    names = [[value.name for value in side] for side in (old, new)]
    shared = {name: name for name in names[0] if name in names[1]}
    return dict(zip(*names, strict=True)) if not shared and len(old) == len(new) else shared


def hold_to_budget(
    reference: str | os.PathLike[str],
    candidate: str | os.PathLike[str],
    examples: Iterable[Any],
    *,
    budget: Budget | None = None,
    are_classes: bool | None = None,
    are_shuffled: bool = False,
    may_lack_outputs: bool = False,
    progress: Callable[[str], object] | None = None,
) -> Held:
    """Does the ONNX file `candidate` stay within a budget of the float file `reference`?

    The data and the budget are as for `quantize`. The verdict holds for this CPU. Raises ValueError
    for bad data, if the files take other inputs, or if the candidate lacks an output, unless it
    `may_lack_outputs` and has one of them.
    """
    old, new = Parts.of(reference), Parts.of(candidate)
    first, second = old.summaries[0], new.summaries[0]
    inputs, outputs = _paired(first.inputs, second.inputs), _paired(first.outputs, second.outputs)
    has_cache = is_decoder(old.summaries[-1])
    if len(old.files) != len(new.files) or has_cache != is_decoder(new.summaries[-1]):
        raise ValueError("only one of the two is an encoder-decoder, or keeps a cache")
    if not has_cache and len(inputs) < len(second.inputs):
        names = [[value.name for value in side.inputs] for side in (first, second)]
        raise ValueError(f"the float model takes {names[0]}, and the other file {names[1]}")
    lacking = [one.name for one in first.outputs if one.name not in outputs and not has_cache]
    if lacking and not (may_lack_outputs and outputs):
        raise ValueError(f"{candidate} lacks the output {', '.join(lacking)}")
    with tempfile.TemporaryDirectory() as folder:
        settings = budget, are_classes, are_shuffled, progress, list(outputs)
        bench = Bench(old, examples, Path(folder), *settings)
        try:
            runner = Runner.open(new.files, bench.calls)
        except Exception as error:  # the runtime's exceptions share no base class
            raise ValueError(f"ONNX Runtime cannot load {candidate}: {error}") from error
        if not has_cache:
            runner = Runner([_Renamed(runner.sessions[0], inputs, outputs)], bench.calls)
        held = _held(bench, runner)
    notes = [f"The file lacks {', '.join(lacking)}, so that is not judged."] * bool(lacking)
    return replace(held, notes=held.notes + notes)
