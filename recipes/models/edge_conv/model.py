"""From an image and its word boxes to which words share a row, a column or a cell."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from ...tensors.gather_nd import gather_nd
from .layer import EdgeConv, nearest_neighbours

RELATIONS = ("row", "column", "cell")
STRIDE = 8
_GAIN = 32.0
"""A gap between words is a hundredth of the page: too faint for fresh weights, unless scaled up."""


def features_at_centres(maps: Tensor, boxes: Tensor, stride: int = STRIDE) -> Tensor:
    """maps (B, C, h, w), boxes (B, N, 4) in the image's pixels -> (B, N, C)"""
    x, y = ((boxes[..., :2] + boxes[..., 2:]) / (2 * stride)).long().unbind(2)
    places = torch.stack([y.clamp(0, maps.shape[2] - 1), x.clamp(0, maps.shape[3] - 1)], 2)
    return gather_nd(maps.permute(0, 2, 3, 1), places, batch_dims=1)


def _block(inputs: int, outputs: int, kernel: int, stride: int, dilation: int = 1) -> nn.Sequential:
    padding = dilation * (kernel - 1) // 2
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class Backbone(nn.Module):
    """(B, 1, H, W) -> (B, 32, H / 8, W / 8). The coarse branch sees as far as a cell's rules."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(nn.AvgPool2d(2), _block(1, 8, 4, 2), _block(8, 16, 4, 2))
        self.coarse = nn.Sequential(
            _block(16, 24, 4, 2), _block(24, 24, 3, 1, 2), _block(24, 16, 3, 1, 4)
        )

    def forward(self, images: Tensor) -> Tensor:
        fine = self.fine(1 - images)
        return torch.cat([fine, F.interpolate(self.coarse(fine), fine.shape[2:])], 1)


class PairClassifier(nn.Module):
    """Dense layers on [features of i, features of j, box i - box j], for every i and j."""

    def __init__(self, features: int, width: int = 64) -> None:
        super().__init__()
        self.features = features
        self.first = nn.Linear(2 * features + 4, width)
        self.rest = nn.Sequential(
            nn.ReLU(inplace=True),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, len(RELATIONS)),
        )
        nn.init.normal_(self.first.weight[:, -4:], std=0.3)

    def describe(self, nodes: Tensor, boxes: Tensor) -> Tensor:
        """The first layer's output (B, N, N, width), as a sum of one term for i and one for j."""
        on_i, on_j, on_boxes = self.first.weight.split([self.features, self.features, 4], 1)
        place = F.linear(_GAIN * boxes, on_boxes)
        as_i, as_j = F.linear(nodes, on_i, self.first.bias) + place, F.linear(nodes, on_j) - place
        return as_i[:, :, None] + as_j[:, None]

    def forward(self, nodes: Tensor, boxes: Tensor) -> Tensor:
        """nodes (B, N, features), boxes (B, N, 4) over width or height -> (B, N, N, 3)"""
        logits: Tensor = self.rest(self.describe(nodes, boxes))
        return logits + logits.transpose(1, 2)  # the relations are symmetric


class Placeless(nn.Module):
    """Zeroes the weights on the centre's own position: a table is the same anywhere on the page."""

    def forward(self, weight: Tensor) -> Tensor:
        return F.pad(weight[:, 4:], (4, 0))


class TableNet(nn.Module):
    """Tells which words of a table share a row, a column or a cell, from its image and their boxes.

    It has so many EdgeConv `layers`, each over `k` neighbours. A call raises ValueError for inputs
    of other shapes than `forward` names.
    """

    def __init__(self, *, k: int = 30, layers: int = 2) -> None:
        super().__init__()
        self.k, self.backbone = k, Backbone()
        own = 2 + 32  # a box's size, and the image feature
        self.layers = nn.ModuleList(EdgeConv(4 + own + 64 * i, k=k) for i in range(layers))
        self.norms = nn.ModuleList(nn.LayerNorm(64) for _ in range(layers))
        self.pairs = PairClassifier(own + 64 * layers)
        for layer in self.layers:
            register_parametrization(cast(EdgeConv, layer).dense[0], "weight", Placeless())

    def vertices(
        self, images: Tensor, boxes: Tensor, mask: Tensor, k: int
    ) -> tuple[Tensor, Tensor]:
        """The features of each word (B, N, F), and its box over the image's width and height."""
        boxes = boxes.masked_fill(~mask[..., None], 0)
        seen = features_at_centres(self.backbone(images), boxes)
        x1, y1, x2, y2 = boxes.unbind(2)
        height, width = images.shape[2:]
        boxes = torch.stack([x1 / width, y1 / height, x2 / width, y2 / height], 2)
        nodes = torch.cat([_GAIN * (boxes[..., 2:] - boxes[..., :2]) - 1.5, seen], 2)
        for layer, norm in zip(self.layers, self.norms, strict=True):
            x = torch.cat([_GAIN * boxes, nodes], 2)
            learned = layer(x, mask, nearest_neighbours(x, mask, k=k))
            nodes = torch.cat([nodes, 0.5 * norm(learned)], 2)
        return nodes, boxes

    def forward(self, images: Tensor, boxes: Tensor, mask: Tensor) -> Tensor:
        """Logits (B, N, N, 3) for same row, column and cell; -1e4 for a pair with padding.

        images (B, 1, H, W) are dark on light, in [0, 1]. boxes (B, N, 4) are x1, y1, x2, y2 in
        pixels, in any order. mask (B, N) is True for real boxes.
        """
        if images.dim() != 4 or images.shape[1] != 1:
            raise ValueError(f"images must be (B, 1, H, W), not {tuple(images.shape)}")
        if boxes.dim() != 3 or boxes.shape[0] != images.shape[0] or boxes.shape[2] != 4:
            raise ValueError(f"boxes must be ({images.shape[0]}, N, 4), not {tuple(boxes.shape)}")
        if mask.dtype != torch.bool or mask.shape != boxes.shape[:2]:
            raise ValueError(f"mask must be bool {tuple(boxes.shape[:2])}, True for real boxes")
        logits: Tensor = self.pairs(*self.vertices(images, boxes, mask, self.k))
        return logits.masked_fill(~(mask[:, :, None] & mask[:, None])[..., None], -1e4)
