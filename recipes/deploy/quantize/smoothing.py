"""Move an outlier from a layer's input into its weights, as far as that lowers the error.

Dividing an input channel and multiplying its weights by one factor changes nothing in float. The
input then rounds better and the weights worse, so the strength is searched for each layer.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir
import torch
from torch import Tensor

from .calibration import Seen
from .forms import Form
from .layers import Layer, is_constant, shape_of
from .rounding import INT4_BLOCK, for_int8_kernels, for_storage, in_blocks, to_int4

_SKETCHED_ROWS, _SKETCHED_INPUTS, _OUTLIER = 96, 128, 8
_STRENGTHS = (0.25, 0.5, 0.75, 1.0)
_NORMS = ("LayerNormalization", "RMSNormalization")


def rounded_for(form: Form, matrix: Tensor) -> Tensor:
    """The weights that `form` would compute with, before any error is made up for."""
    if form.is_integer:
        return for_int8_kernels(matrix, portable=True).values()
    if form is Form.STORED_FLOAT16:
        return matrix.half().float()
    return (to_int4(matrix) if form is Form.INT4 else for_storage(matrix)).values()


def _floored(sizes: Tensor, share: float) -> Tensor:
    """A channel that was quiet in these samples may not be so in others."""
    live = sizes[sizes > 0]
    usual = live.median() if len(live) else torch.tensor(1.0)
    return sizes.where(sizes > 0, usual).clamp(min=usual * share) / usual


@dataclass
class Sketch:
    """Predicts the error of `layers`, which all read what was `seen`, from some of their rows."""

    layers: Sequence[Layer]
    seen: Seen

    @cached_property
    def _parts(self) -> list[tuple[Tensor, Tensor]]:
        """Rows of each matrix, and the input channel of each of their weights."""
        parts, channels = [], torch.arange(len(self.seen.low))
        for layer in {layer.identity: layer for layer in self.layers}.values():
            matrix, reads = layer.matrix(), layer.by_input(channels)
            every = 1 if len(reads) > 1 else max(len(matrix) // _SKETCHED_ROWS, 1)
            parts.append((matrix[::every].clone(), reads))
        return parts

    @cached_property
    def _inputs(self) -> Tensor:
        sample = self.seen.sample[:, 0]
        return sample[:: max(len(sample) // _SKETCHED_INPUTS, 1)].clone()

    @cached_property
    def loads(self) -> Tensor:
        """The sum of the squared weights that read each channel."""
        loads = torch.zeros(len(self.seen.low), dtype=torch.float64)
        for matrix, reads in self._parts:
            loads.index_add_(0, reads.expand_as(matrix).flatten(), matrix.double().flatten() ** 2)
        return loads

    def error(self, form: Form, factors: Tensor, shift: Tensor | float = 0) -> float:
        """The squared error of the outputs as a share of their variance.

        The input is lowered by `shift` and divided by `factors`.
        """
        if form is Form.FLOAT:
            return 0
        seen, total = self.seen, torch.zeros((), dtype=torch.float64)
        variance = seen.variance.mean(0).double()
        squares = variance + ((seen.mean - shift) ** 2).mean(0)
        felt = variance if form < Form.STORED_INT8 else squares  # the bias corrects for the mean
        for matrix, reads in self._parts:
            smoothed = (matrix * factors[reads]).flatten(1)
            moved = (rounded_for(form, smoothed) - smoothed).view_as(matrix) / factors[reads]
            total += (moved.double() ** 2 * felt[reads]).sum()
        if form.is_integer:
            low, high = ((one - shift) / factors for one in (seen.low, seen.high))
            low, high = low.min().clamp(max=0), high.max().clamp(min=0)
            step = ((high - low).double() / 255) ** 2
            if form is Form.ROWS:
                peaks = ((self._inputs - shift) / factors).abs().amax(1).double()
                step = step.minimum(peaks.square().mean() * (2 / 255) ** 2)
        elif form is Form.INT4:  # the runtime rounds each block of an input row to int8
            peaks = in_blocks(self._inputs / factors).abs().amax(2).double()
            step = (peaks.square().mean(0) / 127**2).repeat_interleave(INT4_BLOCK)[: len(factors)]
        if form < Form.STORED_INT8:
            total += ((step / 12 * factors.double() ** 2).minimum(squares) * self.loads).sum()
        return float((total / ((variance * self.loads).sum() + 1e-30)).nan_to_num(1e9, 1e9))

    def choices(self, shift: Tensor | float = 0, floor: float = 0.5) -> Iterator[Tensor]:
        yield torch.ones_like(self.seen.low)
        low, high = self.seen.half
        sizes = _floored((low - shift).abs().maximum((high - shift).abs()), floor)
        weights = _floored(self.loads.sqrt().float(), 1 / sizes.max().item() / 4)
        for strength in _STRENGTHS:
            yield sizes**strength
            if strength < 1:
                yield sizes**strength / weights ** (1 - strength)

    def outlier(self) -> str:
        """The channel that stands out, in words, if one does."""
        inputs = self.seen.low.abs().maximum(self.seen.high.abs())
        for what, sizes in (
            ("its input channel", inputs),
            ("its weights' channel", self.loads.sqrt()),
        ):
            if (ratio := float(_floored(sizes, 0).max())) >= _OUTLIER:
                return f"{what} {sizes.argmax()} is an outlier, {ratio:,.0f} times the median one"
        return ""


def best_of(choices: Iterator[Tensor], error: Callable[[Tensor], float], is_free: bool) -> Tensor:
    """The first choice changes nothing. Another must be clearly better, more so if not free."""
    plain, *others = ((error(factors), factors) for factors in choices)
    best = min(others, key=lambda one: one[0])
    return (best if best[0] < (0.9 if is_free else 0.6) * plain[0] else plain)[1]


def scaler_of(
    value: ir.Value, readers: Sequence[ir.Node], channels: int
) -> tuple[ir.Node, int] | None:
    """The node that scales each channel of `value` for `readers` alone, and where its scale is.

    A factor can be folded into that scale, and then costs nothing.
    """
    node, users = value.producer(), {*value.consumers()} - {*readers}
    if not node or node.domain or value.is_graph_output() or {u.op_type for u in users} - {"Shape"}:
        return None
    if node.op_type == "Reshape" and node.inputs[0]:
        found = scaler_of(node.inputs[0], [node], channels)
        # A single number would not say that the last axis is the same before the Reshape.
        return found if found and shape_of(found[0].inputs[found[1]]) == (channels,) else None  # type: ignore[arg-type]
    is_norm = node.op_type in _NORMS and all(is_constant(one) for one in node.inputs[1:] if one)
    for place, one in enumerate(node.inputs[:2]):
        fits = (
            one and is_constant(one) and shape_of(one) in ((channels,), *[(), (1,)] * (not is_norm))
        )
        if fits and (node.op_type == "Mul" or (is_norm and place == 1)):
            return node, place
    return None
