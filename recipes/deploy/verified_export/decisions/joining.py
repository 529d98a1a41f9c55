"""One graph from a tree of paths: an `If` at each turn, and a guard where a way is missing.

Paths repeat the steps that came before they parted. Equal steps are recognised and written once.
"""

import hashlib
import itertools
import re
from collections import ChainMap
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ..sizes.graph_edits import Nodes, tidy
from .paths import DIFFERS, Path, Turn, paths_in
from .records import Asked, Guard

Scope = ChainMap[ir.Value, ir.Value]
_MAY_NOT_BE_RESHAPED = re.compile("Constant$|Sequence|Optional|If|Loop|Identity")


def _digest(tensor: ir.TensorProtocol) -> tuple[Any, ...]:
    return tensor.dtype, tuple(tensor.shape), hashlib.sha256(tensor.tobytes()).digest()


def share_weights(model: ir.Model, pool: dict[Any, ir.TensorProtocol]) -> ir.Model:
    """Give `model` the tensors of `pool` where it has equal ones, so that memory holds one."""
    for value in model.graph.initializers.values():
        if value.const_value is not None:
            value.const_value = pool.setdefault(_digest(value.const_value), value.const_value)
    return model


def _inner_nodes(node: ir.Node) -> list[ir.Node]:
    graphs = [
        one.as_graph() for one in node.attributes.values() if one.type == ir.AttributeType.GRAPH
    ]
    return [inner for graph in graphs for inner in graph.all_nodes()]


def _reads(node: ir.Node) -> list[ir.Value]:
    """Its inputs, and what its subgraphs take from outside."""
    outer = (v for inner in _inner_nodes(node) for v in inner.inputs if v and v.graph is node.graph)
    return [*filter(None, node.inputs), *outer]


class _Steps:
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
        if _inner_nodes(node):
            return node
        attributes = [
            (
                name,
                _digest(one.as_tensor())
                if one.type == ir.AttributeType.TENSOR
                else repr(one.value),
            )
            for name, one in sorted(node.attributes.items())
        ]
        inputs = [value and self.same[value] for value in node.inputs]
        return node.op_identifier(), *attributes, *inputs, *(bool(v.name) for v in node.outputs)

    def behind(self, values: Iterable[ir.Value]) -> set[ir.Node]:
        """The nodes that compute `values`."""
        found, waiting = set(), list(values)
        while waiting:
            if (node := self.same[waiting.pop()].producer()) and node not in found:
                found.add(node)
                waiting += _reads(node)
        return found

    def in_order(self, nodes: Iterable[ir.Node]) -> list[ir.Node]:
        return sorted(nodes, key=self._order.__getitem__)


class _Joiner:
    def __init__(self, models: Mapping[Path, ir.Model]) -> None:
        self._models, self._steps = models, _Steps(models.values())
        self._numbers, self._weights = itertools.count(), dict[ir.Value, ir.Value]()
        self.guards: list[Guard] = []
        self.forks: list[Turn] = []
        self._needs = {path: self._steps.behind(self._outputs(path)) for path in models}
        first = next(iter(models.values()))
        inputs = [ir.val(value.name, value.dtype, value.shape) for value in first.graph.inputs]
        self.model = ir.Model(
            ir.Graph(inputs, [], nodes=[], name="main"), ir_version=first.ir_version
        )
        self.inputs = dict(zip(first.graph.inputs, inputs, strict=True))
        for model in models.values():
            self.model.opset_imports.update(model.opset_imports)
            self.model.functions.update(model.functions)

    def _outputs(self, path: Path) -> list[ir.Value]:
        outputs = [self._steps.same[value] for value in self._models[path].graph.outputs]
        return outputs[: len(outputs) - len(path.decisions)]

    def _paths(self, tree: Turn | Path | str) -> list[Path]:
        return [path for path in paths_in(tree) if path in self._models]

    def _copy_of(self, value: ir.Value, scope: Scope) -> ir.Value:
        value = self._steps.same[value]
        if value not in scope and value not in self._weights:
            name = value.name if value.name not in self.model.graph.initializers else None
            weight = ir.Value(
                name=name or f"weight.{next(self._numbers)}", const_value=value.const_value
            )
            weight.type, weight.shape = value.type, value.shape
            self.model.graph.register_initializer(self._weights.setdefault(value, weight))
        return scope[value] if value in scope else self._weights[value]

    def _write(self, nodes: Iterable[ir.Node], graph: ir.Graph, scope: Scope) -> None:
        for node in self._steps.in_order(one for one in nodes if one.outputs[0] not in scope):
            attributes = [
                ir.AttrGraph(name, one.as_graph().clone(allow_outer_scope_values=True))
                if one.type == ir.AttributeType.GRAPH
                else one
                for name, one in node.attributes.items()
            ]
            inputs = [value and self._copy_of(value, scope) for value in node.inputs]
            copy = ir.Node(
                node.domain, node.op_type, inputs, attributes, overload=node.overload,
                num_outputs=len(node.outputs), name=node.name, graph=graph,
                metadata_props=dict(node.metadata_props),
            )  # fmt: skip
            for inner in _inner_nodes(copy):
                for position, value in enumerate(inner.inputs):
                    if value and value in self._steps.same:
                        inner.replace_input_with(position, self._copy_of(value, scope))
            # Shapes are left out: they hold on one path, and a runtime checks them on all.
            for old, new in zip(node.outputs, copy.outputs, strict=True):
                new.name, new.type = old.name and f"{old.name}.{next(self._numbers)}", old.type
                scope[old] = new

    def _test(self, turn: Turn, graph: ir.Graph, scope: Scope) -> ir.Value:
        path = self._paths(turn)[0]
        test = self._models[path].graph.outputs[len(turn.before) - len(path.decisions)]
        self._write(self._steps.behind([test]), graph, scope)
        return self._copy_of(test, scope)

    def _is(self, turn: Turn, answer: int, graph: ir.Graph, scope: Scope) -> ir.Value:
        nodes, test = Nodes(graph), self._test(turn, graph, scope)
        if turn.decision.asked is Asked.TRUTH:
            return test if answer else nodes.add("Not", test)
        return nodes.add("Equal", test, nodes.add("Constant", value=ir.tensor(np.int64(answer))))

    def _shape_of(self, tree: Turn | Path | str) -> Any:
        """Equal for two trees that compute the same and test the same."""
        if not self._paths(tree):
            return None
        if isinstance(tree, Path):
            return tuple(self._outputs(tree))
        assert isinstance(tree, Turn), "only a path or a turn holds paths"
        ways = {answer: self._shape_of(way) for answer, way in tree.ways.items()}
        if len(set(ways.values())) == 1 and (tree.decision.asked is Asked.TRUTH or not tree.others):
            return next(iter(ways.values()))
        path = self._paths(tree)[0]
        test = self._models[path].graph.outputs[len(tree.before) - len(path.decisions)]
        return self._steps.same[test], frozenset(ways.items())

    def _guard(self, turn: Turn, kept: list[int], graph: ir.Graph, scope: Scope) -> list[ir.Value]:
        missing = [
            way if isinstance(way, str) else DIFFERS
            for a, way in turn.ways.items()
            if a not in kept
        ]
        if turn.decision.asked is Asked.INTEGER and turn.others:
            missing.append(turn.others)
        if not missing:
            return []
        self.guards.append(guard := Guard(turn.decision, tuple(kept), max(missing, key=bool)))
        nodes = Nodes(graph)
        met, *others = (self._is(turn, answer, graph, scope) for answer in kept)
        for other in others:
            met = nodes.add("Or", met, other)
        zero = nodes.check(met, str(guard))
        if guard.why:
            self._wait_for(zero, turn, nodes, scope)
        return [zero]

    def _wait_for(self, zero: ir.Value, turn: Turn, nodes: Nodes, scope: Scope) -> None:
        """Hold back the steps after a guard, which might fail first and not name the line."""
        later = set().union(*(self._needs[path] for path in self._paths(turn)))
        waiting = self._steps.in_order(node for node in later if node.outputs[0] not in scope)
        read = (self._steps.same[value] for node in waiting for value in _reads(node))
        for value in dict.fromkeys(value for value in read if value in scope):
            if not (maker := value.producer()) or not _MAY_NOT_BE_RESHAPED.search(maker.op_type):
                scope[value] = self._result(nodes.after([zero], scope[value]), value)

    def _fork(self, turn: Turn, kept: list[int], graph: ir.Graph, scope: Scope) -> list[ir.Value]:
        ways = [turn.ways[answer] for answer in kept]
        if len(set(map(self._shape_of, ways))) == 1:
            return self.write(ways[0], graph, scope)
        self.forks.append(turn)
        shared = set.intersection(*(self._needs[path] for way in ways for path in self._paths(way)))
        self._write(shared, graph, scope)
        test, sides = self._is(turn, kept[0], graph, scope), {}
        for name, answers in (("then_branch", kept[:1]), ("else_branch", kept[1:])):
            side = sides[name] = ir.Graph([], [], nodes=[], name=f"branch.{next(self._numbers)}")
            for value in self._fork(turn, answers, side, scope.new_child()):
                side.outputs.append(self._result(Nodes(side).add("Identity", value), value))
        node = ir.node("If", [test], sides, num_outputs=len(side.outputs), graph=graph)
        node.name = f"the decision at {turn.decision.where}"
        return list(map(self._result, node.outputs, side.outputs))

    def _result(self, value: ir.Value, like: ir.Value) -> ir.Value:
        value.name, value.type = f"result.{next(self._numbers)}", like.type
        return value

    def write(self, tree: Turn | Path | str, graph: ir.Graph, scope: Scope) -> list[ir.Value]:
        """Append the nodes of `tree` to `graph`, and return its outputs."""
        zeros: list[ir.Value] = []
        while isinstance(tree, Turn):
            kept = sorted((a for a, way in tree.ways.items() if self._paths(way)), reverse=True)
            zeros += self._guard(tree, kept, graph, scope)
            if len(kept) > 1:
                outputs = self._fork(tree, kept, graph, scope)
                break
            tree = tree.ways[kept[0]]
        else:
            assert isinstance(tree, Path), "only ways that hold a path are followed"
            self._write(self._needs[tree], graph, scope)
            outputs = [self._copy_of(value, scope) for value in self._outputs(tree)]
        nodes = Nodes(graph)
        return [self._result(nodes.after(zeros, one), one) if zeros else one for one in outputs]


def straight(path: Path, model: ir.Model) -> ir.Model:
    """The graph of one path alone, which tests nothing."""
    return join_paths(path, {path: model})[0]


def join_paths(
    tree: Turn | Path, models: Mapping[Path, ir.Model]
) -> tuple[ir.Model, list[Guard], list[Turn]]:
    """The model, its guards, and the turns that became an `If`. A path without a model is missing.

    The weights of `models` must have been through `share_weights`.
    """
    joiner, model = _Joiner(models), next(iter(models.values()))
    graph = joiner.model.graph
    for value, declared in zip(
        joiner.write(tree, graph, ChainMap(joiner.inputs)), model.graph.outputs, strict=False
    ):
        output = Nodes(graph).add("Identity", value)
        output.name, output.type = declared.name, declared.type
        output.shape = None if joiner.forks else declared.shape
        graph.outputs.append(output)
    tidy(joiner.model)
    return joiner.model, joiner.guards, joiner.forks
