"""The worker writes into a hidden folder, and the command moves what passed into place."""

import shutil
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any


def staging(folder: Path) -> AbstractContextManager[Path]:
    """A temporary folder on the same disk as `folder`, which need not exist yet."""
    from torchbook.recipes.environment.scratch_beside import scratch_beside

    return scratch_beside(folder / "any file")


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
