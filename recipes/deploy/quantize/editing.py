"""Put new nodes and constants into a graph, in the place of old ones."""

import itertools
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import onnx_ir as ir
from torch import Tensor


class Editor:
    """Adds nodes and constants. `tidy` puts them in order, and drops what they replace."""

    def __init__(self, model: ir.Model) -> None:
        names = (f"q.{number}" for number in itertools.count())
        self.model, self._names = model, (n for n in names if n not in model.graph.initializers)
        self._shared: dict[Hashable, ir.Value] = {}

    def constant(self, numbers: Any, key: Hashable = None) -> ir.Value:
        """Constants with one `key` are stored once."""
        if key is None or key not in self._shared:
            numbers = numbers.contiguous().numpy() if isinstance(numbers, Tensor) else numbers
            tensor = ir.tensor(np.asarray(numbers), name=next(self._names))
            self._shared[key] = ir.Value(name=tensor.name, const_value=tensor)
            self.model.graph.register_initializer(self._shared[key])
        return self._shared[key]

    def add(
        self, near: ir.Node, operation: str, *inputs: Any, outputs: int = 1, **more: Any
    ) -> Any:
        """The output of a new node in the graph of `near`, or all its `outputs`."""
        assert near.graph is not None
        inputs = tuple(x if isinstance(x, ir.Value) else self.constant(x) for x in inputs)
        made = [ir.Value(name=next(self._names)) for _ in range(outputs)]
        near.graph.insert_before(
            near, ir.node(operation, inputs, more, outputs=made, name=made[0].name)
        )
        return made if made[1:] else made[0]

    def replace(self, old: ir.Value, new: ir.Value, uses: Iterable[tuple[ir.Node, int]]) -> None:
        """An output keeps its name."""
        for node, place in uses:
            node.replace_input_with(place, new)
        if old.is_graph_output() and old.graph:
            old.name, new.name, new.type, new.shape = new.name, old.name, old.type, old.shape
            for place, output in enumerate(old.graph.outputs):
                old.graph.outputs[place] = new if output is old else output
