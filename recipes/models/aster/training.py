"""Train on freshly rendered strings."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .alphabet import END, encode
from .decoder import Decoder
from .model import COLUMNS, FEATURES, Aster, reverse
from .rendering import WordRenderer, Words

_WEIGHTS = {"attention": 1.0, "ctc": 1.0, "points": 30.0}


def _decoder_loss(decoder: Decoder, features: Tensor, tokens: Tensor) -> Tensor:
    """Over each string and its first END."""
    padding = (tokens == END).cumsum(1) > 1
    return F.nll_loss(decoder(features, tokens)[0].mT, tokens.masked_fill(padding, -100))


def losses(model: Aster, ctc_head: nn.Module, words: Words) -> dict[str, Tensor]:
    """The paper has "attention" alone. The other two let a small model learn in minutes."""
    device = model.rectifier.border.device
    tokens = encode(words.texts).to(device)
    rectified, points = model.rectifier(words.images.to(device))
    features = model.encoder(rectified)
    ahead = _decoder_loss(model.left_to_right, features, tokens)
    back = _decoder_loss(model.right_to_left, features, reverse(tokens))
    per_column, lengths = ctc_head(features).log_softmax(2).transpose(0, 1), (tokens != END).sum(1)
    return {
        "attention": (ahead + back) / 2,
        "ctc": F.ctc_loss(per_column, tokens, torch.full_like(lengths, COLUMNS), lengths, END),
        "points": F.l1_loss(points, words.points.to(device)),
    }


def train(
    model: Aster, renderer: WordRenderer, steps: int, *, batch_size: int = 32, lr: float = 4e-3
) -> Iterator[dict[str, float]]:
    """Train `model` on words from `renderer`, and yield the losses of each step by name.

    It takes one of its `steps` for each item that you draw, on `batch_size` images, and ends in
    eval mode. `lr` is the highest learning rate. Raises ValueError for fewer than one step.
    """
    if steps < 1:
        raise ValueError(f"steps must be at least 1, not {steps}")
    model.to(memory_format=torch.channels_last)  # quicker on CPUs
    ctc_head = nn.Linear(FEATURES, END + 1).to(model.rectifier.border.device)
    parameters = [*model.parameters(), *ctc_head.parameters()]
    optimizer = torch.optim.AdamW(parameters, lr, (0.9, 0.98), weight_decay=0.05, fused=True)
    model.train()
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = lr * min(
            20 * (step + 1) / steps, 1, 1.5 * (1 - step / steps)
        )
        parts = losses(model, ctc_head, renderer.sample(batch_size))
        optimizer.zero_grad()
        torch.stack([_WEIGHTS[name] * loss for name, loss in parts.items()]).sum().backward()
        optimizer.step()
        yield {name: loss.item() for name, loss in parts.items()}
    model.eval()
