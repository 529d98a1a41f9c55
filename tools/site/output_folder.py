"""Put a finished site in the user's folder, replacing only what an earlier build wrote there."""

import contextlib
import hashlib
import json
import os
from pathlib import Path

from torchbook.errors import UsageError
from torchbook.files import write_atomically

_RECORD = ".torchbook-site"


def _files(folder: Path) -> dict[str, Path]:
    found = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return {path.relative_to(folder).as_posix(): path for path in found}


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def earlier_files(folder: Path) -> set[Path]:
    """What the last build wrote, unless it was edited since. Refuses a folder that is no site."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file; name a folder.")
    if not (folder / _RECORD).exists():
        if folder.exists() and any(folder.iterdir()):
            raise UsageError(f"{folder} holds other files; name an empty folder.")
        return set()
    files, record = _files(folder), (folder / _RECORD).read_bytes()
    try:
        digests = dict(json.loads(record))
    except (TypeError, ValueError):
        raise UsageError(f"{folder / _RECORD} is damaged; name an empty folder.") from None
    return {files[name] for name in files.keys() & digests if digests[name] == _digest(files[name])}


def install(site: Path, folder: Path) -> None:
    earlier, new = earlier_files(folder), _files(site)
    subfolders = {folder / parent for name in new for parent in Path(name).parents}
    for target in sorted(
        {folder / name for name in new} | {f for f in subfolders if not f.is_dir()}
    ):
        if os.path.lexists(target) and target not in earlier:
            raise UsageError(f"{target} is not as a build left it; move it away, and build again.")
    for file in earlier:
        file.unlink()
    digests = {name: _digest(file) for name, file in sorted(new.items())}
    write_atomically(folder / _RECORD, json.dumps(digests, indent=0))
    for name, file in new.items():
        write_atomically(folder / name, file.read_bytes())
    for emptied in sorted({file.parent for file in earlier}, reverse=True):
        with contextlib.suppress(OSError):
            emptied.rmdir()
