"""For each layer and form: how to smooth it, its rounded weights, and the error that remains."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import onnx_ir as ir
import torch
from torch import Tensor

from ..compare_models import digest_of
from .convolutions import KEEP_VALUES, after_activation, equalising_factors, range_of
from .forms import Form, Method
from .layers import Kind, Layer, input_of
from .rounding import Rounded, feedback_of, for_int8_kernels, for_storage, to_int4
from .smoothing import Sketch, best_of, rounded_for, scaler_of
from .survey import Survey

_WIDEST, _INPUTS_PER_ROW = 8192, 8
"""A wider layer has too few samples to show which of its inputs move together."""
_LARGEST_BIAS = 2**28
"""In steps. A convolution adds its bias to its sums, in 32 bits."""


@dataclass(frozen=True)
class Smoothing:
    """A layer's input is lowered by `shift`, and then divided by `factors`."""

    error: float
    """What remains of the error of rounding, as a share of the layer's own output."""
    factors: Tensor | None = None
    shift: Tensor | None = None


@dataclass(frozen=True)
class Weights:
    rounded: Rounded
    bias: Tensor
    """What to add to the layer's own, for the shift and for the mean error of rounding."""


class Repairs:
    """Works each thing out once. If it is `plain`, it repairs nothing, as ordinary int8 does."""

    def __init__(
        self,
        models: Sequence[ir.Model],
        units: Sequence[Sequence[Layer]],
        survey: Survey,
        portable: bool,
        plain: bool = False,
    ) -> None:
        self.models, self.units, self.survey = models, units, survey
        self.portable, self.plain = portable, plain
        self.sketches = {n: Sketch(units[n], seen) for n, seen in survey.inputs.items()}
        self._smoothings: dict[tuple[int, Form], Smoothing] = {}
        self._weights: dict[Hashable, dict[Hashable, Weights]] = {}
        self._ranges: dict[tuple[int, str], tuple[float, int]] = {}

    def forms(self, number: int, method: Method) -> list[Form]:
        """Those of `method` that the unit can take."""
        if number in self.survey.unreached:
            return [Form.FLOAT]
        unit = self.units[number]
        forms = method.forms(unit[0].kind)
        seen = self.survey.values[unit[0].part]
        if unit[0].kind is Kind.CONVOLUTION and any(
            after_activation(layer.node.outputs[0]).name not in seen for layer in unit
        ):
            return [form for form in forms if not form.is_integer]
        return forms

    @cached_property
    def equalisers(self) -> dict[Layer, Sketch]:
        """The convolutions that can take a factor into their weights, as no other shares those."""
        own = ((self.units[number], sketch) for number, sketch in self.sketches.items())
        return {u[0]: sketch for u, sketch in own if u[0].kind is Kind.CONVOLUTION and not u[1:]}

    @cached_property
    def equalised(self) -> list[dict[str, Tensor]]:
        """For each file, what its values are divided by if any convolution is an integer one."""
        return [
            {}
            if self.plain
            else equalising_factors(
                model,
                {a: s for a, s in self.equalisers.items() if a.part == part},
                self.survey.values[part],
            )
            for part, model in enumerate(self.models)
        ]

    def range_of(self, part: int, value: ir.Value) -> tuple[float, int]:
        """The scale and the zero point of a value between integer convolutions."""
        node, seen, name = value.producer(), self.survey.values[part], str(value.name)
        if node and node.op_type in KEEP_VALUES and input_of(node, 0).name in seen:
            return self.range_of(part, input_of(node, 0))
        if (part, name) not in self._ranges:
            factors = self.equalised[part].get(name, torch.ones(1)).flatten()
            self._ranges[part, name] = range_of(value, seen, factors, clips=not self.plain)
        return self._ranges[part, name]

    def _smoothing(self, number: int, form: Form) -> Smoothing:
        unit, sketch = self.units[number], self.sketches.get(number)
        if form is Form.FLOAT:
            return Smoothing(0)
        if not sketch:
            rows = (matrix := unit[0].matrix().flatten(1))[:: max(len(matrix) // 256, 1)]
            moved = (rounded_for(form, rows) - rows).square().sum() / (rows.square().sum() + 1e-30)
            guess = {Form.INT8: 4, Form.ROWS: 2}.get(form, 1)
            return Smoothing(guess * float(moved.nan_to_num(1e9, 1e9)))
        ones = torch.ones_like(sketch.seen.low)
        if form is Form.INT8 and unit[0].kind is Kind.CONVOLUTION:
            factors = self.equalised[unit[0].part].get(str(unit[0].input.name), ones).flatten()
            return Smoothing(sketch.error(form, factors if unit[0] in self.equalisers else ones))
        if self.plain or form is Form.STORED_FLOAT16:
            return Smoothing(sketch.error(form, ones))
        if form is Form.ROWS:  # so that its weights need no second rounding
            how = self.smoothing(number, Form.INT8)
            factors, shift = ones if how.factors is None else how.factors, how.shift
            return replace(how, error=sketch.error(form, factors, 0 if shift is None else shift))
        nodes = [layer.node for layer in unit]
        scalers = [scaler_of(layer.input, nodes, len(ones)) for layer in unit]
        can_shift = all(one and one[0].op_type == "LayerNormalization" for one in scalers)
        shift = (sketch.seen.low + sketch.seen.high) / 2 * (can_shift and form.is_integer)
        error = partial(sketch.error, form, shift=shift)
        factors = best_of(sketch.choices(shift), error, all(scalers) or form is Form.STORED_INT8)
        if shift.any():
            return Smoothing(error(factors), factors, shift)
        return Smoothing(error(factors), factors if (factors != 1).any() else None)

    def smoothing(self, number: int, form: Form) -> Smoothing:
        if (number, form) not in self._smoothings:
            self._smoothings[number, form] = self._smoothing(number, form)
        return self._smoothings[number, form]

    def _least_scales(self, unit: Sequence[Layer]) -> Tensor | None:
        if unit[0].kind is not Kind.CONVOLUTION:
            return None
        step = min(self.range_of(layer.part, layer.input)[0] for layer in unit)
        return torch.stack([layer.bias()[0] for layer in unit]).abs().amax(0) / step / _LARGEST_BIAS

    def _round(self, number: int, form: Form, factors: Tensor | None) -> dict[Hashable, Weights]:
        unit, seen = self.units[number], None if self.plain else self.survey.inputs.get(number)
        shift, divisor = self.smoothing(number, form).shift, 1 if factors is None else factors
        has_bias, feedback = form is not Form.STORED_INT8, None
        width = unit[0].size // unit[0].outputs
        if seen and width == seen.mean.numel() <= min(_WIDEST, _INPUTS_PER_ROW * len(seen.sample)):
            # The mean error is left to the bias, where there is one to correct.
            feedback = feedback_of(((seen.sample - seen.mean * has_bias) / divisor).flatten(1))
        found = {}
        for layer in {layer.identity: layer for layer in unit}.values():
            original = layer.matrix()
            matrix = original if factors is None else original * layer.by_input(factors)
            if form is Form.INT4:
                rounded = to_int4(matrix.flatten(1), feedback)
            elif form is Form.STORED_INT8:
                rounded = for_storage(matrix.flatten(1), layer.kind is not Kind.TABLE, feedback)
            else:
                least = self._least_scales(unit)
                rounded = for_int8_kernels(matrix.flatten(1), self.portable, least, feedback)
            bias = torch.zeros(len(matrix))
            if seen and has_bias:
                mean = (seen.mean if shift is None else seen.mean - shift) / divisor
                means = torch.cat([layer.by_input(tap) for tap in mean], 1)
                bias = ((matrix - rounded.values().view_as(matrix)) * means).sum((1, 2))
            if shift is not None:
                bias += (original[:, 0].double() @ shift.double()).float()
            found[layer.identity] = Weights(rounded, bias)
        return found

    def weights(self, number: int, form: Form, factors: Tensor | None) -> dict[Hashable, Weights]:
        """The rounded weights of each layer of a unit, whose input is divided by `factors`."""
        shift = self.smoothing(number, form).shift
        key = number, Form.INT8 if form.is_integer else form, digest_of([factors, shift])
        if key not in self._weights:
            self._weights[key] = self._round(number, form, factors)
        return self._weights[key]
