"""Read and alter an ONNX graph for a comparison: its use of its inputs, and its rounding."""

import math
import re
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, ShapeInferencePass, TopologicalSortPass

from .places import Place
from .usage import FEW, Usage

_COPIES = {"Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Expand", "Flatten", "Transpose"}
_COMPARES = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Clip", "Min", "Max"}
_SHIFTS = {"Add", "Sub", "Abs", "Neg", "Mul", "Div", "Cast"}
_SIZES_FROM = {"Range", "ConstantOfShape", "Expand", "Tile", "Reshape", "Pad", "Loop", "OneHot"}
_SIZES_FROM |= {"TopK", "Resize", "LSTM", "GRU", "RNN", "Split", "Slice", "DFT", "AffineGrid"}
_SIZES_FROM |= {"Col2Im", "CenterCropPad", "MaxUnpool", "NonMaxSuppression"}
_ALL_SIZES = re.compile("Range|ConstantOfShape|Loop|.*Window|MelWeightMatrix")
_EXACT = re.compile(
    "|".join([*_COPIES, *_COMPARES])
    + "|Constant.*|Concat|Gather.*|Where|Slice|Split.*|Pad|Tile|Trilu|TopK|Relu|Abs|Neg|Floor|Ceil"
    "|Round|Sign|.*MaxPool|Reduce(Max|Min)|Range|If|Loop|Scan|.*Sequence.*|Depth.*|SpaceTo.*"
)
_KEEPS_INTEGERS = re.compile(
    "|".join(_COPIES | _SHIFTS) + "|Mod|Min|Max|Clip|Reduce.*|CumSum|Gather.*|Slice|Split|Concat"
)
_PLAIN_NUMBERS = re.compile(r"BOOL|DOUBLE|B?FLOAT(16)?|UINT8|INT(8|16|32|64)")
_GATES = {"Sigmoid", "Tanh", "Erf", "Gelu", "Elu", "Celu", "Selu", "LSTM", "GRU", "RNN"}
_UNITS, _HALF_UNITS = 12, 2
"""The noise, in units in the last place. It is uniform, so it averages 6 as a model's does."""


def _small_constant(value: ir.Value | None) -> np.ndarray | None:
    while value and (node := value.producer()) and node.op_type in ("Cast", "CastLike", "Identity"):
        value = node.inputs[0]
    tensor = ir.convenience.get_const_tensor(value) if value else None
    is_number = tensor is not None and tensor.dtype != ir.DataType.STRING
    return tensor.numpy() if tensor and is_number and tensor.size <= FEW else None


def constants_of(model: ir.Model) -> dict[str, tuple[ir.Value, ir.TensorProtocol]]:
    """The initializers and Constant nodes that are read, in subgraphs too, with their numbers."""
    found: dict[str, tuple[ir.Value, ir.TensorProtocol]] = {}
    read = (value for node in model.graph.all_nodes() for value in node.inputs if value)
    for value in dict.fromkeys(read):
        tensor, name = ir.convenience.get_const_tensor(value), value.name or ""
        if tensor is not None and _PLAIN_NUMBERS.fullmatch(tensor.dtype.name):
            while name in found:  # two branches may use one name
                name += "_"
            found[name] = value, tensor
    return found


def _uses(value: ir.Value, through: set[str] | None) -> Iterator[tuple[ir.Node, int]]:
    """The readers of `value`, and of what the operators in `through` (or all) make of it."""
    values, seen = [value], {value}
    for one in values:
        for node, position in one.uses():
            yield node, position
            follows = node.op_type in through and not position if through else True
            stops = node.op_type in ("Shape", "Size") or (node.op_type == "Gather" and position)
            if follows and not stops:
                values += [output for output in node.outputs if output not in seen]
                seen.update(node.outputs)


def _divides(value: ir.Value) -> bool:
    """Whether an integer becomes a divisor while it is still an integer."""
    values = [value]
    for one in values:
        for node, position in one.uses():
            if node.op_type in ("Div", "Mod", "STFT") and position:
                return True
            to = ir.DataType(node.attributes.get_int("to", ir.DataType.INT64))
            is_index = (
                node.op_type.startswith(("Gather", "Reshape", "Expand", "Slice")) and position
            )
            if _KEEPS_INTEGERS.fullmatch(node.op_type) and to.is_integer() and not is_index:
                values += [output for output in node.outputs if output not in values]
    return False


def usage_of(model: ir.Model) -> Usage:
    """How the graph uses its inputs, and the constants that it compares with."""
    usage, nodes = Usage(), list(model.graph.all_nodes())
    for node in nodes:
        if node.op_type in _COMPARES | {"Mod"}:
            operands = list(node.inputs)
            for _ in range(3):  # in `abs(x - 3) < 0.1`, the 3 matters too
                makers = [maker for value in operands if value and (maker := value.producer())]
                operands += [
                    v for maker in makers if maker.op_type in _SHIFTS for v in maker.inputs
                ]
            for constant in map(_small_constant, dict.fromkeys(operands)):
                if constant is not None:
                    usage.note_constants(constant, whole=constant.dtype.kind in "iu")
        elif node.op_type == "Div" and (divisor := _small_constant(node.inputs[1])) is not None:
            usage.note_constants(divisor if divisor.dtype.kind in "iu" else None, whole=True)
        elif node.op_type in ("IsNaN", "IsInf"):
            source = node.inputs[0] and node.inputs[0].producer()
            if not source or source.op_type != "Softmax":  # that one is the exporter's own
                usage.constants.append(math.nan if node.op_type == "IsNaN" else math.inf)
    for value in model.graph.inputs:
        if value.name and value.dtype and value.dtype.is_integer():
            if _divides(value):
                usage.divisors.add(value.name)
            for node, position in _uses(value, _COPIES):
                table = node.inputs[0]
                if (
                    node.op_type in ("Gather", "GatherElements")
                    and position
                    and table
                    and table.shape
                ):
                    length = table.shape[node.attributes.get_int("axis", 0)]
                    usage.note_index(value.name, length if isinstance(length, int) else 1)
            if any(
                (at and n.op_type in _SIZES_FROM) or _ALL_SIZES.fullmatch(n.op_type)
                for n, at in _uses(value, None)
            ):
                usage.counts.add(value.name)
    weights = [one.const_value for one in model.graph.initializers.values() if one.const_value]
    usage.operators, usage.activation_bytes = len(nodes), sum(one.nbytes for one in weights)
    return usage


def has_gates(model: ir.Model) -> bool:
    return any(node.op_type in _GATES for node in model.graph.all_nodes())


def disturb(model: ir.Model, approximates: bool) -> None:
    """Make each run move what every node computes by a few units in the last place.

    If it `approximates`, each gate moves by as many units of 1, however small its value.
    """
    ShapeInferencePass(strict_mode=False, data_prop=False)(model)
    seeds = iter(range(1, 2**24))

    def moved(graph: ir.Graph, value: ir.Value, absolute: float) -> ir.Value:
        def op(kind: str, *inputs: ir.Value, **attributes: object) -> ir.Value:
            return ir.node(kind, inputs, attributes, graph=graph).outputs[0]  # type: ignore[arg-type]

        assert value.dtype, "only values of a known type are moved"
        units = _UNITS if value.dtype.itemsize > 2 else _HALF_UNITS
        step = float(np.finfo(value.dtype.numpy()).eps) * units
        x = op("Cast", value, to=ir.DataType.DOUBLE)
        size = op("Abs", x)
        # Sizes that are computed in floats, and the fillers of masks, must stay as they are.
        fraction = op("Abs", op("Sub", op("Floor", size), size))
        size = op("Mul", size, op("Sign", fraction))
        size = op("Add", size, op("Constant", value=ir.tensor(np.array(absolute, float))))
        noise = op("RandomUniformLike", x, low=-step, high=step, seed=float(next(seeds)))
        return op("Cast", op("Add", x, op("Mul", size, noise)), to=value.dtype)

    floats = (ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)
    for node in list(model.graph.all_nodes()):
        if _EXACT.fullmatch(node.op_type) or node.graph is None:
            continue
        for position, value in enumerate(node.inputs):
            if value and value.is_graph_input() and value.dtype in floats:
                node.replace_input_with(position, moved(node.graph, value, 0))
        for value in (one for one in node.outputs[:1] if one.dtype in floats):
            readers = list(value.uses())
            # LogSoftmax rounds a sum near 1 before it takes the logarithm.
            of_one = node.op_type == "LogSoftmax" or (approximates and node.op_type in _GATES)
            new = moved(node.graph, value, float(of_one))
            for reader, position in readers:
                reader.replace_input_with(position, new)
            for position, output in enumerate(node.graph.outputs):
                if output is value:
                    node.graph.outputs[position], new.type = new, value.type
    ir.passes.Sequential(TopologicalSortPass(), NameFixPass())(model)


def place_of(node: ir.Node) -> Place:
    """The module that a node came from, as far as its exporter recorded that."""
    scopes = re.findall(r"'([^']*)'", node.metadata_props.get("pkg.torch.onnx.name_scopes", ""))
    path = (node.name or "").split("/")[1:-1]
    # The legacy exporter calls a Sequential's child "layer1/layer1.0".
    path = [part.removeprefix(f"{up}.") for up, part in zip(["", *path], path, strict=False)]
    weights = [v.name for v in node.inputs if v and v.is_initializer() and "." in (v.name or "")]
    names = [*scopes[-2:-1], ".".join(path), *(str(name).rpartition(".")[0] for name in weights)]
    return Place(next(filter(None, [*names, node.name]), node.op_type))
