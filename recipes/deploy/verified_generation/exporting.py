"""Export each step as any model is exported, assemble the files, and verify their loop."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ..compare_models import make_room, shallow_twin
from ..onnx_export import Exporter, publish, save, save_anew, staging_folder
from ..onnx_inspect import load_graph
from ..verified_export import ProbeResult, Report, verified_export
from .decoding import check_loop, files_for, greedy_run
from .images import image_parts
from .layout import merged, with_one_mask
from .steps import decoder_part, encoder_decoder_parts


def _assemble(reports: list[Report], folder: Path, names: list[str]) -> list[list[Path]]:
    """Each model's files. An encoder is already as its clients need it."""
    folder.mkdir()
    make_room()
    pairs = zip(reports, names[:-1], strict=False)
    encoders = [save_anew(report.files, folder / name) for report, name in pairs]
    if len(reports) == len(names):
        return [*encoders, save_anew(reports[-1].files, folder / names[-1], with_one_mask)]
    decoder = merged(*(load_graph(report.files[0]) for report in reports[1:]))
    return [*encoders, save(decoder, folder / names[-1])]


def _joined(reports: list[Report]) -> Report:
    def every(name: str) -> list[Any]:
        return [item for report in reports for item in getattr(report, name)]

    words = ("repairs", "conditions", "notes", "tried")
    not_tried = [one for one in reports[-1].not_tried if one.split(" (")[0] not in every("tried")]
    return Report(
        "restricted" if any(one.verdict == "restricted" for one in reports) else "verified",
        probes=every("probes"),
        findings=every("findings"),
        not_tried=not_tried,
        **{name: list(dict.fromkeys(every(name))) for name in words},
    )


def verified_generation(
    model: nn.Module,
    example: Mapping[str, Tensor],
    path: str | os.PathLike[str],
    *,
    exporters: Sequence[Exporter] = ("legacy", "dynamo"),
    time_limit: float = 600,
    progress: Callable[[str | None, str], object] | None = None,
) -> Report:
    """Export a transformers model with its cache, if files can be found that decode as it does.

    `example` is what its tokenizer or processor gives. A decoder becomes the one file `path`. An
    encoder-decoder becomes encoder_model.onnx and decoder_model_merged.onnx in the folder `path`.
    A decoder that reads images becomes vision_encoder.onnx, embed_tokens.onnx and
    decoder_model_merged.onnx there, and raises ValueError if it does more with an image than to put
    its features in place of placeholder tokens.
    The options and the report are as for `verified_export`.
    """
    tell, path = progress or (lambda exporter, message: None), (destination := Path(path))
    model = shallow_twin(model).eval().cpu()
    tell(None, "generating with the eager model")
    greedy = greedy_run(model, example)
    names = files_for(model)
    path, names = (path / names[-1], names) if names[1:] else (path, [path.name])
    if greedy.source:
        parts = encoder_decoder_parts(model, greedy.source, greedy.tokens)
    else:
        end = max(min(greedy.cuts[0], 9), 6) + 4  # a short past keeps the probes quick
        start = max(int((greedy.mask == 0).sum(1).max()) - 2, 0)
        tokens, mask = (one[:, start : start + end] for one in (greedy.tokens, greedy.mask))
        parts = image_parts(model, greedy.images, tokens) if greedy.images else []
        if parts:
            tokens = parts[-1].module(tokens)["inputs_embeds"].detach()
        parts.append(decoder_part(model, tokens, mask))
    with staging_folder(path) as folder:
        reports = []
        for number, part in enumerate(parts):
            tell(None, f"exporting the {part.name}")
            options: Any = {"exporters": exporters, "time_limit": time_limit, "progress": progress}
            options |= {"dynamic": part.dynamic, "more_examples": part.more_examples}
            file = folder / f"{number}.onnx"
            reports.append(verified_export(part.module, part.example, file, **options))
            if reports[-1].verdict == "refused":
                return reports[-1]
        tell(None, "verifying the decoding loop")
        models = _assemble(reports, folder / "whole", names)
        whole = models[0][0].parent if names[1:] else models[0][0]
        loop, checked = check_loop(model, greedy, whole)
        report = _joined(reports)
        report = replace(
            report,
            probes=[*report.probes, *map(ProbeResult.of, checked.results)],
            outputs=loop.outputs,
            tried=loop.tried + report.tried,
            not_tried=loop.not_tried + report.not_tried,
        )
        if not loop.findings:
            files = [file for one in models for file in publish(one, path.with_name(one[0].name))]
            return replace(report, files=files)
    if exporters[1:]:  # an empty past is new to the file, and the other exporter may cope with it
        options = {"exporters": exporters[1:], "time_limit": time_limit, "progress": progress}
        retried = verified_generation(model, example, destination, **options)
        if retried.files:
            return retried
    return replace(report, verdict="refused", findings=loop.findings + report.findings)
