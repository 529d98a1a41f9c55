"""Export a loaded model to a file, or to a folder that optimum and Transformers.js read."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...environment.scratch_beside import scratch_beside
from ..compare_models import page_out
from ..onnx_export import destination_of, publish
from ..verified_export import Report, verified_export
from ..verified_generation import verified_generation
from .axes import fitted, shapes_in_words, with_tied_axes
from .companions import save_companions
from .folders import Folder, publish_folder
from .fusing import fuse
from .loading import Pretrained

TIME_LIMIT = 600


def _folder(pretrained: Pretrained, path: Path, scratch: Path) -> Folder:
    plain = save_companions(pretrained.companions, scratch)
    companions = {file.name: file for file in sorted(scratch.iterdir()) if file.is_file()}
    source = Path(getattr(pretrained.model, "name_or_path", "") or scratch)
    return Folder(path, pretrained.files, companions, plain, source.resolve() == path.resolve())


def _export(pretrained: Pretrained, file: Path, fused: bool, options: dict[str, Any]) -> Report:
    page_out(model := pretrained.model)
    notes = [*pretrained.notes]
    # The legacy exporter is several times faster on these models, and its files are verified too.
    options = {"exporters": ("legacy", "dynamo"), "time_limit": TIME_LIMIT, **options}
    options.setdefault("dynamic", "auto")
    if pretrained.generates and options["dynamic"] != "auto" and not pretrained.files[1:]:
        notes.append("The file reads a whole text at once, as a cache needs axes of its own.")
        pretrained = replace(pretrained, companions=[])
    if pretrained.generates:
        given = ["dynamic"] * (options.pop("dynamic") != "auto")
        if given := given + [name for name in ("ranges", "state") if name in options]:
            raise ValueError(
                "this model is exported with a cache that grows at each step, and so has its own "
                f"axes and state; drop {given[0]}"
            )
        path = file.parent if pretrained.files[1:] else file
        report = verified_generation(model, pretrained.examples[0], path, **options)
    else:
        examples, dynamic = pretrained.examples, options["dynamic"]
        if dynamic != "auto":
            dynamic = options["dynamic"] = with_tied_axes(model, examples, dynamic)
            notes.append(f"The file takes {shapes_in_words(model, examples[0], dynamic)}.")
        examples = fitted(model, examples, dynamic, options.get("ranges") or {})
        pretrained = replace(pretrained, examples=examples)
        report = verified_export(model, examples[0], file, more_examples=examples[1:], **options)
    notes += report.notes
    if fused and report.files:
        is_whole = report.verdict == "verified" and report.files == [file]
        whole_only = "Not fused: that needs one verified file, under 1.9 GB."
        notes.append(fuse(pretrained, file) if is_whole else whole_only)
    return replace(report, notes=notes)


def export_pretrained(
    pretrained: Pretrained,
    path: str | os.PathLike[str],
    *,
    fused: bool = False,
    staging: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Report:
    """Export a model from `load_pretrained`, and return the report of verifying it.

    A `path` that does not end in .onnx is a folder, which also gets the config, the tokenizer or
    processor, and a record of these files. A model that generates text is exported with a cache,
    unless it is a decoder and `dynamic` names its axes.

    `options` are those of `verified_export`; here `dynamic` is "auto" unless it is given. With
    `fused`, ONNX Runtime's fused operators are used if they verify and measure faster. With
    `staging`, the files are left in that folder, for the caller to move to `path`, as
    `publish_folder` does.

    Raises ValueError for axes or a state on a model with a cache, for a model of several files
    without a folder, and for one that does more with an image than its files could. Raises
    FileExistsError rather than replace or remove a file in a folder that is not from an export, or
    has been changed since.
    """
    path = Path(path)
    is_folder = path.suffix.lower() != ".onnx"
    if pretrained.files[1:] and not is_folder:
        raise ValueError(f"this model becomes {' and '.join(pretrained.files)}, so name a folder")
    name, real = "model.onnx" if is_folder else path.name, destination_of(path)
    with scratch_beside(
        Path(staging or (real if is_folder else real.parent), "any file")
    ) as scratch:
        folder = _folder(pretrained, path, scratch / "companions") if is_folder else None
        if folder:
            folder.check()
        work = Path(staging or scratch)
        report = _export(pretrained, work / name, fused, options)
        if not report.files:
            return report
        if not folder:
            return report if staging else replace(report, files=publish(report.files, path))
        files, kept = folder.stage(report.files, work)
        notes = [f"The folder keeps its own {', '.join(kept)}."] * bool(kept)
        if folder.is_source and kept and hasattr(pretrained.model, "sentence_embedding"):
            notes.append("That tokenizer may not cut or lower a text as encode does.")
        files = files if staging else publish_folder(files, path)
        return replace(report, files=files, notes=notes + report.notes)
