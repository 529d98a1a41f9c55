"""Probe, export, verify, and publish only what passed."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch
from torch import nn

from ..compare_models import (
    DynamicAxes,
    Eager,
    Example,
    Feeds,
    Finding,
    FreeAxes,
    Loop,
    Ranges,
    Signature,
    Tensors,
    UnsupportedOutput,
    find_axes,
    is_random,
    is_weak,
    map_tensors,
    not_finite,
    place_of_error,
    require_values,
    sizes_of,
)
from ..onnx_export import Exporter, staging_folder
from ..onnx_inspect import import_runtime
from .conclusion import conclude, refusal
from .diagnosis.eager_runs import first_random_call
from .diagnosis.explain import finding, weak_reference
from .report import Report
from .search import Search
from .state import Snapshot, find_state, latent_state, left_as_found, state_finding
from .tracing.attempts import Attempts
from .tracing.unwrapping import plain_copy
from .trials import Trials

_FIND_THE_NAN = "Load weights from before the training diverged, or find the step that makes NaN."


def _check_ranges(ranges: Ranges, signature: Signature, examples: list[Tensors]) -> None:
    for name, (low, high) in ranges.items():
        if name not in signature.sizes:
            known = ", ".join(signature.sizes) or "none"
            raise ValueError(f"{name!r} has a range but is no dynamic axis; those are: {known}")
        for size in (sizes_of(example, signature.axes)[name] for example in examples):
            if not 1 <= low <= size <= high:
                raise ValueError(f"an example has {name} {size}, outside its range {low} to {high}")


def _probe(trials: Trials, as_found: Snapshot) -> Finding | None:
    """Make the probes, and return what rules out any export of this model."""
    eager, example = trials.eager, trials.example
    trials.maker.add_values()
    trials.maker.add_sizes()
    # State that copies of the model share would look like randomness, so it comes first.
    if state := find_state(eager, trials.probes, as_found):
        return state_finding(state, eager.signature)
    eager.reset_shared = as_found.restore
    if is_random(eager.run, example.make()):
        cause = "The model gives other outputs on each run, even in eval mode"
        return finding("export-random", cause, first_random_call(eager, example))
    if all(probe.foreign or is_weak(eager(probe.make())) for probe in trials.probes):
        if why := not_finite(eager(inputs := example.make()), inputs, eager.weights()):
            return replace(weak_reference(why), fix=_FIND_THE_NAN, topic="nan_hunt")
        return weak_reference("the eager model's outputs are too near zero")
    return None


def _rare_state(attempts: Attempts, as_found: Snapshot) -> Finding | None:
    """State on a path that only the search has found, or that no probe's values move."""
    eager, probes = (
        attempts.trials.eager,
        [*dict.fromkeys([attempts.trials.example, *attempts.takers])],
    )
    stored = {probe: attempts.eager.stored_from_values(probe) for probe in probes}
    latent = [path for probe in probes for path in latent_state(eager, probe, stored[probe])]
    state = find_state(eager, probes, as_found, latent) if probes[1:] or latent else None
    return state_finding(state, eager.signature) if state else None


@contextlib.contextmanager
def _running_the_examples() -> Iterator[None]:
    try:
        yield
    except UnsupportedOutput:
        raise
    except Exception as error:
        if (place := place_of_error(error)) is None and isinstance(error, ValueError):
            raise
        where = f" at {place.line[0]}:{place.line[1]}" if place and place.line else ""
        cause = f"{type(error).__name__}: {error}"
        raise ValueError(f"the eager model fails on an example{where}: {cause}") from error


def kept_state(model: nn.Module, example: Example) -> Finding | None:
    """What `model` remembers from one call to the next, which no file can follow; or else None.

    It is run in eval mode, as a copy, on `example` and on other values of the same shapes.
    """
    model, _ = plain_copy(model)
    signature = Signature(model, map_tensors(example, lambda tensor: tensor.detach().cpu()))
    with torch.random.fork_rng(devices=[]), left_as_found(model) as as_found:
        trials = Trials(Eager(model, signature), [signature.inputs], {}, lambda *_: None)
        trials.maker.add_values()
        state = find_state(trials.eager, trials.probes, as_found)
    return state_finding(state, signature) if state else None


def verified_export(
    model: nn.Module,
    example: Example,
    path: str | os.PathLike[str],
    *,
    dynamic: DynamicAxes | Literal["auto"] | None = None,
    more_examples: Sequence[Example] = (),
    ranges: Ranges | None = None,
    state: Feeds | None = None,
    exporters: Sequence[Exporter] = ("dynamo", "legacy"),
    time_limit: float = 40,
    progress: Callable[[str | None, str], object] | None = None,
) -> Report:
    """Export `model` to `path` if a file can be found that matches it. The model is not changed.

    `dynamic` is {argument's name or position: {axis: name}}; axes with one name are tied.
    With "auto", the axes and their ranges are found by experiment.
    `state` is {output: input} for a model whose outputs feed its next call; the loop is verified.
    `ranges` is {name: (smallest, largest)}: probes stay inside, and the file refuses other sizes.
    `time_limit` is the CPU seconds that one export may take. `progress` is told the exporter at
    work, if any, and a message, which is empty when it only means that the work goes on.

    A refusal is a report and leaves an older file alone. Bad arguments raise ValueError.

    `example` is a tensor, a tuple of arguments or a dict of them. `more_examples` are tested too,
    and may differ from it in values and free axes. The `exporters` are tried in order.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not a {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise ValueError("this is TorchScript; pass the eager nn.Module, the only safe reference")
    if not exporters or set(exporters) - {"dynamo", "legacy"}:
        raise ValueError(f'exporters must list "dynamo", "legacy" or both, not {exporters!r}')
    if not time_limit > 0:
        raise ValueError(f"the time limit must be more than 0 seconds, not {time_limit}")
    require_values(model, [example, *more_examples])
    import_runtime()
    tell, path = progress or (lambda exporter, message: None), Path(path)
    first, *more = map_tensors([example, *more_examples], lambda tensor: tensor.detach().cpu())
    model, unwrapped = plain_copy(model)

    with (
        staging_folder(path) as folder,
        torch.random.fork_rng(devices=[]),
        left_as_found(model) as as_found,
    ):
        found = FreeAxes()
        try:
            if dynamic == "auto":
                tell(None, "finding the axes that are free")
                with _running_the_examples():
                    found = find_axes(model, first, *more)
                # The user's own ranges may rule these other examples out.
                if not ranges:
                    given = [*found.lighter, first, *more, *found.extremes]
                    first, more = given[0], given[1:]
                found = replace(found, ranges={**found.ranges, **(ranges or {})})
                dynamic, ranges = dict(found.dynamic.items()), found.ranges
            signature = Signature(model, first, dynamic)
            examples = [signature.inputs, *map(signature.flatten, more)]
            _check_ranges(ranges or {}, signature, examples)
            tell(None, "probing the eager model")
            with _running_the_examples():
                trials = Trials(Eager(model, signature), examples, ranges or {}, tell)
                obstacle = _probe(trials, as_found)
                loop = Loop(trials.eager, state, ranges) if state and not obstacle else None
                for name, inputs in loop.inputs_met() if loop else ():
                    trials.maker.add_given(name, inputs)
        except UnsupportedOutput as error:
            return Report("refused", findings=[finding("export-output-type", str(error))])
        if obstacle:
            return refusal(trials, [obstacle])
        attempts = Attempts(trials, folder, path.name, time_limit)
        choice = Search(attempts).run(exporters)
        if obstacle := _rare_state(attempts, as_found):
            return refusal(trials, [obstacle])
        report = conclude(choice, attempts, loop, path)
        return replace(
            report,
            repairs=(unwrapped + report.repairs) * bool(report.files),
            notes=found.notes + report.notes,
            flags=found.flags(),
        )
