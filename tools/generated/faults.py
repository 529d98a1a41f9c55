"""The faults that are planted. Each alters a network, and returns the lengths that show it."""

from collections.abc import Callable
from random import Random
from typing import Any

import torch
from torch import Tensor, nn

from tools.generated.layers import LAYERS, WIDTH, Layer, Recipe

Change = Callable[[Tensor, Tensor, Tensor], Tensor]


class Network(nn.Module):
    """Layers in a row. Its second output holds columns on very different scales."""

    def __init__(self, layers: list[Layer]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.scales = nn.Buffer(torch.tensor([1e3, 1.0, 1e-2, 1e-5]))

    def forward(self, x: Tensor, ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        for layer in self.layers:
            x = layer(x, ids, mask)
        return x, x[:, -1, :4] * self.scales


def _insert(network: Network, at: int, change: Change) -> None:
    network.layers.insert(at, Layer(Recipe(lambda layer, *inputs: change(*inputs))))


def _damaged(random: Random) -> Callable[[Tensor], Tensor]:
    size = 10 ** random.uniform(-2, 0)
    return random.choice([lambda h: h * (1 + size), lambda h: h + size])


def _weight(network: Network, at: int, kind: str, random: Random) -> list[int]:
    if weights := list(network.layers[at].parameters()):
        weight, size = random.choice(weights).data.view(-1), 10 ** random.uniform(-2.5, -0.5)
        if random.random() < 0.7:
            weight[random.randrange(len(weight))] += size
        else:
            weight *= 1 + size / 3
    return []


def _attribute(network: Network, at: int, kind: str, random: Random) -> list[int]:
    layer: Any = network.layers[at]
    layer.setting = random.choice(LAYERS[kind].settings[1:] or [layer.setting])
    return []


def _rare_branch(network: Network, at: int, kind: str, random: Random) -> list[int]:
    limit, token, damaged = random.uniform(5, 60), random.randrange(50), _damaged(random)
    test: Change = random.choice(
        [
            lambda h, ids, mask: h.abs().amax((1, 2)) > limit,
            lambda h, ids, mask: h.amax((1, 2)) < 0,
            lambda h, ids, mask: h.abs().amax((1, 2)) < 1 / limit,
            lambda h, ids, mask: ~mask[:, 0],
            lambda h, ids, mask: mask.long().sum(1) == 0,
            lambda h, ids, mask: (ids == token).long().sum(1) > 0,
            lambda h, ids, mask: ids[:, 0] == ids[:, -1],
        ]
    )
    _insert(network, at, lambda h, *rest: damaged(h).where(test(h, *rest)[:, None, None], h))
    return []


def _small_output(network: Network, at: int, kind: str, random: Random) -> list[int]:
    network.scales[random.choice([2, 3])] *= 1 + 10 ** random.uniform(-2.5, 0)
    return []


def _one_size(network: Network, at: int, kind: str, random: Random) -> list[int]:
    size, damaged = (
        random.choice([random.randint(1, 24), random.randint(25, 300)]),
        _damaged(random),
    )
    test: Callable[[Tensor], Tensor] = random.choice(
        [lambda n: n == size, lambda n: n > size, lambda n: n % (size + 2) == 0]
    )
    dtype = random.choice([torch.int64, torch.float32])

    def change(h: Tensor, ids: Tensor, mask: Tensor) -> Tensor:
        return damaged(h).where(test(torch.ones_like(ids[0], dtype=dtype).sum()), h)

    _insert(network, at, change)
    return [size, size + 1, size + 2]


def _value_range(network: Network, at: int, kind: str, random: Random) -> list[int]:
    low, damaged = random.choice([-1, 1]) * 10 ** random.uniform(-1, 1.5), _damaged(random)
    high, column = low + abs(low) * 10 ** random.uniform(-2, 0), random.randrange(2 * WIDTH)
    columns = torch.arange(WIDTH) == column if column < WIDTH else torch.ones(WIDTH).bool()
    _insert(network, at, lambda h, *_: damaged(h).where((h > low) & (h < high) & columns, h))
    return []


FAULTS = {
    "weight": _weight,
    "attribute": _attribute,
    "rare branch": _rare_branch,
    "small output": _small_output,
    "one size": _one_size,
    "range of values": _value_range,
}
