"""Keep a network of convolutions in integers from end to end, and choose each value's range.

ONNX Runtime runs an integer kernel only where a node has a DequantizeLinear on each input and a
QuantizeLinear on its output, so those must surround the Adds and pools in between as well.
"""

import math
from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir
import torch
from torch import Tensor

from .calibration import Seen
from .forms import Form
from .layers import Layer, is_constant, joined, only_reader, shape_of
from .smoothing import Sketch, best_of

KEEP_VALUES = ("MaxPool", "Resize")
"""Their output has no value that their input's range lacks, so it keeps that range."""
_JOIN = ("Add", "Concat", "AveragePool", "GlobalAveragePool", *KEEP_VALUES)
_SCALE_WITH_INPUT = ("Relu", "LeakyRelu", "Add", "AveragePool", "GlobalAveragePool", *KEEP_VALUES)
_CLIPS, _CLIPPING_COST = torch.linspace(1, 0.3, 15, dtype=torch.float64), 10
"""A value that is cut off is always too small, and that adds up as noise does not."""
_FLAT_BELOW = {("HardSwish",): -3.0, ("Gelu",): -5.0, ("Mul", "Sigmoid"): -10.0}


def operands(node: ir.Node) -> list[ir.Value]:
    return list(filter(None, node.inputs[: None if node.op_type in ("Add", "Concat") else 1]))


def after_activation(value: ir.Value) -> ir.Value:
    """A range that starts at zero does the work of a ReLU, so rounding comes after that."""
    node = only_reader(value)
    is_fixed = node and all(is_constant(one) for one in node.inputs[1:] if one)
    return node.outputs[0] if node and is_fixed and node.op_type in ("Relu", "Clip") else value


def integer_nodes(model: ir.Model, convolutions: Collection[ir.Node]) -> list[ir.Node]:
    """The `convolutions`, and each node that joins whole numbers on their way to one, in order."""
    nodes, whole = list[ir.Node](), set[ir.Value]()
    for node in model.graph.all_nodes():
        is_nearest = node.attributes.get_string("mode", "nearest") == "nearest"
        joins = node.op_type in _JOIN and not node.domain and is_nearest and len(node.outputs) == 1
        if node in convolutions or (joins and whole.issuperset(operands(node))):
            nodes.append(node)
            whole |= {*operands(node), after_activation(node.outputs[0])}
    needed = set[ir.Node]()
    for node in reversed(nodes):
        if node in convolutions or needed & {*after_activation(node.outputs[0]).consumers()}:
            needed.add(node)
    return [node for node in nodes if node in needed]


def rounded_values(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    ends = ([*operands(node), after_activation(node.outputs[0])] for node in nodes)
    return list(dict.fromkeys(value for values in ends for value in values))


def _partner(value: ir.Value) -> ir.Value | None:
    """What `value` is added to, if it only goes through that sum into a ReLU."""
    add = only_reader(value)
    relu = only_reader(add.outputs[0]) if add and add.op_type == "Add" else None
    if add and relu and relu.op_type == "Relu":
        return next((one for one in operands(add) if one is not value), None)
    return None


def _flat_below(value: ir.Value) -> float:
    """Under this, the activation that reads `value` gives as good as zero."""
    readers = sorted(value.consumers(), key=lambda node: node.op_type)
    kinds = tuple(node.op_type for node in readers)
    if kinds == ("Mul", "Sigmoid") and only_reader(readers[1].outputs[0]) is not readers[0]:
        kinds = ()
    return _FLAT_BELOW.get(() if value.is_graph_output() else kinds, -math.inf)


def range_of(
    value: ir.Value, seen: Mapping[str, Seen], factors: Tensor, clips: bool
) -> tuple[float, int]:
    """The scale and zero point with the least squared error, for `value` over `factors`.

    If it `clips`, the range leaves out rare extremes and what the next activation would erase.
    """
    own = seen[str(value.name)]
    lows, highs = (own.low / factors).clamp(max=0), (own.high / factors).clamp(min=0)
    low, high = float(lows.min()), float(highs.max())
    if clips:
        sample, floor = own.sample[:, 0] / factors, _flat_below(value)
        erased, partner = torch.full_like(sample, floor), _partner(value)
        other = seen.get(str(partner.name)) if partner else None
        if other and (other.rows, len(other.low)) == (own.rows, len(own.low)):
            # Values of one shape are sampled at the same places.
            erased, lows = -other.sample[:, 0] / factors, lows.maximum(-other.high / factors)
        live, lows = (sample > erased) & (sample != 0), lows.clamp(floor, 0)
        low, sample = float(lows.min()), sample.maximum(erased)

        def cuts(values: Tensor, extremes: Tensor, end: float) -> Tensor:
            """A sample may lack the extremes, so each channel's counts once among all rows."""
            far = values[values > end * _CLIPS[-1]].double()
            lost = [(x[:, None] - end * _CLIPS).relu().square().sum(0) for x in (far, extremes)]
            return (lost[0] / len(sample)).maximum(lost[1] / own.rows)

        clipped = cuts(-sample, -lows, -low)[:, None] + cuts(sample.where(live, 0), highs, high)
        steps = (high * _CLIPS - low * _CLIPS[:, None]) / 255
        errors = live.sum() / len(sample) * steps**2 / 12 + _CLIPPING_COST * clipped
        below, above = divmod(int(errors.argmin()), len(_CLIPS))
        low, high = low * float(_CLIPS[below]), high * float(_CLIPS[above])
    scale = max((high - low) / 255, 1e-20)
    return scale, round(-low / scale)


def _streams(model: ir.Model, layers: Mapping[ir.Node, Layer]) -> list[list[ir.Value]]:
    """Values that a factor for each channel passes through, from convolutions to convolutions."""
    values = [node.outputs[0] for node in layers]
    links, known = list[tuple[ir.Value, ir.Value]](), set(values)
    for node in model.graph.all_nodes():
        passes = node.op_type in _SCALE_WITH_INPUT and not node.domain and len(node.outputs) == 1
        if passes and known.issuperset(operands(node)):
            known.add(result := node.outputs[0])
            values.append(result)
            links += [(value, result) for value in (result, *operands(node))]
    return joined(values, links)


def equalising_factors(
    model: ir.Model, sketches: Mapping[Layer, Sketch], seen: Mapping[str, Seen]
) -> dict[str, Tensor]:
    """What to divide each value by, so that its channels share a range more evenly.

    The convolutions that write it do the dividing and those that read it undo that, at no cost.
    """
    layers = {layer.node: layer for layer in sketches}
    found: dict[str, Tensor] = {}
    for stream in _streams(model, layers):
        users = [user for value in stream for user in value.consumers()]
        readers = [sketches[layers[user]] for user in dict.fromkeys(users) if user in layers]
        widths = {len(seen[str(one.name)].low) for one in stream if one.name in seen}
        others = [u for u in users if u not in layers and u.outputs[0] not in stream]
        # Only a float node can have the factors undone in front of it.
        is_closed = not any(node.op_type in ("Conv", *_JOIN) for node in others)
        is_closed &= not any(value.is_graph_output() for value in stream)
        if not readers or len(widths) > 1 or not is_closed:
            continue
        choices = zip(*(reader.choices(floor=0.25) for reader in readers), strict=True)
        factors = best_of(
            (torch.stack(each).log().mean(0).exp() for each in choices),
            lambda factors: sum(one.error(Form.INT8, factors) for one in readers),  # noqa: B023
            is_free=True,
        )
        if (factors != 1).any():
            rank = len(shape_of(readers[0].layers[0].weight))
            found |= {str(value.name): factors.view(-1, *[1] * (rank - 2)) for value in stream}
    return found


def escapes(
    model: ir.Model, scaled: Collection[str], layers: Collection[ir.Node]
) -> list[tuple[ir.Node, int]]:
    """The uses of equalised values by nodes that neither pass the factors on nor undo them."""
    return [
        use
        for node in model.graph.all_nodes()
        if (value := node.outputs[0]).name in scaled
        for use in value.uses()
        if use.node.op_type != "Shape"
        and use.node not in layers
        and not (use.node.op_type in _SCALE_WITH_INPUT and use.node.outputs[0].name in scaled)
    ]
