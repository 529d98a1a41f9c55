"""Train on stills, drawn or real. Nothing in training moves: tracking is not learned."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .losses import JointLoss, Targets, make_targets
from .model import FairMOT
from .sequences import Clip
from .stills import Stills
from .videos import TRAINING_IDENTITIES, training_frame

_BATCH = 4
_RATES = (6e-3, 2e-2, 6e-4)
"""For new weights, the loss's and timm's. A row of the loss's classifier seldom meets its identity,
and a pretrained backbone would forget what it knows at the others' pace."""


class Step(NamedTuple):
    """The two losses of one step, and the weight that each had been given."""

    detection: float
    identity: float
    detection_weight: float
    identity_weight: float


def train(model: FairMOT, steps: int, *, data: Sequence[Clip] | None = None) -> Iterator[Step]:
    """Train `model` on the clips of `data`, or else on drawn frames, and yield each step's losses.

    It takes one step for each item that you draw, and ends in eval mode.
    """
    if steps < 1:
        raise ValueError(f"steps must be at least 1, not {steps}")
    model.to(memory_format=torch.channels_last)  # quicker on CPUs
    device, rng = next(model.parameters()).device, np.random.default_rng([1, 0])
    real = None if data is None else Stills(data, model.scale)
    still, people = (real, real.identities) if real else (training_frame, TRAINING_IDENTITIES)
    joint = JointLoss(model.embedding, people).to(device)
    known = dict.fromkeys(model.timm.net.parameters() if model.timm else [])
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in model.parameters() if weight not in known]},
        {"params": joint.parameters(), "weight_decay": 0},
        {"params": list(known)},
    ]
    adam = torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0.05, fused=True)
    model.train()
    for step in range(steps):
        stills, boxes, identities = zip(*(still(rng) for _ in range(_BATCH)), strict=True)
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
