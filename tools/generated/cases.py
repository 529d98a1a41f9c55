"""A generated model as plain data, from which it can be built again."""

import copy
from dataclasses import dataclass
from random import Random
from typing import Any

import torch
from torch import Tensor, nn

from tools.generated.faults import FAULTS, Network
from tools.generated.layers import LAYERS, Layer


class Planted(nn.Module):
    """Runs `healthy`, except under an exporter, which sees `exported`."""

    def __init__(self, healthy: Network) -> None:
        super().__init__()
        self.healthy, self.exported = healthy, copy.deepcopy(healthy)

    def forward(self, x: Tensor, ids: Tensor, mask: Tensor) -> Any:
        return (self.exported if torch.onnx.is_in_onnx_export() else self.healthy)(x, ids, mask)


@dataclass(frozen=True)
class Case:
    """`layers` are kinds with the seeds of their weights. `fault` is a kind and a position."""

    seed: int
    layers: tuple[tuple[str, int], ...]
    exporter: str
    fault: tuple[str, int] | None = None

    def build(self) -> tuple[Planted, list[int]]:
        """The model, and the lengths that its fault needs in order to show."""
        layers = []
        for kind, seed in self.layers:
            torch.manual_seed(seed)
            layers.append(Layer(LAYERS[kind]))
        model, lengths = Planted(Network(layers)), []
        if self.fault:
            kind, at = self.fault
            lengths = FAULTS[kind](model.exported, at, self.layers[at][0], Random(self.seed))
        return model.eval(), lengths


def generate(seed: int) -> Case:
    """Two to six layers. Odd seeds get a fault.

    The default exporter takes five times as long, so it gets only one model in four.
    """
    random = Random(seed)
    kinds = random.choices(list(LAYERS), k=random.randint(2, 6))
    fault = random.choice(list(FAULTS))
    fitting = {
        "weight": [kind for kind, recipe in LAYERS.items() if recipe.part],
        "attribute": [kind for kind, recipe in LAYERS.items() if recipe.settings[1:]],
    }
    at = random.randrange(len(kinds))
    kinds[at] = random.choice(fitting.get(fault, [kinds[at]]))
    layers = tuple((kind, random.randrange(1000)) for kind in kinds)
    exporter = "dynamo" if random.random() < 0.25 else "legacy"
    return Case(seed, layers, exporter, (fault, at) if seed % 2 else None)
