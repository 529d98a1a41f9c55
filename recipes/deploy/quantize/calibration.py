"""Watch the float graph on real samples, and keep what the repairs need to know of each value."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from .layers import Kind, Layer, shape_of


class Seen:
    """The channels of one value. `sample` is (rows, taps, channels), and has `most` rows or so."""

    def __init__(self, most: int, calls: int) -> None:
        self._most, self._each = most, math.ceil(most / calls)
        self._parts: list[Tensor] = []
        self._draw = torch.Generator().manual_seed(0)
        self.rows = self._drawn = self._calls = 0
        self.low, self.high = torch.tensor(math.inf), torch.tensor(-math.inf)
        self.half = self.low, self.high
        """The extremes of half the samples. What is fitted to those can be tried on all."""
        self._sum = self._squares = torch.zeros((), dtype=torch.float64)

    def add(self, x: Tensor, windows: Tensor | None = None) -> None:
        """`x` has its channels last. `windows` has its axes but that, and then those of one row."""
        others, places = tuple(range(x.dim() - 1)), x.shape[:-1]
        self.low, self.high = self.low.minimum(x.amin(others)), self.high.maximum(x.amax(others))
        half = x[: (len(x) + 1) // 2] if len(x) > 1 or self._calls % 2 == 0 else x[:0]
        if len(half):
            ends = self.half[0].minimum(half.amin(others)), self.half[1].maximum(half.amax(others))
            self.half = ends
        self._calls += 1
        if windows is not None:
            x, places = windows, windows.shape[: len(places)]
        self.rows += (count := math.prod(places))
        chosen = torch.randperm(count, generator=self._draw)[: self._each]
        rows = x[torch.unravel_index(chosen, places)].reshape(len(chosen), len(self.low), -1).mT
        self._sum = self._sum + rows.double().sum(0)
        self._squares = self._squares + rows.double().square().sum(0)
        self._drawn += len(rows)
        if self._drawn - len(rows) < self._most:
            self._parts.append(rows.bfloat16())

    @property
    def mean(self) -> Tensor:
        return (self._sum / self._drawn).float()

    @property
    def variance(self) -> Tensor:
        return (self._squares / self._drawn - (self._sum / self._drawn) ** 2).clamp(min=0).float()

    @property
    def sample(self) -> Tensor:
        return torch.cat(self._parts).float()

    def add_image(self, x: Tensor) -> None:
        self.add(x.movedim(1, -1))

    def add_input_of(self, layer: Layer, x: Tensor) -> None:
        """A convolution's rows are the patches that it reads."""
        if layer.kind is Kind.DENSE:
            return self.add(x.reshape(-1, x.shape[-1]))
        windows, kernel = x, shape_of(layer.weight)[2:]
        gaps = layer.node.attributes.get_ints("dilations") or [1] * len(kernel)
        spans = [gap * (size - 1) + 1 for size, gap in zip(kernel, gaps, strict=True)]
        is_same = layer.node.attributes.get_string("auto_pad", "").startswith("SAME")
        if is_same or any(layer.node.attributes.get_ints("pads") or ()):
            windows = torch.nn.functional.pad(x, [n // 2 for n in spans[::-1] for _ in "lr"])
        for axis, (span, gap) in enumerate(zip(spans, gaps, strict=True), 2):
            windows = windows.unfold(axis, span, 1)[..., ::gap]
        return self.add(x.movedim(1, -1), windows.movedim(1, x.dim() - 1))


def tap(model: ir.Model, places: Sequence[tuple[ir.Value, ir.Graph | None]]) -> dict[str, int]:
    """Make an output of each value, as a graph reads it. Returns their numbers, by their names.

    One in the branch of an If is empty where the other is taken. One in a loop is left out.
    """
    owners = {
        attribute.as_graph(): node
        for node in model.graph.all_nodes()
        for attribute in node.attributes.values()
        if attribute.type == ir.AttributeType.GRAPH
    }
    names = {}
    for number, (value, reader) in enumerate(places):
        graph, chain = reader, list[ir.Node]()
        while graph in owners:
            chain.append(owners[graph])
            graph = chain[-1].graph
        if any(node.op_type != "If" for node in chain):
            continue
        name, result = f"tapped.{number}", ir.node("Identity", [value], graph=reader).outputs[0]
        for depth, node in enumerate(chain):
            for side, branch in enumerate(one.as_graph() for one in node.attributes.values()):
                nothing = {"value": ir.tensor(np.zeros(0, np.float32))}
                own = result if branch is result.graph else None
                own = own or ir.node("Constant", [], nothing, graph=branch).outputs[0]
                own.name, own.dtype = f"{name}.{depth}.{side}", ir.DataType.FLOAT
                branch.outputs.append(own)
            node.resize_outputs(len(node.outputs) + 1)
            result = node.outputs[-1]
        result.name, result.dtype = name, ir.DataType.FLOAT
        model.graph.outputs.append(result)
        names[name] = number
    return names


class Tapped:
    """Stands in for a session, and shows each tapped output to its watcher."""

    def __init__(self, session: Any, watchers: Mapping[str, Callable[[Tensor], object]]) -> None:
        self._session, self._watchers = session, watchers
        self.get_inputs = session.get_inputs

    def run(self, names: Sequence[str], feed: dict[str, Any]) -> list[Any]:
        results = self._session.run([*names, *self._watchers], feed)
        for watch, array in zip(self._watchers.values(), results[len(names) :], strict=True):
            if array.size:
                watch(torch.from_numpy(array).nan_to_num(0, 0, 0))
        return list(results[: len(names)])
