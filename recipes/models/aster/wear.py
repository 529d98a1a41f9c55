"""What a camera does to a crop. Images are (N, C, 64, 256) in [-1, 1]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .rectifier import INPUT_SIZE

_LOW_RESOLUTIONS = [INPUT_SIZE, (40, 128), (28, 80), (20, 64)]


def _between(low: float, high: float, generator: torch.Generator, *shape: int) -> Tensor:
    return torch.empty(shape).uniform_(low, high, generator=generator)


def jostled(images: Tensor, generator: torch.Generator) -> Tensor:
    """Each one a little turned, sheared, scaled and shifted, as by another detector."""
    most = torch.tensor([[0.05, 0.06, 0.03], [0.15, 0.15, 0.1]])
    wider = torch.tensor([[1.03, 0, 0], [0, 1, 0]])  # so that no symbol is cut off at the sides
    theta = wider + most * _between(-1, 1, generator, len(images), 2, 3)
    grid = F.affine_grid(theta, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def worn(images: Tensor, generator: torch.Generator) -> Tensor:
    """With less resolution, noise, and another exposure and white balance."""
    results = []
    for part, size in zip(images.tensor_split(4), _LOW_RESOLUTIONS, strict=True):
        count, channels = part.shape[:2]
        small = F.interpolate(part, size, mode="bilinear", antialias=True) if count else part
        gain = 1.15 - _between(0, 0.9, generator, count, 1, 1, 1) ** 2
        light = (1.15 - gain) * _between(-1, 1, generator, count, 1, 1, 1)
        light = light + _between(-0.15, 0.15, generator, count, channels, 1, 1)
        noise = _between(-1, 1, generator, count, 1, *small.shape[2:])
        light = light + gain * noise * _between(0, 0.15, generator, count, 1, 1, 1)
        small = torch.addcmul(light, small, gain).clamp_(-1, 1)
        results.append(F.interpolate(small, INPUT_SIZE, mode="bilinear"))
    return torch.cat(results)
