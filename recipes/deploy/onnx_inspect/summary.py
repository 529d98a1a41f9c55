"""The facts about a file that one asks for first."""

import math
import textwrap
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from .files import File, problems_of, read_file, refuse_any
from .graphs import operator_of, real_inputs, subgraphs, walk_nodes
from .values import Value, printable, text, value_of
from .weights import Weight

_SHOWN = 12


def _size(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:.1f} {' KMGT'[power]}B" if power else f"{count} bytes"


def _some(items: list[str]) -> list[str]:
    return [*items[:_SHOWN], f"and {len(items) - _SHOWN:,} more"] if items[_SHOWN:] else items


@dataclass(frozen=True)
class Summary:
    """What `summarize` read from an ONNX file: its interface, operators and weights. Print it."""

    path: Path
    producer: str
    ir_version: int
    opsets: dict[str, int]
    inputs: tuple[Value, ...]
    """What a caller must feed: weights that are listed as inputs are left out."""
    outputs: tuple[Value, ...]
    operators: Counter[str]
    """Nodes by type, in subgraphs too. A function's body counts once, however often it is used."""
    subgraphs: int
    functions: tuple[str, ...]
    weights: tuple[Weight, ...]
    metadata: dict[str, str]
    problems: tuple[str, ...]
    """Why it would not run here: a lack in its weights files, or a version that is too new."""

    @property
    def nodes(self) -> int:
        """The number of nodes, counted as in `operators`."""
        return self.operators.total()

    @property
    def weight_bytes(self) -> int:
        """The size of all weights, inside the model's file or beside it."""
        return sum(weight.nbytes for weight in self.weights)

    @property
    def weight_files(self) -> tuple[Path, ...]:
        """The other files that hold weights, and must be shipped with the model."""
        locations = dict.fromkeys(weight.location for weight in self.weights)
        return tuple(self.path.parent / location for location in locations if location)

    @property
    def free_axes(self) -> tuple[str, ...]:
        """The names of the inputs' free axes, each once."""
        sizes = (size for value in self.inputs for size in value.shape or ())
        return tuple(dict.fromkeys(size for size in sizes if isinstance(size, str)))

    def require_usable(self) -> Self:
        """Raise `OnnxFileError` if there are problems."""
        refuse_any(self.path, self.problems)
        return self

    def __str__(self) -> str:
        opsets = ", ".join(f"{domain} {version}" for domain, version in self.opsets.items())
        counts = [f"{count:,}\xa0{name}" for name, count in self.operators.most_common()]
        operators = textwrap.wrap(f"{self.nodes:,} in all: {', '.join(_some(counts))}", 80)
        values = sum(math.prod(weight.shape) for weight in self.weights)
        tensors = f"{len(self.weights):,} tensor{'s' * (len(self.weights) != 1)}"
        rows = {
            "file": [self.path.name],
            "made by": [self.producer] if self.producer else [],
            "versions": [f"IR {self.ir_version}; opset {opsets}"],
            "inputs": _some([str(value) for value in self.inputs]),
            "outputs": _some([str(value) for value in self.outputs]),
            "nodes": [line.replace("\xa0", " ") for line in operators],
            "subgraphs": [f"{self.subgraphs:,}"] if self.subgraphs else [],
            "functions": _some(list(self.functions)),
            "weights": [f"{values:,} values in {tensors}, {_size(self.weight_bytes)}"],
            "stored in": _some([file.name for file in self.weight_files]),
            "metadata": _some([f"{key}: {value[:60]}" for key, value in self.metadata.items()]),
            "problems": _some(list(self.problems)),
        }
        return "\n".join(
            f"{'' if number else title:11}{printable(line)}"
            for title, lines in rows.items()
            for number, line in enumerate(lines)
        )


def summarize(file: File) -> Summary:
    """Describe the file without loading its weights or running it.

    Raises `OnnxFileError` only if the graph cannot be read; other lacks are its `problems`.
    """
    path = Path(file).expanduser()
    model, weights = read_file(path)
    operators, nested = Counter[str](), 0
    for _, node in walk_nodes(model):
        operators[operator_of(node)] += 1
        nested += sum(1 for _ in subgraphs(node))
    return Summary(
        path=path,
        producer=f"{text(model.producer_name)} {text(model.producer_version)}".strip(),
        ir_version=model.ir_version,
        opsets={text(entry.domain) or "ai.onnx": entry.version for entry in model.opset_import},
        inputs=tuple(map(value_of, real_inputs(model.graph))),
        outputs=tuple(map(value_of, model.graph.output)),
        operators=operators,
        subgraphs=nested,
        functions=tuple(f"{text(one.domain)}::{text(one.name)}" for one in model.functions),
        weights=weights,
        metadata={text(entry.key): text(entry.value) for entry in model.metadata_props},
        problems=tuple(problems_of(path, model, weights)),
    )
