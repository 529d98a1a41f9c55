"""What `torchbook export` costs beside a plain export of ResNet-18, as whole processes."""

import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import Target, whole_process

ROUNDS = 3
MODELS = """\
import torch
from torchvision.models import resnet18


def healthy():
    torch.manual_seed(0)
    return resnet18().eval(), torch.rand(1, 3, 224, 224)


class Planted(torch.nn.Module):
    def forward(self, x):
        return x.relu() * (1.01 if torch.onnx.is_in_onnx_export() else 1.02)


def faulty():
    model, example = healthy()
    model.layer3[1].relu = Planted().eval()
    return model, example
"""
PLAIN = """\
import torch
from models import healthy

model, example = healthy()
torch.onnx.export(model, (example,), "plain.onnx", dynamic_shapes=({0: "batch"},))
"""


def run() -> Iterator[Target]:
    export = ["-m", "torchbook", "export", "-o", "ours.onnx", "--dynamic", "x:0=batch"]
    jobs = {
        "plain": (["-c", PLAIN], 0, ""),
        "healthy": ([*export, "models.py:healthy"], 0, "Verified"),
        "faulty": ([*export, "models.py:faulty"], 1, "Module: layer3.1.relu"),
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "models.py").write_text(MODELS)
        rounds = [
            {name: whole_process(job[0], folder, job[1], job[2]) for name, job in jobs.items()}
            for _ in range(ROUNDS)
        ]
    seconds = {name: statistics.median(one[name][0] for one in rounds) for name in jobs}
    peak = {name: max(one[name][1] for one in rounds) for name in jobs}
    yield Target("A plain default export", seconds["plain"], "s")
    yield Target("A healthy model", seconds["healthy"] / seconds["plain"], "x plain", at_most=1.3)
    yield Target("A planted fault adds", seconds["faulty"] - seconds["healthy"], "s", at_most=5)
    yield Target(
        "Peak memory", max(peak["healthy"], peak["faulty"]) / peak["plain"], "x plain", at_most=2
    )
