"""Edge convolution, and a network that finds a table's rows, columns and cells with it.

    features = EdgeConv(64)(x, mask)             # (B, N, 64) -> (B, N, 64)
    logits = TableNet()(images, boxes, mask)     # (B, N, N, 3): same row, column, cell
    html = GridNet.load(file).read(read_words("table.tsv")).to_html()

After Wang and others, "Dynamic Graph CNN for Learning on Point Clouds" (2019), and Qasim and
others, "Rethinking Table Recognition using Graph Neural Networks" (2019).
"""

from .grid_model import GridNet
from .grid_training import train_grids
from .grids import Grid, adjacency_f1
from .layer import EdgeConv, nearest_neighbours
from .model import RELATIONS, TableNet
from .reports import make_report_table
from .scoring import f1_scores, geometric_baseline, geometric_grid, predict
from .tables import Table, collate, make_table
from .training import train
from .words import Words, read_tables, read_words

__all__ = [
    "RELATIONS",
    "EdgeConv",
    "Grid",
    "GridNet",
    "Table",
    "TableNet",
    "Words",
    "adjacency_f1",
    "collate",
    "f1_scores",
    "geometric_baseline",
    "geometric_grid",
    "make_report_table",
    "make_table",
    "nearest_neighbours",
    "predict",
    "read_tables",
    "read_words",
    "train",
    "train_grids",
]
