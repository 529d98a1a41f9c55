"""Real samples with labels, for the benchmarks of `quantize`.

IMAGES names a checkout of EliSchwartz/imagenet-sample-images, which has one photograph for each
class. SENTENCES names the folder of hutto_ICWSM_2014.tar.gz from cjhutto/vaderSentiment, whose
sentences Hutto and Gilbert had rated by people. Fashion-MNIST is Debian's dataset-fashion-mnist.
"""

import gzip
import os
import random
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn

_FASHION = Path("/usr/share/datasets/fashion-mnist")


def photographs() -> list[tuple[Image.Image, int]]:
    files = list(enumerate(sorted(Path(os.environ["IMAGES"]).glob("n*.JPEG"))))
    random.Random(26).shuffle(files)
    return [(Image.open(file).convert("RGB"), label) for label, file in files]


def sentences() -> list[tuple[str, int]]:
    """Product reviews and tweets that are clearly for or against."""
    found: dict[str, int] = {}
    for name in ("amazonReviewSnippets", "tweets"):
        text = Path(os.environ["SENTENCES"], f"{name}_GroundTruth.txt").read_text("utf-8")
        rows = (line.split("\t", 2) for line in text.splitlines() if line.count("\t") > 1)
        found |= {
            words: int(float(rating) > 0) for _, rating, words in rows if abs(float(rating)) > 0.5
        }
    return random.Random(26).sample(sorted(found.items()), len(found))


def fashion(part: str) -> tuple[Tensor, Tensor]:
    """`part` is "train" or "t10k"."""
    images, labels = (
        torch.frombuffer(bytearray(gzip.decompress(file.read_bytes())), dtype=torch.uint8)
        for file in sorted(_FASHION.glob(f"{part}-*.gz"))
    )
    return images[16:].view(-1, 1, 28, 28) / 255, labels[8:].long()


def trained(
    model: nn.Module, x: Tensor, labels: Tensor, steps: int, smoothing: float = 0
) -> nn.Module:
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=steps)
    for rows in torch.randint(len(x), (steps, 64)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(
            model(x[rows]), labels[rows], label_smoothing=smoothing
        ).backward()
        optimizer.step()
        schedule.step()
    return model.eval().requires_grad_(False)
