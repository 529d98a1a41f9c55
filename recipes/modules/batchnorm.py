"""Freeze BatchNorm so that it stays frozen, and measure or renew its running statistics."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

__all__ = ["Drift", "freeze_batchnorm", "measure_drift", "reestimate", "unfreeze_batchnorm"]


def _layers(model: nn.Module) -> dict[_BatchNorm, str]:
    layers = {
        module: name
        for name, module in model.named_modules()
        if isinstance(module, _BatchNorm) and module.running_mean is not None
    }
    if not layers:
        raise ValueError("the model has no BatchNorm layer with running statistics")
    return layers


def _stay_in_eval(layer: nn.Module, mode: bool = True) -> nn.Module:
    return type(layer).train(layer, False)


def freeze_batchnorm(model: nn.Module, *, weights: bool = True) -> list[str]:
    """Keep every BatchNorm in `model` in eval mode, even through `train()`. Returns their names.

    With `weights=False`, their scales and shifts are left to learn. Raises ValueError if the model
    has no BatchNorm with running statistics.
    """
    layers = _layers(model)
    for layer in layers:
        vars(layer)["train"] = partial(_stay_in_eval, layer)
        layer.eval()
        for weight in layer.parameters() if weights else ():
            weight.requires_grad_(False).grad = None  # an optimizer would go on using an old one
    return list(layers.values())


def unfreeze_batchnorm(model: nn.Module) -> None:
    """Make every BatchNorm in `model` trainable, and let it follow `train()` and `eval()` again.

    Raises ValueError if the model has no BatchNorm with running statistics.
    """
    for layer in _layers(model):
        vars(layer).pop("train", None)
        layer.requires_grad_(True).train(model.training)


class _Moments:
    """The mean and variance of each channel over all batches, pooled in float64."""

    def __init__(self) -> None:
        self._parts: list[tuple[int, Tensor, Tensor]] = []

    def add(self, x: Tensor) -> None:
        if x.numel():
            x = x.to(torch.promote_types(x.dtype, torch.float32))
            variance, mean = torch.var_mean(x, [0, *range(2, x.dim())], correction=0)
            self._parts.append(
                (x.numel() // x.shape[1], mean.cpu().double(), variance.cpu().double())
            )

    @property
    def count(self) -> int:
        return sum(count for count, _, _ in self._parts)

    def pooled(self) -> tuple[Tensor, Tensor]:
        counts, means, variances = zip(*self._parts, strict=True)
        shares = torch.tensor(counts, dtype=torch.float64) / self.count
        mean = shares @ torch.stack(means)
        return mean, shares @ (torch.stack(variances) + (torch.stack(means) - mean).square())


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _call(model: nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(batch[0] if isinstance(batch, list | tuple) else batch)


def _observe(
    model: nn.Module,
    layers: dict[_BatchNorm, str],
    batches: Iterable[Any],
    run: Callable[[Any], object] | None,
) -> dict[_BatchNorm, tuple[Tensor, Tensor]]:
    """The statistics of what reaches each layer in eval mode, in the order of running."""
    seen: dict[Any, _Moments] = {}

    def note(layer: nn.Module, args: Any, kwargs: Any) -> None:
        seen.setdefault(layer, _Moments()).add([*args, *kwargs.values()][0])

    with _evaluating(model), contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(note, with_kwargs=True))
        for batch in batches:
            (run or partial(_call, model))(batch)
    if not seen:
        raise ValueError("no batch reached a BatchNorm layer")
    for layer, moments in seen.items():
        if moments.count < 2:
            raise ValueError(f"{layers[layer]} saw fewer than two values in each channel")
    return {layer: moments.pooled() for layer, moments in seen.items()}


@dataclass(frozen=True)
class Drift:
    """How far a layer's running statistics are from the data, as medians over its channels."""

    layer: str
    shift: float
    """The distance between the means, in stored standard deviations. 0 is a fit."""
    spread: float
    """The data's standard deviation over the stored one. 1 is a fit."""


def measure_drift(
    model: nn.Module, batches: Iterable[Any], *, run: Callable[[Any], object] | None = None
) -> list[Drift]:
    """Compare each layer's statistics with what reaches it in eval mode. Nothing is changed.

    `run(batch)` calls the model. By default a batch is an input, or a list or tuple that starts
    with the input, or a dict of keyword arguments.

    It returns a `Drift` for each layer that `batches` reach. Raises ValueError if they reach none,
    or give a layer fewer than two values in each channel.
    """
    layers, drifts = _layers(model), []
    for layer, (mean, variance) in _observe(model, layers, batches, run).items():
        stored = {name: one.cpu().double() for name, one in layer.named_buffers()}
        deviation = (stored["running_var"] + layer.eps).sqrt()
        shift = ((mean - stored["running_mean"]).abs() / deviation).quantile(0.5)
        spread = ((variance + layer.eps).sqrt() / deviation).quantile(0.5)
        drifts.append(Drift(layers[layer], float(shift), float(spread)))
    return drifts


def reestimate(
    model: nn.Module, batches: Iterable[Any], *, run: Callable[[Any], object] | None = None
) -> list[str]:
    """Set the running statistics to those of `batches` as a whole, and return the layers' names.

    The result does not depend on the size or the order of the batches. It takes one pass over them
    for each layer, since a layer's input depends on the statistics before it. Frozen layers are
    renewed too. `run` is as for `measure_drift`. Raises ValueError as that does, and for NaN or
    infinity, and then leaves `model` as it was.
    """
    layers = _layers(model)
    batches = list(batches) if isinstance(batches, Iterator) else batches
    before = {layer: {k: v.clone() for k, v in layer.state_dict().items()} for layer in layers}
    order = list(_observe(model, layers, batches, run))
    try:
        for layer in order:
            mean, variance = _observe(model, {layer: layers[layer]}, batches, run)[layer]
            if not (mean + variance).isfinite().all():
                raise ValueError(f"NaN or infinity reached {layers[layer]}; nothing was changed")
            layer.get_buffer("running_mean").copy_(mean)
            layer.get_buffer("running_var").copy_(variance)
    except BaseException:
        for layer, state in before.items():
            layer.load_state_dict(state)
        raise
    return [layers[layer] for layer in order]
