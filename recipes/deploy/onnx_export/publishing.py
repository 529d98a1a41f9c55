"""Move a saved model into place, so that an older one works until the new one is whole."""

import contextlib
import errno
import glob
import mmap
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from ...environment.scratch_beside import replacing, scratch_beside

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
"""The error numbers of a write that found no room."""
_IN_HUB_CACHE = re.compile(r"/(models|datasets|spaces)--[^/]+/(blobs|snapshots)/")


def destination_of(path: str | os.PathLike[str]) -> Path:
    """The file that a write to `path` replaces: for a symbolic link, what it points to.

    Raises PermissionError if that is in Hugging Face's cache, or if a link points to a read-only
    file or to a file of another kind.
    """
    path, real = Path(path), Path(os.path.realpath(path))
    if _IN_HUB_CACHE.search(real.as_posix()):
        raise PermissionError(f"{path} leads into Hugging Face's cache; name another output")
    if path.is_symlink() and os.path.lexists(real) and not real.is_dir():
        # Tools such as DVC and git-annex link to read-only files, which they name by content.
        is_alike = real.is_file() and real.suffix.lower() == path.suffix.lower()
        if not (is_alike and real.stat().st_mode & 0o222):
            kind = f"no writable {path.suffix} file"
            raise PermissionError(f"{path} links to {real}, which is {kind}; name another output")
    return real


@contextlib.contextmanager
def staging_folder(path: Path) -> Iterator[Path]:
    """A temporary folder from which files can be renamed to `path`.

    It is removed at the end of the `with` block, or by a later run if this one is killed. Raises
    IsADirectoryError if `path` is a folder, and PermissionError as `destination_of` does.
    """
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name the ONNX file to write")
    (real := destination_of(path)).parent.mkdir(parents=True, exist_ok=True)
    with scratch_beside(real) as folder:
        yield folder


def is_read_by_another(weights: Path, model: Path) -> bool:
    """Whether an ONNX file beside `weights`, other than `model`, names that file."""
    others = {one.resolve() for one in weights.parent.glob("*.onnx*")} - {model.resolve()}
    return any(_names(one, weights) for one in others if not one.name.endswith("data"))


def _names(model: Path, weights: Path) -> bool:
    if not model.is_file() or not model.stat().st_size:
        return False
    with model.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as view:
        return view.find(os.fsencode(weights.name)) >= 0


def superseded_weights(path: Path) -> list[Path]:
    """The weights that `save` wrote for the model now at `path`, if no other model reads them."""
    real = path.resolve() if path.is_symlink() else path
    patterns = (f"{glob.escape(name)}.{'[0-9a-f]' * 8}.data" for name in {path.name, real.name})
    ours = [file for pattern in patterns for file in real.parent.glob(pattern)]
    return [file for file in ours if _names(real, file) and not is_read_by_another(file, real)]


def publish(files: list[Path], path: str | os.PathLike[str]) -> list[Path]:
    """Move the `files` that `save` wrote to `path`, and return their new paths.

    The model is moved last, so an older one works until then. The weights that only the older one
    read are removed. A symbolic link stays, and its target is replaced, as `destination_of` allows.
    """
    real, stale = destination_of(path), superseded_weights(Path(path))
    # A runtime looks for the weights beside the path that it is given, and not beside a link's end.
    model = real if files[1:] and Path(path).is_symlink() else Path(path)
    published = [model, *(model.with_name(file.name) for file in files[1:])]
    for file, target in reversed(list(zip(files, published, strict=True))):
        with replacing(target) as draft:
            shutil.move(file, draft)
    for file in {*stale} - {*published}:
        file.unlink()
    return published
