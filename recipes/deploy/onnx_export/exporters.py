"""Both of PyTorch's exporters behind one call, with the same inputs and outputs from each."""

# Needs from pip: onnxscript
import contextlib
import importlib
import io
import logging
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal
from unittest import mock

import onnx_ir as ir
import torch
from onnx_ir.passes.common import NameFixPass
from torch import Tensor, nn

from ..compare_models import Signature, Tensors, outputs_of
from .signatures import known_signatures

Exporter = Literal["dynamo", "legacy"]
OPSET = 20
"""The newest that both exporters write."""
DuringTrace = Callable[[Sequence[Tensor]], AbstractContextManager[object]]
Finish = Callable[[Tensors], Tensors]


class _FlatModel(nn.Module):
    """Takes and returns flat tuples of tensors."""

    def __init__(
        self, model: nn.Module, signature: Signature, during_trace: DuringTrace, finish: Finish
    ) -> None:
        super().__init__()
        self.model, self.training = model, False
        self._signature, self._during_trace, self._finish = signature, during_trace, finish
        self.report_names: Callable[[list[str]], object] = lambda names: None

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        if torch.compiler.is_dynamo_compiling():
            raise NotImplementedError("the exporter's second try would skip `during_trace`")
        with self._during_trace(tensors):
            outputs = outputs_of(self._signature.call(self.model, tensors), self._signature.inputs)
        outputs = self._finish(outputs)
        self.report_names(list(outputs))
        return tuple(outputs.values())


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Inside this `with` block, nothing is logged, warned of or printed, in the whole process.

    The exporters do all three, and print whole graphs from C++. Failures still arrive as
    exceptions.
    """
    level, sink = logging.root.manager.disable, io.StringIO()
    streams = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    try:
        logging.disable(logging.CRITICAL)
        with Path(os.devnull).open("wb") as nowhere:
            for descriptor in streams:
                os.dup2(nowhere.fileno(), descriptor)
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(sink),
            contextlib.redirect_stderr(sink),
        ):
            yield
    finally:
        for descriptor, saved in streams.items():
            os.dup2(saved, descriptor)
            os.close(saved)
        logging.disable(level)


def _dynamo(
    flat: _FlatModel, tensors: tuple[Tensor, ...], axes: list[dict[int, str]], **options: Any
) -> ir.Model:
    # AUTO lets the exporter fix an axis that the model fixes. Running other sizes will tell.
    shapes = tuple(dict.fromkeys(one, torch.export.Dim.AUTO) or None for one in axes)
    dynamic = (shapes,) if any(shapes) else None
    with known_signatures():
        program = torch.onnx.export(flat, tensors, dynamic_shapes=dynamic, verbose=False, **options)
    assert program is not None, "the default exporter returns its program"
    return program.model


def _legacy(
    flat: _FlatModel, tensors: tuple[Tensor, ...], axes: list[dict[int, str]], **options: Any
) -> ir.Model:
    named = dict(zip(options["input_names"], axes, strict=True))
    training = {module: module.training for module in flat.modules()}
    exporter: Any = importlib.import_module("torch.onnx._internal.torchscript_exporter.utils")
    to_graph, weights = exporter._model_to_graph, dict[str, Tensor]()

    def keeping_weights(*args: Any, **kwargs: Any) -> Any:
        """Left to itself, the exporter would copy them all three times on their way to a file."""
        result = to_graph(*args, **kwargs)
        weights.update(result[1])
        return result

    options |= {"dynamo": False, "dynamic_axes": named, "export_params": False}
    with tempfile.TemporaryDirectory() as scratch:  # over 2 GB, it writes a file per constant
        file = str(Path(scratch, "model.onnx"))
        try:
            with mock.patch.object(exporter, "_model_to_graph", keeping_weights):
                torch.onnx.export(flat, tensors, file, **options)
        finally:
            for module, flag in training.items():  # it resets them all to the outermost one's
                module.training = flag
        model = ir.external_data.load_to_model(ir.load(file))
    for value in [one for one in model.graph.inputs if one.name in weights]:
        model.graph.inputs.remove(value)
        value.const_value = ir.tensor(weights[str(value.name)].detach(), name=value.name)
        model.graph.register_initializer(value)
    return model


def _declare(graph: ir.Graph, signature: Signature, outputs: list[str]) -> None:
    """Name the inputs, their axes and the outputs. The legacy exporter drops unused inputs."""
    if len(graph.outputs) != len(outputs):
        raise RuntimeError(f"the exporter wrote {len(graph.outputs)} of {len(outputs)} outputs")
    present, symbols = {value.name: value for value in graph.inputs}, dict[Any, str]()
    graph.inputs.clear()
    for name, tensor in signature.inputs.items():
        dtype = ir.tensor(tensor.new_empty(0, device="cpu")).dtype
        value, axes = present.get(f"input.{name}") or ir.val(name, dtype), signature.axes[name]
        symbols |= {value.shape[axis]: label for axis, label in axes.items() if value.shape}
        value.shape = ir.Shape([axes.get(axis, size) for axis, size in enumerate(tensor.shape)])
        graph.inputs.append(value)
    for index, value in enumerate(list(graph.outputs)):
        if value.producer() is None or value in graph.outputs[:index]:
            copy = graph.outputs[index] = ir.node("Identity", [value], graph=graph).outputs[0]
            copy.type, copy.shape = value.type, value.shape
    names = [*signature.inputs, *outputs]
    for name in set(names) & set(graph.initializers):
        graph.initializers[name].name = f"{name}.inner"
    for value, name in zip([*graph.inputs, *graph.outputs], names, strict=True):
        value.name = name
    for value in (value for node in graph.all_nodes() for value in node.outputs if value.shape):
        dims = value.shape or ()
        value.shape = ir.Shape([d if isinstance(d, int) else symbols.get(d, d) for d in dims])


def to_onnx(
    model: nn.Module,
    signature: Signature,
    inputs: Tensors,
    exporter: Exporter,
    *,
    opset: int = OPSET,
    during_trace: DuringTrace = contextlib.nullcontext,
    finish: Finish = dict,
    **options: Any,
) -> ir.Model:
    """Trace `model` on `inputs`, inside `during_trace(traced inputs)`. Nothing is verified.

    `finish` is given the traced outputs by name, and returns those that the graph is to have.

    `options` go to `torch.onnx.export`. Raises ValueError unless `exporter` is "dynamo" or
    "legacy", and RuntimeError if it cannot write `opset` or loses an output.
    """
    if exporter not in ("dynamo", "legacy"):
        raise ValueError(f'exporter is "dynamo" or "legacy", not {exporter!r}')
    flat, names = _FlatModel(model, signature, during_trace, finish), []
    flat.report_names = lambda found: names.append(found)
    copies = tuple(t.detach().clone(memory_format=torch.contiguous_format) for t in inputs.values())
    options |= {"opset_version": opset, "input_names": [f"input.{name}" for name in inputs]}
    with quietly():
        trace = _dynamo if exporter == "dynamo" else _legacy
        traced = trace(flat, copies, list(signature.axes.values()), **options)
    if (written := traced.opset_imports.get("", opset)) != opset:
        raise RuntimeError(f"the exporter could not convert to opset {opset}, and wrote {written}")
    _declare(traced.graph, signature, names[-1])
    NameFixPass()(traced)
    return traced
