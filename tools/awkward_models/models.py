"""Each function is a MODEL, as a reader would write it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

Built = tuple[nn.Module, Any]
MODELS: dict[str, Callable[[], Built]] = {}


def _listed(build: Callable[[], Built]) -> Callable[[], Built]:
    MODELS[build.__name__] = build
    return build


def _images() -> Tensor:
    return torch.rand(2, 3, 8, 8)


def _layers() -> nn.Sequential:
    body = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.ConvTranspose2d(4, 4, 3)]
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 5))


class Branching(nn.Conv2d):
    def forward(self, image: Tensor) -> Tensor:
        if image.max() > 1:
            image = image / 255
        return super().forward(image)


class Wrapped(nn.Module):
    def __init__(self, finish: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.layers, self.finish = _layers(), finish

    def forward(self, x: Tensor) -> Any:
        return self.finish(self.layers(x))


class Masked(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(4, 5)

    def forward(self, x: Tensor, mask: Tensor, scale: float = 1.0) -> Any:
        return self.project(x) * mask[..., None] * scale


class KeywordOnly(nn.Linear):
    def forward(self, *, x: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x)


@_listed
def plain() -> Built:
    return _layers(), _images()


@_listed
def branching() -> Built:
    """The README's."""
    return Branching(3, 8, 3).eval(), torch.rand(2, 3, 32, 32)


@_listed
def frozen() -> Built:
    return _layers().requires_grad_(False), _images()


@_listed
def weight_norm() -> Built:
    layers = _layers()
    nn.utils.weight_norm(layers[0])
    nn.utils.weight_norm(layers[3])
    return layers, _images()


@_listed
def parametrized() -> Built:
    layers = _layers()
    nn.utils.parametrizations.spectral_norm(layers[0])
    nn.utils.parametrizations.weight_norm(layers[3])
    return layers, _images()


@_listed
def lazy() -> Built:
    body = nn.LazyConv2d(4, 3), nn.LazyBatchNorm2d(), nn.LazyConvTranspose2d(4, 3)
    return nn.Sequential(*body, nn.Flatten(), nn.LazyLinear(5)), _images()


@_listed
def no_parameters() -> Built:
    return nn.Sequential(nn.ReLU(), nn.AvgPool2d(4), nn.Flatten()), _images()


@_listed
def dict_output() -> Built:
    return Wrapped(lambda y: {"logits": y, "best": y.argmax(1)}), _images()


@_listed
def tuple_output() -> Built:
    return Wrapped(lambda y: (y, [y.softmax(1), y.sum()])), _images()


@_listed
def integer_output() -> Built:
    return Wrapped(lambda y: y.argmax(1)), _images()


@_listed
def integer_input() -> Built:
    layers = nn.Sequential(nn.Embedding(9, 4), nn.Flatten(), nn.Linear(24, 5))
    return layers, torch.randint(9, (2, 6))


@_listed
def several_inputs() -> Built:
    return Masked(), (torch.randn(2, 3, 4), torch.tensor([[1, 1, 1], [1, 1, 0]]))


@_listed
def named_inputs() -> Built:
    return Masked(), {"mask": torch.ones(2, 3), "x": torch.randn(2, 3, 4), "scale": 2.0}


@_listed
def keyword_only() -> Built:
    return KeywordOnly(4, 5), {"x": torch.randn(2, 4)}


@_listed
def recurrent() -> Built:
    return nn.LSTM(4, 5, batch_first=True), torch.randn(2, 3, 4)


@_listed
def float64() -> Built:
    return _layers().double(), _images().double()


@_listed
def half() -> Built:
    return _layers().half(), _images().half()


@_listed
def one_sample() -> Built:
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 5)), torch.randn(1, 4)


@_listed
def wrong_example() -> Built:
    return _layers(), torch.rand(2, 1, 8, 8)
