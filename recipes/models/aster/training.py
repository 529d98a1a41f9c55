"""Train on freshly rendered strings, and on real crops among them."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .crops import Crops
from .decoder import Decoder
from .model import COLUMNS, FEATURES, Aster, reverse
from .rendering import WordRenderer, Words
from .wear import jostled, worn

_WEIGHTS = {"attention": 1.0, "ctc": 1.0, "points": 30.0}
_GENERATED_FIRST = 0.4
"""Shown from the start, a few hundred crops would be learned by heart before they can be read."""


def _decoder_loss(decoder: Decoder, features: Tensor, tokens: Tensor) -> Tensor:
    """Over each string and its first end."""
    padding = (tokens == decoder.end).cumsum(1) > 1
    return F.nll_loss(decoder(features, tokens)[0].mT, tokens.masked_fill(padding, -100))


def losses(model: Aster, ctc_head: nn.Module, words: Words) -> dict[str, Tensor]:
    """The paper has "attention" alone. The other two let a small model learn in minutes."""
    device, end = model.rectifier.border.device, model.alphabet.end
    tokens = model.alphabet.encode(words.texts).to(device)
    rectified, points = model.rectifier(words.images.to(device))
    features = model.encoder(rectified)
    ahead = _decoder_loss(model.left_to_right, features, tokens)
    back = _decoder_loss(model.right_to_left, features, reverse(tokens, end))
    per_column, lengths = ctc_head(features).log_softmax(2).transpose(0, 1), (tokens != end).sum(1)
    columns, outlined = torch.full_like(lengths, COLUMNS), words.points.to(device)
    return {
        "attention": (ahead + back) / 2,
        "ctc": F.ctc_loss(per_column, tokens, columns, lengths, end, zero_infinity=True),
        "points": F.l1_loss(points[: len(outlined)], outlined),
    }


def _with_crops(words: Words, crops: Crops, count: int, generator: torch.Generator) -> Words:
    """Real crops come last, since they have no outline to add to `points`."""
    rows = torch.randint(len(crops), (count,), generator=generator).tolist()
    real = crops.select(rows)
    images = torch.cat([words.images, worn(jostled(real.images, generator), generator)])
    return words._replace(images=images, texts=words.texts + real.texts)


def train(
    model: Aster,
    renderer: WordRenderer,
    steps: int,
    *,
    data: Crops | None = None,
    batch_size: int = 32,
    lr: float = 4e-3,
) -> Iterator[dict[str, float]]:
    """Train `model` on words from `renderer`, and yield the losses of each step by name.

    It takes one step for each item that you draw, and ends in eval mode. With `data`, half of each
    batch is real crops after the first 40% of the steps. `lr` is the highest learning rate.
    """
    if steps < 1:
        raise ValueError(f"steps must be at least 1, not {steps}")
    if renderer.channels != model.channels or (data and data.pixels.shape[1] != model.channels):
        raise ValueError("the model and its images must all be grey, or all be in colour")
    if data is not None:
        if not len(data):
            raise ValueError("there is no crop to train on")
        model.alphabet.encode(data.texts)
    generator = torch.Generator().manual_seed(0)
    model.to(memory_format=torch.channels_last)  # quicker on CPUs
    ctc_head = nn.Linear(FEATURES, model.alphabet.end + 1).to(model.rectifier.border.device)
    parameters = [*model.parameters(), *ctc_head.parameters()]
    optimizer = torch.optim.AdamW(parameters, lr, (0.9, 0.98), weight_decay=0.05, fused=True)
    model.train()
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = lr * min(
            20 * (step + 1) / steps, 1, 1.5 * (1 - step / steps)
        )
        real = batch_size // 2 if data and step >= _GENERATED_FIRST * steps else 0
        words = renderer.sample(batch_size - real)
        if data and real:
            words = _with_crops(words, data, real, generator)
        parts = losses(model, ctc_head, words)
        optimizer.zero_grad()
        torch.stack([_WEIGHTS[name] * loss for name, loss in parts.items()]).sum().backward()
        optimizer.step()
        yield {name: loss.item() for name, loss in parts.items()}
    model.eval()
