"""What checkpointing every layer of a transformer saves in memory, and costs in time."""

import copy
from collections.abc import Iterator

import torch
from torch import nn

from benchmarks.measure import Target, median_seconds
from torchbook.recipes.training.activation_checkpointing import checkpoint_blocks
from torchbook.recipes.training.gpu_memory import measure_step


def run() -> Iterator[Target]:
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0, batch_first=True)
    plain, x = nn.TransformerEncoder(layer, 8), torch.randn(32, 128, 128)
    checkpoint_blocks(lean := copy.deepcopy(plain), nn.TransformerEncoderLayer)
    yield Target(
        "Peak memory over plain", measure_step(lean, x) / measure_step(plain, x), "x", at_most=0.4
    )
    seconds = median_seconds(
        {"plain": lambda: plain(x).mean().backward(), "lean": lambda: lean(x).mean().backward()}, 7
    )
    yield Target("Time over plain", seconds["lean"] / seconds["plain"], "x", at_most=1.5)
