"""Any picture of one word, as the network takes it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .rectifier import INPUT_SIZE


def prepare(image: Tensor, *, colour: bool = False) -> Tensor:
    """One `image` as `Aster` reads it: (1, 1, 64, 256) in [-1, 1], or 3 channels in colour.

    It must be (1 or 3, H, W), of uint8 or of floats in [0, 1], or ValueError is raised.
    """
    if image.dim() != 3 or len(image) not in (1, 3) or not image.numel():
        raise ValueError(f"image must be (1 or 3, height, width), not {tuple(image.shape)}")
    image = image / 255 if image.dtype == torch.uint8 else image.float()
    if not ((image >= 0) & (image <= 1)).all():
        span = f"{image.min():g} to {image.max():g}"
        raise ValueError(f"image must be uint8, or floats in [0, 1]; its values run from {span}")
    if colour:
        image = image.expand(3, -1, -1)
    elif len(image) == 3:
        image = (image * image.new_tensor([0.299, 0.587, 0.114])[:, None, None]).sum(0, True)
    resized: Tensor = F.interpolate(image[None], INPUT_SIZE, mode="bilinear", antialias=True)
    return (2 * resized - 1).clamp(-1, 1)
