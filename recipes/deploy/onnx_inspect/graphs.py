"""Walk a model's nodes and tensors, those in subgraphs and functions too."""

from collections.abc import Iterable, Iterator

import onnx

from .values import printable, text

Scope = tuple[str, ...]


def subgraphs(node: onnx.NodeProto) -> Iterator[tuple[str, onnx.GraphProto]]:
    """The graphs inside an If, a Loop or a Scan, each with its attribute's name."""
    for attribute in node.attribute:
        for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            yield text(attribute.name), graph


def _walk(nodes: Iterable[onnx.NodeProto], scope: Scope) -> Iterator[tuple[Scope, onnx.NodeProto]]:
    for node in nodes:
        yield scope, node
        for name, graph in subgraphs(node):
            yield from _walk(graph.node, (*scope, f"{text(node.op_type)}.{name}"))


def walk_nodes(model: onnx.ModelProto) -> Iterator[tuple[Scope, onnx.NodeProto]]:
    """Yield (scope, node) for every node, those in subgraphs and functions too.

    The scope names the subgraphs or the function that the node lies in, and is `()` in the main
    graph.
    """
    yield from _walk(model.graph.node, ())
    for function in model.functions:
        yield from _walk(function.node, (f"function {text(function.name)}",))


def operator_of(node: onnx.NodeProto) -> str:
    """The node's operator, after its domain unless that is ONNX's own."""
    domain = "" if node.domain in ("", "ai.onnx") else f"{text(node.domain)}::"
    return domain + text(node.op_type)


def _initializers(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    for tensor in graph.initializer:
        yield text(tensor.name), tensor
    for sparse in graph.sparse_initializer:
        yield text(sparse.values.name), sparse.values
        yield f"{text(sparse.values.name)} (indices)", sparse.indices


def stored_tensors(model: onnx.ModelProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    """Initializers and tensor attributes: some converters keep all weights in Constant nodes."""
    yield from _initializers(model.graph)
    for _, node in walk_nodes(model):
        for attribute in node.attribute:
            tensors = [attribute.t] if attribute.HasField("t") else list(attribute.tensors)
            if attribute.HasField("sparse_tensor"):
                tensors += [attribute.sparse_tensor.values, attribute.sparse_tensor.indices]
            for tensor in tensors:
                yield text(next(iter(node.output), node.name)), tensor
        for _, graph in subgraphs(node):
            yield from _initializers(graph)


def real_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """What a caller must feed. Old files list their weights as inputs too."""
    stored = {name for name, _ in _initializers(graph)}
    return [value for value in graph.input if text(value.name) not in stored]


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """A subgraph may read a value of the graph around it without declaring that."""
    yield from node.input
    for _, graph in subgraphs(node):
        local = {value.name for value in graph.input} | {one.name for one in graph.initializer}
        local.update(name for inner in graph.node for name in inner.output)
        names = [name for inner in graph.node for name in _reads(inner)]
        yield from (n for n in [*names, *(one.name for one in graph.output)] if n not in local)


def dataflow(graph: onnx.GraphProto) -> tuple[dict[str, str], list[tuple[str, str]]]:
    """The labels by id and the edges, for any drawing tool.

    The ids are "input 0", "node 0", "output 0" and so on. Weights and Constant nodes are left out.
    """
    labels, makers, readers = {}, {}, []
    for index, value in enumerate(real_inputs(graph)):
        labels[f"input {index}"], makers[value.name] = text(value.name), f"input {index}"
    for index, node in enumerate(graph.node):
        if operator_of(node) != "Constant":
            labels[f"node {index}"] = operator_of(node)
            makers.update((name, f"node {index}") for name in node.output if name)
            readers += [(name, f"node {index}") for name in _reads(node)]
    for index, value in enumerate(graph.output):
        labels[f"output {index}"] = text(value.name)
        readers.append((value.name, f"output {index}"))
    edges = dict.fromkeys((makers[name], reader) for name, reader in readers if name in makers)
    return {key: printable(label) for key, label in labels.items()}, list(edges)
