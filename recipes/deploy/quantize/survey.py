"""One pass of the float graph over real samples, and what it shows of each layer."""

import collections
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir
from torch import Tensor

from ..ort_threads import Settings, available_cpus, open_session
from .calibration import Seen, Tapped, tap
from .convolutions import integer_nodes, rounded_values
from .layers import Kind, Layer

_MOST_ROWS, _FEWEST_ROWS, _KEPT_NUMBERS = 4096, 256, 300_000_000
_ROWS_FOR_RANGES = 2048


@dataclass(frozen=True)
class Survey:
    inputs: dict[int, Seen]
    """By a unit's number. It lacks tables, and what no sample reached or a loop hides."""
    values: list[dict[str, Seen]]
    """For each file, the values that integer convolutions would round, by name."""
    unreached: set[int]
    """The units in the branch of an If that no sample took."""


def survey(
    files: Sequence[Path],
    models: Sequence[ir.Model],
    units: Sequence[Sequence[Layer]],
    run: Callable[[list[Any]], object],
    calls: int,
) -> Survey:
    """`run` gets a session for each of the `files`, and makes about so many `calls`.

    `models` are the same files as loaded, and `units` are their layers.
    """
    reading = {n: u for n, u in enumerate(units) if u[0].kind in (Kind.DENSE, Kind.CONVOLUTION)}
    widths = sum(unit[0].size // unit[0].outputs for unit in reading.values())
    most = min(max(_KEPT_NUMBERS // (widths or 1), _FEWEST_ROWS), _MOST_ROWS)
    inputs = {number: Seen(most, calls) for number in reading}
    values, sessions = list[dict[str, Seen]](), list[Any]()
    silent: list[set[str]] = []
    for part, (file, model) in enumerate(zip(files, models, strict=True)):
        readers = collections.defaultdict[str, dict[int, Layer]](dict)
        for number, unit in reading.items():
            for layer in (layer for layer in unit if layer.part == part):
                readers[str(layer.input.name)][number] = layer
        convolutions = {a.node for u in reading.values() for a in u if a.kind is Kind.CONVOLUTION}
        rounded = rounded_values(integer_nodes(model, convolutions))
        values.append({str(one.name): Seen(_ROWS_FOR_RANGES, calls) for one in rounded})

        def see(name: str, x: Tensor, part: int = part, readers: Any = readers) -> None:
            silent[part].discard(name)
            for number, layer in readers[name].items():
                inputs[number].add_input_of(layer, x)
            if name in values[part]:
                values[part][name].add(x.movedim(1, -1))

        copy, wanted = ir.load(file, "protobuf"), {*readers, *values[part]}
        used = (v for node in copy.graph.all_nodes() for v in (*node.inputs, *node.outputs) if v)
        taps = tap(copy, dict.fromkeys(one for one in used if one.name in wanted))
        silent.append(set(taps.values()))
        ir.save(copy, tapped := file.with_name(f"tapped.{file.name}"), "protobuf")
        sessions.append(Tapped(open_session(tapped, Settings(available_cpus())), taps, see))
    run(sessions)
    layers = (layer for unit in reading.values() for layer in unit)
    idle = {layer.node.graph for layer in layers if layer.input.name in silent[layer.part]}
    idle -= {model.graph for model in models}
    return Survey(
        {number: seen for number, seen in inputs.items() if seen.rows},
        [{name: seen for name, seen in own.items() if seen.rows} for own in values],
        {n for n, unit in enumerate(units) if all(layer.node.graph in idle for layer in unit)},
    )
