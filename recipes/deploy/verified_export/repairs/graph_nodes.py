"""Small steps that the repairs of a finished graph share."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

_FEW = 64
_KEEP_NUMBERS = {"Identity", "Cast", "CastLike", "Reshape", "Squeeze", "Unsqueeze", "Expand"}


def numbers_in(value: ir.Value | None) -> NDArray[Any] | None:
    """The few numbers that `value` holds, flattened, if they are the same on every run."""
    node = value.producer() if value else None
    if node and node.op_type in _KEEP_NUMBERS:
        return numbers_in(node.inputs[0])
    if node and node.op_type == "Concat":
        parts = [part for part in map(numbers_in, node.inputs) if part is not None]
        return np.concatenate(parts) if len(parts) == len(node.inputs) else None
    tensor = ir.convenience.get_const_tensor(value) if value else None
    if tensor is None or tensor.size > _FEW or tensor.dtype == ir.DataType.STRING:
        return None
    return tensor.numpy().astype(float).flatten()


def is_weight(value: ir.Value | None) -> bool:
    """Whether `value` is stored in the file, at most in another type or layout."""
    node = value.producer() if value else None
    if node and node.op_type in _KEEP_NUMBERS | {"Transpose"}:
        return is_weight(node.inputs[0])
    return value is not None and ir.convenience.get_const_tensor(value) is not None


class Replacement:
    """Writes the nodes that take the place of `node`, under its name and its module's."""

    def __init__(self, node: ir.Node) -> None:
        self._old, self._new = node, list[ir.Node]()

    def op(self, kind: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        suffix = f".{kind}{len(self._new)}"
        node = ir.node(kind, inputs, attributes, name=f"{self._old.name}{suffix}")
        node.metadata_props.update(self._old.metadata_props)
        node.outputs[0].name = f"{self._old.outputs[0].name}{suffix}"
        self._new.append(node)
        return node.outputs[0]

    def integers(self, *numbers: int) -> ir.Value:
        return self.op("Constant", value=ir.tensor(np.array(numbers, np.int64)))

    def number(self, number: float) -> ir.Value:
        return self.op("Constant", value=ir.tensor(np.array(number, np.float32)))

    def finish(self, result: ir.Value) -> None:
        old, graph = self._old.outputs[0], self._old.graph
        assert graph is not None, "the node is in a graph"
        graph.insert_after(self._old, self._new)
        result.type, result.shape, name = old.type, old.shape, old.name
        old.replace_all_uses_with(result, replace_graph_outputs=True)
        graph.remove(self._old, safe=True)
        result.name = name
