"""An ONNX file in ONNX Runtime, on the CPU, as a subject."""

# Needs from pip: onnxruntime
import bisect
import contextlib
import ctypes
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch import Tensor

from ..onnx_inspect import OnnxFileError, load_graph, summarize
from ..replay import import_runtime, start_session
from .graphs import constants_of, disturb, has_gates, place_of, usage_of
from .judge import Fault, Witness
from .locate import Step
from .paging import make_room
from .places import Place
from .rounding import TRIALS
from .signature import Tensors, outputs_of
from .trees import from_numpy
from .usage import Usage

HEAVY_FILE_BYTES = 500_000_000
"""For speed, the runtime packs a copy of each matrix, and transposes one of a tied embedding.
Beyond this size, memory matters more."""


class RunError(RuntimeError):
    """A subject could not be loaded or run. The message says why, and `fault` is the kind."""

    def __init__(self, message: str, fault: Fault = Fault.RUNTIME) -> None:
        super().__init__(message)
        self.fault = fault


def _open(source: str | bytes, literal: bool) -> Any:
    # An arena would hold the largest probe's memory for good, and torch needs the cores next.
    settings: dict[str, Any] = {"enable_cpu_mem_arena": False}
    config = {"session.intra_op.allow_spinning": 0}
    if literal:  # the plan for reusing memory trusts the shapes that the file records
        level = import_runtime().GraphOptimizationLevel.ORT_DISABLE_ALL
        settings |= {"graph_optimization_level": level, "enable_mem_reuse": False}
    with contextlib.suppress(OnnxFileError):  # the runtime will say what is wrong
        if isinstance(source, str) and summarize(source).weight_bytes > HEAVY_FILE_BYTES:
            make_room()
            config["session.disable_prepacking"] = 1
            config["optimization.constant_folding_max_output_size_in_bytes"] = 50_000_000
    try:
        return start_session(source, config=config, **settings)
    except Exception as error:  # its exceptions share no base class
        raise RunError(f"ONNX Runtime cannot load the file: {error}") from error


def _discard(sessions: list[Any], folder: Path) -> None:
    sessions.clear()
    shutil.rmtree(folder, ignore_errors=True)


class _Altered:
    """Runs a changed graph. Its session maps the weights' file, which Windows refuses to remove
    until the session has ended."""

    def __init__(self, model: ir.Model, literal: bool = True) -> None:
        folder, self._sessions = Path(tempfile.mkdtemp()), list[Any]()
        weakref.finalize(self, _discard, self._sessions, folder)
        ir.save(model, folder / "model.onnx", external_data="weights", size_threshold_bytes=1024)
        self._sessions.append(_open(str(folder / "model.onnx"), literal))

    def __call__(self, inputs: Tensors) -> list[Any]:
        return _run(self._sessions[0], inputs)


def _run(session: Any, inputs: Mapping[str, Any]) -> list[Any]:
    names = [argument.name for argument in session.get_inputs()]
    if not set(names) <= set(inputs):
        if len(names) != len(inputs):
            counts = f"{len(names)} inputs, and the example has {len(inputs)} tensors"
            raise RunError(f"the file has {counts}", Fault.STRUCTURE)
        inputs = dict(zip(names, inputs.values(), strict=True))
    known = {*names, *(argument.name for argument in session.get_overridable_initializers())}
    types = {argument.type for argument in [*session.get_inputs(), *session.get_outputs()]}
    feed = {name: value for name, value in inputs.items() if name in known}
    try:
        if "tensor(bfloat16)" in types:
            feed = {name: _to_runtime(value) for name, value in feed.items()}
            return list(map(_from_runtime, session.run_with_ort_values(None, feed)))
        feed = {n: v.numpy(force=True) if isinstance(v, Tensor) else v for n, v in feed.items()}
        return list(map(from_numpy, session.run(None, feed)))
    except Exception as error:
        raise RunError(f"the runtime failed: {error}") from error


def _to_runtime(tensor: Tensor) -> Any:
    """NumPy has no bfloat16, so its bits travel as integers."""
    values, tensor = import_runtime().OrtValue, tensor.detach().cpu().contiguous()
    if tensor.dtype != torch.bfloat16:
        return values.ortvalue_from_numpy(tensor.numpy())
    bits = tensor.view(torch.uint16).numpy()
    return values.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)


def _from_runtime(value: Any) -> Any:
    if value.data_type() != "tensor(bfloat16)":
        return from_numpy(value.numpy())
    tensor = torch.empty(value.shape(), dtype=torch.bfloat16)
    ctypes.memmove(tensor.data_ptr(), value.data_ptr(), tensor.nbytes)
    return tensor


class OnnxFile:
    """Runs a path or a serialised model. Inputs go by name if the names fit, and else in order.

    With `literal`, the runtime's own optimiser is off. It is a simplifier too, and can make the
    very mistakes that a comparison of two files is looking for.

    A call returns the outputs by name, from the CPU. The file is loaded on first use, and RunError
    is raised if that or a run fails.
    """

    def __init__(self, file: str | os.PathLike[str] | bytes, *, literal: bool = False) -> None:
        if not isinstance(file, bytes) and not Path(file).is_file():
            raise FileNotFoundError(f"there is no file {file}")
        self._source, self._literal = file if isinstance(file, bytes) else os.fspath(file), literal

    @cached_property
    def session(self) -> Any:
        """The `InferenceSession`. Raises `RunError` if the file does not load."""
        return _open(self._source, self._literal)

    def close(self) -> None:
        """Free the session's memory. The next run loads the file again."""
        for name in ("session", "_disturbed", "_approximating"):
            vars(self).pop(name, None)

    def _model(self) -> ir.Model:
        if isinstance(self._source, bytes):
            return ir.serde.deserialize_model(onnx.load_from_string(self._source))
        return load_graph(self._source)

    @cached_property
    def usage(self) -> Usage:
        """How the graph uses each input, which decides the values that probes give it."""
        return usage_of(self._model())

    def places(self) -> dict[str, Place]:
        """The module that each node came from, by the node's name."""
        return {node.name or "": place_of(node) for node in self._model().graph.all_nodes()}

    def weights(self) -> Tensors:
        """The numbers that the graph holds and reads, by name."""
        return {
            name: from_numpy(tensor.numpy())
            for name, (_, tensor) in constants_of(self._model()).items()
        }

    def with_weight(self, name: str, value: Tensor) -> Callable[[Tensors], Tensors]:
        """A subject that has `value` in place of one of the `weights`."""
        constant, old = constants_of(model := self._model())[name]
        array = value.float() if value.dtype == torch.bfloat16 else value
        new = ir.tensor(array.numpy().astype(old.dtype.numpy()), old.dtype, name)
        if node := constant.producer():
            node.attributes.clear()
            node.attributes["value"] = ir.AttrTensor("value", new)
        else:
            constant.const_value = new
        altered = _Altered(model, self._literal)  # or it would differ by its rounding alone
        return lambda inputs: self._named(altered(inputs))

    def _named(self, results: Sequence[Any]) -> Tensors:
        named = dict(zip((one.name for one in self.session.get_outputs()), results, strict=True))
        return named if all(isinstance(one, Tensor) for one in results) else outputs_of(named)

    def __call__(self, inputs: Tensors) -> Tensors:
        return self._named(_run(self.session, inputs))

    @cached_property
    def _disturbed(self) -> _Altered:
        disturb(model := self._model(), approximates=False)
        return _Altered(model)

    @cached_property
    def _approximating(self) -> _Altered | None:
        if not has_gates(model := self._model()):
            return None
        disturb(model, approximates=True)
        return _Altered(model)

    def witnesses(self, inputs: Tensors) -> Iterator[Witness]:
        """Disturbed runs. ONNX Runtime lacks too many operators in float64 to run in that."""
        with contextlib.suppress(RunError, ir.passes.PassError):  # that excuses nothing
            for trial in range(TRIALS):
                yield Witness(self._named(self._disturbed(inputs)))
                if trial % 2 and self._approximating:
                    yield Witness(self._named(self._approximating(inputs)), approximates=True)

    def _tapped(self, inputs: Tensors, count: int) -> list[Step]:
        model = self._model()
        nodes = list(model.graph)
        model.graph.outputs.clear()
        model.graph.remove(nodes[count:])
        nodes = [node for node in nodes[:count] if node.op_type != "Constant"]
        taps = [value for node in nodes for value in node.outputs if value.name]
        for value in taps:
            value.shape = None
        model.graph.outputs.extend(taps)
        found = dict(zip(taps, _Altered(model)(inputs) if taps else [], strict=True))
        numbers = {node: number for number, node in enumerate(nodes)}
        return [
            Step(
                node.op_type.lower(),
                place_of(node),
                [found[value] for value in node.outputs if isinstance(found.get(value), Tensor)],
                [numbers[maker] for maker in node.predecessors() if maker in numbers]
                * (node.op_type not in ("Shape", "Size")),  # a right shape vouches for no value
            )
            for node in nodes
        ]

    def steps(self, inputs: Tensors) -> list[Step]:
        """What each node of the main graph computes, for as much of the graph as runs."""

        def fails(count: int) -> bool:
            try:
                self._tapped(inputs, count)
            except RunError:
                return True
            return False

        total = len(self._model().graph)
        with contextlib.suppress(RunError):
            return self._tapped(inputs, total)
        return self._tapped(inputs, max(bisect.bisect(range(total), False, key=fails) - 1, 0))
