"""The nodes that have weights, and which of them must be treated alike."""

import enum
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import onnx_ir as ir
import torch
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor

_SMALLEST_TABLE = 4096
_OTHERS = ("MatMul", "Gemm", "ConvTranspose", "Einsum", "LSTM", "GRU", "RNN")
Item = TypeVar("Item")


class Kind(enum.Enum):
    DENSE = enum.auto()
    CONVOLUTION = enum.auto()
    TABLE = enum.auto()
    OTHER = enum.auto()
    """The runtime has no integer kernel for it, so only its weights can shrink."""


def is_constant(value: ir.Value | None) -> bool:
    tensor = value and value.const_value
    return tensor is not None and tensor.dtype == ir.DataType.FLOAT


def shape_of(constant: ir.Value) -> tuple[int, ...]:
    assert constant.const_value is not None
    return tuple(constant.const_value.shape.numpy())


def numbers_of(constant: ir.Value) -> Tensor:
    assert constant.const_value is not None
    numbers = torch.tensor(constant.const_value.numpy())
    if isinstance(constant.const_value, ir.ExternalTensor):
        constant.const_value.release()
    return numbers


def input_of(node: ir.Node, place: int) -> ir.Value:
    value = node.inputs[place]
    assert value is not None
    return value


def only_reader(value: ir.Value) -> ir.Node | None:
    readers = value.consumers()
    is_only = len(readers) == 1 and not value.is_graph_output() and readers[0].graph is value.graph
    return readers[0] if is_only else None


@dataclass(frozen=True, eq=False)
class Layer:
    """A node, and which of its inputs is the weight. `part` numbers the files of one model."""

    part: int
    node: ir.Node
    kind: Kind
    place: int

    @property
    def key(self) -> tuple[int, str, int]:
        """The same in every copy of the graph."""
        return self.part, str(self.node.name), self.place

    @property
    def weight(self) -> ir.Value:
        return input_of(self.node, self.place)

    @property
    def input(self) -> ir.Value:
        return input_of(self.node, 0)

    @property
    def size(self) -> int:
        return math.prod(shape_of(self.weight))

    @property
    def is_transposed(self) -> bool:
        """Whether the weight has a column for each output, and not a row."""
        return self.kind is Kind.DENSE and not self.node.attributes.get_int("transB", 0)

    @property
    def identity(self) -> Hashable:
        """Equal for layers that use one weight in one way, as the branches of an If do."""
        groups = self.node.attributes.get_int("group", 1)
        return self.part, self.weight.name, self.kind, self.is_transposed, groups

    @property
    def outputs(self) -> int:
        return shape_of(self.weight)[self.is_transposed]

    def matrix(self) -> Tensor:
        """The weight as (outputs, taps, inputs), which is the order of the runtime's sums."""
        weight = numbers_of(self.weight)
        if self.kind is Kind.CONVOLUTION:
            return weight.flatten(2).transpose(1, 2)
        return (weight.T if self.is_transposed else weight.flatten(0, -2))[:, None]

    def as_weight(self, matrix: Tensor) -> Tensor:
        """The reverse of `matrix`."""
        matrix = matrix[:, 0].T if self.is_transposed else matrix.transpose(1, 2)
        return matrix.reshape(shape_of(self.weight)).contiguous()

    def by_input(self, channels: Tensor) -> Tensor:
        """A number for each input channel, laid out to multiply the `matrix`."""
        groups = self.node.attributes.get_int("group", 1)
        table = channels.reshape(groups, 1, -1)
        return table if groups == 1 else table.repeat_interleave(self.outputs // groups, 0)

    def bias(self) -> tuple[Tensor, ir.Value]:
        """The bias, and the value that has it added. An Add may follow a MatMul with it."""
        end, bias = self.node.outputs[0], (*self.node.inputs, None)[2]
        add = only_reader(end) if bias is None and self.kind is Kind.DENSE else None
        for one in filter(None, add.inputs if add and add.op_type == "Add" else ()):
            if add and is_constant(one) and shape_of(one) == (self.outputs,):
                end, bias = add.outputs[0], one
        return torch.zeros(self.outputs) if bias is None else numbers_of(bias), end


def _is_weight(value: ir.Value | None, least: int = 1) -> bool:
    shape = shape_of(value) if value and is_constant(value) else ()
    return len(shape) > 1 and math.prod(shape) >= least


def _is_plain(node: ir.Node) -> bool:
    """Whether it multiplies its input by a constant, and adds at most one number to each output."""
    x, weight, bias = (*node.inputs, None, None)[:3]
    if not (weight and _is_weight(weight)) or is_constant(x):
        return False
    shape, get = shape_of(weight), node.attributes
    outputs = shape[node.op_type != "Conv" and not get.get_int("transB", 0)]
    is_scaled = get.get_float("alpha", 1) != 1 or get.get_float("beta", 1) != 1
    has_bias = bias is None or (is_constant(bias) and shape_of(bias) == (outputs,))
    is_matrix = node.op_type == "Conv" or len(shape) == 2
    return has_bias and is_matrix and not is_scaled and not get.get_int("transA", 0)


def layers_in(model: ir.Model, part: int) -> list[Layer]:
    """In the order in which they run, those in subgraphs too."""
    layers = []
    for node in (node for node in model.graph.all_nodes() if not node.domain):
        if node.op_type in ("Conv", "MatMul", "Gemm") and _is_plain(node):
            kind = Kind.CONVOLUTION if node.op_type == "Conv" else Kind.DENSE
            layers.append(Layer(part, node, kind, 1))
        elif node.op_type == "Gather" and _is_weight(node.inputs[0], _SMALLEST_TABLE):
            is_table = not node.attributes.get_int("axis", 0)
            is_table &= len(shape_of(input_of(node, 0))) == 2
            layers.append(Layer(part, node, Kind.TABLE if is_table else Kind.OTHER, 0))
        elif node.op_type in _OTHERS:
            places = (n for n, one in enumerate(node.inputs[:3]) if _is_weight(one, 256))
            layers += [Layer(part, node, Kind.OTHER, place) for place in places]
    return layers


def joined(items: Sequence[Item], links: Iterable[tuple[Item, Hashable]]) -> list[list[Item]]:
    """The groups of `items` that share a link, directly or through others, in their order."""
    sets, first = DisjointSet(items), dict[Hashable, Item]()
    for item, link in links:
        sets.merge(item, first.setdefault(link, item))
    groups: dict[Item, list[Item]] = {}
    for item in items:
        groups.setdefault(sets[item], []).append(item)
    return list(groups.values())


def in_units(layers: Sequence[Layer]) -> list[list[Layer]]:
    """Layers share a form if they share a weight, or the rounding of an input as q, k and v do."""
    links: list[tuple[Layer, Hashable]] = [(layer, layer.identity) for layer in layers]
    return joined(
        layers, links + [(a, (a.input, a.node.graph)) for a in layers if a.kind is Kind.DENSE]
    )
