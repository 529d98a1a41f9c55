"""Shard a model over ranks with `fully_shard`, and keep checkpoints that any number can open.

    torchrun --nproc-per-node 4 -m fsdp checkpoints/
    python -m fsdp checkpoints/ --ranks 4

Put your own model and data in task.py. The loop is in script.py.
"""

from .checkpoint import load_checkpoint, save_checkpoint
from .memory import Memory, memory_of
from .sharding import shard

__all__ = ["Memory", "load_checkpoint", "memory_of", "save_checkpoint", "shard"]
