"""Find the steps that several paths have in common: before they part, and after they meet again."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import onnx_ir as ir

Row = tuple[ir.Value, ...]
"""One value of each path."""


def _digest(tensor: ir.TensorProtocol) -> tuple[Any, ...]:
    return tensor.dtype, tuple(tensor.shape), hashlib.sha256(tensor.tobytes()).digest()


def share_weights(model: ir.Model, pool: dict[Any, ir.TensorProtocol]) -> ir.Model:
    """Give `model` the tensors of `pool` where it has equal ones, so that memory holds one."""
    for value in model.graph.initializers.values():
        if value.const_value is not None:
            value.const_value = pool.setdefault(_digest(value.const_value), value.const_value)
    return model


def inner_nodes(node: ir.Node) -> list[ir.Node]:
    graphs = [
        one.as_graph() for one in node.attributes.values() if one.type == ir.AttributeType.GRAPH
    ]
    return [inner for graph in graphs for inner in graph.all_nodes()]


def reads(node: ir.Node) -> list[ir.Value]:
    """Its inputs, and what its subgraphs take from outside."""
    outer = (v for inner in inner_nodes(node) for v in inner.inputs if v and v.graph is node.graph)
    return [*filter(None, node.inputs), *outer]


def _operation(node: ir.Node) -> Any:
    """Equal for two nodes that do the same to their inputs."""
    if inner_nodes(node):
        return node
    attributes = [
        (name, _digest(one.as_tensor()) if one.type == ir.AttributeType.TENSOR else repr(one.value))
        for name, one in sorted(node.attributes.items())
    ]
    present = [bool(value and value.name) for value in (*node.inputs, None, *node.outputs)]
    return node.op_identifier(), *attributes, *present


class Steps:
    """Maps each value of each path to the first one that is computed in the same way."""

    def __init__(self, models: Iterable[ir.Model]) -> None:
        self.same: dict[ir.Value, ir.Value] = {}
        self._order: dict[ir.Node, int] = {}
        first: dict[Any, Any] = {}
        for graph in (model.graph for model in models):
            for index, value in enumerate(graph.inputs):
                self.same[value] = first.setdefault(("input", index), value)
            for value in graph.initializers.values():
                self.same[value] = first.setdefault(("weight", id(value.const_value)), value)
            graph.sort()
            for node in graph:
                twin = first.setdefault(self._key(node), node)
                self._order.setdefault(twin, len(self._order))
                self.same.update(zip(node.outputs, twin.outputs, strict=True))

    def _key(self, node: ir.Node) -> Any:
        inputs = [value and self.same[value] for value in node.inputs]
        return _operation(node), *inputs

    def behind(self, values: Iterable[ir.Value]) -> set[ir.Node]:
        """The nodes that compute `values`."""
        found, waiting = set(), list(values)
        while waiting:
            if (node := self.same[waiting.pop()].producer()) and node not in found:
                found.add(node)
                waiting += reads(node)
        return found

    def in_order(self, nodes: Iterable[ir.Node]) -> list[ir.Node]:
        return sorted(nodes, key=self._order.__getitem__)

    def operands(self, row: Row) -> list[Row | None]:
        """The rows that go into the nodes which make `row`."""
        inputs = zip(*(maker.inputs for value in row if (maker := value.producer())), strict=True)
        return [tuple(self.same[v] for v in some if v) or None for some in inputs]

    def _is_made_alike(self, row: Row, inside: set[ir.Node]) -> bool:
        makers = [maker for value in row if (maker := value.producer()) and maker not in inside]
        if len(makers) < len(row) or len({value.index() for value in row}) > 1:
            return False
        if len(set(map(_operation, makers))) > 1:
            return False
        # What differs would have to come out of an If: no weight, and one type of tensor.
        differing = (one for one in self.operands(row) if one and len(set(one)) > 1)
        return all(
            isinstance(value.type, ir.TensorType)
            and value.dtype == one[0].dtype
            and not value.is_initializer()
            for one in differing
            for value in one
        )

    def ending(self, outputs: Sequence[Row], tests: Iterable[ir.Value]) -> list[Row]:
        """The last rows that differ. From them on, all paths take the same steps to `outputs`."""
        inside, most = self.behind(tests), 4 * len(self._order)
        while True:
            differing, passed, rows = list[Row](), set[ir.Node | None](), list(outputs)
            seen = set(rows)
            for row in rows:
                if len(rows) > most:
                    return list(outputs)
                if len(set(row)) > 1 and self._is_made_alike(row, inside):
                    passed.update(value.producer() for value in row)
                    rows += [
                        one for one in dict.fromkeys(self.operands(row)) if one and one not in seen
                    ]
                    seen.update(rows[-len(self.operands(row)) :])
                elif len(set(row)) > 1:
                    differing.append(row)
            # A step that a branch needs too must stay there, or it would run twice.
            inside |= self.behind(value for row in differing for value in row)
            if not passed & inside:
                return list(dict.fromkeys(differing))
