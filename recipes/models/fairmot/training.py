"""Train on freshly generated stills. Nothing in training moves: tracking is not learned."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from .losses import JointLoss, Targets, make_targets
from .model import FairMOT
from .videos import TRAINING_IDENTITIES, training_frame

_BATCH = 4
_RATES = (6e-3, 2e-2)
"""The network's, and the loss's: a row of the classifier seldom meets its identity."""


class Step(NamedTuple):
    """The two losses of one step, and the weight that each had been given."""

    detection: float
    identity: float
    detection_weight: float
    identity_weight: float


def train(model: FairMOT, steps: int) -> Iterator[Step]:
    """Train `model` on drawn frames, and yield the losses of each step. It ends in eval mode.

    It takes one of its `steps` for each item that you draw. Raises ValueError for fewer than one.
    """
    if steps < 1:
        raise ValueError(f"steps must be at least 1, not {steps}")
    model.to(memory_format=torch.channels_last)  # quicker on CPUs
    device, rng = next(model.parameters()).device, np.random.default_rng([1, 0])
    joint = JointLoss(model.embedding, TRAINING_IDENTITIES).to(device)
    groups: list[dict[str, Any]] = [
        {"params": model.parameters()},
        {"params": joint.parameters(), "weight_decay": 0},
    ]
    adam = torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0.05, fused=True)
    model.train()
    for step in range(steps):
        stills, boxes, identities = zip(*(training_frame(rng) for _ in range(_BATCH)), strict=True)
        frames = torch.stack(stills).to(device, memory_format=torch.channels_last)
        maps = model(frames / 255)
        targets = make_targets(boxes, identities, maps.heat.shape[2:])
        loss, parts = joint(maps, Targets(*(tensor.to(device) for tensor in targets)))
        weights = torch.exp(-joint.log_variances).tolist()
        adam.zero_grad()
        loss.backward()
        for group, rate in zip(adam.param_groups, _RATES, strict=True):
            group["lr"] = rate * min(40 * (step + 1) / steps, 1 - step / steps)
        adam.step()
        yield Step(*parts.tolist(), *weights)
    model.eval()
