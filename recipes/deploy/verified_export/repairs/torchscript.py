"""Scripted and traced parts of a model, replayed in Python so that the exporters see them.

The replay walks the TorchScript graph, and so needs neither the source nor the original class.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .calls import Used

_ON_ANYTHING: dict[str, Callable[..., Any]] = {
    "prim::ListConstruct": lambda *items: list(items),
    "prim::TupleConstruct": lambda *items: items,
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "prim::TupleIndex": operator.getitem,
    "prim::unchecked_cast": lambda value: value,
    "prim::Uninitialized": lambda: None,
    "prim::NumToTensor": lambda n: torch.full((), n),
    "prim::device": lambda x: x.device,
    "prim::data": lambda x: x.detach(),
    "aten::size": lambda x, *dim: x.size(*dim) if dim else list(x.shape),
    # Through these methods the legacy exporter follows a size; through `torch.ops` it fixes it.
    "aten::view": lambda x, shape: x.view(shape),
    "aten::reshape": lambda x, shape: x.reshape(shape),
    "aten::expand": lambda x, shape, _: x.expand(shape),
    "aten::dim": lambda x: x.dim(),
    "aten::numel": lambda x: x.numel(),
    "aten::len": lambda sized: sized.shape[0] if isinstance(sized, Tensor) else len(sized),
    "aten::__getitem__": operator.getitem,
    "aten::_set_item": lambda items, at, value: operator.setitem(items, at, value) or items,
    "aten::append": lambda items, item: items.append(item) or items,
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::Bool": bool,
    "aten::Int": lambda n: torch.sym_int(n.item() if isinstance(n, Tensor) else n),
    "aten::Float": lambda n: torch.sym_float(n.item() if isinstance(n, Tensor) else n),
    "aten::ScalarImplicit": lambda x: x.item(),
    "aten::format": lambda text, *values: text.format(*values),
    "aten::_convolution": lambda *given: torch.convolution(*given[:9]),  # the rest is for cuDNN
    "aten::warn": lambda *_: None,
    # Under these names the repair of adaptive pooling knows them.
    **{f"aten::adaptive_avg_pool{n}d": getattr(F, f"adaptive_avg_pool{n}d") for n in (1, 2, 3)},
}
_ON_NUMBERS_AND_LISTS: dict[str, Callable[..., Any]] = {
    **{
        f"aten::{name}": getattr(operator, name)
        for name in ("add", "sub", "mul", "floordiv", "neg", "eq", "ne", "lt", "le", "gt", "ge")
    },
    "aten::add_": operator.iadd,
    "aten::div": operator.truediv,
    "aten::remainder": operator.mod,
    "aten::pow": lambda base, exponent: torch.sym_float(base) ** exponent,
    "aten::sqrt": lambda number: number**0.5,
    "aten::floor": math.floor,
    "aten::ceil": math.ceil,
    "aten::__and__": operator.and_,
    "aten::__or__": operator.or_,
    "aten::__not__": operator.not_,
    "aten::__contains__": operator.contains,
    "aten::list": list,
    "aten::slice": lambda items, *bounds: items[slice(*bounds)],
    "prim::max": lambda *all: functools.reduce(torch.sym_max, all if all[1:] else all[0]),
    "prim::min": lambda *all: functools.reduce(torch.sym_min, all if all[1:] else all[0]),
}
"""In Python, where a dynamic size stays dynamic. TorchScript's own would take it as a number."""


def _call_operator(node: Any, inputs: list[Any]) -> Any:
    kind = node.kind()
    if kind in _ON_ANYTHING:
        return _ON_ANYTHING[kind](*inputs)
    takes_tensor = any(isinstance(one.type(), torch.TensorType) for one in node.inputs())
    if kind in _ON_NUMBERS_AND_LISTS and not takes_tensor:
        return _ON_NUMBERS_AND_LISTS[kind](*inputs)
    if node.schema() == "(no schema)":
        raise NotImplementedError(f"TorchScript's {kind} cannot be replayed")
    schema = torch._C.parse_schema(node.schema())
    namespace, _, name = kind.partition("::")
    packet = getattr(getattr(torch.ops, namespace), name)
    given = list(zip(schema.arguments, inputs, strict=True))
    # To the legacy exporter a size is a tensor, and that takes another overload.
    has_traced_size = any(
        isinstance(a.type, torch.NumberType) and torch.is_tensor(v) for a, v in given
    )
    overload = packet if has_traced_size else getattr(packet, schema.overload_name or "default")
    return overload(
        *(value for argument, value in given if not argument.kwarg_only),
        **{argument.name: value for argument, value in given if argument.kwarg_only},
    )


def _run_node(node: Any, inputs: list[Any], values: dict[int, Any]) -> Sequence[Any]:
    match node.kind():
        case "prim::Constant":
            return [node.output().toIValue()]
        case "prim::GetAttr":
            return [getattr(inputs[0], node.s("name"))]
        case "prim::ListUnpack" | "prim::TupleUnpack":
            return list(inputs[0])
        case "prim::PythonOp":
            return [node.pyobj()(*inputs)]
        case "prim::RaiseException":
            raise RuntimeError(inputs[0])
        case "prim::If":
            return _run_block(list(node.blocks())[0 if inputs[0] else 1], [], values)
        case "prim::Loop":
            turns, going, *carried = inputs
            for turn in range(turns):
                if not going:
                    break
                going, *carried = _run_block(next(node.blocks()), [turn, *carried], values)
            return carried
    result = _call_operator(node, inputs)
    return [result] * node.outputsSize() if node.outputsSize() < 2 else list(result)


def _run_block(block: Any, arguments: Sequence[Any], values: dict[int, Any]) -> list[Any]:
    values.update(zip((one.unique() for one in block.inputs()), arguments, strict=True))
    for node in block.nodes():
        results = _run_node(node, [values[one.unique()] for one in node.inputs()], values)
        values.update(zip((one.unique() for one in node.outputs()), results, strict=True))
    return [values[one.unique()] for one in block.outputs()]


def _replay(script: Any, /, *args: Any, **named: Any) -> Any:
    rest = script.schema.arguments[len(args) :]
    arguments = [*args, *(named.get(one.name, one.default_value) for one in rest)]
    graph = script.inlined_graph  # its nodes live only as long as it does
    return _run_block(graph, arguments, {})[0]


class _Replayed(nn.Module):
    """An ordinary module with a ScriptModule's weights, children, attributes and methods."""

    def __init__(self, script: nn.Module, used: Used) -> None:
        super().__init__()
        # Inside a function, the exporter's walk through attributes does not find the script.
        self._attribute: Callable[[str], Any] = lambda name: getattr(script, name)
        self._used, self.training = used, script.training
        for name, weight in script.named_parameters(recurse=False, remove_duplicate=False):
            is_wrapped = isinstance(weight, nn.Parameter)
            self._parameters[name] = weight if is_wrapped else nn.Parameter(weight.detach(), False)
        self._buffers.update(script.named_buffers(recurse=False, remove_duplicate=False))
        for name, child in script._modules.items():
            self._modules[name] = None if child is None else _Replayed(child, used)

    def __getattr__(self, name: str) -> Any:
        with contextlib.suppress(AttributeError):
            return super().__getattr__(name)
        if name.startswith("__") or "_attribute" not in vars(self):
            raise AttributeError(name)
        found = self._attribute(name)
        if isinstance(found, torch.ScriptMethod):
            return functools.partial(self._call_method, found)
        return found

    def _call_method(self, method: Any, /, *args: Any, **named: Any) -> Any:
        self._used()
        return _replay(method, self, *args, **named)

    def forward(self, *args: Any, **named: Any) -> Any:
        return self._call_method(self._attribute("_c")._get_method("forward"), *args, **named)


def replace_script_modules(model: nn.Module, used: Used) -> nn.Module:
    if isinstance(model, torch.jit.ScriptModule):
        return _Replayed(model, used)
    for name, child in model._modules.items():
        if child is not None:
            model._modules[name] = replace_script_modules(child, used)
    return model


@contextlib.contextmanager
def replaying_script_functions(used: Used) -> Iterator[None]:
    """A scripted function has no owner to replace it in, so its class is patched for the trace."""
    kind: Any = torch.ScriptFunction
    stock = kind.__call__

    def call(function: Any, /, *args: Any, **named: Any) -> Any:
        used()
        return _replay(function, *args, **named)

    kind.__call__ = call
    try:
        yield
    finally:
        kind.__call__ = stock
