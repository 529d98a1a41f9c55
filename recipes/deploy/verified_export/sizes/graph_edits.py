"""Build conditions into a graph: as checks on its inputs, and as an If over several exports."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from ...compare_models import Probe, Signature
from ...onnx_inspect import load_graph
from .conditions import Condition


class Nodes:
    """Appends nodes to a graph."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph

    def add(self, operation: str, *inputs: Any, name: str | None = None, **more: Any) -> ir.Value:
        if operation == "Constant" and inputs:
            more, inputs = {"value": ir.tensor(np.array(inputs, more.get("dtype", float)))}, ()
        return ir.node(operation, inputs, more, name=name, graph=self._graph).outputs[0]

    def check(self, met: ir.Value, name: str) -> ir.Value:
        """A zero, from a node called `name` that fails unless `met` is true."""
        # ONNX has no assert. One element can be reshaped to [1], and not to [2].
        zero, two = (self.add("Constant", value, dtype=np.int64) for value in (0, 2))
        shape = self.add("Sub", two, self.add("Cast", met, to=ir.DataType.INT64))
        return self.add("Reshape", zero, shape, name=name)

    def after(self, checks: Sequence[ir.Value], value: ir.Value) -> ir.Value:
        """`value` as it is, but only once `checks` have run, so that no optimiser drops them."""
        shape = self.add("Shape", value)
        for zero in checks:
            shape = self.add("Add", shape, zero)
        return self.add("Reshape", value, shape)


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


def tidy(model: ir.Model) -> None:
    unused, order = passes.RemoveUnusedNodesPass(), passes.TopologicalSortPass()
    ir.passes.Sequential(order, unused, passes.NameFixPass())(model)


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

    def leaf(file: Path, prefix: str) -> ir.Graph:
        part = load_graph(file)
        ir.convenience.replace_all_uses_with(list(part.graph.inputs), inputs)
        part.graph.inputs.clear()
        made = [value for node in part.graph.all_nodes() for value in node.outputs]
        for value in made:
            value.shape = None  # true within the branch's class, but a runtime checks them all
        for value in [*made, *part.graph.initializers.values()]:
            value.name = value.name and prefix + value.name
        model.opset_imports.update(part.opset_imports)
        model.functions.update(part.functions)
        model.ir_version = max(model.ir_version, part.ir_version)
        return part.graph

    def add_fork(fork: Fork, graph: ir.Graph, prefix: str) -> ir.Graph:
        sides = {"then_branch": branch(fork.then), "else_branch": branch(fork.otherwise)}
        graph.outputs.extend(ir.val(f"{prefix}{v.name}", v.dtype) for v in first.graph.outputs)
        ir.node("If", [nodes.test(fork.condition)], sides, outputs=list(graph.outputs), graph=graph)
        return graph

    def branch(side: Fork | Path) -> ir.Graph:
        prefix = f"branch{next(numbers)}."
        if isinstance(side, Path):
            return leaf(side, prefix)
        return add_fork(side, ir.Graph([], [], nodes=[], name=prefix), prefix)

    add_fork(tree, model.graph, "")
    passes.LiftSubgraphInitializersToMainGraphPass()(model)
    passes.DeduplicateHashedInitializersPass()(model)
    tidy(model)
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
