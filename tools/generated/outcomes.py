"""Export a case, and decide whether the verdict was right. No code of the checker decides that."""

import copy
import itertools
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from enum import StrEnum
from pathlib import Path

import onnxruntime
import torch
from torch import Tensor

from tools.generated.cases import Case, Planted
from tools.generated.layers import VOCABULARY, WIDTH
from torchbook.recipes.deploy.verified_export import verified_export

Inputs = tuple[Tensor, Tensor, Tensor]
VISIBLE = 1e-3
"""A fault counts if it moves a value by this share of the largest in its column."""


class Outcome(StrEnum):
    PASSED = "healthy, and verified"
    FALSE_ALARM = "healthy, but not verified"
    CAUGHT = "faulty, and caught"
    MISSED = "faulty, and missed"
    INERT = "faulty, but no output changes"


MISTAKES = (Outcome.FALSE_ALARM, Outcome.MISSED)


def _inputs(batch: int, length: int, scale: float = 1, shift: float = 0) -> Inputs:
    x = torch.randn(batch, length, WIDTH) * scale + shift
    kept = torch.randint(length + 1, (batch, 1))
    mask = torch.arange(length) < kept
    return x, torch.randint(VOCABULARY, (batch, length)), mask.where(kept % 2 == 0, mask.flip(1))


def _difference(first: list[Tensor], second: list[Tensor]) -> float:
    """In shares of each column's largest value. A NaN on one side only is a whole share."""
    shares = [
        ((a - b).abs().nan_to_num(torch.inf) / a.abs().flatten(0, -2).amax(0)).nan_to_num(0).max()
        for a, b in zip(first, second, strict=True)
    ]
    return float(max(shares))


def _telling_inputs(model: Planted, lengths: list[int]) -> Iterator[tuple[Inputs, list[Tensor]]]:
    """Inputs on which the fault shows in float64, each with the right outputs."""
    wide, scales = copy.deepcopy(model).double(), (0.01, 0.1, 1, 3, 10, 30)
    for length, scale, shift in itertools.product([2, 9, 40, *lengths], scales, (0, -3, 3)):
        x, *rest = _inputs(4, length, scale, shift * scale)
        with torch.no_grad():
            right, wrong = (list(one(x.double(), *rest)) for one in (wide.healthy, wide.exported))
        if _difference(right, wrong) > VISIBLE:
            yield (x, rest[0], rest[1]), right


def _answers_wrongly(file: Path, inputs: Inputs, right: list[Tensor], checks: list[str]) -> bool:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    feed = {one.name: x.numpy() for one, x in zip(session.get_inputs(), inputs, strict=True)}
    try:
        return _difference(right, list(map(torch.from_numpy, session.run(None, feed)))) > VISIBLE
    except Exception as error:
        return not any(check in str(error) for check in checks)


def outcome_of(case: Case) -> Outcome:
    """A fault is caught if there is no file, or if the file's own checks keep it from showing."""
    model, lengths = case.build()
    torch.manual_seed(case.seed)
    x, ids, mask = _inputs(2, 9)
    telling = list(_telling_inputs(model, lengths)) if case.fault else []
    if case.fault and not telling:
        return Outcome.INERT
    dynamic = {name: {0: "batch", 1: "length"} for name in ("x", "ids", "mask")}
    with tempfile.TemporaryDirectory() as folder:
        example, path = (x, ids, torch.ones_like(mask)), Path(folder, "model.onnx")
        order = (
            [case.exporter] if case.fault else dict.fromkeys([case.exporter, "dynamo", "legacy"])
        )
        report = verified_export(model, example, path, dynamic=dynamic, exporters=list(order))
        if not case.fault:
            return Outcome.PASSED if report.verdict == "verified" else Outcome.FALSE_ALARM
        if report.files and any(_answers_wrongly(path, *one, report.conditions) for one in telling):
            return Outcome.MISSED
    return Outcome.CAUGHT


def shrink(case: Case, outcome: Outcome) -> Case:
    """Remove layers for as long as `case` keeps its outcome."""
    for index in range(len(case.layers) if len(case.layers) > 1 else 0):
        layers, fault = case.layers[:index] + case.layers[index + 1 :], case.fault
        if fault and fault[1] >= min(index + 1, len(layers)):
            fault = fault[0], fault[1] - 1
        if outcome_of(smaller := replace(case, layers=layers, fault=fault)) is outcome:
            return shrink(smaller, outcome)
    return case
