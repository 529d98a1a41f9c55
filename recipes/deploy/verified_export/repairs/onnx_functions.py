"""Steps that only ONNX can say, such as a loop over a dynamic size.

A rewrite leaves one placeholder node in the trace, which `inline_functions` replaces.
"""

from collections.abc import Callable, Sequence
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes.common import InlinePass
from torch import Tensor

from .operands import is_legacy_trace

_DOMAIN = "verified_export"
_TEXTS: dict[str, str] = {}


class _Placeholder(torch.autograd.Function):
    """The legacy exporter's way to a node of our own."""

    @staticmethod
    def forward(ctx: Any, compute: Callable[..., Tensor], write: Any, *inputs: Tensor) -> Tensor:
        return compute(*inputs)

    @staticmethod
    def symbolic(graph: Any, compute: Any, write: Callable[..., Any], *inputs: Any) -> Any:
        return write(graph, *inputs)


class OnnxFunction:
    """A function with one result, in ONNX's text syntax.

    `compute` says the same in torch. The legacy exporter traces real values, and so needs them.
    """

    def __init__(self, text: str, compute: Callable[..., Tensor]) -> None:
        self._name, self._compute = text.split()[0], compute
        _TEXTS[self._name] = text

    def __call__(self, *inputs: Tensor, dtype: torch.dtype, shape: Sequence[Any]) -> Tensor:
        name, rank = f"{_DOMAIN}::{self._name}", len(shape)

        def write(graph: Any, *values: Any) -> Any:
            kind = torch.TensorType.get().with_dtype(dtype).with_sizes([None] * rank)
            return graph.op(name, *values).setType(kind)

        if is_legacy_trace():
            result: Tensor = _Placeholder.apply(self._compute, write, *inputs)
            return result
        return torch.onnx.ops.symbolic(name, inputs, dtype=dtype, shape=list(shape), version=1)


def inline_functions(model: ir.Model) -> None:
    graphs: list[ir.Graph | ir.Function] = [model.graph, *model.functions.values()]
    nodes = (node for graph in graphs for node in ir.traversal.RecursiveGraphIterator(graph))
    names = {node.op_type for node in nodes if node.domain == _DOMAIN}
    header = f'<domain: "{_DOMAIN}", opset_import: ["": {model.opset_imports.get("", 20)}]>'
    for name in sorted(names):
        function = ir.serde.deserialize_function(onnx.parser.parse_function(header + _TEXTS[name]))
        model.functions[function.identifier()] = function
    if names:
        InlinePass()(model)
    model.opset_imports.pop(_DOMAIN, None)
