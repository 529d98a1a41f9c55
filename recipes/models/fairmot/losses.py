"""Gaussian targets, the focal loss, the identity loss, and the learned balance between them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .model import STRIDE, Maps


class Targets(NamedTuple):
    """`heat` is (B, 1, h, w). The rest has a row for each object; `cells` is image, y, x."""

    heat: Tensor
    cells: Tensor
    size: Tensor
    offset: Tensor
    identity: Tensor


def make_targets(
    boxes: Sequence[Tensor], identities: Sequence[Tensor], shape: Sequence[int]
) -> Targets:
    """From each image's boxes (N, 4) and identities (N,), for maps of `shape` (h, w).

    Each object is a Gaussian that is exactly 1 in the cell of its centre. An identity of -1 means
    unlabelled. Raises ValueError for a box that is flat or has its centre outside the image.
    """
    height, width = shape
    corners = torch.cat(list(boxes)) / STRIDE
    centres, sizes = (corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]
    cells = centres.floor()
    if not ((cells >= 0) & (cells < cells.new_tensor([width, height])) & (sizes > 0)).all():
        raise ValueError("Every box needs x1 < x2, y1 < y2, and its centre inside the image")
    images = torch.cat([torch.full((len(one),), i) for i, one in enumerate(boxes)]).to(cells.device)
    x, y = cells.T[..., None, None]
    columns, rows = torch.arange(width).to(x), torch.arange(height).to(y)[:, None]
    variance = sizes.prod(1)[:, None, None] / 36
    # Far out, exp gives denormal numbers, which slow a CPU down many times.
    bumps = (-((columns - x) ** 2 + (rows - y) ** 2) / (2 * variance)).clamp(min=-20).exp()
    heat = bumps.new_zeros(len(boxes), height, width)
    heat.scatter_reduce_(0, images[:, None, None].expand_as(bumps), bumps, "amax")
    where = torch.column_stack([images, cells.flip(1).long()])
    return Targets(heat[:, None], where, sizes, centres - cells, torch.cat(list(identities)))


def focal_loss(logits: Tensor, heat: Tensor) -> Tensor:
    """Easy cells count little, and a false alarm counts less the nearer it is to a centre."""
    p, centre = logits.sigmoid(), heat == 1
    missed = (1 - p) ** 2 * F.logsigmoid(logits)
    imagined = (1 - heat) ** 4 * p**2 * F.logsigmoid(-logits)
    return -torch.where(centre, missed, imagined).sum() / centre.sum().clamp(min=1)


class JointLoss(nn.Module):
    """Detection and identity losses, each weighted by a learned uncertainty. Train this too.

    `embedding` is the length of the model's embeddings, and `identities` the number of people in
    the training data. Call it on the model's `maps` and the `targets` of `make_targets`.
    """

    def __init__(self, embedding: int, identities: int) -> None:
        super().__init__()
        self.classifier = nn.Linear(embedding, identities)
        self.scale = math.sqrt(2) * math.log(max(identities - 1, 2))
        self.log_variances = nn.Parameter(torch.tensor([-1.85, -1.05]))

    def forward(self, maps: Maps, targets: Targets) -> tuple[Tensor, Tensor]:
        """The loss to minimise, and its unweighted parts: detection, identity."""
        image, y, x = targets.cells.T
        size, offset, embedding = (head[image, :, y, x] for head in maps[1:])
        errors = 0.1 * (size - targets.size).abs() + (offset - targets.offset).abs()
        detection = focal_loss(maps.heat, targets.heat) + errors.sum() / max(errors.numel(), 1)

        logits = self.classifier(self.scale * F.normalize(embedding))
        wrong = F.cross_entropy(logits, targets.identity, ignore_index=-1, reduction="sum")
        identity = wrong / (targets.identity >= 0).sum().clamp(min=1)

        parts = torch.stack([detection, identity])
        total = (torch.exp(-self.log_variances) * parts + self.log_variances).sum() / 2
        return total, parts.detach()
