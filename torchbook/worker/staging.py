"""The worker writes into a hidden folder, and the command moves what passed into place."""

import contextlib
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A temporary folder on the same disk as `folder`, which need not exist yet.

    It is the whole hidden folder, with its lock, as a worker removes it if the command dies.
    """
    from torchbook.recipes.environment.scratch_beside import scratch_beside

    with scratch_beside(folder / "any file") as work:
        assert not folder.resolve().is_relative_to(work.parent), "the worker may remove only ours"
        yield work.parent


def move_in(event: Mapping[str, Any], folder: Path) -> None:
    """Last to first, so that a model never appears before its weights, which go beside it."""
    from torchbook.recipes.environment.scratch_beside import replacing

    files = [Path(file) for file in event["staged"]]
    for file in reversed(files):
        model = (folder / files[0].name).resolve()
        with replacing(model if file == files[0] else model.with_name(file.name)) as draft:
            shutil.move(file, draft)
    for file in map(Path, event.get("stale", ())):
        file.unlink(missing_ok=True)
