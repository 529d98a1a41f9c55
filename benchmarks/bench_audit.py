"""What `torchbook audit` costs, and what it finds in generated scripts.

SEED repeats a run, and COUNT sets the number of scripts. If TRAINCHECK is the path of an installed
`traincheck-collect`, its cost on the small network is measured too.
"""

import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import Target

_SCRIPT = """\
import time
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
{imports}
torch.manual_seed(0)
x = torch.randn({samples}, {shape})
loader = DataLoader(TensorDataset(x, torch.randint(10, (len(x),))), {batch}, shuffle=True)
model = {model}
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
start = time.perf_counter()
for epoch in range({epochs}):
    for inputs, labels in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
print("loop", time.perf_counter() - start)
"""
_MLP = _SCRIPT.format(
    imports="",
    samples=3200,
    shape=20,
    batch=32,
    epochs=20,
    model="nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), "
    "nn.Linear(64, 10))",
)
_RESNET = _SCRIPT.format(
    imports="import torchvision",
    samples=1600,
    shape="3, 64, 64",
    batch=16,
    epochs=2,
    model="torchvision.models.resnet18(num_classes=10)",
)


def _seconds(words: list[str], folder: str) -> tuple[float, float]:
    """Of the whole process, and of its training loop."""
    start = time.perf_counter()
    env = os.environ | {"PATH": os.pathsep.join([str(Path(words[0]).parent), os.environ["PATH"]])}
    done = subprocess.run(words, cwd=folder, env=env, capture_output=True, text=True, check=True)
    (loop,) = re.findall(r"loop (\d+\.\d+)", done.stdout + done.stderr)
    return time.perf_counter() - start, float(loop)


def _cost(
    name: str, source: str, words: list[str], rounds: int, limit: float | None
) -> Iterator[Target]:
    """The median of each round's own ratio. The two take turns at going first."""
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(source)
        for number in range(rounds):
            order = [[str(Path(words[0]).with_name("python")), "train.py"], words][
                :: (-1) ** number
            ]
            plain, watched = [_seconds(one, folder) for one in order][:: (-1) ** number]
            ratios.append([a / b for a, b in zip(watched, plain, strict=True)])
    for part, values in zip(["script", "loop alone"], zip(*ratios, strict=True), strict=True):
        yield Target(f"{name}, the {part}", statistics.median(values), "x", at_most=limit)


def _generated() -> Iterator[Target]:
    seed = int(os.environ.get("SEED", random.randrange(10**9)))
    count = int(os.environ.get("COUNT", 200))
    words = [sys.executable, "-m", "tools.training_scripts", str(seed), str(count)]
    lines = subprocess.run(words, capture_output=True, text=True, check=True).stdout.splitlines()
    results = [json.loads(line) for line in lines]
    for one in results:
        if not one["found"] or one["other findings"] or one["alarms"]:
            print(f"| Not right: {one} | | | |")
    found = 100 * sum(one["found"] for one in results) / count
    yield Target(f"Bugs found at their line, of {count} from seed {seed}", found, "%", at_least=80)
    for what, wrong in {
        "Healthy scripts with a finding": sum(bool(one["alarms"]) for one in results),
        "Bugs with a second finding": sum(bool(one["other findings"]) for one in results),
        "Results that changed": sum(not one["unchanged"] for one in results),
        "Faults in the audit": sum(one["fault"] for one in results),
    }.items():
        yield Target(what, wrong, "", at_most=0)


def run() -> Iterator[Target]:
    audit = [sys.executable, "-m", "torchbook", "audit", "train.py"]
    yield from _cost("2,000 steps of a small MLP", _MLP, audit, 7, 1.5)
    yield from _cost("200 steps of ResNet-18", _RESNET, audit, 3, 1.05)
    if collect := os.environ.get("TRAINCHECK"):
        words = [collect, "--pyscript", "train.py", "--models-to-track", "model"]
        short = _MLP.replace("range(20)", "range(2)")
        yield from _cost("TrainCheck's collection, 200 steps of the MLP", short, words, 1, None)
    yield from _generated()
