"""Two claims of `quantize`: its estimate of accuracy without labels, and its linear time.

Networks of unlike confidence are trained on Fashion-MNIST. Their weights are disturbed until they
lose one point by the labels of the test set, and the estimate is read there, for 20 seeds each.
"""

import copy
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import scipy.optimize
import torch
from torch import Tensor, nn

from benchmarks.labelled_data import fashion, trained
from benchmarks.measure import Target
from torchbook.recipes.deploy.onnx_export import export
from torchbook.recipes.deploy.quantize import Accuracy, Cosine, quantize

# The classes, the training images, the steps, the label smoothing, and a factor for the logits.
NETWORKS = {
    "ordinary": (range(10), 60_000, 3000, 0, 1),
    "overfitted": (range(10), 3000, 4000, 0, 1),
    "label smoothing of 0.5": (range(10), 60_000, 3000, 0.5, 1),
    "logits times 0.1": (range(10), 60_000, 3000, 0, 0.1),
    "easy classes, logits times 0.1": ((1, 2, 7, 8), 60_000, 1500, 0, 0.1),
    "easy classes, label smoothing of 0.5": ((1, 2, 7, 8), 60_000, 1500, 0.5, 1),
}


def _of(part: str, classes: Tensor) -> tuple[Tensor, Tensor]:
    x, labels = fashion(part)
    kept = torch.isin(labels, classes)
    return x[kept].flatten(1), torch.searchsorted(classes, labels[kept])


def _estimate(name: str) -> Iterator[Target]:
    classes, images, steps, smoothing, factor = NETWORKS[name]
    torch.manual_seed(0)
    (x, labels), (test, truth) = (_of(part, torch.tensor(classes)) for part in ("train", "t10k"))
    model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, len(classes)))
    trained(model, x[:images], labels[:images], steps, smoothing)
    old = model(test) * factor
    accuracy = float((old.argmax(1) == truth).float().mean())

    def disturbed(noise: float) -> Iterator[Tensor]:
        for seed in range(20):
            torch.manual_seed(seed)
            for weight in (twin := copy.deepcopy(model)).parameters():
                weight.add_(noise * weight.std() * torch.randn_like(weight))
            yield twin(test) * factor

    def loss(noise: float) -> float:
        right = torch.stack([new.argmax(1) == truth for new in disturbed(noise)])
        return accuracy - float(right.float().mean())

    news = list(disturbed(scipy.optimize.brentq(lambda n: loss(n) - 0.01, 0, 2, xtol=2e-3)))
    budget = Accuracy().fitted([({"logits": old[:256]}, {"x": test[:256]})])
    scores = [
        s for new in news for s in budget.scores({"logits": old}, {"logits": new}, {"x": test})
    ]
    chances = old.softmax(1)
    raw = torch.stack(
        [chances.amax(1) - chances.gather(1, n.argmax(1)[:, None])[:, 0] for n in news]
    )
    about = f"{name} ({accuracy:.1%} right, {chances.amax(1).mean():.1%} sure)"
    yield Target(f"{about}: unsharpened estimate", 100 * float(raw.mean()), "points")
    yield Target(f"{about}: estimate", -100 * budget.estimate(scores).mean, "points", at_least=0.9)


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.inner = nn.Sequential(
            nn.LayerNorm(128), nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128)
        )

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = x + self.inner(x)
        return result


def _search_seconds(blocks: int, folder: Path) -> float:
    """int4 misses this budget at any depth, so the layers are ranked."""
    torch.manual_seed(0)
    x, model = torch.randn(1600, 16, 128), nn.Sequential(*(_Block() for _ in range(blocks)))
    export(
        model.eval(),
        x[:2],
        folder / "float.onnx",
        dynamic={"input": {0: "batch"}},
        more_examples=[x[:3]],
    )
    start = time.perf_counter()
    report = quantize(
        folder / "float.onnx", x.split(8), folder / "q.onnx", goal="size", budget=Cosine(0.997)
    )
    assert report.files and any(trial.kept for trial in report.trials), report
    return time.perf_counter() - start


def run() -> Iterator[Target]:
    for name in NETWORKS:
        yield from _estimate(name)
    with tempfile.TemporaryDirectory() as folder:
        short, long = (_search_seconds(blocks, Path(folder)) for blocks in (24, 96))
    yield Target("The search of 192 layers over that of 48", long / short, "x", at_most=4.5)
