"""From answers about pairs of words, which may contradict one another, to one consistent grid."""

import itertools

import torch
import torch.nn.functional as F
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform
from torch import Tensor


def _groups(together: Tensor) -> Tensor:
    """A label from 0 for each item. Groups join while most of their pairs belong together."""
    if len(together) == 1:
        return torch.zeros(1, dtype=torch.long)
    apart = squareform((1 - together).clamp(min=0).double().numpy(), checks=False)
    return torch.from_numpy(fcluster(linkage(apart, "average"), 0.5, "distance")).long() - 1


def _averaging(labels: Tensor) -> Tensor:
    """(groups, N): the product with it is each group's mean."""
    return F.normalize(F.one_hot(labels).T.float(), p=1)


def _lanes(
    together: Tensor, crosswise: Tensor, centres: Tensor
) -> tuple[list[int], list[list[bool]]]:
    """Each cell's own row in order of position, and the rows that it shares. Columns likewise."""
    # Two cells side by side are strong evidence of two columns, whatever a heading over both says.
    labels = _groups(together - 2 * crosswise * (1 - together))
    middles = torch.stack([centres[labels == label].median() for label in labels.unique()])
    labels = middles.argsort(stable=True).argsort()[labels]
    return labels.tolist(), (together @ _averaging(labels).T > 0.5).tolist()


def assemble(boxes: Tensor, probabilities: Tensor) -> Tensor:
    """Each word's place (N, 4): its first row and column, and one past the last of each.

    `probabilities` (N, N, 3) say whether two words share a row, a column and a cell. Words are
    grouped into cells, and cells into rows and columns. Cells in the same slot become one. A cell
    then spreads over the rows and columns that it also shares, as far as their slots are free.
    """
    cell_of = _groups(probabilities[..., 2].float())
    mean = _averaging(cell_of)
    centres = mean @ (boxes[:, :2] + boxes[:, 2:]).float()
    same_row, same_column = (mean @ probabilities[..., axis].float() @ mean.T for axis in (0, 1))
    rows, in_rows = _lanes(same_row, same_column, centres[:, 1])
    columns, in_columns = _lanes(same_column, same_row, centres[:, 0])
    homes = list(zip(rows, columns, strict=True))
    largest_first = cell_of.bincount().argsort(descending=True, stable=True).tolist()
    taken, places = set(homes), dict[tuple[int, int], list[int]]()
    for cell in largest_first:
        if (home := homes[cell]) in places:
            continue
        spans = [range(home[0], home[0] + 1), range(home[1], home[1] + 1)]
        for axis, step in itertools.product((1, 0), (-1, 1)):
            shared = (in_rows, in_columns)[axis][cell]
            while True:
                lane = spans[axis].stop if step > 0 else spans[axis].start - 1
                slots = {(other, lane) if axis else (lane, other) for other in spans[1 - axis]}
                if not 0 <= lane < len(shared) or not shared[lane] or slots & taken:
                    break
                taken |= slots
                spans[axis] = range(min(lane, spans[axis].start), max(lane + 1, spans[axis].stop))
        places[home] = [spans[0].start, spans[1].start, spans[0].stop, spans[1].stop]
    return torch.tensor([places[home] for home in homes])[cell_of]
