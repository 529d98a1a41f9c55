"""The check of a quantised file, whose bounds follow from what quantising did to each output.

On another CPU a last digit may send an activation to the next whole number, and each such step
moves others. So a right file may differ from itself by about as much as from the float file.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..compare_models import OnnxFile, Tensors, split_example, types_of
from ..onnx_inspect import Summary
from ..replay import run_probe
from .bounds import Bounded
from .choosing import Choice, fitted, in_turn
from .decoders import own_text
from .decoding import texts
from .folder import Check, File, Mismatch, opened, require_free, write
from .guards import Guards
from .records import Array, Record, call_of, expect, probe_of

Pairs = dict[tuple[int, str], tuple[Array, Array]]
"""By call and output: what the quantised file gives, and what the float file does."""
DEVIATIONS, RMS = 7, 1.5
"""In units of the error of quantising: how far one value may be off, and all on average."""
_PROBES, _SMALL_FILE_PROBES, _SMALL_FILE_BYTES, _ROWS = 4, 12, 1_000_000, 8
_ENOUGH, _FILLER = 16, 1e4
_LEAST, _LEAST_IN_HALF = 1e-4, 4e-3
"""The least error, as a share of an output. A GPU rounds float16 at more steps than a CPU."""


def _rms(array: Array, axis: int | None = None) -> Array:
    return np.asarray(np.sqrt(np.mean(np.square(array), axis, keepdims=axis is not None)))


def _finite(array: Array) -> Array:
    return np.where(np.isfinite(array), array, 0).astype(float)


def _bounded(pair: tuple[Array, Array], usual: float, relative: float) -> Bounded:
    """Each value gets the largest of its row's error, its column's, its own and the usual one."""
    values, exact = pair
    if not values.size:
        return values, np.zeros(values.shape)
    errors = abs(_finite(values) - _finite(exact)).reshape(
        -1, values.shape[-1] if values.ndim else 1
    )
    noise = np.maximum(errors / 2, usual)
    for axis in (0, 1):
        if errors.shape[axis] >= _ENOUGH:
            noise = np.maximum(noise, _rms(errors, axis))
    noise = np.maximum(noise.reshape(values.shape), relative * abs(_finite(values)))
    return values, np.where(np.isnan(values), np.inf, DEVIATIONS * noise)


def _expecting(runs: Sequence[tuple[Record, Pairs]], least: float) -> list[Record]:
    """A whole number or a shape may follow a rounded value, so neither is held to if it can."""
    by_name: dict[str, list[tuple[Array, Array]]] = {}
    for _, pairs in runs:
        for (_, name), pair in pairs.items():
            by_name.setdefault(name, []).append(pair)
    noises = {}
    for name, seen in by_name.items():
        if all(a.dtype.kind == "f" and a.shape == b.shape for a, b in seen):
            # Fillers, such as the -1e9 of a masked logit, come out of both files alike.
            moved = [
                (_finite(a) - _finite(b), _finite(b) * ((a != b) | (abs(b) < _FILLER)))
                for a, b in seen
                if a.size
            ]
            usual = float(_rms(np.array([float(_rms(error)) for error, _ in moved] or [0])))
            size = float(_rms(np.array([float(_rms(exact)) for _, exact in moved] or [0])))
            relative = max(usual / (size or 1), least)
            noises[name] = relative * size, relative
    return [
        expect(
            probe,
            {at: _bounded(one, *noises[at[1]]) for at, one in pairs.items() if at[1] in noises},
            RMS / DEVIATIONS,
        )
        for probe, pairs in runs
    ]


def _pairs(probe: Record, sessions: Sequence[Any], names: Sequence[str]) -> Pairs | None:
    """None if the float file, the second of `sessions`, has no answer."""
    try:
        exact = list(run_probe(sessions[1:], probe))
    except Exception:  # the runtime's exceptions share no base class
        return None
    if any(np.isnan(outputs[name]).any() for outputs in exact for name in names):
        return None
    try:
        made = list(run_probe(sessions, probe))
    except Exception as error:
        raise Mismatch(f"The file fails on {probe['name']}, which the float file runs") from error
    return {
        (number, name): (outputs[name], exact[number][name])
        for number, outputs in enumerate(made)
        for name in names
    }


def _decoded(
    example: Any, summary: Summary, sessions: Sequence[Any], samples: bool
) -> list[tuple[Record, Pairs]]:
    """Padding is left out, as its logits mean nothing and would pass for quantising's error."""
    types = {n: t for n, t in types_of(summary).items() if n in ("input_ids", "attention_mask")}
    own = own_text(split_example(example, types)[0])
    first = next(run_probe(sessions, own.probe(sessions[:1])))
    length = int(own.mask[0].sum())
    row = {"input_ids": own.tokens[:1, -length:]}
    chosen = [own_text(split_example(row, {"input_ids": types["input_ids"]})[0])] * samples
    chosen += texts(first["logits"].shape[-1], 2, False)
    probes = [text.probe(sessions[:1]) for text in chosen]
    return [(one, pairs) for one in probes if (pairs := _pairs(one, sessions, ["logits"]))]


def write_quantized_check(
    source: File,
    example: Any,
    file: File,
    folder: File,
    *,
    conditions: Sequence[str] = (),
    samples: bool = False,
    progress: Callable[[str], object] | None = None,
) -> Check:
    """Write a check to `folder` that holds the quantised `file` to what it computes here.

    `source` is the float file that it was made from, and `example` is one batch of the data, as
    `quantize` takes it. The rest is as for `write_check`.
    """
    require_free(folder)
    (summary, original), sessions = opened([file, source])
    runs, refusals = list[tuple[Record, Pairs]](), list[Record]()
    if any(value.name.startswith("past_key_values.") for value in summary.inputs):
        runs = _decoded(example, summary, sessions, samples)
    else:
        names, guards = [one.name for one in summary.outputs], Guards(sessions, conditions)

        def record(name: str, inputs: Tensors) -> tuple[Record, Pairs] | None:
            if progress:
                progress(name)
            probe = probe_of(name, [call_of(inputs)])
            pairs = None if guards.stop(probe) else _pairs(probe, sessions, names)
            return (probe, pairs) if pairs else None

        is_small = original.weight_bytes < _SMALL_FILE_BYTES
        batch = {value.shape[0] for value in summary.inputs if value.shape}
        rows = {
            n: (0, _ROWS if is_small else 2)
            for n in batch
            if isinstance(n, str) and len(batch) == 1
        }
        given = split_example(example, types_of(summary))[0]
        given = fitted({v.name: given[v.name] for v in summary.inputs}, summary, rows)
        usage = OnnxFile(source).usage
        choice = Choice(
            given, summary, usage, lambda x: bool(record("a random input", x)), [given] * samples
        )
        count = _SMALL_FILE_PROBES if is_small else _PROBES
        runs = in_turn(choice.sources(varied=False), record, count + samples)
        refusals = guards.probes(choice.suspects(conditions))
    reference = "the quantised file as it was verified"
    facts: Any = {"reference": reference, "conditions": conditions, "samples": samples}
    is_half = any(weight.dtype == "float16" for weight in summary.weights)
    probes = _expecting(runs, _LEAST_IN_HALF if is_half else _LEAST)
    return write(folder, probes + refusals, [summary], sessions[:1], quantised=True, **facts)
