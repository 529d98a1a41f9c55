"""Find the values that torch.jit.trace freezes, and what each of them depended on."""

import copy
import inspect
import linecache
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["DEPENDENCIES", "Frozen", "frozen_values"]

DEPENDENCIES = ("nothing", "weights", "shape", "chance", "values")
"""What a frozen value can depend on, from harmless to worst."""
_NOTHING, _WEIGHTS, _SHAPE, _CHANCE, _VALUES = range(5)

_READS = {"item", "tolist", "numpy", "array", "bool", "int", "float", "complex", "index", "data"}
_READS |= {"is_nonzero", "equal", "allclose", "contains", "tensor", "new_tensor"}
_COUNTS = {"len", "iter", "unbind"}
_SIZE_OPS = {"aten::size", "aten::numel", "aten::_shape_as_tensor"}
_TORCH = Path(torch.__file__).parent


@dataclass(frozen=True)
class Frozen:
    """A line at which a tensor became a Python value, which a trace then keeps as a constant."""

    file: str
    line: int
    code: str
    call: str
    """How the value left the graph: `item`, `numpy`, `bool` (an `if`), `len`, `data`, ..."""
    depends_on: str
    """The worst of DEPENDENCIES that reaches it. `shape` and `values` are those of the inputs."""


def frozen_values(model: nn.Module, example: Tensor | tuple[Any, ...]) -> list[Frozen]:
    """Trace a copy of `model` on `example`, its arguments, and list what froze, worst first.

    Only the path that the example takes is seen, and only values that were tensors: a Python flag,
    counter or random number freezes too, and is not listed. Nor are the checks that a function of
    torch.nn.functional makes inside itself. Raises TypeError unless the model is an eager
    nn.Module, and ValueError if the example holds no tensor.
    """
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"model must be an nn.Module not yet compiled, not {type(model).__name__}")
    arguments = example if isinstance(example, tuple) else (example,)
    arguments = tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), arguments)
    held = tree_leaves([vars(module) for module in model.modules()])
    computed = {id(t): t.detach().clone() for t in held if isinstance(t, Tensor) and not t.is_leaf}
    watched = _Watched(copy.deepcopy(model, computed), arguments)
    tensors = tuple(leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor))
    if not tensors:
        raise ValueError("the example holds no tensor, so a trace would have no input")
    with warnings.catch_warnings(action="ignore"):
        torch.jit.trace(watched, tensors, check_trace=False)
    return [
        Frozen(file, line, linecache.getline(file, line).strip(), call, DEPENDENCIES[level])
        for (file, line, call), level in sorted(watched.found.items(), key=lambda one: -one[1])
        # Under the tracer, len() gets a tensor and then reads it: one exit, not two.
        if call != "index" or watched.found.get((file, line, "len")) != level
    ]


class _Watched(nn.Module):
    """Reads the graph before the tracer drops the nodes that lead only to frozen values."""

    def __init__(self, model: nn.Module, arguments: tuple[Any, ...]) -> None:
        super().__init__()
        self.model, self.arguments = model, arguments
        self.found: dict[tuple[str, int, str], int] = {}

    def forward(self, *tensors: Tensor) -> Tensor:
        traced = iter(tensors)
        arguments = tree_map_only(Tensor, lambda _: next(traced), self.arguments)
        with _Reads() as reads:
            self.model(*arguments)
        levels = _levels(torch._C._get_tracing_state().graph())
        for place, value in reads.seen:
            content, shape = levels[value]
            level = shape if place[2] in _COUNTS else content
            self.found[place] = max(level, self.found.get(place, _NOTHING))
        return tensors[0].clone()


class _Reads(TorchFunctionMode):
    """Marks in the graph each tensor that is turned into something the tracer cannot follow."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[tuple[str, int, str], int]] = []

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
        name = name.strip("_")
        from_list = name == "as_tensor" and args and isinstance(args[0], list | tuple)
        if name in _READS or name in _COUNTS or from_list:
            for tensor in tree_leaves(list(args[1:] if name == "new_tensor" else args)):
                if isinstance(tensor, Tensor):
                    mark = torch._C._get_value_trace(tensor.detach())  # type: ignore[attr-defined]
                    self.seen.append(((*_caller(), name), mark.unique()))
        return func(*args, **(kwargs or {}))


def _caller() -> tuple[str, int]:
    """The innermost line outside torch; failing that, the innermost line of a torch.nn layer."""
    frame, layer = inspect.currentframe(), None
    while frame and frame.f_code is not _Watched.forward.__code__:
        file = frame.f_code.co_filename
        if file != __file__ and not Path(file).is_relative_to(_TORCH):
            return file, frame.f_lineno
        if Path(file).is_relative_to(_TORCH / "nn"):
            layer = layer or (file, frame.f_lineno)
        frame = frame.f_back
    return layer or ("", 0)


@cache
def _tagged_dynamic(kind: str) -> bool:
    namespace, _, name = kind.partition("::")
    packet = getattr(getattr(torch.ops, namespace), name, None)
    overloads = [getattr(packet, one) for one in packet.overloads()] if packet else []
    return any(torch.Tag.dynamic_output_shape in overload.tags for overload in overloads)


def _shape_follows_values(node: Any) -> bool:
    kind, inputs = node.kind(), list(node.inputs())
    if kind == "aten::index":  # only a mask does so
        types = [index.type() for index in inputs[1].node().inputs()]
        return any(t.kind() == "TensorType" and t.scalarType() in ("Bool", "Byte") for t in types)
    if kind == "aten::where":
        return len(inputs) == 1
    return kind in ("aten::nonzero_numpy", "torchvision::nms") or _tagged_dynamic(kind)


def _nodes(block: Any) -> Iterator[Any]:
    """While a trace is being made, each submodule's nodes lie in a block of their own."""
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _levels(graph: Any) -> dict[int, tuple[int, int]]:
    """For each value as it was made: what its content depends on, and what its shape does."""
    levels: dict[int, tuple[int, int]] = {}
    storage: dict[int, int] = {}  # from a view to the value whose memory it shares
    written: dict[int, int] = {}  # from such a value to the worst that was written into it
    for value in graph.inputs():
        is_model = value.type().kind() == "ClassType"
        levels[value.unique()] = (_WEIGHTS, _NOTHING) if is_model else (_VALUES, _SHAPE)
    for node in _nodes(graph):
        content = shape = _NOTHING
        for value in node.inputs():
            key = value.unique()
            its_content, its_shape = levels.get(key, (_NOTHING, _NOTHING))
            content = max(content, its_content, written.get(storage.get(key, key), _NOTHING))
            is_size = str(value.type()) in ("int", "List[int]", "number", "Scalar")
            shape = max(shape, its_content if is_size else its_shape)
        if node.kind() in _SIZE_OPS:
            content = shape
        elif node.kind() == "prim::TracedAttr":
            content = _WEIGHTS
        elif _shape_follows_values(node):
            shape = content
        elif node.kind().startswith(("aten::rand", "aten::bernoulli", "aten::normal")):
            content = max(content, _CHANCE)
        schema = node.schema()
        first = schema.partition("(")[2].partition(",")[0]
        for value in node.outputs():
            levels[value.unique()] = content, shape
            if first.startswith("Tensor(a") or node.kind() == "prim::ListUnpack":
                source = next(node.inputs()).unique()
                base = storage[value.unique()] = storage.get(source, source)
                if "!" in first:
                    written[base] = content
    return levels
