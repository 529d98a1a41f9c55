"""One table of nodes for torch.export, FX, TorchScript and ONNX graphs, with their source lines."""

# Needs from pip: onnx onnxscript

import ast
import contextlib
import copy
import io
import linecache
import logging
import operator
import re
import warnings
from collections import ChainMap
from collections.abc import Iterable, Iterator, MutableMapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import fx, nn

__all__ = ["FORMS", "CaptureError", "Node", "Source", "capture", "node_table"]

FORMS = ("fx", "export", "torchscript", "onnx")

Kind = Literal["input", "state", "constant", "call", "output"]
Shape = tuple[int | str, ...]
_Scope = MutableMapping[str, str]
"""From a value's name to the name of the row that makes it."""

_TORCH = Path(torch.__file__).parent
_PYTHON_FRAME = re.compile(r'^\s*File "(.+)", line (\d+)', re.MULTILINE)
_TRACER_FRAME = re.compile(r"^(.+)\((\d+)\): \S+$", re.MULTILINE)


@dataclass(frozen=True)
class Source:
    """The line of Python that a node was made from."""

    file: str
    line: int

    @property
    def code(self) -> str:
        """The line as the file has it now; empty if the file is not on this machine."""
        return linecache.getline(self.file, self.line).strip()


@dataclass(frozen=True)
class Node:
    """One row of `node_table`. The shape, module and source are given where the form keeps them."""

    name: str
    """Unique in its table."""
    kind: Kind
    """`state` is what the model holds: weights, submodules and subgraphs."""
    op: str
    """In the form's own words, such as `aten::add` or `Add`."""
    inputs: tuple[str, ...] = ()
    """The names of the nodes that it reads."""
    block: str = ""
    """Empty at the top level; else the name of the node that owns the block, and a label."""
    shape: Shape | None = None
    module: str = ""
    source: Source | None = None


class CaptureError(Exception):
    """A tool cannot capture the model. The message is one line; `__cause__` has the rest."""


def node_table(ir: Any) -> list[Node]:
    """Every node of `ir`, those in blocks, subgraphs and functions too, each after its inputs.

    Takes an ExportedProgram, an FX GraphModule or Graph, a TorchScript module or function
    (read inlined) or graph (read as it is), or an ONNXProgram, ModelProto or GraphProto. Raises
    TypeError for anything else; `capture` makes these from a model.
    """
    table = _Table()
    if isinstance(ir, torch.export.ExportedProgram):
        signature = ir.graph_signature
        lifted = {spec.arg.name for spec in signature.input_specs if spec.kind.name != "USER_INPUT"}
        _read_fx(table, ir.graph, lifted=lifted)
    elif isinstance(ir, fx.GraphModule | fx.Graph):
        _read_fx(table, ir if isinstance(ir, fx.Graph) else ir.graph)
    elif isinstance(ir, torch.Graph) or hasattr(ir, "inlined_graph"):
        _read_torchscript(table, getattr(ir, "inlined_graph", ir), {})
    elif isinstance(ir, nn.Module) and hasattr(ir, "original_name"):  # scripted, as an LSTM is
        raise TypeError(f"{ir.original_name} has no single forward; pass one of its methods")
    elif isinstance(ir, torch.onnx.ONNXProgram):
        return node_table(ir.model_proto)
    elif hasattr(ir, "opset_import") and hasattr(ir, "graph"):
        _read_onnx(table, ir.graph, {})
        for function in ir.functions:
            _read_onnx(table, function, {}, f"{function.domain}::{function.name}")
    elif hasattr(ir, "initializer"):
        _read_onnx(table, ir, {})
    else:
        hint = "capture(model, example, form)" if isinstance(ir, nn.Module) else "a loaded graph"
        raise TypeError(f"a {type(ir).__name__} is not a graph; pass {hint}")
    return list(table.rows.values())


class _Table:
    def __init__(self) -> None:
        self.rows: dict[str, Node] = {}

    def add(
        self,
        scope: _Scope,
        makes: list[str],
        reads: Iterable[str],
        kind: Kind,
        op: str,
        **rest: Any,
    ) -> str:
        name = wanted = makes[0] if makes else op
        count = 1
        while name in self.rows:  # sibling subgraphs reuse names
            count += 1
            name = f"{wanted}#{count}"
        try:
            inputs = tuple(dict.fromkeys(scope[value] for value in reads))
        except KeyError as error:
            raise ValueError(f"{wanted} reads {error}, which no earlier node makes") from None
        self.rows[name] = Node(name, kind, op, inputs, **rest)
        scope.update(dict.fromkeys(makes, name))
        return name


def _source(stack: str | None) -> Source | None:
    """The innermost line of the model's own code; failing that, of the torch.nn layer."""
    original = (stack or "").partition("\nSerialized ")[0]
    frames = _TRACER_FRAME.findall(original) or _PYTHON_FRAME.findall(original)[::-1]
    layer = None
    for file, line in frames:
        path = Path(file)
        if path.parts[-3:] == ("torch", "jit", "_trace.py"):
            break  # further out is whoever called the tracer
        if file.startswith("<eval_with_key>"):
            continue
        # A saved graph may come from a machine where torch lies elsewhere.
        if not path.is_relative_to(_TORCH) and "-packages/torch/" not in path.as_posix():
            return Source(file, int(line))
        if "/torch/nn/" in path.as_posix() and path.name != "module.py":
            layer = layer or Source(file, int(line))
    return layer


def _fx_op(node: fx.Node, held: object) -> str:
    if node.op == "call_module":
        return type(held).__name__ if held is not None else str(node.target)
    if node.op == "call_method":
        return f"Tensor.{node.target}"
    if node.op != "call_function":
        return node.op
    if hasattr(node.target, "overloadpacket"):
        return str(node.target)
    package = (getattr(node.target, "__module__", None) or "torch").partition(".")[0].lstrip("_")
    return f"{package}.{getattr(node.target, '__name__', node.target)}"


def _read_fx(table: _Table, graph: fx.Graph, block: str = "", lifted: Iterable[str] = ()) -> None:
    kinds: dict[str, Kind] = {"placeholder": "input", "get_attr": "state", "output": "output"}
    scope: _Scope = {}
    for node in graph.nodes:
        held = None
        if node.op in ("get_attr", "call_module") and graph.owning_module is not None:
            held = operator.attrgetter(node.target)(graph.owning_module)
        sizes = getattr(node.meta.get("val", node.meta.get("tensor_meta")), "shape", None)
        modules = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
        name = table.add(
            scope,
            [node.name],
            [value.name for value in node.all_input_nodes],
            "state" if node.name in lifted else kinds.get(node.op, "call"),
            _fx_op(node, held),
            block=block,
            shape=None if sizes is None else tuple(s if type(s) is int else str(s) for s in sizes),
            module=modules[-1] if modules else "",
            source=_source(node.stack_trace),
        )
        if isinstance(held, fx.GraphModule):
            _read_fx(table, held.graph, f"{name}/graph")


def _torchscript_shape(values: list[Any]) -> Shape | None:
    if len(values) != 1 or values[0].type().kind() != "TensorType":
        return None
    sizes = values[0].type().sizes()
    return None if sizes is None else tuple(sizes)


def _torchscript_module(node: Any) -> str:
    if scope := node.scopeName():
        return str(scope.rpartition("/")[2].removeprefix("__module").lstrip("."))
    names = re.findall(r"(\w+)\(\w+\)", node.getModuleHierarchy())
    return ".".join(name for name in names if name not in ("SELF", "UNKNOWN_INSTANCE"))


def _read_torchscript(table: _Table, graph: Any, scope: _Scope, block: str = "") -> None:
    def names(values: Iterable[Any]) -> list[str]:
        return [value.debugName() for value in values]

    kinds: dict[str, Kind] = {"prim::GetAttr": "state", "prim::Constant": "constant"}
    for value in graph.inputs():
        kind: Kind = "state" if value.type().kind() == "ClassType" else "input"
        shape = _torchscript_shape([value])
        table.add(scope, names([value]), [], kind, "prim::Param", block=block, shape=shape)
    for node in graph.nodes():
        name = table.add(
            scope,
            names(node.outputs()),
            names(node.inputs()),
            kinds.get(node.kind(), "call"),
            node.kind(),
            block=block,
            shape=_torchscript_shape(list(node.outputs())),
            module=_torchscript_module(node),
            source=_source(node.sourceRange()),
        )
        for number, inner in enumerate(node.blocks()):
            _read_torchscript(table, inner, scope, f"{name}/block{number}")
        for attribute in node.attributeNames():  # forks and fusion groups
            if node.kindOf(attribute) == "g":
                _read_torchscript(table, node.g(attribute), {}, f"{name}/{attribute}")
    table.add(scope, [], names(graph.outputs()), "output", "prim::Return", block=block)


def _onnx_shapes(values: Iterable[Any]) -> dict[str, Shape]:
    return {
        value.name: tuple(
            size.dim_value if size.HasField("dim_value") else size.dim_param or "?"
            for size in value.type.tensor_type.shape.dim
        )
        for value in values
        if not isinstance(value, str) and value.type.tensor_type.HasField("shape")
    }


def _read_onnx(table: _Table, graph: Any, outer: _Scope, block: str = "") -> None:
    """`graph` may be a function, which has no weights and gives its inputs as bare names."""
    scope: _Scope = ChainMap({}, outer)
    shapes = _onnx_shapes([*graph.input, *graph.value_info, *graph.output])
    weights = {weight.name: weight.dims for weight in getattr(graph, "initializer", [])}
    weights |= {w.values.name: w.dims for w in getattr(graph, "sparse_initializer", [])}
    for name in (getattr(value, "name", value) for value in graph.input):
        if name not in weights:
            table.add(scope, [name], [], "input", "input", block=block, shape=shapes.get(name))
    for name, sizes in weights.items():
        table.add(scope, [name], [], "state", "initializer", block=block, shape=tuple(sizes))
    for node in graph.node:
        notes = {note.key: note.value for note in node.metadata_props}
        modules = ast.literal_eval(notes.get("pkg.torch.onnx.name_scopes", "[]"))[:-1]
        makes = list(filter(None, node.output))  # an empty name is an omitted value
        name = table.add(
            scope,
            makes,
            filter(None, node.input),
            "constant" if node.op_type == "Constant" else "call",
            f"{node.domain}::{node.op_type}" if node.domain else node.op_type,
            block=block,
            shape=shapes.get(makes[0]) if len(makes) == 1 else None,
            module=modules[-1] if modules else "",
            source=_source(notes.get("pkg.torch.onnx.stack_trace")),
        )
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _read_onnx(table, attribute.g, scope, f"{name}/{attribute.name}")
            for number, inner in enumerate(attribute.graphs):
                _read_onnx(table, inner, scope, f"{name}/{attribute.name}{number}")
    results = [getattr(value, "name", value) for value in graph.output]
    table.add(scope, [], results, "output", "output", block=block)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The tools print whole graphs when they fail. Only a warning of a wrong trace gets through."""
    level, sink = logging.root.manager.disable, io.StringIO()
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(record=True, action="always") as caught,
            contextlib.redirect_stdout(sink),
            contextlib.redirect_stderr(sink),
        ):
            yield
    finally:
        logging.disable(level)
    for one in caught or []:
        if one.category.__name__ == "TracerWarning":
            warnings.warn_explicit(one.message, one.category, one.filename, one.lineno)


def _copied(value: Any) -> Any:
    """A copy for the tools to run and write on. Tensors with a history cannot be deep-copied."""
    holders = value.modules() if isinstance(value, nn.Module) else []
    leaves = torch.utils._pytree.tree_leaves([value, *map(vars, holders)])
    computed = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and not leaf.is_leaf]
    try:
        return copy.deepcopy(value, {id(tensor): tensor.detach().clone() for tensor in computed})
    except TypeError:  # it holds a lock or a file, which should not keep it from being read
        return value


def _capture(model: nn.Module, example: tuple[Any, ...], form: str) -> Any:
    if form == "fx":
        tracer = fx.Tracer()
        tracer.record_stack_traces = True  # symbolic_trace leaves this off
        graph = tracer.trace(model)
        return fx.GraphModule(tracer.root, graph)
    if form == "export":
        return torch.export.export(model, example)
    if form == "torchscript":
        return torch.jit.trace(model, example, strict=False, check_trace=False)
    if form == "script":
        return torch.jit.script(model)
    return torch.onnx.export(model, example, dynamo=True, verbose=False)


def capture(model: nn.Module, example: torch.Tensor | tuple[Any, ...], form: str) -> Any:
    """A copy of `model` in one of FORMS, with source lines kept. `example` is its arguments.

    "torchscript" traces; the further form "script" compiles the source with torch.jit.script.
    Raises ValueError for an unknown `form`, and CaptureError if the tool fails on the model.
    """
    if form not in (*FORMS, "script"):
        raise ValueError(f"form must be one of {', '.join(FORMS)} or script, not {form!r}")
    arguments = example if isinstance(example, tuple) else (example,)
    try:
        with _quiet():
            return _capture(_copied(model), _copied(arguments), form)
    except Exception as error:
        cause: BaseException = error
        while form == "onnx" and cause.__cause__:  # the exporter wraps it in general advice
            cause = cause.__cause__
        reason = re.sub(r"\x1b\[[0-9;]*m", "", str(cause)).strip().partition("\n")[0][:200]
        message = f"{form} cannot capture {type(model).__name__}: {type(cause).__name__}: {reason}"
        raise CaptureError(message) from error
