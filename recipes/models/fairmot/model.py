"""One backbone and four heads."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import DeformConv2d

from ...modules.saved_module import SavedModule
from .pretrained import TimmFeatures

STRIDE = 4
"""Pixels to a cell of the heads' maps."""


class Maps(NamedTuple):
    """The heads' outputs, each (B, C, H / 4, W / 4). Sizes and offsets are x then y, in cells."""

    heat: Tensor
    size: Tensor
    offset: Tensor
    identity: Tensor


class DeformableConv(nn.Module):
    """DCNv2: a 3 x 3 convolution that learns where each tap reads, and how much it counts."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.taps = nn.Conv2d(inputs, 3 * 9, 3, padding=1)
        self.conv = DeformConv2d(inputs, outputs, 3, padding=1)
        for parameter in self.taps.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        offsets, mask = self.taps(x).split([18, 9], 1)
        y: Tensor = self.conv(x, offsets, mask.sigmoid())
        return y


def _conv(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def _head(hidden: int, outputs: int, bias: float = 0.0) -> nn.Sequential:
    last = nn.Conv2d(hidden, outputs, 1)
    assert last.bias is not None
    nn.init.constant_(last.bias, bias)
    return nn.Sequential(nn.Conv2d(32, hidden, 1), nn.ReLU(inplace=True), last)


def _doubled(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2.0, mode="nearest")


class FairMOT(SavedModule):
    """Frames (B, 3, H, W) in [0, 1], with H and W multiples of 16, to `Maps`. Heat is in logits.

    `embedding` is the length of the vector that tells one person from another. `backbone` names a
    convolutional model of timm, such as "resnet18", to use in place of five small convolutions.
    `train` and `detect` resize frames by `scale` before the network sees them.
    """

    def __init__(
        self, *, embedding: int = 32, backbone: str = "", pretrained: bool = True, scale: float = 1
    ) -> None:
        # A saved file has all the weights, so loading it downloads nothing.
        super().__init__(embedding=embedding, backbone=backbone, pretrained=False, scale=scale)
        if not scale > 0:
            raise ValueError(f"scale must be above 0, not {scale}")
        self.embedding, self.scale = embedding, scale
        self.timm = (
            TimmFeatures(backbone, (32, 48, 48), pretrained=pretrained) if backbone else None
        )
        if self.timm is None:
            self.down4 = nn.Sequential(_conv(3, 16, stride=2), _conv(16, 32, stride=2))
            self.down8 = nn.Sequential(_conv(32, 48, stride=2), _conv(48, 48))
            self.down16 = _conv(48, 16, stride=2)
        self.deform = nn.Sequential(
            DeformableConv(48 if backbone else 16, 48), nn.BatchNorm2d(48), nn.ReLU()
        )
        self.up8 = _conv(48, 32)
        self.up4 = _conv(32, 32)
        # The heat map starts near "nothing here", or the empty cells would swamp the first steps.
        self.heat, self.size = _head(32, 1, bias=-3.0), _head(16, 2, bias=4.0)
        self.offset, self.identity = _head(16, 2, bias=0.5), _head(48, embedding)

    def backbone(self, frames: Tensor) -> Tensor:
        """Features at a quarter of the resolution, with coarser ones added in."""
        if self.timm is None:
            fine = self.down4(2 * frames - 1)
            middle = self.down8(fine)
            coarse = self.down16(middle)
        else:
            fine, middle, coarse = self.timm(frames)
        middle = self.up8(middle + _doubled(self.deform(coarse)))
        features: Tensor = self.up4(fine + _doubled(middle))
        return features

    def forward(self, frames: Tensor) -> Maps:
        x = self.backbone(frames)
        return Maps(self.heat(x), self.size(x), self.offset(x), self.identity(x))
