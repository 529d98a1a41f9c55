"""From the heads' maps to boxes and embeddings."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .boxes import Detections
from .model import STRIDE, FairMOT, Maps

THRESHOLD = 0.45


@torch.no_grad()
def decode(maps: Maps, *, threshold: float = THRESHOLD, limit: int = 500) -> list[Detections]:
    """For each image, the `limit` highest peaks of the heat map that reach `threshold`.

    `maps` is what `FairMOT` returns. Boxes are x1, y1, x2, y2 in pixels, and embeddings have length
    1.
    """
    peaks = (maps.heat == F.max_pool2d(maps.heat, 3, 1, 1)) & (maps.heat.sigmoid() >= threshold)
    found = []
    for is_peak, heat, size, offset, identity in zip(peaks, *maps, strict=True):
        cells = is_peak[0].nonzero()
        scores, best = heat[is_peak].sigmoid().topk(min(limit, len(cells)))
        y, x = cells[best].T
        centres = torch.stack([x, y], 1) + offset[:, y, x].T
        halves = size[:, y, x].T.clamp(min=1 / STRIDE) / 2
        boxes = STRIDE * torch.cat([centres - halves, centres + halves], 1)
        embeddings = F.normalize(identity[:, y, x].T)
        found.append(Detections(*(one.cpu().numpy() for one in (boxes, scores, embeddings))))
    return found


@torch.no_grad()
def detect(model: FairMOT, frames: Tensor, *, threshold: float = THRESHOLD) -> list[Detections]:
    """The detections in each of `frames`, which are (T, 3, H, W) uint8.

    Boxes are in the frames' own pixels, whatever the model's `scale`. Raises ValueError for other
    frames, or a model in training mode.
    """
    if frames.dtype != torch.uint8 or frames.dim() != 4 or frames.shape[1] != 3:
        raise ValueError(f"frames must be (T, 3, H, W) uint8, not {frames.shape} {frames.dtype}")
    if model.training:
        raise ValueError("Call model.eval() first, or frames would affect one another")
    height, width = (max(1, round(side * model.scale)) for side in frames.shape[2:])
    back = np.array([frames.shape[3] / width, frames.shape[2] / height] * 2, np.float32)
    found = []
    for batch in frames.split(max(1, 2**18 // (height * width))):
        resized = F.interpolate(batch.float(), (height, width), mode="bilinear", antialias=True)
        padded = F.pad(resized, (0, -width % 16, 0, -height % 16), value=128)
        padded = padded.to(next(model.parameters()).device, memory_format=torch.channels_last)
        found += decode(model(padded / 255), threshold=threshold)
    return [one._replace(boxes=one.boxes * back) for one in found]
