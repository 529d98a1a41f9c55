"""Simplify, check, and publish whichever graph is right."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from ..compare_models import Close
from ..onnx_compare import Mismatch
from ..onnx_export import publish, save, staging_folder
from ..onnx_inspect import OnnxFileError, Summary, fix_axes, load_model, summarize
from .original import Original, open_literally

Simplifier = Callable[[onnx.ModelProto], onnx.ModelProto]


@dataclass(frozen=True)
class Simplified:
    """What `simplify` did, and the sizes that it checked the result at. Print it."""

    before: Summary
    after: Summary
    """The file that was written."""
    checked_at: tuple[str, ...]
    error: float
    """The largest, as a share of its output's scale."""
    rolled_back: str | None
    """Why the original graph was written in place of the simplified one."""

    def __str__(self) -> str:
        if self.rolled_back:
            return f"Rolled back: {self.rolled_back}"
        sizes = "; ".join(dict.fromkeys(self.checked_at))
        return f"{self.before.nodes:,} nodes became {self.after.nodes:,}. Checked at {sizes}."


def _onnxslim(model: onnx.ModelProto) -> onnx.ModelProto:
    import onnxslim

    slimmed: onnx.ModelProto = onnxslim.slim(model)
    return slimmed


def _protect(source: Summary, target: Path) -> None:
    for file in (source.path, *source.weight_files):
        if target.exists() and target.samefile(file):
            raise ValueError(f"Writing {target} would replace the input {file}. Choose a new name.")


def _check_interface(before: Summary, after: Summary) -> None:
    """A caller feeds and reads by name, and may use any size that the original declares."""
    for old, new in ((before.inputs, after.inputs), (before.outputs, after.outputs)):
        if [(v.name, v.dtype) for v in old] != [(v.name, v.dtype) for v in new]:
            changed = " became ".join(str([str(value) for value in side]) for side in (old, new))
            raise Mismatch("structure", changed)
    for was, now in zip(before.inputs, after.inputs, strict=True):
        fixed = [[s if isinstance(s, int) else None for s in v.shape or ()] for v in (was, now)]
        if fixed[0] != fixed[1]:
            raise Mismatch("shape", f"the input {was} became {now}")


def _restore_labels(original: onnx.ModelProto, model: onnx.ModelProto) -> None:
    """Class names and preprocessing are often kept here, and no comparison of outputs sees them."""
    kept = {entry.key for entry in model.metadata_props}
    model.metadata_props.extend(one for one in original.metadata_props if one.key not in kept)


def _attempt(
    model: onnx.ModelProto, original: Original, path: Path, simplifier: Simplifier, judge: Close
) -> tuple[list[Path], float]:
    try:
        simplified = simplifier(copy.deepcopy(model))
        _restore_labels(model, simplified)
    except Exception as error:
        raise Mismatch("runtime", f"the simplifier failed: {error!r}") from error
    files = save(simplified, path)
    try:
        file, summary = open_literally(path, Path("the result"))
    except OnnxFileError as error:
        raise Mismatch("runtime", str(error).replace(str(path), "the result")) from error
    _check_interface(original.summary, summary)
    return files, original.largest_error(file, judge)


def simplify(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    *,
    examples: Sequence[Any] = (),
    sizes: Mapping[str, int] | None = None,
    simplifier: Simplifier = _onnxslim,
    tolerance: float | None = None,
) -> Simplified:
    """Write `target` atomically. If nothing could be checked, raise and leave it as it was.

    Each of `examples` is what `Session.run` takes; without any, random inputs are used. Every free
    axis must run at two sizes, unless `sizes` fixes it for good, which lets more be folded.

    `simplifier`, by default onnxslim, turns the model in `source` into another. If that fails or
    differs, the original graph is written, and the result says why. `tolerance` is as for `Close`.
    Raises Unverifiable if nothing could be checked, and ValueError if `target` would replace an
    input.
    """
    before, target = summarize(source).require_usable(), Path(target).expanduser()
    _protect(before, target)
    model = load_model(source)
    fix_axes(model, sizes or {})
    with staging_folder(target) as folder:
        (folder / "original").mkdir()
        (folder / "simplified").mkdir()
        files = save(model, folder / "original" / target.name)
        original = Original(files[0], before.path, examples)
        largest, rolled_back = 0.0, None
        try:
            path = folder / "simplified" / target.name
            files, largest = _attempt(model, original, path, simplifier, Close(tolerance))
        except Mismatch as mismatch:
            rolled_back = str(mismatch)
        written = publish(files, target)[0]
    return Simplified(before, summarize(written), original.checked_at, largest, rolled_back)
