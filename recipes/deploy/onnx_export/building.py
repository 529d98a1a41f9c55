"""Add nodes to a graph, and put whole models under an If."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes


class Nodes:
    """Appends nodes to a graph."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph

    def add(self, operation: str, *inputs: Any, name: str | None = None, **more: Any) -> ir.Value:
        """The output of a new node. A Constant's `inputs` are its numbers."""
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


def tidy(model: ir.Model) -> None:
    """Sort the nodes, drop those that are unused, and make all names unique, in place."""
    unused, order = passes.RemoveUnusedNodesPass(), passes.TopologicalSortPass()
    ir.passes.Sequential(order, unused, passes.NameFixPass())(model)


def as_branch(part: ir.Model, whole: ir.Model, prefix: str) -> ir.Graph:
    """The graph of `part`, for an If of `whole`, whose inputs it reads by their names.

    Its own names get the `prefix`. Call `share_weights_of_branches` once the If is in place.
    """
    inputs = {value.name: value for value in whole.graph.inputs}
    for value in part.graph.inputs:
        value.replace_all_uses_with(inputs[value.name])
    part.graph.inputs.clear()
    made = [value for node in part.graph.all_nodes() for value in node.outputs]
    for value in made:
        value.shape = None  # true within the branch, but a runtime checks them all
    for value in [*made, *part.graph.initializers.values()]:
        value.name = value.name and prefix + value.name
    whole.opset_imports.update(part.opset_imports)
    whole.functions.update(part.functions)
    whole.ir_version = max(whole.ir_version, part.ir_version)
    return part.graph


def share_weights_of_branches(model: ir.Model) -> None:
    """Move the weights of all branches to the main graph, where each is stored once."""
    passes.LiftSubgraphInitializersToMainGraphPass()(model)
    passes.DeduplicateHashedInitializersPass()(model)
    tidy(model)
