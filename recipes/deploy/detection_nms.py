"""Non-maximum suppression inside an ONNX graph, and boxes mapped back through a letterbox.

    image, placement = letterbox(photo, 640)
    found = BatchedNms()(*detector(image[None]))
    boxes_in_the_photo = placement.back(found["boxes"][0, : found["count"][0]])

Export it with the legacy exporter, which turns it into ONNX's own NonMaxSuppression.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

__all__ = ["BatchedNms", "Placement", "letterbox"]


class _Select(torch.autograd.Function):
    """The (image, class, box) of each survivor, for boxes (B, N, 4) and scores (B, C, N)."""

    @staticmethod
    def forward(
        ctx: Any, boxes: Tensor, scores: Tensor, most: int, iou: float, least: float
    ) -> Tensor:
        found = (scores > least).nonzero()
        image, label, box = found.unbind(1)
        # torchvision keeps groups apart by shifting their boxes, which float32 cannot afford.
        candidates = boxes[image, box].double(), scores[image, label, box].double()
        groups = image * scores.shape[1] + label
        return found[torchvision.ops.batched_nms(*candidates, groups, iou)]

    @staticmethod
    def symbolic(graph: Any, boxes: Any, scores: Any, *settings: float) -> Any:
        constants = (graph.op("Constant", value_t=torch.tensor([one])) for one in settings)
        return graph.op("NonMaxSuppression", boxes, scores, *constants)


class BatchedNms(nn.Module):
    """From boxes (batch, N, 4) as corners and scores (batch, N, classes) to the best survivors.

    Returns `count` (batch,), `boxes` (batch, most, 4), `scores` and `labels` (batch, most), best
    first. Rows beyond `count` are zero, with the label -1, so no shape depends on the picture.

    A box needs a score above `least_score`, and is dropped if it overlaps a better one of its class
    by more than `iou`. Raises ValueError for a threshold outside 0 to 1, or inputs without three
    axes.
    """

    def __init__(self, *, least_score: float = 0.25, iou: float = 0.5, most: int = 100) -> None:
        super().__init__()
        if not (0 <= least_score < 1 and 0 <= iou <= 1 and most >= 1):
            given = f"least_score={least_score}, iou={iou}, most={most}"
            raise ValueError(f"the thresholds lie between 0 and 1, and most is 1 or more: {given}")
        self.least_score, self.iou, self.most = float(least_score), float(iou), most

    def forward(self, boxes: Tensor, scores: Tensor) -> dict[str, Tensor]:
        if boxes.dim() != 3 or scores.dim() != 3:
            raise ValueError("boxes must be (batch, N, 4), and scores (batch, N, classes)")
        # ONNX puts the corners of a box in order, and torchvision does not.
        first, second = boxes.split(2, 2)
        boxes = torch.cat([first.minimum(second), first.maximum(second)], 2)
        scores = scores.transpose(1, 2)
        found = _Select.apply(boxes, scores, self.most, self.iou, self.least_score)
        image, label, box = found[:, 0], found[:, 1], found[:, 2]
        survivors = torch.zeros_like(scores).index_put(
            (image, label, box), scores[image, label, box]
        )
        best, places = F.pad(survivors.flatten(1), (0, self.most)).topk(self.most)
        is_real, count = best > 0, scores.shape[2]
        places = places * is_real
        chosen = boxes.gather(1, (places % count)[..., None].expand(-1, -1, 4))
        return {
            "count": is_real.sum(1),
            "boxes": chosen.where(is_real[..., None], 0),
            "scores": best,
            "labels": (places // count).where(is_real, -1),
        }


@dataclass(frozen=True)
class Placement:
    """Where a photograph of `size` lies in its letterbox. All pairs are (x, y)."""

    size: tuple[int, int]
    resized: tuple[int, int]
    corner: tuple[int, int]

    def back(self, boxes: Tensor) -> Tensor:
        """Corners (..., 4) in the letterbox, as corners in the photograph, and inside it."""
        size, resized, corner = (
            torch.tensor(pair * 2, device=boxes.device)
            for pair in (self.size, self.resized, self.corner)
        )
        return ((boxes - corner) * size / resized).clamp(min=0).minimum(size)


def letterbox(image: Tensor, side: int, *, fill: float = 0.45) -> tuple[Tensor, Placement]:
    """Fit a float image (channels, height, width) in the middle of a square, keeping its shape.

    It returns the square (channels, side, side), padded with `fill`, and the `Placement` that maps
    boxes back. Raises ValueError for any other kind of image, or a side below 1.
    """
    if image.dim() != 3 or not image.is_floating_point() or side < 1:
        raise ValueError(
            "letterbox takes one float image (channels, height, width), and a side above 0"
        )
    height, width = image.shape[1:]
    across, down = (max(round(one * side / max(height, width)), 1) for one in (width, height))
    resized = F.interpolate(image[None], (down, across), mode="bilinear", antialias=True)[0]
    left, top = (side - across) // 2, (side - down) // 2
    padded = F.pad(resized, (left, side - across - left, top, side - down - top), value=fill)
    return padded, Placement((width, height), (across, down), (left, top))
