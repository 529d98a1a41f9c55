"""Rank layers by the damage that each does alone, and say why it does so much.

Each layer is cut out and converted by itself, with the real quantiser and the real kernel. Its
error is then added back in the float graph, which shows how far it moves the outputs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..ort_threads import Settings, open_session
from .methods import Layer, Method

_OUTLIER = 8
Array = np.ndarray[Any, Any]


@dataclass(frozen=True)
class Damage:
    layer: Layer
    error: float
    """The squared error that it causes in the outputs, as a share of their own energy."""
    why: str
    """Empty if nothing stands out."""
    overflows: bool = False


def _outlier(array: Array, axis: int, what: str) -> tuple[float, str]:
    peaks = np.moveaxis(abs(array), axis, 0).reshape(array.shape[axis], -1).max(1)
    ratio = float(peaks.max() / np.median(peaks[peaks > 0])) if peaks.any() else 0
    return ratio, f"{what} {peaks.argmax()} is an outlier, {ratio:,.0f} times the median one"


def _why(node: onnx.NodeProto, x: Array, weight: Array, y: Array, method: Method) -> str:
    if (most := method.overflows_at) < np.inf:
        peak = max(float(abs(one).max()) for one in (x, weight, y))
        return f"it reaches {peak:,.0f}, and {method.name} overflows at {most:,}" * (peak > most)
    axis = 1 if node.op_type == "Conv" else -1
    is_transposed = any(one.name == "transB" and one.i for one in node.attribute)
    along = int(node.op_type in ("Conv", "Gather") or is_transposed)
    found = [_outlier(weight, along, "its weights' channel")]
    if node.op_type != "Gather" and method.rounds_inputs:
        found.insert(0, _outlier(x, axis, "its input channel"))
    if method.rounds_outputs:
        found.append(_outlier(y, axis, "its output channel"))
    return next((words for ratio, words in found if ratio >= max(_OUTLIER, max(found)[0] / 4)), "")


class Ranking:
    """Measures on one small `feed` of the prepared float file `source`."""

    def __init__(self, source: Path, layers: Sequence[Layer], feed: dict[str, Array], threads: int):
        self._layers, self._feed, self._threads = layers, feed, Settings(threads)
        self._folder, model = source.parent, onnx.load(source)
        self._opsets, self._version = list(model.opset_import), model.ir_version
        graph, names = model.graph, {layer.name for layer in layers}
        self._outputs = [o.name for o in graph.output if not o.name.startswith("present.")]
        self._weights = {one.name: one for one in graph.initializer}
        self._nodes, nodes, taps = dict[str, onnx.NodeProto](), [], set()
        for node in graph.node:
            nodes.append(node)
            if node.name in names:
                self._nodes[node.name] = onnx.NodeProto.FromString(node.SerializeToString())
                clean, error = f"{node.name}.clean", f"{node.name}.error"
                nodes.append(helper.make_node("Add", [clean, error], [node.output[0]]))
                graph.input.append(
                    helper.make_tensor_value_info(error, onnx.TensorProto.FLOAT, None)
                )
                node.output[0] = clean
                taps |= {clean, *(one for one in node.input if one and one not in self._weights)}
        taps -= {*feed, *self._outputs}
        graph.ClearField("node")
        graph.node.extend(nodes)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(taps))
        onnx.save(model, file := self._folder / "tapped.onnx")
        self._session = open_session(file, self._threads)
        file.unlink()
        self._zeros = {f"{name}.error": np.zeros((), np.float32) for name in names}
        wanted = [*self._outputs, *taps]
        self._clean = feed | dict(
            zip(wanted, self._session.run(wanted, feed | self._zeros), strict=True)
        )

    def _alone(self, node: onnx.NodeProto, method: Method) -> Array:
        feed = {
            name: self._clean[name] for name in node.input if name and name not in self._weights
        }
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feed.items()
        ]
        output = helper.make_tensor_value_info(node.output[0], onnx.TensorProto.FLOAT, None)
        weights = [
            self._weights[name] for name in dict.fromkeys(node.input) if name in self._weights
        ]
        graph = helper.make_graph([node], "layer", inputs, [output], weights)
        source, target = self._folder / "layer.onnx", self._folder / "layer.converted.onnx"
        onnx.save(
            helper.make_model(graph, opset_imports=self._opsets, ir_version=self._version), source
        )
        method(source, target, (), lambda: iter([feed]))
        result: Array = open_session(target, self._threads).run(None, feed)[0]
        return result

    def _damage(self, layer: Layer, method: Method) -> Damage:
        node, clean = self._nodes[layer.name], self._clean[f"{layer.name}.clean"]
        injected = {f"{layer.name}.error": self._alone(node, method) - clean}
        moved = self._session.run(self._outputs, self._feed | self._zeros | injected)
        errors = [0.0]
        for name, got in zip(self._outputs, moved, strict=True):
            wanted = self._clean[name].astype(float)
            finite = np.isfinite(wanted)
            if got.shape != wanted.shape:
                errors.append(np.inf)
            elif wanted[finite].any():
                errors.append(((got - wanted)[finite] ** 2).sum() / (wanted[finite] ** 2).sum())
        x = self._clean.get(node.input[0], clean)
        why = _why(node, x, numpy_helper.to_array(self._weights[layer.weight]), clean, method)
        # On a CPU the runtime computes most of float16 in float32, which hides an overflow.
        overflows = method.overflows_at < np.inf and bool(why)
        error = np.nan_to_num([*errors, np.inf if overflows else 0], nan=1e30, posinf=1e30).max()
        return Damage(layer, float(error), why, overflows)

    def __call__(self, method: Method, tick: Callable[[], object]) -> list[Damage]:
        """The layers that `method` changes, the worst first. `tick` is called after each."""
        found = []
        for layer in self._layers:
            if layer.operator in method.operators:
                with np.errstate(all="ignore"):
                    found.append(self._damage(layer, method))
                tick()
        return sorted(found, key=lambda damage: -damage.error)
