"""The worker writes into a hidden folder, and the command moves what passed into place."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A temporary folder on the same disk as `folder`, which need not exist yet."""
    nearest = next(one for one in (folder.resolve(), *folder.resolve().parents) if one.exists())
    with tempfile.TemporaryDirectory(prefix=".export-", dir=nearest) as scratch:
        yield Path(scratch)


def move_in(event: Mapping[str, Any], folder: Path) -> None:
    """Last to first, so that a model never appears before its weights."""
    for file in map(Path, reversed(event["staged"])):
        folder.mkdir(parents=True, exist_ok=True)
        file.replace(folder / file.name)
    for file in map(Path, event.get("stale", ())):
        file.unlink(missing_ok=True)
