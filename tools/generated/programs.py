"""A model that decides or remembers, as plain data from which its source file is written."""

import math
import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from random import Random

import torch
from torch import nn

from tools.generated.decisions import DECISIONS, Block
from tools.generated.memories import HARMFUL, HARMLESS

_PLAIN: dict[str, Callable[[Random], Block]] = {
    "linear": lambda _: Block("h = self.fc_N(h)", "self.fc_N = nn.Linear(8, 8)"),
    "residual": lambda _: Block("h = h + self.fc_N(h).relu()", "self.fc_N = nn.Linear(8, 8)"),
}
BLOCKS = _PLAIN | DECISIONS | HARMFUL | HARMLESS
_FILE = """\
import collections, dataclasses, itertools, logging, types
import numpy as np
import torch
from torch import nn
{top}
class Model(nn.Module):
    def __init__(self):
        super().__init__()
{init}
        self.head = nn.Linear(8, 8)
    def forward(self, h):
{forward}
        return self.head(h) + h
"""


@dataclass(frozen=True)
class Program:
    """`layers` are kinds of block, each with the seed of its choices."""

    seed: int
    layers: tuple[tuple[str, int], ...]
    exporter: str

    @property
    def blocks(self) -> list[Block]:
        return [BLOCKS[kind](Random(seed)) for kind, seed in self.layers]

    @property
    def paths(self) -> float:
        return math.prod(block.paths or math.inf for block in self.blocks)

    @property
    def shows_after(self) -> int:
        """0 if it has no harmful state."""
        return max(block.shows_after or 0 for block in self.blocks)

    def source(self) -> str:
        def part(name: str, depth: int) -> str:
            texts = (getattr(block, name).strip() for block in self.blocks)
            numbered = (re.sub(r"_N\b", f"_{n}", text) for n, text in enumerate(texts) if text)
            return textwrap.indent("\n".join(numbered), " " * depth)

        return _FILE.format(top=part("top", 0), init=part("init", 8), forward=part("forward", 8))

    def build(self, file: Path) -> nn.Module:
        """A new model, with globals and classes of its own, whose source is `file`."""
        file.write_text(self.source())
        scope = {"__name__": __name__}
        exec(compile(file.read_text(), file, "exec"), scope)
        torch.manual_seed(self.seed)
        model: nn.Module = scope["Model"]()  # type: ignore[operator]
        return model.eval()


def generate_program(seed: int) -> Program:
    """Up to three decisions among plain layers. Half have state, which in half of those harms."""
    random = Random(seed)
    memories = [[], [], list(HARMFUL), list(HARMLESS)][seed % 4]
    kinds = [random.choice(memories)] if memories else []
    kinds += random.choices(list(DECISIONS), k=random.choice([0, 0, 1] if kinds else [1, 1, 2, 3]))
    kinds += random.choices(list(_PLAIN), k=random.randint(0, 2))
    random.shuffle(kinds)
    layers = tuple((kind, random.randrange(1000)) for kind in kinds)
    return Program(seed, layers, "dynamo" if random.random() < 0.5 else "legacy")
