"""Data-parallel training that resumes exactly, on one node or many.

    torchrun --nproc-per-node 4 -m ddp data.csv --checkpoint run.pt
    python -m ddp data.csv --checkpoint run.pt --ranks 4

Put your own data and model in task.py. The loop is in training.py.
"""

# Needs from pip: numpy

from .checkpoint import CheckpointError, sole_run
from .ranks import RankError, launch, torchrun_group
from .table import DataError, read_table
from .task import train_on_table
from .training import Epoch, Result, Settings, evaluate, train

__all__ = [
    "CheckpointError",
    "DataError",
    "Epoch",
    "RankError",
    "Result",
    "Settings",
    "evaluate",
    "launch",
    "read_table",
    "sole_run",
    "torchrun_group",
    "train",
    "train_on_table",
]
