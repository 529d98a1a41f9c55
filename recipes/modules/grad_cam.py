"""Grad-CAM: which parts of an image raised a score. It leaves the model as it found it."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

__all__ = ["Explanation", "grad_cam"]

Target = int | Sequence[int] | Tensor | Callable[[Any], Tensor] | None


@dataclass(frozen=True)
class Explanation:
    """A heat map for each image, and the name of the layer that was used."""

    heat: Tensor
    """(N, H, W) like the images, each scaled to a peak of 1; all 0 if nothing raised its score."""
    coarse: Tensor
    """(N, h, w) like the layer, with its sign and scale: comparable between targets."""
    classes: Tensor | None
    """(N,), the classes explained; None if `target` was a function."""
    layer: str


def grad_cam(
    model: nn.Module,
    images: Tensor,
    *,
    target: Target = None,
    layer: nn.Module | str | None = None,
    per_position: bool = False,
    reshape: Callable[[Tensor], Tensor] | None = None,
) -> Explanation:
    """Explain `model(images)`, for images (N, C, H, W) prepared as the model expects.

    `target` is a class, one class per image, or a function from the model's output to scores;
    by default, each image's top class. `layer` is a submodule or its name; by default, the last
    one on the grid of the last convolution. `per_position` does not average the gradient
    (HiResCAM), which tells one detection from its lookalikes. `reshape` turns the output of a
    layer that is not (N, C, h, w), such as a transformer's, into that.

    Raises ValueError if the layer is unknown or does not run exactly once, if the target picks no
    score, or if no finite gradient leads from the score back to the layer.
    """
    if images.ndim != 4:
        raise ValueError(f"images must be (N, C, H, W), not {tuple(images.shape)}")
    model = getattr(model, "_orig_mod", model)  # compiled code skips hooks that are added later
    with _evaluating(model), torch.inference_mode(False), torch.enable_grad():
        name = _last_map(model, images) if layer is None else _name_of(model, layer)
        output, activation = _run_tapped(model, images, name)
        scores, classes = _scores(output, target)
        gradient = _gradient(scores, activation, name)

    activation, gradient = (_as_maps(t, reshape, len(images), name) for t in (activation, gradient))
    weights = gradient if per_position else gradient.mean((2, 3), keepdim=True)
    coarse = (weights * activation).sum(1)
    if not coarse.isfinite().all():
        raise ValueError(f"the output of {name!r} or its gradient holds NaN or infinity")
    heat = F.interpolate(coarse.relu()[:, None], images.shape[2:], mode="bilinear")[:, 0]
    peak = heat.amax((1, 2), keepdim=True)
    return Explanation(heat / peak.where(peak > 0, 1), coarse, classes, name)


def _run_tapped(model: nn.Module, images: Tensor, name: str) -> tuple[Any, Tensor]:
    """The model's output, and the layer's as a leaf that it can be differentiated by."""
    taps: list[Tensor] = []

    def tap(module: nn.Module, args: Any, output: Any) -> Tensor:
        if not isinstance(output, Tensor):
            raise ValueError(f"{name!r} returns {type(output).__name__}; pick a layer inside it")
        taps.append(output.detach().requires_grad_())  # so a frozen model has a gradient too
        return taps[-1].clone()  # an in-place ReLU overwrites this copy, and not ours

    with model.get_submodule(name).register_forward_hook(tap):
        output = model(images.detach().clone())
    if len(taps) != 1:
        raise ValueError(f"{name!r} ran {len(taps)} times; pick a layer that runs once")
    return output, taps[0]


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def _name_of(model: nn.Module, layer: nn.Module | str) -> str:
    for name, module in model.named_modules(remove_duplicate=False):
        if module is layer or name == layer:
            return str(name)
    asked = repr(layer) if isinstance(layer, str) else f"that is this {type(layer).__name__}"
    children = ", ".join(name for name, _ in model.named_children())
    raise ValueError(f"the model has no layer {asked}; its children are: {children}")


def _last_map(model: nn.Module, images: Tensor) -> str:
    maps: list[tuple[str, bool, torch.Size]] = []
    calls: Counter[str] = Counter()

    def note(name: str, module: nn.Module, args: Any, output: Any) -> None:
        calls[name] += 1
        if isinstance(output, Tensor) and output.ndim == 4 and output.shape[2:].numel() > 1:
            maps.append((name, isinstance(module, nn.Conv2d), output.shape[2:]))

    with ExitStack() as hooks, torch.no_grad():
        for name, module in model.named_modules():
            if name:
                hooks.enter_context(module.register_forward_hook(partial(note, name)))
        model(images.clone())
    grids = [grid for _, is_convolution, grid in maps if is_convolution]
    names = [name for name, _, grid in maps if [grid] == grids[-1:] and calls[name] == 1]
    if not names:
        raise ValueError("found no convolution whose map could be used; name one with layer=")
    return names[-1]


def _scores(output: Any, target: Target) -> tuple[Tensor, Tensor | None]:
    if callable(target):
        return target(output), None
    logits = getattr(output, "logits", output)
    if not isinstance(logits, Tensor) or logits.ndim != 2:
        found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise ValueError(
            f"the model returns {found}, not (N, classes); give a target= function that picks "
            "the score from that"
        )
    count, known = logits.shape
    classes = logits.argmax(1) if target is None else torch.as_tensor(target).to(logits.device)
    if classes.is_floating_point() or classes.shape not in [(), (count,)]:
        raise ValueError(f"target must be one class index, or one for each of {count} images")
    if ((classes < 0) | (classes >= known)).any():
        raise ValueError(f"target must be from 0 to {known - 1}, not {classes.tolist()}")
    classes = classes.long().expand(count).clone()
    return logits.gather(1, classes[:, None]), classes


def _gradient(scores: Tensor, activation: Tensor, name: str) -> Tensor:
    if isinstance(scores, Tensor) and scores.numel() == 0:
        raise ValueError("the target picked no score: was anything detected?")
    if isinstance(scores, Tensor) and scores.requires_grad:
        (gradient,) = torch.autograd.grad(scores.sum(), activation, allow_unused=True)
        if gradient is not None:
            return gradient
    raise ValueError(
        f"no gradient leads from the score back to {name!r}: the layer is on another branch, or "
        "no_grad, detach() or item() lies between them"
    )


def _as_maps(
    values: Tensor, reshape: Callable[[Tensor], Tensor] | None, count: int, name: str
) -> Tensor:
    maps = reshape(values.detach()) if reshape else values.detach()
    if maps.ndim != 4 or len(maps) != count:
        raise ValueError(
            f"{name!r} gives {tuple(maps.shape)}, not ({count}, C, h, w); pick another layer, or "
            "give a reshape= function"
        )
    return maps.to(torch.promote_types(maps.dtype, torch.float32))
