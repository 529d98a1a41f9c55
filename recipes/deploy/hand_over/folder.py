"""Pack the probes, hold the file to them, and only then put the check's folder in place."""

import hashlib
import inspect
import io
import json
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...environment.scratch_beside import replacing, scratch_beside
from ..compare_models import OnnxFile
from ..onnx_inspect import Summary, summarize
from ..replay import FORMAT, digest_of, import_runtime, judge_probe, read_check
from .choosing import NO_INPUT
from .records import Array, Record
from .strength import proven, weaknesses

File = str | os.PathLike[str]
NAMES = ("probes.npz", "check.py", "check.json")
LARGEST_BYTES = 9_500_000
_NOT_IN_NUMPY = ("bfloat16", "complex", "string", "float8", " of ")


class Mismatch(ValueError):
    """The file fails its own check, on the machine that writes it."""


@dataclass(frozen=True)
class Check:
    """What was written. `str(check)` is the text to show."""

    folder: Path
    probes: list[str]
    size: int
    """In bytes."""
    holds_samples: bool
    notes: list[str]

    def __str__(self) -> str:
        holds = "some of your samples" if self.holds_samples else "none of your samples"
        size = f"{max(self.size / 1e6, 0.1):.1f} MB"
        line = f"The check in {self.folder} has {len(self.probes)} probes in {size}, and {holds}."
        return " ".join([line, *self.notes])


def _seal(facts: Record) -> str:
    """A digest of the facts, which shows whether check.json has been edited."""
    rest = {key: value for key, value in facts.items() if key != "seal"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()


def _is_ours(file: Path) -> bool:
    try:
        facts = json.loads(file.with_name("check.json").read_bytes())
        is_unchanged = file.name == "check.json" or facts["sha256"][file.name] == digest_of(file)
        return bool(is_unchanged and facts["seal"] == _seal(facts) and not file.is_symlink())
    except (OSError, ValueError, KeyError, TypeError):
        return False


def require_free(folder: File) -> None:
    """Make sure that a check can be written to `folder`, before any long work starts.

    Other files there are left alone. Raises FileExistsError if it is a file, or if a file with one
    of the check's three names is not from a check or has been edited, and OSError if nothing can
    be written there.
    """
    real = Path(folder).resolve()
    if not (nearest := next(one for one in (real, *real.parents) if one.exists())).is_dir():
        raise FileExistsError(f"{folder} cannot hold the check, because {nearest} is a file.")
    for file in (Path(folder, name) for name in NAMES):
        if os.path.lexists(file) and not _is_ours(file):
            raise FileExistsError(
                f"{file} is not from an earlier check, or has been edited. Move it away, or choose "
                "another folder for the check."
            )
    with scratch_beside(real / NAMES[0]):
        pass


def opened(files: Sequence[File]) -> tuple[list[Summary], list[Any]]:
    """The summaries of `files`, and their sessions on the CPU."""
    summaries = [summarize(file).require_usable() for file in files]
    for summary in summaries:
        for value in (*summary.inputs, *summary.outputs):
            if any(word in value.dtype for word in _NOT_IN_NUMPY):
                raise ValueError(f"a check holds plain arrays, but {value.name} is {value.dtype}")
    return summaries, [OnnxFile(summary.path).session for summary in summaries]


def _packed(probes: Sequence[Record]) -> bytes:
    arrays: dict[str, Any] = {}

    def stored(array: Array) -> dict[str, str]:
        digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes())
        arrays[key := digest.hexdigest()[:16]] = array
        return {"$": key}

    text = json.dumps(probes, default=stored).encode()
    np.savez_compressed(stream := io.BytesIO(), probes=np.frombuffer(text, np.uint8), **arrays)
    return stream.getvalue()


def _within_limit(probes: Sequence[Record], room: int) -> tuple[list[Record], bytes]:
    if len(data := _packed(probes)) <= room:
        return list(probes), data
    kept = []
    for probe in probes:
        if (size := len(_packed([probe]))) <= room:
            kept.append(probe)
            room -= size
    if not proven(kept):
        raise ValueError("no probe fits into a check of 10 MB; give a smaller example")
    return kept, _packed(kept)


def _facts_of(summary: Summary) -> Record:
    def declared(values: Sequence[Any]) -> dict[str, str]:
        return {value.name: str(value).rpartition(": ")[2] for value in values}

    return {
        "name": summary.path.name,
        "sha256": digest_of(summary.path),
        "weights_files": {file.name: digest_of(file) for file in summary.weight_files},
        "takes": declared(summary.inputs),
        "returns": declared(summary.outputs),
        "ir_version": summary.ir_version,
        "opsets": summary.opsets,
        "operators_outside_the_standard": sorted(
            name
            for name in summary.operators
            if "::" in name and not name.startswith("ai.onnx.") and name not in summary.functions
        ),
    }


def publish_check(draft: File, folder: File) -> None:
    """Copy the check in `draft` to `folder`, if `require_free` allows that.

    A new folder appears whole. In an old one, the facts come last and vouch for the rest.
    """
    require_free(folder := Path(folder))
    if not folder.exists():
        with replacing(folder) as new:
            shutil.copytree(draft, new)
        return
    for name in NAMES:
        with replacing(folder / name) as new:
            shutil.copyfile(Path(draft, name), new)


def write(
    folder: File,
    probes: Sequence[Record],
    summaries: Sequence[Summary],
    sessions: Sequence[Any],
    *,
    reference: str,
    conditions: Sequence[str],
    samples: bool,
    quantised: bool = False,
) -> Check:
    """Write the check of `probes`, if it can fail and the files in `sessions` pass it."""
    if not proven(probes):
        raise ValueError(
            NO_INPUT.partition(" If ")[0].replace("made-up ", "") if samples else NO_INPUT
        )
    facts: Record = {
        "format": FORMAT,
        "files": [_facts_of(summary) for summary in summaries],
        "conditions": list(conditions),
        "reference": reference,
        "quantised": quantised,
        "written_with": f"ONNX Runtime {import_runtime().__version__}",
        "holds_samples": samples,
    }
    kept, data = _within_limit(probes, LARGEST_BYTES - 2 * len(json.dumps(facts)))
    facts["probes"] = [probe["name"] for probe in kept]
    facts["notes"] = weaknesses(kept, summaries)
    if left_out := [one["name"] for one in probes if one["name"] not in facts["probes"]]:
        facts["notes"].append(f"To stay under 10 MB, these were left out: {'; '.join(left_out)}.")
    if conditions and not any(probe["guard"] for probe in kept):
        facts["notes"].append("No probe tests that the file's guards refuse an input.")
    with scratch_beside(Path(folder, NAMES[0])) as draft:
        (draft / "probes.npz").write_bytes(data)
        shutil.copyfile(inspect.getfile(read_check), draft / "check.py")
        facts["sha256"] = {name: digest_of(draft / name) for name in NAMES[:2]}
        (draft / "check.json").write_text(json.dumps(facts | {"seal": _seal(facts)}, indent=2))
        for probe in read_check(draft)[1]:
            share, why = judge_probe(sessions, probe)
            if share > 1:
                raise Mismatch(f"The file fails its own check on {probe['name']}: {why}")
        size = sum(file.stat().st_size for file in draft.iterdir())
        publish_check(draft, folder)
    return Check(Path(folder), facts["probes"], size, samples, facts["notes"])
