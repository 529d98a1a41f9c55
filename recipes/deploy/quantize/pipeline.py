"""Search on one part of the data, give the verdict on the other, and publish only what passed."""

import os
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch

from ..compare_models import Finding, Place
from ..onnx_export import staging_folder
from ..ort_threads import available_cpus
from .bench import Bench
from .budgets import Budget
from .explaining import Explaining, Locate, runtime_notes
from .parts import Parts, deliver
from .report import Report
from .samples import rows_in
from .search import DOUBTFUL, MISSES, SAFE, Candidate, Search
from .verdict import LOOKS, Verdict
from .workshop import Workshop

FIXES = {
    "quantize-too-few": "Give more samples, or a looser budget.",
    "quantize-budget": "Loosen the budget, give more samples, or keep the float file.",
    "quantize-no-gain": "Keep the float file, or ask for size. Small layers gain no speed.",
    "quantize-outlier": "Move the channel's scale into the weights of the next layer.",
    "quantize-time": "Raise the time limit, or give fewer samples.",
}
_PLANNED_ROWS, _PLANNED_WORK = 2000, 4e12
"""The verdict is planned with this many samples, or as many as these multiplications run."""


def instructions() -> tuple[str, list[str]]:
    """The CPU's name, and those of its instructions that int8 speed and accuracy depend on."""
    found = torch.cpu.get_capabilities()
    wanted = ("avx2", "avx512_f", "avx_vnni", "avx512_vnni", "amx_int8", "neon", "dot", "i8mm")
    return str(found.get("cpu_name", "unknown CPU")), [name for name in wanted if found.get(name)]


def saturates(found: Iterable[str]) -> bool:
    """Without VNNI, x86 adds two products of 8 bits in 16 bits, which overflows."""
    return not any(name == "neon" or "vnni" in name for name in found)


def _finding(id: str, cause: str, place: Place | None = None) -> Finding:
    return Finding.at(place, id, cause, FIXES[id], "quantize")


def _refusal(search: Search, verdict: Verdict, goal: str | None) -> Finding:
    budget, losses = search.shop.bench.budget, "; ".join(verdict.losses)
    if verdict.looks:
        if any(budget.is_met(look.scores, 1e6) for look in verdict.looks):
            return _finding("quantize-too-few", f"Too few samples to support the budget: {losses}")
        return _finding("quantize-budget", f"The budget is missed on unseen data: {losses}")
    if verdict.losses:
        return _finding("quantize-no-gain", f"No candidate holds up: {losses}")
    if search.ran_out_of_time:
        return _finding("quantize-time", "The time limit ended the search before anything passed")
    gain = {"speed": "faster", "size": "smaller", None: "faster or smaller"}[goal]
    if any(trial.outcome in (MISSES, DOUBTFUL) for trial in search.trials):
        return _finding(
            "quantize-budget", f"Nothing that is {gain} can be shown to meet the budget"
        )
    return _finding("quantize-no-gain", f"No candidate is {gain} than the float file here")


def _choose(search: Search, verdict: Verdict, goal: str | None) -> tuple[Candidate, str] | None:
    """The candidate that passed, and the goal that it serves."""
    aims = [goal] if goal else ["speed", "size"]
    for aim in aims:
        while len(verdict.looks) < LOOKS and len(verdict.losses) < 2 * LOOKS:
            candidate = search.next(aim, verdict.most_distance, not verdict.looks, aim == aims[-1])
            if not candidate:
                break
            if verdict.passes(candidate, aim):
                return candidate, aim
    return None


def _passed_over(search: Search, verdict: Verdict, chosen: Candidate, goal: str) -> list[str]:
    """A clearly better file that seems to meet the budget, where the samples cannot show that."""
    least, counts = 1.1 * max(search.merit(chosen, goal), 1), [1000 * 2**n for n in range(6)]
    is_met = search.shop.bench.budget.is_met
    missed = [look.candidate.plan for look in verdict.looks if not is_met(look.scores, 16)]
    for one in sorted(search.built.values(), key=lambda one: -search.merit(one, goal)):
        rows = next((n for n in counts if one.outlook and one.outlook.chance(n) >= SAFE), 0)
        if search.merit(one, goal) > least and rows > search.rows and one.plan not in missed:
            gain = f"{one.trial.size_ratio:.2f}x the size and {one.trial.speedup:.2f}x the speed"
            return [f"With about {rows:,} samples, a file of {gain} would probably pass."]
    return []


def _report(search: Search, goal: str | None, locate: Locate | None) -> Report:
    verdict, bench = Verdict(search), search.shop.bench
    chosen = _choose(search, verdict, goal)
    report = Report("refused", trials=search.trials)
    for look in verdict.looks[-1:]:
        found, result = bench.budget.estimate(look.scores), bench.budget.result(look.scores)
        report = replace(
            report, score=found.mean, interval=(found.low, found.high), samples=look.rows
        )
        report = replace(report, result=result.words, before=result.before, after=result.after)
    explaining, late = Explaining(search, locate), ["The time limit ended the search early."]
    kept = explaining.kept(chosen[0]) if chosen else []
    findings = [
        _finding("quantize-outlier", cause + ". This file avoids that" * bool(chosen), place)
        for cause, place in filter(None, [explaining.culprit()])
        if place.module not in {layer.module for layer in kept}
    ]
    if not chosen:  # with no loser, the finding itself names the time limit
        notes = late * (search.ran_out_of_time and bool(verdict.losses))
        return replace(report, findings=[_refusal(search, verdict, goal), *findings], notes=notes)
    candidate, aim = chosen
    notes = ["No faster file was shown to meet the budget, so this is the smallest that was."]
    notes = notes * (not goal and aim == "size") + late * search.ran_out_of_time
    notes += _passed_over(search, verdict, candidate, goal or "speed") + runtime_notes(candidate)
    if not search.shop.repairs.portable and any(form.is_integer for form in candidate.plan):
        notes.append("The file is made for this CPU, and may be wrong on an x86 without VNNI.")
    return replace(
        report,
        verdict="verified",
        files=bench.parts.with_companions([file for own in candidate.files for file in own]),
        method=candidate.trial.method,
        size_ratio=candidate.trial.size_ratio,
        speedup=verdict.speedup,
        speedup_at_batch_1=verdict.speedup_at_batch_1,
        kept_float=kept,
        smoothed=explaining.smoothed(candidate),
        findings=findings,
        notes=notes,
    )


def quantize(
    source: str | os.PathLike[str],
    examples: Iterable[Any],
    path: str | os.PathLike[str],
    *,
    goal: Literal["speed", "size"] | None = None,
    budget: Budget | None = None,
    are_classes: bool | None = None,
    are_shuffled: bool = False,
    portable: bool = True,
    time_limit: float = 1800,
    threads: int | None = None,
    locate: Locate | None = None,
    progress: Callable[[str], object] | None = None,
) -> Report:
    """Write a quantised copy of the float file `source` to `path`, if one meets the budget.

    For an encoder-decoder, `source` is the folder of its export, and `path` a new or empty one.

    `examples` yields batches, as a DataLoader does: mappings by input name, or tensors in the
    inputs' order, with any labels last. It is read once, and only as far as needed if the examples
    `are_shuffled`. `budget` is an `Accuracy`, a `Perplexity`, an `Agreement`, a `Cosine` or a
    `Metric`, and is chosen from the outputs if left out; `are_classes` then says whether the
    largest of an output's values is its answer, if you know.

    With no `goal`, the fastest file wins, or else the smallest. Unless it must be `portable`, it
    may use a range that saturates on other CPUs than this one. After `time_limit` seconds the
    search stops, and its best so far is judged. Speed is measured on `threads` threads, by default
    the available cores. `locate` turns a module's name into its place in the source, as
    `source_lines` does.

    A refusal is a report and leaves an older file alone. Bad data raises ValueError, and a full
    disk or an occupied folder OSError.
    """
    parts, path = Parts.of(source), Path(path)
    if goal not in ("speed", "size", None):
        raise ValueError(f'the goal is "speed" or "size", not {goal!r}')
    if not time_limit > 0:
        raise ValueError(f"the time limit must be more than 0 seconds, not {time_limit}")
    names, threads = parts.names_in(path), threads or available_cpus()
    deadline, (cpu, found) = time.monotonic() + time_limit, instructions()
    beside = path.resolve().with_name(f"{path.resolve().name}.onnx") if names[1:] else path
    with staging_folder(beside) as folder:
        bench = Bench(parts, examples, folder, budget, are_classes, are_shuffled, progress)
        if cause := bench.too_few(needed := bench.fewest_rows()):
            report = Report("refused", findings=[_finding("quantize-too-few", cause)])
        else:
            shop = Workshop(bench, folder, names, threads, portable or saturates(found), deadline)
            planned = max(_PLANNED_ROWS, 4 * needed, shop.affordable(_PLANNED_WORK))
            report = _report(Search(shop, rows_in(bench.samples.unseen(planned))), goal, locate)
        return replace(
            report,
            files=report.files and deliver(report.files, path),
            budget=str(bench.budget),
            machine=f"{cpu} ({', '.join(found)}), {threads} thread{'s' * (threads > 1)}",
            notes=report.notes + bench.notes(),
        )
