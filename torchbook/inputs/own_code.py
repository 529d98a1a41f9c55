"""Tell the user's source files from a library's, and find their line in a traceback."""

import site
import sysconfig
import traceback
from pathlib import Path

from torchbook.files import PACKAGE, RECIPES

_LIBRARIES: list[str | Path] = [
    sysconfig.get_path("stdlib"),
    site.getusersitepackages(),
    *site.getsitepackages(),
    PACKAGE,
    RECIPES,
]


def is_users(path: Path) -> bool:
    installed = "site-packages" in path.parts or any(map(path.is_relative_to, _LIBRARIES))
    return path.suffix == ".py" and path.is_absolute() and not installed


def last_own_line(error: BaseException) -> traceback.FrameSummary | None:
    """Where `error` left the user's files. A library may have wrapped it in another since."""
    frames = list(traceback.extract_tb(error.__traceback__))
    if isinstance(error, SyntaxError) and error.filename:  # a file that never ran has no frame
        frames.append(traceback.FrameSummary(error.filename, error.lineno, "<module>"))
    for frame in reversed(frames):
        if is_users(path := Path(frame.filename)) and path.is_file():  # a cell has no file
            return frame
    return last_own_line(error.__cause__) if error.__cause__ else None
