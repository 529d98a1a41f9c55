"""Export a program, and hold the file against the eager model. No code of the checker does that."""

import itertools
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from enum import StrEnum
from pathlib import Path

import onnxruntime
import torch
from torch import Tensor

from tools.generated.layers import WIDTH
from tools.generated.outcomes import VISIBLE
from tools.generated.programs import Program
from torchbook.recipes.deploy.verified_export import verified_export

FEW_PATHS = 8


class Fate(StrEnum):
    VERIFIED = "verified, and right"
    GUARDED = "many paths, and right or failing loudly"
    REFUSED = "many paths, and refused"
    NAMED = "harmful state, and refused for it"
    NEEDLESS = "few paths, but not verified"
    MISNAMED = "refused for the wrong cause"
    WRONG = "a wrong file"


FAILINGS = (Fate.NEEDLESS, Fate.MISNAMED, Fate.WRONG)


def sweep(seed: int) -> Iterator[Tensor]:
    """Inputs from flat to wild and from dark to bright, which between them take every side."""
    generator = torch.Generator().manual_seed(seed)
    shapes = itertools.cycle([(2, 9), (1, 1), (3, 2), (1, 24), (4, 47), (1, 6), (2, 64)])
    shifts = (0, 0, 0.7, -0.7, 3, -3, 40, -40, 2000)
    for scale, shift in itertools.product((1, 0, 0.01, 0.1, 0.4, 1, 3, 10, 100, 1000), shifts):
        for shape in itertools.islice(shapes, 2):
            yield torch.randn(*shape, WIDTH, generator=generator) * scale + shift


def _differ(right: Tensor, other: Tensor) -> bool:
    allowed = VISIBLE * float(right.nan_to_num(0, 0, 0).abs().max())
    return right.shape != other.shape or not other.allclose(right, 0, allowed, equal_nan=True)


@torch.no_grad()
def _is_wrong(program: Program, file: Path, may_fail: bool) -> bool:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    model, *nudged = (program.build(file.with_name("again.py")) for _ in range(3))
    inputs = list(sweep(program.seed))
    for x in [*inputs, *[inputs[0]] * program.shows_after]:
        right = model(x)
        # Where the last digits of the input decide, either answer is right.
        others = [one(x * (1 + sign * 1e-6)) for one, sign in zip(nudged, (1, -1), strict=True)]
        try:
            (answer,) = session.run(None, {"h": x.numpy()})
        except Exception:
            if may_fail:
                continue
            return True
        if all(_differ(one, torch.from_numpy(answer)) for one in (right, *others)):
            return True
    return False


def fate_of(program: Program) -> Fate:
    with tempfile.TemporaryDirectory() as folder:
        model, path = program.build(Path(folder, "model.py")), Path(folder, "model.onnx")
        report = verified_export(
            model,
            next(sweep(program.seed)),
            path,
            dynamic={"h": {0: "batch", 1: "length"}},
            exporters=list(dict.fromkeys([program.exporter, "dynamo", "legacy"])),
        )
        if report.files and _is_wrong(program, path, may_fail=report.verdict == "restricted"):
            return Fate.WRONG
    causes = {finding.id for finding in report.findings}
    if not report.files and ("export-stateful" in causes) != bool(program.shows_after):
        return Fate.MISNAMED
    if report.verdict == "verified":
        return Fate.VERIFIED
    if "export-stateful" in causes:
        return Fate.NAMED
    if program.paths <= FEW_PATHS:
        return Fate.NEEDLESS
    return Fate.GUARDED if report.files else Fate.REFUSED


def shrink_program(program: Program, fate: Fate) -> Program:
    """Remove blocks for as long as `program` keeps its fate."""
    for index in range(len(program.layers) if len(program.layers) > 1 else 0):
        smaller = replace(program, layers=program.layers[:index] + program.layers[index + 1 :])
        if fate_of(smaller) is fate:
            return shrink_program(smaller, fate)
    return program
