"""Write a plan into a copy of the float graph, with ONNX's standard operators alone."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from ..onnx_export import tidy
from .convolutions import after_activation, escapes, integer_nodes, rounded_values
from .editing import Editor
from .forms import Form, Plan
from .layers import Kind, Layer, input_of, layers_in, numbers_of, shape_of
from .preparing import require_opset
from .repairs import Repairs, Smoothing, Weights
from .rounding import INT4_BLOCK
from .smoothing import scaler_of

_FLOAT = ir.DataType.FLOAT
_INT4_OPSET, _INT4_IR_VERSION, _AXES_AS_INPUT_OPSET = 21, 10, 18


class _Building(Editor):
    def __init__(self, file: Path, part: int, plan: Plan, repairs: Repairs) -> None:
        super().__init__(ir.load(file, "protobuf"))
        self._part, self._repairs = part, repairs
        own = [(n, unit) for n, unit in enumerate(repairs.units) if unit[0].part == part]
        if any(plan[number] is Form.INT4 for number, _ in own):
            require_opset(self.model, _INT4_OPSET, _INT4_IR_VERSION)
        layers = {layer.key: layer for layer in layers_in(self.model, part)}
        self._units = [(n, plan[n], [layers[one.key] for one in unit]) for n, unit in own]
        self._identities = {a.key: a.identity for _, unit in own for a in unit}
        self._equalisers = {layers[a.key].node for a in repairs.equalisers if a.part == part}
        self._restored: dict[Hashable, ir.Value] = {}
        self._scaling: dict[ir.Node, tuple[Tensor | None, ...]] = {}
        """What a convolution's input has been divided by, and what its output is to be."""

    def _weights(self, number: int, form: Form, layer: Layer, factors: Tensor | None) -> Weights:
        return self._repairs.weights(number, form, factors)[self._identities[layer.key]]

    def _smoothed(self, unit: Sequence[Layer], x: ir.Value, how: Smoothing) -> ir.Value:
        near = next(layer.node for layer in unit if layer.input is x)
        if how.factors is None:
            return x
        if not (scaler := scaler_of(x, [layer.node for layer in unit], len(how.factors))):
            return self.add(near, "Mul", x, 1 / how.factors)  # type: ignore[no-any-return]
        node, place = scaler
        node.replace_input_with(
            place, self.constant(numbers_of(input_of(node, place)) / how.factors)
        )
        if node.op_type == "LayerNormalization":
            node.resize_inputs(3)
            bias = numbers_of(node.inputs[2]) if node.inputs[2] else 0
            shift = 0 * how.factors if how.shift is None else how.shift
            node.replace_input_with(2, self.constant((bias - shift) / how.factors))
        return x

    def _to_bytes(self, near: ir.Node, x: ir.Value, by_rows: bool) -> tuple[Any, ...]:
        """The bytes, their scale and zero point, and what each row was divided by first."""
        peaks = None
        if by_rows:
            is_new = self.model.opset_imports[""] >= _AXES_AS_INPUT_OPSET
            axes: Any = ([np.array([-1])], {}) if is_new else ([], {"axes": [-1]})
            peaks = self.add(near, "ReduceMax", self.add(near, "Abs", x), *axes[0], **axes[1])
            peaks = self.add(near, "Add", peaks, np.float32(1e-30))
            x = self.add(near, "Div", x, peaks)
        return *self.add(near, "DynamicQuantizeLinear", x, outputs=3), peaks

    def _dense(self, number: int, form: Form, unit: Sequence[Layer]) -> None:
        how = self._repairs.smoothing(number, form)
        # A branch of an If cannot read what the other made.
        firsts = {(a.input, a.node.graph): a.node for a in reversed(unit)}
        smoothed: dict[tuple[ir.Value, ir.Graph | None], ir.Value] = {}
        for (x, graph), near in firsts.items():
            is_folded = any(smoothed[key] is x for key in smoothed if key[0] is x)
            readers = sorted(unit, key=lambda layer: layer.node is not near)
            smoothed[x, graph] = x if is_folded else self._smoothed(readers, x, how)
        rounded = {
            key: self._to_bytes(near, smoothed[key], form is Form.ROWS)
            for key, near in firsts.items()
            if form.is_integer
        }
        for layer, key in [(layer, (layer.input, layer.node.graph)) for layer in unit]:
            node, weights = layer.node, self._weights(number, form, layer, how.factors)
            whole, scales = weights.rounded.whole.T, weights.rounded.scales.T
            identity = self._identities[layer.key]
            if form is Form.INT4:
                nibbles = whole.contiguous().numpy().astype(ir.DataType.INT4.numpy())
                stored = self.constant(nibbles, identity), self.constant(scales, (identity, 1))
                weight = self.add(node, "DequantizeLinear", *stored, axis=0, block_size=INT4_BLOCK)
                y = main = self.add(node, "MatMul", smoothed[key], weight)
            else:
                x, scale, zero, peaks = rounded[key]
                main = self.add(node, "MatMulInteger", x, self.constant(whole, identity), zero)
                scale = self.add(node, "Mul", scale, self.constant(scales[0], (identity, 1)))
                y = self.add(node, "Mul", self.add(node, "Cast", main, to=_FLOAT), scale)
                y = self.add(node, "Mul", y, peaks) if peaks else y
            main.producer().name = f"{node.name}_{form.name.lower()}"
            bias, end = layer.bias()
            self.replace(end, self.add(node, "Add", y, bias + weights.bias), end.uses())

    def _in_float(self, number: int, form: Form, layer: Layer) -> None:
        node, identity = layer.node, self._identities[layer.key]
        before, after = self._scaling.get(node, (None, None))
        if after is not None and (*node.inputs, None)[2]:
            node.replace_input_with(2, self.constant(layer.bias()[0] / after))
        if form is Form.FLOAT and before is None and after is None:
            return
        if identity not in self._restored:
            if form is Form.STORED_INT8:
                weight = self._from_int8(number, layer, before, after)
            else:
                matrix = layer.matrix() * (1 if before is None else layer.by_input(before))
                numbers = layer.as_weight(matrix / (1 if after is None else after[:, None, None]))
                weight = self.constant(numbers if form is Form.FLOAT else numbers.half())
                if form is not Form.FLOAT:
                    weight = self.add(self.model.graph[0], "Cast", weight, to=_FLOAT)
            self._restored[identity] = weight
        node.replace_input_with(layer.place, self._restored[identity])

    def _from_int8(
        self, number: int, layer: Layer, before: Tensor | None, after: Tensor | None
    ) -> ir.Value:
        """The runtime works these nodes out when it loads the file, and then runs as in float."""
        factors = self._repairs.smoothing(number, Form.STORED_INT8).factors
        rounded = self._weights(number, Form.STORED_INT8, layer, factors).rounded
        add, shape = partial(self.add, self.model.graph[0]), shape_of(layer.weight)
        scales = rounded.scales / (1 if after is None else after[:, None])
        blocks = add("Cast", rounded.whole.unflatten(1, (-1, rounded.block)), to=_FLOAT)
        groups = layer.node.attributes.get_int("group", 1)
        taps = math.prod(shape[2:]) if layer.kind is Kind.CONVOLUTION else 1
        is_grouped = layer.kind is Kind.CONVOLUTION
        sizes = [groups, len(scales) // groups, taps, -1] if is_grouped else [1, len(scales), 1, -1]
        weight = add("Reshape", add("Mul", blocks, scales[..., None]), np.array(sizes))
        if factors is not None or before is not None:
            undo = (1 if before is None else before) / (1 if factors is None else factors)
            weight = add("Mul", weight, torch.as_tensor(undo).reshape(groups, 1, 1, -1))
        weight = add(
            "Transpose", weight, perm=[0, 2, 3, 1] if layer.is_transposed else [0, 1, 3, 2]
        )
        result: ir.Value = add("Reshape", weight, np.array(shape))
        return result

    def _table(self, number: int, form: Form, layer: Layer) -> None:
        """Only the rows that are looked up become float, so the table stays small in memory too."""
        add, identity = partial(self.add, layer.node), self._identities[layer.key]
        indices, end = input_of(layer.node, 1), layer.node.outputs[0]
        if form is Form.STORED_INT8:
            rounded = self._weights(number, form, layer, None).rounded
            rows = add(
                "Cast", add("Gather", self.constant(rounded.whole, identity), indices), to=_FLOAT
            )
            scales = self.constant(rounded.scales, (identity, 1))
            rows = add("Mul", rows, add("Gather", scales, indices))
        else:
            table = self.constant(numbers_of(layer.weight).half(), identity)
            rows = add("Cast", add("Gather", table, indices), to=_FLOAT)
        self.replace(end, rows, end.uses())

    def _convolution(self, number: int, layer: Layer, step: float) -> None:
        node, identity = layer.node, self._identities[layer.key]
        before, after = self._scaling.get(node, (None, None))
        weights = self._weights(number, Form.INT8, layer, before)
        scales = weights.rounded.scales[:, 0]
        bias = ((layer.bias()[0] + weights.bias).double() / scales / step).round().int()
        scales = scales / (1 if after is None else after)
        whole = layer.as_weight(
            weights.rounded.whole.view(len(scales), -1, shape_of(layer.weight)[1])
        )
        zeros = self.constant(np.zeros(len(scales), np.int8), ("zeros", len(scales)))
        stored = self.constant(whole, identity), self.constant(scales, (identity, 1)), zeros
        node.resize_inputs(3)
        node.replace_input_with(1, self.add(node, "DequantizeLinear", *stored, axis=0))
        node.replace_input_with(2, self.add(node, "DequantizeLinear", bias, scales * step, axis=0))

    def _through_bytes(
        self, near: ir.Node, value: ir.Value, scale: float, zero: int, is_pooled: bool = False
    ) -> ir.Value:
        step = self.constant(np.float32(scale))
        start = self.constant(np.uint8(zero), ("zero", zero))
        if is_pooled:  # or the runtime would move the rounding up, and pool bytes in a slow layout
            doubled = self.add(near, "Mul", value, np.float32(2))
            whole = self.add(near, "QuantizeLinear", doubled, np.float32(2 * scale), start)
        else:
            whole = self.add(near, "QuantizeLinear", value, step, start)
        result: ir.Value = self.add(near, "DequantizeLinear", whole, step, start)
        return result

    def _convolutions(self, layers: Mapping[Layer, int], tick: Callable[[], object]) -> None:
        """`layers` are the integer ones, with the numbers of their units."""
        factors = self._repairs.equalised[self._part]
        for node in self._equalisers:
            before, after = (factors.get(str(v.name)) for v in (input_of(node, 0), node.outputs[0]))
            self._scaling[node] = tuple(x if x is None else x.flatten() for x in (before, after))
        undone = [
            (node, place, factors[str(input_of(node, place).name)])
            for node, place in escapes(self.model, factors, self._equalisers)
        ]
        nodes = integer_nodes(self.model, {layer.node for layer in layers})
        ranges = {
            value: self._repairs.range_of(self._part, value) for value in rounded_values(nodes)
        }
        for layer, number in layers.items():
            tick()
            self._convolution(number, layer, ranges[layer.input][0])
        written, integer = {after_activation(node.outputs[0]) for node in nodes}, set(nodes)
        for value, (scale, zero) in ranges.items():
            if (writer := value.producer()) and value in written:
                uses = value.uses()
                self.replace(value, self._through_bytes(writer, value, scale, zero), uses)
                continue
            # What a float node wrote stays exact for the float nodes that read it.
            uses = [use for use in value.uses() if use.node in integer]
            readers = {use.node.graph: use.node for use in uses}
            is_pooled = bool(writer and writer.op_type == "MaxPool")
            rounded = {
                graph: self._through_bytes(reader, value, scale, zero, is_pooled)
                for graph, reader in readers.items()
            }
            for node, place in uses:
                node.replace_input_with(place, rounded[node.graph])
        for node, place, undo in undone:
            node.replace_input_with(place, self.add(node, "Mul", input_of(node, place), undo))

    def finish(self, tick: Callable[[], object]) -> ir.Model:
        if integer := {
            layer: number
            for number, form, unit in self._units
            for layer in unit
            if layer.kind is Kind.CONVOLUTION and form.is_integer
        }:
            self._convolutions(integer, tick)
        for number, form, unit in self._units:
            tick()
            if form < Form.STORED_INT8 and unit[0].kind is Kind.DENSE:
                self._dense(number, form, unit)
            for layer in unit if form >= Form.STORED_INT8 else ():
                is_table = layer.kind is Kind.TABLE and form is not Form.FLOAT
                (self._table if is_table else self._in_float)(number, form, layer)
        tidy(self.model)
        return self.model


def build(
    file: Path, part: int, plan: Plan, repairs: Repairs, tick: Callable[[], object]
) -> ir.Model:
    """The prepared `file`, which is that `part` of a model, with its layers as `plan` has them.

    `tick` is called for each layer.
    """
    return _Building(file, part, plan, repairs).finish(tick)
