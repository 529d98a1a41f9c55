"""Resume a run bit for bit, and find the first step and tensor at which two runs part.

seed_everything(0)
loader = ResumableLoader(dataset, 32, num_workers=4)
run = {"model": model, "optimizer": optimizer, "loader": loader}
if path.exists():
    load_run(path, **run)
while loader.epoch < epochs:
    for batch in loader:
        ...  # your step
        save_run(path, **run)
"""

from .checkpoint import load_run, save_run
from .generators import seed_everything
from .loader import ResumableLoader
from .recording import Difference, first_difference, record

__all__ = [
    "Difference",
    "ResumableLoader",
    "first_difference",
    "load_run",
    "record",
    "save_run",
    "seed_everything",
]
