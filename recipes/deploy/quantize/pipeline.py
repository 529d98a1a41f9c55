"""Search on one part of the data, give the verdict on the other, and publish only what passed."""

import math
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from ..compare_models import (
    Close,
    Finding,
    OnnxFile,
    Place,
    ProbeMaker,
    RunError,
    Tensors,
    as_inputs,
    axes_of,
    verify,
)
from ..onnx_export import publish, staging_folder
from ..onnx_inspect import Summary, summarize
from ..ort_threads import available_cpus
from .budgets import Budget
from .damage import Damage
from .defaults import default_budget
from .disk import blame_the_disk
from .intervals import Estimate
from .methods import Method, instructions, methods_for, prepare, saturates
from .report import KeptLayer, Report
from .running import Calls, Runner, Scoring, answers
from .samples import Batch, rows_in, split
from .search import FASTER, MISSES, Candidate, Search

LARGEST_BYTES = 1_900_000_000
_LOOKS = 2
"""The verdict's data is shown to this many candidates at most, and the interval allows for it."""
FIXES = {
    "quantize-too-few": "Give more samples, or a looser budget.",
    "quantize-budget": "Loosen the budget, give more samples, or keep the float file.",
    "quantize-no-gain": "Keep the float file, or ask for size. Small layers gain no speed.",
    "quantize-outlier": "Move the channel's scale into the weights of the next layer.",
    "quantize-time": "Raise the time limit, or give fewer samples.",
}
Locate = Callable[[str], Place | None]


def _finding(id: str, cause: str, place: Place | None = None) -> Finding:
    return Finding.at(place, id, cause, FIXES[id], "quantize")


def _too_few(budget: Budget, scoring: Scoring, reference: Runner, part: list[Batch]) -> str | None:
    """Whether even the float file itself could not be shown to meet the budget."""
    rows = rows_in(part)
    scores = scoring.scores(reference, part[0]) if part else []
    counts = (round(budget.fewest_samples * 1.03**power) for power in range(400))
    needed = budget.fewest_samples
    if scores:
        enough = (
            n for n in counts if budget.estimate(scores, n / part[0].rows).low >= budget.least
        )
        needed = next(enough, 0)
    if needed and rows >= needed:
        return None
    total = f"about {math.ceil(needed * 1.5) + 8:,} distinct ones in all" if needed else "far more"
    return f"Too few samples: {rows} are left for the verdict, and {budget} takes {total}"


def _interface_fault(summary: Summary, file: Path, example: Tensors) -> str | None:
    """Free axes must stay free, and the sizes that the float file refuses must stay refused."""
    if [(v.name, v.dtype, v.shape) for v in summarize(file).inputs] != [
        (v.name, v.dtype, v.shape) for v in summary.inputs
    ]:
        return "it declares other inputs"
    original, candidate = OnnxFile(summary.path), OnnxFile(file)
    maker = ProbeMaker(original, [example], axes_of(summary), original.usage)
    for axis, size in maker.example.sizes.items():
        for other in (size + 1, size // 2 or 3, 2 * size):
            maker.add({axis: other})
    for failure in verify(original, candidate, maker.accepted, Close(math.inf)).failures:
        return f"it fails at {failure.probe}: {failure.judgement.note}"
    for probe in maker.rejected:
        try:
            candidate(probe.make())
        except RunError:
            continue
        return f"it accepts {probe}, which the float file refuses"
    return None


def _place(damage: Damage, places: Mapping[str, Place], locate: Locate | None) -> Place:
    place = places[damage.layer.name]
    return (locate and locate(place.module)) or place


def _kept_layer(damage: Damage, total: float, place: Place) -> KeptLayer:
    share = f"it causes {damage.error / (total or 1):.0%} of the error"
    why = f"{damage.why}; {share}" if damage.why else share
    file, line = place.line or (None, None)
    return KeptLayer(place.module, damage.layer.name, file, line, why)


def _one_row(batch: Tensors) -> Tensors:
    return {name: tensor[:1] for name, tensor in batch.items()}


class _Verdict:
    """Holds the search's best candidates to everything that the search did not check."""

    def __init__(self, search: Search, summary: Summary, part: Sequence[Batch]) -> None:
        self._search, self._summary, self._part = search, summary, part
        self.looks: list[Estimate] = []
        self.losses: list[str] = []
        self._judged: set[Path] = set()

    def measure(self, candidate: Candidate, goal: str) -> Report | None:
        if candidate.file in self._judged:
            return None
        search, calls, trial = self._search, self._search.calls, candidate.trial
        runner, budget = Runner(candidate.file, calls, search.threads), search.scoring.budget
        name = str(trial).partition(":")[0]
        search.tell(f"timing {name}")
        low, speedup, _ = search.speedup(runner, search.typical, rounds=15)
        single = None
        if calls.has_free_batch:
            single = search.speedup(runner, _one_row(search.typical), rounds=15)[1]
        if goal == "speed" and not (low > 1 and speedup >= FASTER and (single or 1) >= 1):
            at_one = f", and {single:.2f}x at batch 1" if single else ""
            self.losses.append(f"{name} is not reliably faster: {speedup:.2f}x{at_one}")
            return None
        self._judged.add(candidate.file)  # what follows is the same for either goal
        example = _one_row(search.typical) if calls.has_free_batch else search.typical
        feed = as_inputs(runner.feed(example))  # a decoder's own steps meet many sizes
        if fault := not calls.is_decoder and _interface_fault(self._summary, candidate.file, feed):
            self.losses.append(f"{name} is no replacement, as {fault}")
            return None
        search.tell(f"scoring it on {rows_in(self._part):,} samples that the search never saw")
        scores = []
        try:
            for batch in self._part:
                scores += search.scoring.scores(runner, batch)
                search.tell("")
        except RuntimeError as error:
            self.losses.append(f"{name} fails on a sample: {error}")
            return None
        self.looks.append(found := budget.estimate(scores))
        if not found.low >= budget.least:
            self.losses.append(f"{name} scores {found.mean:.4f}, and perhaps only {found.low:.4f}")
            return None
        return Report(
            "verified",
            [candidate.file],
            trial.size_ratio,
            speedup,
            found.mean,
            method=trial.method,
            speedup_at_batch_1=single,
        )


def _refusal(search: Search, verdict: _Verdict, goal: str | None) -> Finding:
    budget = search.scoring.budget
    if verdict.looks:
        is_near = any(look.mean >= budget.least for look in verdict.looks)
        cause = "Too few samples to support the budget" if is_near else "The budget is missed"
        id = "quantize-too-few" if is_near else "quantize-budget"
        return _finding(id, f"{cause} on unseen data: {'; '.join(verdict.losses)}")
    if verdict.losses:
        return _finding("quantize-no-gain", f"No candidate holds up: {'; '.join(verdict.losses)}")
    if search.ran_out_of_time:
        return _finding("quantize-time", "The time limit ended the search before anything passed")
    gain = {"speed": "faster", "size": "smaller", None: "faster or smaller"}[goal]
    if missed := [trial.score or 0 for trial in search.trials if trial.outcome == MISSES]:
        cause = f"Nothing that is {gain} can be shown to meet the budget; the best score was"
        return _finding("quantize-budget", f"{cause} {max(missed):.4f}")
    return _finding("quantize-no-gain", f"No candidate is {gain} than the float file here")


def _choose(
    search: Search, verdict: _Verdict, methods: list[Method], goal: str | None
) -> tuple[Candidate | None, Report]:
    for aim in [goal] if goal else ["speed", "size"]:
        waiting = search.run(methods, aim) if len(verdict.looks) < _LOOKS else []
        while waiting and (looks := len(verdict.looks)) < _LOOKS:
            if report := verdict.measure(candidate := waiting.pop(0), aim):
                notes = ["No faster file met the budget, so this is the smallest that did."]
                return candidate, replace(report, notes=notes * (not goal and aim == "size"))
            if looks < len(verdict.looks) < _LOOKS:  # the search was lucky with its samples
                waiting[:0] = search.more_careful(candidate, aim)
    return None, Report("refused", findings=[_refusal(search, verdict, goal)])


def quantize(
    source: str | os.PathLike[str],
    examples: Iterable[Any],
    path: str | os.PathLike[str],
    *,
    goal: Literal["speed", "size"] | None = None,
    budget: Budget | None = None,
    are_classes: bool | None = None,
    time_limit: float = 1800,
    threads: int | None = None,
    locate: Locate | None = None,
    progress: Callable[[str], object] | None = None,
) -> Report:
    """Write a quantised copy of the float file `source` to `path`, if one meets the budget.

    `examples` yields batches, as a DataLoader does: mappings by input name, or tensors in the
    inputs' order. It is read once. `budget` is an `Agreement`, a `Cosine` or a `Metric`, and is
    chosen from the outputs if left out; `are_classes` then says whether the largest of an output's
    values is its answer, if you know. With no `goal`, the fastest file wins, or else the smallest.
    After `time_limit` seconds the search stops, and its best so far is judged. `locate` turns a
    module's name into its place in the source, as `source_lines` does.

    A refusal is a report and leaves an older file alone. Bad data raises ValueError, and a full
    disk OSError.

    Speed is measured on `threads` threads, by default the available cores. `progress` is given a
    message at each stage.
    """
    summary, path = summarize(source).require_usable(), Path(path)
    if goal not in ("speed", "size", None):
        raise ValueError(f'the goal is "speed" or "size", not {goal!r}')
    if not time_limit > 0:
        raise ValueError(f"the time limit must be more than 0 seconds, not {time_limit}")
    if path.exists() and path.samefile(source):
        raise ValueError(f"{path} is the float file itself; name another output")
    if any(value.name == "use_cache_branch" for value in summary.inputs):
        raise ValueError("the decoder of an encoder-decoder cannot be quantised; its encoder can")
    tell, threads = progress or (lambda message: None), threads or available_cpus()
    deadline, (cpu, found) = time.monotonic() + time_limit, instructions()
    with staging_folder(path) as folder:
        tell("reading the examples")
        search_part, verdict_part = split(examples, summary, folder)
        float_bytes = sum(file.stat().st_size for file in (summary.path, *summary.weight_files))
        if float_bytes > LARGEST_BYTES:
            raise ValueError(f"the file has {float_bytes / 1e9:.1f} GB, and the limit is 1.9 GB")
        try:
            layers = prepare(summary.path, folder / "float.onnx")
        except Exception as error:  # the runtime's exceptions share no base class
            blame_the_disk(error, folder, float_bytes)
            raise ValueError(f"ONNX Runtime cannot load {source}: {error}") from error
        if not layers:
            raise ValueError(
                "the main graph has no float32 Conv, MatMul, Gemm or embedding weights"
            )
        calls = Calls(summary)
        reference = Runner(summary.path, calls, threads)
        survey = partial(answers, reference, calls, search_part)
        outputs, _ = next(survey())
        budget = (budget or default_budget(survey(), are_classes)).fitted(survey())
        tell(f"the budget is {budget}")
        scoring = Scoring(reference, calls, budget)
        machine = f"{cpu} ({', '.join(found)}), {threads} thread{'s' * (threads > 1)}"
        about: Callable[..., Report] = partial(replace, budget=str(budget), machine=machine)
        if cause := _too_few(budget, scoring, reference, verdict_part):
            return about(Report("refused", findings=[_finding("quantize-too-few", cause)]))
        data = scoring, search_part, rows_in(verdict_part), float_bytes
        search = Search(
            folder / "float.onnx", layers, reference, calls, *data, threads, deadline, tell
        )
        verdict = _Verdict(search, summary, verdict_part)
        methods = methods_for(layers, calls.is_decoder, saturates(found))
        candidate, report = _choose(search, verdict, methods, goal)
        report = about(report, trials=search.trials)
        if verdict.looks:
            last = verdict.looks[-1]
            report = replace(report, score=last.mean, interval=(last.low, last.high))
            report = replace(report, samples=rows_in(verdict_part))
        places = OnnxFile(folder / "float.onnx").places()
        if not (candidate and candidate.kept) and (culprit := search.culprit(methods)):
            cause = f"One layer ruins {culprit[0].name}: {culprit[1].why}"
            outlier = _finding("quantize-outlier", cause, _place(culprit[1], places, locate))
            report = replace(report, findings=[*report.findings, outlier])
        notes = ["The time limit ended the search early."] * search.ran_out_of_time
        if candidate is None:  # with no loser, the finding itself names the time limit
            return replace(report, notes=notes * bool(verdict.losses))
        if unjudged := [name for name in outputs if name not in budget.judged(outputs)]:
            notes.append(f"The budget does not cover {', '.join(unjudged)}.")
        if any("vnni" in name for name in found) and candidate.method.rounds_inputs:
            notes.append(
                "An x86 CPU without VNNI may saturate: quantise on the CPU that will serve."
            )
        if candidate.method.overflows_at < math.inf:
            notes.append("A CPU computes most of float16 in float32, so a GPU will round more.")
        kept = [
            _kept_layer(d, candidate.total_damage, _place(d, places, locate))
            for d in candidate.kept
        ]
        files = publish(report.files, path)
        return replace(report, files=files, kept_float=kept, notes=report.notes + notes)
