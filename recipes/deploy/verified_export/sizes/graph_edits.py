"""Build conditions into a graph: as checks on its inputs, and as an If over several exports."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ...compare_models import Probe, Signature
from ...onnx_export import Nodes, as_branch, share_weights_of_branches, tidy
from ...onnx_inspect import load_graph
from .conditions import Condition


class _SizeNodes(Nodes):
    """Computes from the inputs' sizes. Doubles hold any size exactly."""

    def __init__(self, graph: ir.Graph, signature: Signature) -> None:
        super().__init__(graph)
        self._axes: dict[str, ir.Value] = {}
        for value, axes in zip(graph.inputs, signature.axes.values(), strict=True):
            for axis, name in axes.items():
                size = self.add("Shape", value, start=axis, end=axis + 1)
                self._axes.setdefault(name, self.add("Cast", size, to=ir.DataType.DOUBLE))

    def test(self, condition: Condition) -> ir.Value:
        value: ir.Value = condition.build(self._axes, self.add)
        return value


def add_checks(model: ir.Model, signature: Signature, conditions: Sequence[Condition]) -> None:
    """Make the model fail, in a node named for the condition, unless all of them hold."""
    readers = {value: list(value.uses()) for value in model.graph.inputs}
    nodes = _SizeNodes(model.graph, signature)
    checks = [nodes.check(nodes.test(one), one.with_its_line()) for one in conditions]
    # Each dynamic input waits for the checks, so that they run before the model does.
    for value, axes in zip(model.graph.inputs, signature.axes.values(), strict=True):
        if axes:
            checked = nodes.after(checks, value)
            for node, position in readers[value]:
                node.replace_input_with(position, checked)
    tidy(model)


@dataclass(frozen=True)
class Fork:
    condition: Condition
    then: "Fork | Path"
    otherwise: "Fork | Path"


def files_in(tree: Fork | Path) -> list[Path]:
    return [tree] if isinstance(tree, Path) else files_in(tree.then) + files_in(tree.otherwise)


def join(tree: Fork, signature: Signature) -> ir.Model:
    """One model that picks an export by its inputs' sizes. Equal weights are stored once."""
    first = load_graph(files_in(tree)[0])
    inputs = [ir.val(value.name, value.dtype, value.shape) for value in first.graph.inputs]
    model = ir.Model(ir.Graph(inputs, [], nodes=[], name="joined"), ir_version=first.ir_version)
    nodes, numbers = _SizeNodes(model.graph, signature), itertools.count()

    def add_fork(fork: Fork, graph: ir.Graph, prefix: str) -> ir.Graph:
        sides = {"then_branch": branch(fork.then), "else_branch": branch(fork.otherwise)}
        graph.outputs.extend(ir.val(f"{prefix}{v.name}", v.dtype) for v in first.graph.outputs)
        ir.node("If", [nodes.test(fork.condition)], sides, outputs=list(graph.outputs), graph=graph)
        return graph

    def branch(side: Fork | Path) -> ir.Graph:
        prefix = f"branch{next(numbers)}."
        if isinstance(side, Path):
            return as_branch(load_graph(side), model, prefix)
        return add_fork(side, ir.Graph([], [], nodes=[], name=prefix), prefix)

    add_fork(tree, model.graph, "")
    share_weights_of_branches(model)
    return model


def share_tied_weights(model: ir.Model) -> None:
    """The legacy exporter stores an embedding once more, transposed, for the layer tied to it."""
    graph = model.graph
    tables = {node.inputs[0] for node in graph if node.op_type == "Gather" and node.inputs[0]}
    weights = {
        v: t for v in graph.initializers.values() if (t := v.const_value) and len(t.shape) == 2
    }
    for table, other in itertools.product(tables & weights.keys(), weights.keys() - tables):
        first, second = weights[table], weights[other]
        is_alike = (first.dtype, [*first.shape]) == (second.dtype, [*second.shape][::-1])
        if is_alike and other.is_initializer() and np.array_equal(first.numpy().T, second.numpy()):
            node = ir.node("Transpose", [table], {"perm": [1, 0]})
            graph.insert_before(graph[0], node)
            other.replace_all_uses_with(node.outputs[0])
            node.outputs[0].name = graph.initializers.pop(str(other.name)).name


def declare_output_shapes(model: ir.Model, seen: Mapping[Probe, Sequence[Sequence[int]]]) -> None:
    """Correct the declared output shapes by those that the eager model gave on each probe."""
    for index, value in enumerate(model.graph.outputs):
        runs = [(probe.sizes, shapes[index]) for probe, shapes in seen.items() if shapes[index:]]
        if not runs:
            continue
        declared, rank = list(value.shape or ()), len(runs[0][1])
        shape: list[int | str] = [f"{value.name}_{axis}" for axis in range(rank)]
        for axis in range(rank if all(len(found) == rank for _, found in runs) else 0):
            lengths = [found[axis] for _, found in runs]
            followed = [name for name in runs[0][0] if lengths == [s[name] for s, _ in runs]]
            if followed and len(set(lengths)) > 1:
                shape[axis] = followed[0]
            elif len(declared) == rank and set(lengths) == {declared[axis]}:
                shape[axis] = lengths[0]
        value.shape = ir.Shape(shape)
