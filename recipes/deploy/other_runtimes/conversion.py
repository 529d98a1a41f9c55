"""Convert, run, compare, publish."""

import dataclasses
import importlib.util
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...environment.scratch_beside import scratch_beside
from ..compare_models import OTHER_RUNTIMES_SLACK, Close, Kind, outputs_of
from ..onnx_compare import Mismatch
from ..onnx_export import save
from ..onnx_inspect import Value, fix_axes, load_model
from ..onnx_simplify import Original
from ..ort_session import named_inputs
from .children import ConversionError, complaints, run_pnnx, run_worker
from .profiles import Ranges, profile_of

Arrays = list[NDArray[Any]]
_PACKAGES_AND_FILES = {
    "openvino": (["openvino"], ["model.xml", "model.bin"]),
    "mnn": (["MNN"], ["model.mnn"]),
    "ncnn": (["ncnn", "pnnx"], ["model.ncnn.param", "model.ncnn.bin", "model_ncnn.py"]),
    "tensorrt": (["tensorrt"], ["model.engine"]),
}
RUNTIMES = tuple(_PACKAGES_AND_FILES)
_LARGE_INTEGERS = (Kind.BEYOND_FLOAT32, Kind.BEYOND_INT32)


def _as_declared(array: NDArray[Any], value: Value) -> NDArray[Any]:
    """A runtime that has only 32-bit types is not wrong for that, if the values fit."""
    with np.errstate(all="ignore"):
        cast = array.astype(value.dtype)
    return cast if cast.dtype.kind == array.dtype.kind == "f" or (cast == array).all() else array


@dataclasses.dataclass(frozen=True)
class Converted:
    """What `convert` returns: a model for another runtime, and the sizes that it was checked at."""

    runtime: str
    folder: Path
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    timeout: float
    checked_at: tuple[str, ...] = ()
    error: float = 0.0
    """The largest, as a share of its output's scale."""
    small_integers: bool = False

    @property
    def files(self) -> list[Path]:
        """The files to ship."""
        return [self.folder / name for name in _PACKAGES_AND_FILES[self.runtime][1]]

    def run(self, inputs: Any) -> Arrays:
        """As `Session.run`. It starts a process each time: it is for checking, not for serving.

        Raises ValueError for an integer beyond 2**24, if `convert` was told that there is none.
        """
        arrays = self._arrays(inputs)
        for value, array in zip(self.inputs, arrays, strict=False) if self.small_integers else ():
            if array.dtype.kind in "iu" and (abs(array.astype(float)) > 2**24).any():
                raise ValueError(f"{value.name} is beyond 2**24, which small_integers rules out.")
        return self._run_all([arrays])[0]

    def _arrays(self, inputs: Any) -> Arrays:
        return list(named_inputs(inputs, self.inputs).values())

    def _job(self, step: str, **details: Any) -> dict[str, Any]:
        names = {"inputs": [v.name for v in self.inputs], "outputs": [v.name for v in self.outputs]}
        return {"runtime": self.runtime, "step": step, **names, **details}

    def _run_all(self, feeds: Sequence[Arrays]) -> list[Arrays]:
        with tempfile.TemporaryDirectory() as scratch:
            files = [str(Path(scratch, f"{index}.npz")) for index in range(len(feeds))]
            for file, arrays in zip(files, feeds, strict=True):
                np.savez(file, *arrays)
            job = self._job("run", feeds=files)
            run_worker(f"Running in {self.runtime}", job, self.folder, self.timeout)
            results = []
            for file in files:
                with np.load(file) as outputs:
                    arrays = list(outputs.values())
                results.append(
                    [*map(_as_declared, arrays, self.outputs), *arrays[len(self.outputs) :]]
                )
            return results


def _write_files(model: Converted, feeds: Sequence[Arrays], ranges: Ranges) -> None:
    what = f"Converting for {model.runtime}"
    profile = profile_of(model.inputs, [[a.shape for a in feed] for feed in feeds], ranges)
    if model.runtime == "ncnn":
        log = run_pnnx(feeds, model.folder, model.timeout)
    else:
        log = run_worker(what, model._job("convert", profile=profile), model.folder, model.timeout)
    if not all(file.exists() for file in model.files):
        raise ConversionError(f"{what} exited 0 and wrote no model: {complaints(log)}", log)


def _checked(
    model: Converted, original: Original, tolerance: float | None, ranges: Ranges
) -> Converted:
    feeds = [model._arrays(probe.make()) for probe in original.probes]
    _write_files(model, feeds[: len(original.checked_at)], ranges)
    results = iter(model._run_all(feeds))  # one process for all the probes
    hint = ". If no integer of yours is beyond 2**24, pass small_integers=True"
    judge, advice = Close(tolerance, OTHER_RUNTIMES_SLACK), dict.fromkeys(_LARGE_INTEGERS, hint)
    try:
        error = original.largest_error(lambda _: outputs_of(next(results)), judge, advice)
    except Mismatch as mismatch:
        message = f"{model.runtime} converted and ran it, but {mismatch}"
        raise Mismatch(mismatch.kind, message) from None
    return dataclasses.replace(model, checked_at=original.checked_at, error=error)


def _require(runtime: str) -> None:
    if runtime not in RUNTIMES:
        raise ValueError(f"{runtime!r} is no runtime here. Choose from {', '.join(RUNTIMES)}.")
    if missing := [p for p in _PACKAGES_AND_FILES[runtime][0] if not importlib.util.find_spec(p)]:
        raise ModuleNotFoundError(f"{runtime} is missing: pip install {' '.join(missing)}")


def convert(
    file: str | os.PathLike[str],
    runtime: str,
    folder: str | os.PathLike[str],
    *,
    examples: Sequence[Any] = (),
    sizes: Mapping[str, int] | None = None,
    ranges: Ranges | None = None,
    tolerance: float | None = None,
    small_integers: bool = False,
    timeout: float = 600,
) -> Converted:
    """Fill the new `folder` with a model that matches `file` in ONNX Runtime, or leave no trace.

    Raises `ConversionError` if a tool fails, and `Mismatch` if it succeeds and is wrong. Without
    `examples`, random inputs are used. Every free axis must run at two sizes, unless `sizes` fixes
    it. These runtimes may compute integers in 32 bits or in floats, so large ones are tried too,
    unless `small_integers` promises that none is beyond 2**24. `timeout` is in seconds, for each
    child process.

    A TensorRT engine accepts only sizes between the least and the greatest that were tried.
    `ranges`, such as {"batch": (1, 64)}, widens that. Only `examples` add sizes that are checked.

    `runtime` is "openvino", "mnn", "ncnn" or "tensorrt", and `tolerance` is as for `Close`. Raises
    ValueError for another runtime or an input that is no tensor of numbers, ModuleNotFoundError if
    the runtime is not installed, and FileExistsError unless the folder is new or empty.
    """
    source, target = Path(file).expanduser(), Path(folder).expanduser().resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise FileExistsError(f"{target} is in use. Name a new or empty folder.")
    model = load_model(source)
    fix_axes(model, sizes or {})
    _require(runtime)
    with scratch_beside(target) as work:
        # Converters write beside their input, so they are given a copy.
        copy = save(model, work / "model.onnx")[0]
        original = Original(copy, source, examples, skip=_LARGE_INTEGERS if small_integers else ())
        summary = original.summary
        for value in (*summary.inputs, *summary.outputs):
            if " " in value.dtype or value.dtype == "string":
                raise ValueError(f"Only tensors of numbers can be passed, and it has {value}.")
        staged = Converted(runtime, work, summary.inputs, summary.outputs, timeout)
        staged = _checked(staged, original, tolerance, ranges or {})
        (kept := work / "kept").mkdir()
        for made in staged.files:
            made.rename(kept / made.name)
        if target.exists():
            target.rmdir()
        target.parent.mkdir(parents=True, exist_ok=True)
        kept.rename(target)
    return dataclasses.replace(staged, folder=target, small_integers=small_integers)
