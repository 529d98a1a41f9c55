"""Where a page looks for a reader's file. Its kernel starts in the folder of its chapter."""

import os
from collections.abc import Callable
from pathlib import Path

VARIABLE = "TORCHBOOK_PATH"
"""More folders to look in, listed as in PATH. `torchbook lab` adds its root and its start."""


def candidates(path: str) -> list[Path]:
    """What `path` may mean, nearest first."""
    here = Path.cwd()
    beside_index = [here.parent] if (here.parent / "index.ipynb").is_file() else []
    listed = filter(None, os.environ.get(VARIABLE, "").split(os.pathsep))
    folders = [here, *beside_index, *map(Path, listed)]
    return list(dict.fromkeys(folder / Path(path).expanduser() for folder in folders))


def find(path: str, exists: Callable[[Path], bool]) -> str | None:
    """`path` itself if it exists from here, or else in full from the first folder that has it."""
    first, *others = candidates(path)
    return path if exists(first) else next((str(other) for other in others if exists(other)), None)
