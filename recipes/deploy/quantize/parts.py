"""A model is one ONNX file, or the two that a folder holds for an encoder-decoder."""

import errno
import json
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ...environment.scratch_beside import scratch_beside
from ..onnx_export import publish
from ..onnx_inspect import Summary, summarize

_ENCODER, _DECODER = "encoder_model.onnx", "decoder_model_merged.onnx"
_COMPANIONS = (".json", ".txt", ".model", ".jinja")


@dataclass(frozen=True)
class Parts:
    summaries: Sequence[Summary]
    generation: dict[str, Any]
    """The settings that start and end an encoder-decoder's answer."""

    @classmethod
    def of(cls, source: str | os.PathLike[str]) -> Self:
        source = Path(source).expanduser()
        files = [source / "model.onnx" if (source / "model.onnx").is_file() else source]
        generation: dict[str, Any] = {}
        if (source / _ENCODER).is_file():
            files = [source / _ENCODER, source / _DECODER]
            for file in filter(
                Path.is_file, (source / f"{n}config.json" for n in ("", "generation_"))
            ):
                generation |= json.loads(file.read_bytes())
            if not isinstance(generation.get("decoder_start_token_id"), int):
                raise ValueError(f"the config.json in {source} names no decoder_start_token_id")
        summaries = [summarize(file).require_usable() for file in files]
        inputs = {value.name for value in summaries[0].inputs}
        if "use_cache_branch" in inputs and "encoder_hidden_states" in inputs:
            raise ValueError(
                f"this decoder needs its encoder, so name their folder {source.parent}"
            )
        if {"inputs_embeds", "past_key_values.0.key"} <= inputs:
            raise ValueError("a decoder that takes embeddings cannot be quantised; its encoder can")
        return cls(summaries, generation)

    @property
    def files(self) -> list[Path]:
        return [summary.path for summary in self.summaries]

    @property
    def bytes(self) -> int:
        return sum(
            file.stat().st_size for s in self.summaries for file in (s.path, *s.weight_files)
        )

    def names_in(self, path: Path) -> list[str]:
        """Those of the new files, if the result is to be `path`. Raises ValueError if it cannot."""
        if self.files[1:]:
            if path.suffix.lower() == ".onnx":
                raise ValueError(f"an encoder-decoder has two files, so name a folder, not {path}")
            require_empty(path)
            return [file.name for file in self.files]
        if path.exists() and path.samefile(self.files[0]):
            raise ValueError(f"{path} is the float file itself; name another output")
        return [path.name]

    def with_companions(self, files: Sequence[Path]) -> list[Path]:
        """The new `files`, and beside them the tokenizer and configs that their folder needs."""
        found = sorted(self.files[0].parent.iterdir()) if self.files[1:] else []
        found = [f for f in found if f.suffix in _COMPANIONS and f.name != "export_record.json"]
        return [*files, *(shutil.copyfile(file, files[0].with_name(file.name)) for file in found)]


def require_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(errno.EEXIST, "Name a new or an empty folder", str(folder))


def deliver(files: list[Path], path: str | os.PathLike[str]) -> list[Path]:
    """Move the `files` of a report to `path`, all at once, and return their new paths.

    For an encoder-decoder, `path` is a folder, and FileExistsError is raised unless it is empty.
    """
    if [file.name for file in files[:1]] != [_ENCODER] or _DECODER not in (f.name for f in files):
        return publish(files, path)
    require_empty(real := Path(path).resolve())
    real.parent.mkdir(parents=True, exist_ok=True)
    with scratch_beside(real) as scratch:
        (whole := scratch / "whole").mkdir()
        for file in files:
            shutil.move(file, whole)
        if real.exists():
            real.rmdir()
        whole.rename(real)
    return [Path(path, file.name) for file in files]
