"""One graph from a tree of paths: an `If` at each turn, and a guard where a way is missing.

The steps before the paths part are written once, and so are those after they meet again.
"""

import itertools
import re
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from ...onnx_export import Nodes, quietly, tidy
from .paths import DIFFERS, Path, Turn, paths_in
from .records import Asked, Guard
from .steps import Row, Steps, inner_nodes, reads

Scope = ChainMap[ir.Value, ir.Value]
_MAY_NOT_BE_RESHAPED = re.compile("Constant$|Sequence|Optional|If|Loop|Identity")


class _Joiner:
    def __init__(self, models: Mapping[Path, ir.Model]) -> None:
        self._models, self._steps = models, Steps(models.values())
        self._numbers, self._weights = itertools.count(), dict[ir.Value, ir.Value]()
        self.guards: list[Guard] = []
        self.forks: list[Turn] = []
        each = [[self._steps.same[v] for v in model.graph.outputs] for model in models.values()]
        count = len(each[0]) - len(next(iter(models)).decisions)
        self._results: list[Row] = list(zip(*(outputs[:count] for outputs in each), strict=True))
        tests = [test for outputs in each for test in outputs[count:]]
        self._differing = self._steps.ending(self._results, tests) or self._results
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
        """What a branch hands on: the values of this path that the other paths do not share."""
        index = list(self._models).index(path)
        return [row[index] for row in self._differing]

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

    def _copy(self, node: ir.Node, inputs: Sequence[ir.Value | None], graph: ir.Graph) -> ir.Node:
        attributes = [
            ir.AttrGraph(name, one.as_graph().clone(allow_outer_scope_values=True))
            if one.type == ir.AttributeType.GRAPH
            else one
            for name, one in node.attributes.items()
        ]
        copy = ir.Node(
            node.domain, node.op_type, inputs, attributes, overload=node.overload,
            num_outputs=len(node.outputs), name=node.name, graph=graph,
            metadata_props=dict(node.metadata_props),
        )  # fmt: skip
        # Shapes are left out: they hold on one path, and a runtime checks them on all.
        for old, new in zip(node.outputs, copy.outputs, strict=True):
            new.name, new.type = old.name and f"{old.name}.{next(self._numbers)}", old.type
        return copy

    def _write(self, nodes: Iterable[ir.Node], graph: ir.Graph, scope: Scope) -> None:
        for node in self._steps.in_order(one for one in nodes if one.outputs[0] not in scope):
            copy = self._copy(node, [v and self._copy_of(v, scope) for v in node.inputs], graph)
            for inner in inner_nodes(copy):
                for position, value in enumerate(inner.inputs):
                    if value and value in self._steps.same:
                        inner.replace_input_with(position, self._copy_of(value, scope))
            scope.update(zip(node.outputs, copy.outputs, strict=True))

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
        read = (self._steps.same[value] for node in waiting for value in reads(node))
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

    def write_all(self, tree: Turn | Path) -> list[ir.Value]:
        """Write `tree`, and then the steps that follow it on every path. Returns the outputs."""
        graph, scope = self.model.graph, ChainMap(self.inputs)
        made = dict(zip(self._differing, self.write(tree, graph, scope), strict=True))
        waiting = list(self._results)
        while waiting:
            row = waiting[-1]
            if row not in made and len(set(row)) == 1:
                self._write(self._steps.behind(row), graph, scope)
                made[row] = self._copy_of(row[0], scope)
            if row in made:
                waiting.pop()
                continue
            operands = self._steps.operands(row)
            if missing := [one for one in operands if one and one not in made]:
                waiting += missing
                continue
            makers = [maker for value in row if (maker := value.producer())]
            copy = self._copy(makers[0], [made[one] if one else None for one in operands], graph)
            for outputs, new in zip(
                zip(*(m.outputs for m in makers), strict=True), copy.outputs, strict=True
            ):
                made.setdefault(outputs, new)
        return [made[row] for row in self._results]


def straight(path: Path, model: ir.Model) -> ir.Model:
    """The graph of one path alone, which tests nothing."""
    return join_paths(path, {path: model})[0]


def join_paths(
    tree: Turn | Path, models: Mapping[Path, ir.Model]
) -> tuple[ir.Model, list[Guard], list[Turn]]:
    """The model, its guards, and the turns that became an `If`. A path without a model is missing.

    The weights of `models` must have been through `share_weights`.
    """
    for model in set(models.values()) if len(set(models.values())) > 1 else ():
        with quietly():
            ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(
                model
            )  # for types
    joiner, model = _Joiner(models), next(iter(models.values()))
    graph = joiner.model.graph
    for value, declared in zip(joiner.write_all(tree), model.graph.outputs, strict=False):
        output = Nodes(graph).add("Identity", value)
        output.name, output.type = declared.name, declared.type
        output.shape = None if joiner.forks else declared.shape
        graph.outputs.append(output)
    tidy(joiner.model)
    return joiner.model, joiner.guards, joiner.forks
