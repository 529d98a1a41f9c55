"""Tell a full disk from a candidate that fails."""

import errno
import shutil
from pathlib import Path

from ..onnx_export import NO_ROOM

_COPIES = 3
"""A quantiser writes up to this many copies of the float file before it cleans up."""


def blame_the_disk(error: Exception, folder: Path, float_bytes: int) -> None:
    """Raise OSError if there is no room. The runtime's own writes fail without saying why."""
    if isinstance(error, OSError) and error.errno in NO_ROOM:
        raise error
    if (free := shutil.disk_usage(folder).free) < (needed := _COPIES * float_bytes):
        sizes = f"{free / 1e6:,.1f} MB are free, and the search needs {needed / 1e6:,.1f} MB more"
        raise OSError(errno.ENOSPC, f"No space left on device: {sizes}") from error
