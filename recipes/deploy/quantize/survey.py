"""One pass of the float graph over real samples, and what it shows of each layer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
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
    values, sessions, tapped = list[dict[str, Seen]](), list[Any](), set[Any]()
    ran: set[Any] = {model.graph for model in models}

    def watch_input(number: int, layer: Layer, x: Tensor) -> None:
        ran.add(layer.node.graph)
        inputs[number].add_input_of(layer, x)

    for part, (file, model) in enumerate(zip(files, models, strict=True)):
        own = [(n, layer) for n, unit in reading.items() for layer in unit if layer.part == part]
        readers = {(n, layer.input, layer.node.graph): (n, layer) for n, layer in own}.values()
        convolutions = {layer.node for _, layer in own if layer.kind is Kind.CONVOLUTION}
        rounded = rounded_values(integer_nodes(model, convolutions))
        values.append({str(one.name): Seen(_ROWS_FOR_RANGES, calls) for one in rounded})
        watchers: list[Any] = [partial(watch_input, *reader) for reader in readers]
        watchers += [seen.add_image for seen in values[part].values()]
        copy = ir.load(file, "protobuf")
        nodes = {node.name: node for node in copy.graph.all_nodes()}
        named = {v.name: v for node in nodes.values() for v in (*node.inputs, *node.outputs) if v}
        places = [(named[layer.input.name], nodes[layer.node.name].graph) for _, layer in readers]
        taps = tap(copy, places + [(named[name], named[name].graph) for name in values[part]])
        shown = set(taps.values())
        tapped |= {layer.node.graph for place, (_, layer) in enumerate(readers) if place in shown}
        ir.save(copy, with_taps := file.with_name(f"tapped.{file.name}"), "protobuf")
        session = open_session(with_taps, Settings(available_cpus()))
        sessions.append(Tapped(session, {name: watchers[place] for name, place in taps.items()}))
    run(sessions)
    idle = tapped - ran
    return Survey(
        {number: seen for number, seen in inputs.items() if seen.rows},
        [{name: seen for name, seen in own.items() if seen.rows} for own in values],
        {n for n, unit in enumerate(units) if all(layer.node.graph in idle for layer in unit)},
    )
