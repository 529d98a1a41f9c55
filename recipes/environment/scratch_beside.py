"""Write files whole or not at all, and clear away what a killed run left of them.

with replacing("model.pt") as draft:
    torch.save(model.state_dict(), draft)
"""

import contextlib
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

__all__ = ["replacing", "scratch_beside"]

_PREFIX = ".scratch-"
_LOCK, _MARK, _WORK = "lock", "mark", "work"


def _mark_of(home: Path) -> bytes:
    """A renamed copy is the user's. On a shared disk, another machine's lock may not show here."""
    return os.fsencode(f"{home.name} is a scratch folder of a run on {socket.gethostname()}\n")


def _clear_abandoned(parent: Path) -> None:
    for home in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):  # it has no mark, or its owner holds the lock
            if not home.is_symlink() and (home / _MARK).read_bytes() == _mark_of(home):
                with FileLock(home / _LOCK, timeout=0):
                    shutil.rmtree(home / _WORK, ignore_errors=True)  # first, in case of a kill
                shutil.rmtree(home)


@contextlib.contextmanager
def scratch_beside(target: str | os.PathLike[str]) -> Iterator[Path]:
    """An empty, hidden folder from which files can be renamed to `target`, for a `with` block.

    It lies beside what `target` resolves to, or in the nearest folder above that exists. If the
    process is killed, the next call for any target in the same folder removes it.
    """
    parent = next(one for one in Path(target).resolve().parents if one.exists())
    _clear_abandoned(parent)
    with (
        tempfile.TemporaryDirectory(None, _PREFIX, parent, ignore_cleanup_errors=True) as name,
        contextlib.ExitStack() as held,
    ):
        home = Path(name)
        # The system frees a lock when its holder dies. On a disk without locks, nothing is marked.
        with contextlib.suppress(OSError, NotImplementedError):
            held.enter_context(FileLock(home / _LOCK, timeout=0))
            (home / _MARK).write_bytes(_mark_of(home))
        (home / _WORK).mkdir()
        held.callback(shutil.rmtree, home / _WORK, ignore_errors=True)
        yield home / _WORK


@contextlib.contextmanager
def replacing(target: str | os.PathLike[str]) -> Iterator[Path]:
    """A path at which to make a file or a folder, which becomes `target` if the block succeeds.

    Missing folders above `target` are made. A symbolic link stays, and what it points to is
    replaced. What is replaced hands on its permissions.
    """
    real = Path(target).resolve()
    real.parent.mkdir(parents=True, exist_ok=True)
    with scratch_beside(real) as scratch:
        yield (draft := scratch / real.name)
        if real.exists():
            shutil.copymode(real, draft)
        draft.replace(real)
