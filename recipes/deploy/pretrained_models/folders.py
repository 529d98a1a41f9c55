"""Fill a folder, and replace or remove only what an export wrote there and nobody has edited.

The record holds a digest of each file that was written. It is put in place first, with the digests
of the files that are about to go, so that a killed run leaves nothing that the next one disowns.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...environment.scratch_beside import replacing
from ..onnx_export import destination_of, is_read_by_another, publish, save_anew, superseded_weights
from .checkpoints import checkpoint_files

RECORD, FORMAT = "export_record.json", 1
_FOR_JS = "transformers.js_config"
_OF_THE_RUN = {"transformers_version", "is_local", "local_files_only", _FOR_JS}
_OF_A_MODEL = (".onnx", ".onnx_data", ".data")


def _digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _refusal(file: Path, why: str) -> FileExistsError:
    return FileExistsError(f"{file} {why}; move it away, or choose another folder")


def _recorded(folder: Path) -> set[tuple[str, str]]:
    """Pairs of a name and a digest."""
    if not (file := folder / RECORD).exists():
        return set()
    try:
        record = json.loads(file.read_bytes())
        if record["format"] == FORMAT:
            return {*record["files"].items(), *record["replaces"].items()}
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    raise _refusal(file, "is no record that this version can read")


def _meaning(content: bytes) -> Any:
    try:
        return {key: one for key, one in json.loads(content).items() if key not in _OF_THE_RUN}
    except (ValueError, AttributeError):
        return content


def _by_model(files: Sequence[Path]) -> list[list[Path]]:
    """Each model, and then its file of weights if it has one."""
    models = (file for file in files if file.suffix == ".onnx")
    return [[file for file in files if file.name.startswith(model.name)] for model in models]


@dataclass(frozen=True)
class Folder:
    """What an export may do in the folder `path`."""

    path: Path
    models: Sequence[str]
    """The names of the ONNX files to come."""
    companions: Mapping[str, Path]
    plain: Mapping[str, bytes]
    """The companions as transformers alone would save them."""
    is_source: bool
    """Whether the model was loaded from here."""

    def _is_same(self, name: str) -> bool:
        if name not in self.companions or not (old := self.path / name).is_file():
            return False
        forms = (new := self.companions[name].read_bytes()), self.plain.get(name, new)
        return _meaning(old.read_bytes()) in map(_meaning, forms)

    def _serves_a_checkpoint(self, file: Path) -> bool:
        homes = self.path, file.resolve().parent
        return file.suffix not in _OF_A_MODEL and any(map(checkpoint_files, homes))

    def check(self, made: Sequence[Path] = ()) -> tuple[dict[str, str], list[str]]:
        """The digests of the files that may go, and the names of the companions that must stay.

        A model that is in no record may go only if it equals the one that was `made`. That is not
        known before the export, which is worth trying if the config is this model's.
        """
        recorded, new = _recorded(self.path), {f.name: f for f in made} | dict(self.companions)
        known, coming = {name for name, _ in recorded}, {*self.models, *new}
        places = {name: self.path / name for name in known | coming if Path(name).name == name}
        for model in [file for file in places.values() if file.suffix == ".onnx"]:
            places |= {file.name: file for file in superseded_weights(model) if file.name in known}
        has_the_config = self.is_source or not self.companions or self._is_same("config.json")
        is_unrecorded_export = has_the_config and all(
            name not in known and places[name].is_file() for name in self.models
        )
        going, kept = {}, []
        for name, old in sorted(places.items()):
            if not old.exists():
                continue
            digest = _digest(old) if old.is_file() else ""
            is_ours, is_same = (name, digest) in recorded, self._is_same(name)
            if name.endswith("_data") and is_read_by_another(old, old.with_suffix(".onnx")):
                if name in coming:
                    raise _refusal(old, "is read by another model beside it")
            elif self._serves_a_checkpoint(old):
                if name in coming and not (self.is_source or is_same):
                    raise _refusal(old, "is not from an export, or a checkpoint needs it")
                kept += [name] * (name in coming)
            elif is_ours or (is_same and is_unrecorded_export and not old.is_symlink()):
                going[name] = digest
            elif is_same:
                kept.append(name)
            elif name in self.models and is_unrecorded_export:
                if made and digest != _digest(new[name]):
                    raise _refusal(old, "differs from this export, and is in no export's record")
                going[name] = digest
            elif name in known:
                raise _refusal(old, "has been changed since it was exported")
            else:
                raise _refusal(old, "is not from an export, as far as can be shown")
        for name in {RECORD, *coming} - {*kept}:
            destination_of(self.path / name)
        return going, kept

    def _as_clients_name_it(self, own: list[Path]) -> list[Path]:
        """Beside the target of a link, that name could be another model's."""
        if not own[1:] or (self.path / own[0].name).is_symlink():
            return own
        if config := self.companions.get("config.json"):
            settings = json.loads(config.read_bytes())
            for_js = settings.setdefault(_FOR_JS, {})
            known = for_js.get(key := "use_external_data_format")
            for_js[key] = (known if isinstance(known, dict) else {}) | {own[0].name: 1}
            config.write_text(json.dumps(settings, indent=2) + "\n")
        return save_anew(own, own[0], weights=f"{own[0].name}_data")

    def stage(self, made: Sequence[Path], staging: Path) -> tuple[list[Path], list[str]]:
        """Put the companions and the record beside the models that were `made` in `staging`.

        Returns all these files, and the names of the companions that the folder has already.
        """
        made = [file for own in _by_model(made) for file in self._as_clients_name_it(own)]
        going, kept = self.check(made)
        written = [file for name, file in self.companions.items() if name not in kept]
        files = [*made, *(Path(shutil.move(file, staging / file.name)) for file in written)]
        record = {"format": FORMAT, "files": {f.name: _digest(f) for f in files}, "replaces": going}
        (staging / RECORD).write_text(json.dumps(record, indent=2) + "\n")
        return [*files, staging / RECORD], kept


def _put(file: Path, folder: Path) -> Path:
    with replacing(folder / file.name) as draft:
        shutil.copyfile(file, draft)
    return folder / file.name


def publish_folder(files: Sequence[Path], folder: str | os.PathLike[str]) -> list[Path]:
    """Move the `files` that `export_pretrained` has just left in its `staging` to `folder`, remove
    what is left of an older export, and return their new paths.

    If this is killed midway, the folder may lack a model, but never has one with another's files.
    """
    folder, record = Path(folder), json.loads(files[-1].read_bytes())
    new, old = record["files"], record["replaces"]
    changed = [n for n in new | old if new.get(n) != old.get(n) and not n.endswith(".data")]
    differing = list({*changed, *(name.removesuffix("_data") for name in changed)})
    _put(files[-1], folder)
    for name in sorted(old.keys() & differing, key=lambda name: not name.endswith(".onnx")):
        file = folder / name
        if name not in new and file.is_symlink():
            file.unlink()
        elif name not in new or (name.endswith(".onnx") and differing[1:]):
            for one in (file.resolve(), *superseded_weights(file)):
                one.unlink()
    paths = {f: _put(f, folder) for f in files[:-1] if f.suffix not in _OF_A_MODEL}
    for own in _by_model(files):
        paths |= zip(own, publish(own, folder / own[0].name), strict=True)
    files[-1].write_text(json.dumps(record | {"replaces": {}}, indent=2) + "\n")
    return [*(paths[file] for file in files[:-1]), _put(files[-1], folder)]
