"""Train `GridNet` on generated tables, and on real ones among them."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from .cues import Cues
from .grid_model import GridNet
from .muon import MuonAndAdam
from .reports import make_report_table
from .tables import relations_of
from .words import Words

_ADAM_LR, _MUON_LR = 3e-3, 0.01
_TABLES, _STRANGERS, _WITHOUT_IMAGE, _REAL = 2, 12, 0.25, 0.3


def _varied(words: Words, rng: random.Random) -> Words:
    """With boxes of another height, as another program would draw them, and at times no image."""
    shrink = words.line * rng.uniform(-0.05, 0.1) * torch.tensor([0, 1, 0, -1])
    tall = words.boxes[:, 3:] - words.boxes[:, 1:2] > words.line / 2
    image = None if rng.random() < _WITHOUT_IMAGE else words.image
    return replace(words, boxes=words.boxes + tall * shrink, image=image)


def _loss(model: GridNet, words: Words, generator: torch.Generator) -> Tensor:
    """Over each word's neighbours and a few others, since most far pairs are easy."""
    assert words.cells is not None
    cues, count = Cues(words), len(words.texts)
    nodes, heard = model.vertices(cues)
    others = torch.cat([heard, torch.randint(count, (count, _STRANGERS), generator=generator)], 1)
    chosen = torch.zeros(count, count, dtype=torch.bool).scatter_(1, others, True)
    i, j = (chosen | chosen.T).triu(1).nonzero().T
    truth = relations_of(words.cells)[i, j].to(nodes)
    logits = model.pairs(cues, nodes, i, j)
    return F.binary_cross_entropy_with_logits(logits, truth, reduction="sum") / max(len(i), 1)


def train_grids(model: GridNet, steps: int, *, data: Sequence[Words] = ()) -> Iterator[float]:
    """Train `model`, and yield the loss of each step. It ends in eval mode.

    It takes one step for each item that you draw. Three in ten tables come from `data`, if there
    are any. Raises ValueError if one of them has no labels.
    """
    if steps < 1:
        raise ValueError(f"steps must be at least 1, not {steps}")
    if any(words.cells is None for words in data):
        raise ValueError("every table to train on needs the row and column of its words")
    rng, generator = random.Random(0), torch.Generator().manual_seed(0)
    optimizer = MuonAndAdam(model, _MUON_LR, _ADAM_LR)
    model.train()
    for step in range(steps):
        tables = [
            rng.choice(data) if data and rng.random() < _REAL else make_report_table(number)
            for number in range(step * _TABLES, (step + 1) * _TABLES)
        ]
        loss = torch.stack([_loss(model, _varied(one, rng), generator) for one in tables]).mean()
        model.zero_grad()
        loss.backward()
        optimizer.step(step, steps)
        yield loss.item()
    model.eval()
