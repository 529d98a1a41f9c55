"""Train on freshly generated tables."""

import itertools
import random
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .model import TableNet
from .muon import MuonAndAdam
from .tables import Batch, collate, make_table

_BATCH, _POOL = 4, 32
_WEIGHTS = (1.0, 1.5, 2.0)
"""Row, column and cell."""
_ADAM_LR, _MUON_LR = 4e-3, 0.015
_FIRST_K = 8


def _batches(pool: int) -> Iterator[Batch]:
    """Tables of like size go together, so that little is padding, and each batch serves twice."""
    numbers, rng = itertools.count(), random.Random(0)
    while True:
        tables = [make_table(next(numbers)) for _ in range(pool * _BATCH)]
        tables.sort(key=lambda table: len(table.boxes))
        batches = [collate(tables[i : i + _BATCH]) for i in range(0, len(tables), _BATCH)]
        yield from rng.sample(batches, pool) + rng.sample(batches, pool)


def pair_loss(logits: Tensor, relations: Tensor, mask: Tensor) -> Tensor:
    """Binary cross-entropy, averaged over pairs of two different, real words."""
    pairs = (mask[:, :, None] & mask[:, None]).triu(1)
    weights = pairs[..., None] * logits.new_tensor(_WEIGHTS)
    total = F.binary_cross_entropy_with_logits(logits, relations.float(), weights, reduction="sum")
    return total / pairs.sum().clamp(min=1)


def _layout_loss(guesses: Tensor, batch: Batch) -> Tensor:
    """An aid: each word also guesses how far its cell reaches, and the page's skew."""
    skew = batch.skew[:, None, None].expand(-1, guesses.shape[1], 1)
    targets = torch.cat([(batch.margins / 8 + 0.5).log(), skew / 2], 2)
    return F.smooth_l1_loss(guesses[batch.mask], targets[batch.mask], beta=0.2)


def train(model: TableNet, steps: int) -> Iterator[float]:
    """Train `model` on drawn tables, and yield the pair loss of each step. It ends in eval mode.

    It takes one of its `steps` for each item that you draw. To save time, the first half use 8
    neighbours, and k then grows to the model's own. Raises ValueError for fewer than one step.
    """
    if steps < 1:
        raise ValueError(f"steps must be at least 1, not {steps}")
    model.to(memory_format=torch.channels_last)  # quicker on CPUs
    device = next(model.parameters()).device
    layout_head = nn.Linear(model.pairs.features, 5).to(device)
    optimizer = MuonAndAdam(model, _MUON_LR, _ADAM_LR, layout_head.parameters())
    model.train()
    for step, tensors in enumerate(itertools.islice(_batches(min(_POOL, steps // 2 + 1)), steps)):
        batch = Batch(*(tensor.to(device) for tensor in tensors))
        growth = min(max((step / steps - 0.5) / 0.3, 0), 1)
        k = min(round(_FIRST_K + growth * (model.k - _FIRST_K)), model.k)
        nodes, boxes = model.vertices(batch.images, batch.boxes, batch.mask, k)
        loss = pair_loss(model.pairs(nodes, boxes), batch.relations, batch.mask)
        model.zero_grad()
        layout_head.zero_grad()
        (loss + _layout_loss(layout_head(nodes), batch)).backward()
        optimizer.step(step, steps)
        yield loss.item()
    model.eval()
