"""Where a page looks for a reader's file. Its kernel starts in the folder of its chapter."""

import os
from collections.abc import Callable
from pathlib import Path

VARIABLE = "TORCHBOOK_PATH"
"""More folders to look in, listed as in PATH. `torchbook lab` adds its root and its start."""


def _is_a_chapter(folder: Path) -> bool:
    return (folder.parent / "index.ipynb").is_file()


def _folders() -> list[Path]:
    here = Path.cwd()
    listed = filter(None, os.environ.get(VARIABLE, "").split(os.pathsep))
    return [here, *[here.parent] * _is_a_chapter(here), *map(Path, listed)]


def candidates(path: str) -> list[Path]:
    """What `path` may mean, nearest first."""
    return list(dict.fromkeys(folder / Path(path).expanduser() for folder in _folders()))


def working_folders(script: Path) -> list[Path]:
    """Where the relative paths in a reader's script may start, likeliest first.

    A command stays where the reader started it, and gets none. Nobody chose a chapter's folder, so
    a page gets the folder from which the script was found, and then the script's own.
    """
    if not _is_a_chapter(Path.cwd()):
        return []
    above = [folder for folder in _folders() if script.is_relative_to(folder.resolve())]
    return list(dict.fromkeys([*above[:1], script.parent]))


def find(path: str, exists: Callable[[Path], bool]) -> str | None:
    """`path` itself if it exists from here, or else in full from the first folder that has it."""
    first, *others = candidates(path)
    return path if exists(first) else next((str(other) for other in others if exists(other)), None)
