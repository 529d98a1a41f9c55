"""F1 over pairs of words, and a geometric baseline to beat."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .assembly import assemble
from .grids import Grid
from .model import RELATIONS, TableNet
from .tables import LINE, Table, collate
from .words import Words


@torch.no_grad()
def predict(model: TableNet, tables: Sequence[Table]) -> list[Tensor]:
    """For each of `tables`, bool (N, N, 3): whether two words share a row, a column and a cell.

    Raises RuntimeError unless `model` is in eval mode.
    """
    if model.training:
        raise RuntimeError("call .eval() first: predicting would change the batch statistics")
    device = next(model.parameters()).device
    inputs = ([tensor.to(device) for tensor in collate([table])[:3]] for table in tables)
    return [model(*tensors)[0].cpu() > 0 for tensors in inputs]


def f1_scores(
    predictions: Sequence[Tensor], tables: Sequence[Table], *, spanning_only: bool = False
) -> dict[str, float]:
    """The F1 score of `predictions` on `tables`, under the keys "row", "column" and "cell".

    It counts all pairs of two different words, or with `spanning_only` those with a word in a
    spanning cell.
    """
    hits, total = torch.zeros(3), torch.zeros(3)
    for predicted, table in zip(predictions, tables, strict=True):
        counted = table.spanning | (not spanning_only)
        pairs = (counted[:, None] | counted).triu(1)
        said, true = predicted[pairs], table.relations[pairs]
        hits += (said & true).sum(0)
        total += said.sum(0) + true.sum(0)
    return dict(zip(RELATIONS, (2 * hits / total).tolist(), strict=True))


def _level(boxes: Tensor) -> Tensor:
    """Undo the skew at which most words line up."""
    x, y = ((boxes[:, :2] + boxes[:, 2:]) / 2).T
    slopes = torch.linspace(-0.07, 0.07, 57)
    lined_up = torch.stack(
        [(1 - (h[:, None] - h).abs()).relu().sum() for h in y + slopes[:, None] * x]
    )
    return boxes + slopes[lined_up.argmax()] * torch.stack([-y, x, -y, x], 1)


def _gaps(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Horizontal and vertical, each (N, N), and negative where two boxes overlap."""
    gaps = boxes[:, None, :2] - boxes[:, 2:]
    across, down = torch.maximum(gaps, gaps.transpose(0, 1)).unbind(2)
    return across, down


def geometric_baseline(boxes: Tensor, *, space: float = 5.0, leading: float = 2.0) -> Tensor:
    """(N, N, 3) from boxes alone. Level the page; chain words closer than `space` along a line,
    or `leading` between lines, into cells; cells that overlap share a row or a column."""
    boxes = _level(boxes)
    across, down = _gaps(boxes)
    cell = ((across < space) & (down < -4)) | ((across < 0) & (down < leading))
    for _ in range(len(boxes).bit_length()):
        cell = cell.float() @ cell.float() > 0
    low = boxes[:, :2].where(cell[..., None], torch.inf).amin(1)
    high = boxes[:, 2:].where(cell[..., None], -torch.inf).amax(1)
    across, down = _gaps(torch.cat([low, high], 1))
    return torch.stack([down < 0, across < 0, cell], 2)


def geometric_grid(words: Words, *, space: float = 0.5, leading: float = -0.2) -> Grid:
    """The baseline's answers, assembled as the network's are. Distances are in a word's height."""
    boxes = (words.boxes - words.boxes[:, :2].amin(0).repeat(2)) * LINE / words.line
    said = geometric_baseline(boxes, space=LINE * space, leading=LINE * leading)
    return Grid.of(words, assemble(boxes, said))
