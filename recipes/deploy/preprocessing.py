"""Name what differs between two preprocessing pipelines, and put the right one inside the graph.

print(explain_difference(tensor_from_training, tensor_from_production))
served = nn.Sequential(Preprocess(224, crop=0.875, mean=mean, std=std), model)
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

__all__ = ["Difference", "Preprocess", "explain_difference"]

_ALIKE, _SAME_PIXELS, _THUMBNAIL = 0.8, 0.015, 16
Kind = Literal["layout", "size", "orientation", "channels", "scale", "resizing", "unknown"]


@dataclass(frozen=True)
class Difference:
    """One way in which the actual tensor differs from the expected one."""

    kind: Kind
    words: str

    def __str__(self) -> str:
        return self.words


def _image(array: Any, name: str) -> Tensor:
    tensor = array.detach().cpu() if isinstance(array, Tensor) else torch.from_numpy(array.copy())
    tensor = tensor[0] if tensor.dim() == 4 and len(tensor) == 1 else tensor
    if tensor.dim() != 3 or 3 not in (tensor.shape[0], tensor.shape[2]):
        raise ValueError(f"{name} must be one image of three channels, not {tuple(array.shape)}")
    if not tensor.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity")
    return tensor.double()


def _layouts(actual: Tensor, expected_last: bool) -> Iterator[tuple[Tensor, str]]:
    """Each way to read `actual` as (3, height, width)."""
    if len(actual) == 3:
        yield actual, "The channels come first, not last." * expected_last
        scrambled = actual.reshape(*actual.shape[1:], 3).permute(2, 0, 1)
        yield scrambled, "Channels-last data was reshaped, where it needed a transpose."
    else:
        yield actual.permute(2, 0, 1), "The channels come last, not first." * (not expected_last)


def _orientations(image: Tensor) -> Iterator[tuple[Tensor, str]]:
    for turns, mirrored in itertools.product(range(4), (False, True)):
        upright = image.rot90(-turns, (1, 2))
        how = [f"turned by {90 * turns} degrees to the left"] * bool(turns) + [
            "mirrored"
        ] * mirrored
        words = (
            f"The image is {' and '.join(how)}, as by an EXIF orientation that one side ignores."
        )
        yield upright.flip(2) if mirrored else upright, words * bool(how)


def _standard(image: Tensor, size: Sequence[int]) -> Tensor:
    """Each channel as a row of unit length, with no mean and so with no trace of its scaling."""
    rows = F.interpolate(image[None], tuple(size), mode="area")[0].flatten(1)
    return F.normalize(rows - rows.mean(1, keepdim=True), dim=1)


def _scaling(expected: Tensor, actual: Tensor, order: Sequence[int]) -> str:
    """How the channels' spread and level differ. Resampling barely changes a thumbnail's."""
    ours, theirs = (F.adaptive_avg_pool2d(one, _THUMBNAIL).flatten(1) for one in (expected, actual))
    gain = theirs.std(1) / ours.std(1)
    shift = theirs.mean(1) - gain * ours.mean(1)
    # Channels that were swapped and then normalised rightly got each other's numbers, so that the
    # change of one undoes the change of the other.
    swapped = torch.tensor([own != found for own, found in enumerate(order)])
    net_gain = gain * gain[[*order]].where(swapped, 1)
    net_shift = shift + gain * shift[[*order]] * swapped
    if (net_gain - 1).abs().max() < 0.01 and (net_shift / theirs.std(1)).abs().max() < 0.02:
        return ""
    low, high = float(actual.min()), float(actual.max())
    if (gain - 1).abs().max() < 0.01:
        cause = "Another mean was subtracted, or none"
    elif high > 30 and expected.max() < 30:
        cause = "The values were not divided by 255" + ", nor normalised" * (
            low >= 0 > float(expected.min())
        )
    elif 0 <= low <= high <= 1 and expected.min() < 0:
        cause = "The values lie between 0 and 1, so no mean and deviation were applied"
    else:
        cause = "The values are normalised with other numbers"
    pairs = ", ".join(
        f"{g:.3g} x {s:+.3g}" for g, s in zip(gain.tolist(), shift.tolist(), strict=True)
    )
    return f"{cause}: the channels are {pairs} of the expected x."


def explain_difference(expected: Any, actual: Any) -> list[Difference]:
    """What differs between two pipelines' tensors or arrays for the same colour photograph.

    An empty list means that they agree to about one grey level. What fits no known cause is
    reported as "unknown". Raises ValueError if the picture is too plain to tell anything by.
    `expected` is from the pipeline that the model was trained with, and `actual` from yours. Each
    must be one finite image of three channels.
    """
    wanted, got = _image(expected, "expected"), _image(actual, "actual")
    expected_last = len(wanted) != 3
    wanted = wanted.permute(2, 0, 1) if expected_last else wanted
    coarse = _standard(wanted, (_THUMBNAIL, _THUMBNAIL))
    likeness = coarse @ coarse.T
    if likeness.diagonal().min() < 0.5 or likeness[0, 2] > 0.9995:
        raise ValueError("the image is too plain or too grey; use a colour photograph")
    readings = []
    for laid_out, layout in _layouts(got, expected_last):
        for upright, orientation in _orientations(laid_out):
            table = coarse @ _standard(upright, (_THUMBNAIL, _THUMBNAIL)).T
            for order in itertools.permutations(range(3)):
                fit = float(table[range(3), order].mean())
                readings.append((round(fit, 6), upright[[*order]], layout, orientation, order))
    fit, image, layout, orientation, order = max(readings, key=lambda reading: reading[0])
    if fit < _ALIKE:
        return [
            Difference("unknown", "The two show other pictures, or very different crops of one.")
        ]
    channels = "Red and blue are swapped: one side is BGR." if order == (2, 1, 0) else ""
    if not channels and order != (0, 1, 2):
        channels = f"The expected channels are found in the order {order}."
    found: dict[Kind, str] = {"layout": layout, "orientation": orientation, "channels": channels}
    if image.shape != wanted.shape:
        found["size"] = f"The size is {tuple(image.shape[1:])}, not {tuple(wanted.shape[1:])}."
    else:
        rest = _standard(image, wanted.shape[1:]) - _standard(wanted, wanted.shape[1:])
        if (share := float(rest.norm(dim=1).mean())) > _SAME_PIXELS:
            words = f"The pixels differ by {share:.0%} of their spread, which no scaling explains"
            if fit > 0.998:
                found["resizing"] = (
                    f"{words}, and only in fine detail, as after another resize filter."
                )
            else:
                found["unknown"] = (
                    f"{words}, also in coarse shapes, as after a shift or another crop."
                )
    # Another crop has another mean and spread by itself.
    found["scale"] = _scaling(wanted, image, order) if fit > 0.998 else ""
    return [Difference(kind, words) for kind, words in found.items() if words]


class Preprocess(nn.Module):
    """From decoded images, uint8 (batch, height, width, 3), to what a classifier was trained on.

    It takes the central square of `crop` times the shorter side, resizes that to `size` with
    antialiasing, as Pillow does, and normalises it. With `bgr`, the input is in OpenCV's order.
    `mean` and `std` are for values in [0, 1]. The result is float32 (batch, 3, size, size). Raises
    ValueError for any other input, or a `crop` that is not above 0 and up to 1.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        size: int,
        *,
        mean: Sequence[float],
        std: Sequence[float],
        crop: float = 1.0,
        mode: Literal["bilinear", "bicubic"] = "bilinear",
        bgr: bool = False,
    ) -> None:
        super().__init__()
        if not 0 < crop <= 1:
            raise ValueError(f"crop is a share above 0 and up to 1, not {crop}")
        self.size, self.thousandths, self.mode, self.bgr = size, round(crop * 1000), mode, bgr
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1) * 255)
        self.register_buffer("std", torch.tensor(std).view(3, 1, 1) * 255)

    def forward(self, images: Tensor) -> Tensor:
        if images.dtype != torch.uint8 or images.dim() != 4 or images.shape[3] != 3:
            given = f"{images.dtype} {tuple(images.shape)}"
            raise ValueError(f"images must be uint8 (batch, height, width, 3), not {given}")
        height, width = images.shape[1:3]
        side = (torch.sym_min(height, width) * self.thousandths + 500) // 1000
        # Indices, since a slice would make the exporter ask which side is the shorter.
        places = torch.arange(side, device=images.device)
        square = images.index_select(1, places + (height - side) // 2)
        square = square.index_select(2, places + (width - side) // 2).permute(0, 3, 1, 2).float()
        resized = F.interpolate(square, (self.size, self.size), mode=self.mode, antialias=True)
        return ((resized.flip(1) if self.bgr else resized).clamp(0, 255) - self.mean) / self.std
