"""Export a loaded model to a file, or to a folder that optimum and Transformers.js read."""

import filecmp
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..verified_export import Report, verified_export
from ..verified_generation import verified_generation
from .fusing import fuse
from .loading import Pretrained

TIME_LIMIT = 600
_EXPORTS = ("model.onnx", "encoder_model.onnx")


def _new_companions(pretrained: Pretrained, staging: Path, folder: Path) -> list[Path]:
    """An older export's config and tokenizer are replaced with it. Nobody else's are."""
    for companion in pretrained.companions:
        companion.save_pretrained(staging)
    files = [file for file in sorted(staging.iterdir()) if file.is_file()]
    source = Path(getattr(pretrained.model, "name_or_path", "") or staging)
    if source.resolve() == folder.resolve():
        return [file for file in files if not (folder / file.name).exists()]
    is_checkpoint = any(folder.glob("*.safetensors")) or any(folder.glob("*.bin"))
    if is_checkpoint or not any((folder / name).exists() for name in _EXPORTS):
        for file in files:
            if (old := folder / file.name).exists() and not filecmp.cmp(file, old, shallow=False):
                raise FileExistsError(f"{old} is not from an export; choose another folder")
    return files


def export_pretrained(
    pretrained: Pretrained,
    path: str | os.PathLike[str],
    *,
    fused: bool = False,
    staging: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Report:
    """Export `pretrained`, from `load_pretrained`, and return the report of verifying it.

    A `path` that does not end in .onnx is a folder, which also gets the config and the tokenizer or
    processor. A model that generates text is exported with a cache.

    `options` are those of `verified_export`; here `dynamic` is "auto" unless it is given. With
    `fused`, ONNX Runtime's fused operators are used if they verify and measure faster. With
    `staging`, the files are left in that folder, for the caller to move to `path`.

    Raises ValueError for axes or a state on a model that generates, or for an encoder-decoder
    without a folder. Raises FileExistsError rather than replace a file that is not from an export.
    """
    path, model, (example, *more) = Path(path), pretrained.model, pretrained.examples
    is_folder = path.suffix.lower() != ".onnx"
    folder = path if is_folder else path.parent
    target = Path(staging or folder)
    # The legacy exporter is several times faster on these models, and its files are verified too.
    options = {"exporters": ("legacy", "dynamo"), "time_limit": TIME_LIMIT, **options}
    with tempfile.TemporaryDirectory() as scratch:
        companions = _new_companions(pretrained, Path(scratch), folder) if is_folder else []
        file = target / ("model.onnx" if is_folder else path.name)
        if not pretrained.generates:
            options.setdefault("dynamic", "auto")
            report = verified_export(model, example, file, more_examples=more, **options)
        elif given := [name for name in ("dynamic", "ranges", "state") if name in options]:
            raise ValueError(f"a model that generates has its own axes and state; drop {given[0]}")
        elif not getattr(model.config, "is_encoder_decoder", False):
            report = verified_generation(model, example, file, **options)
        elif is_folder:
            report = verified_generation(model, example, target, **options)
        else:
            raise ValueError("an encoder-decoder becomes two files, so name a folder for them")
        notes, written = pretrained.notes + report.notes, []
        if fused and report.files:
            is_whole = report.verdict == "verified" and report.files == [file]
            whole_only = "Not fused: that needs one verified file, under 1.9 GB."
            notes.append(fuse(pretrained, file) if is_whole else whole_only)
        for companion in companions if report.files else ():
            (partial := target / f".{companion.name}.part").write_bytes(companion.read_bytes())
            written.append(partial.replace(target / companion.name))
    return replace(report, files=report.files + written, notes=notes)
