"""How much memory a training step needs, and what an out-of-memory message says."""

from .estimate import MemoryEstimate, NeedsRealStep, estimate_step
from .measure import Measurements, measure_step, measure_up_to
from .oom import OomReading, read_oom

__all__ = [
    "Measurements",
    "MemoryEstimate",
    "NeedsRealStep",
    "OomReading",
    "estimate_step",
    "measure_step",
    "measure_up_to",
    "read_oom",
]
