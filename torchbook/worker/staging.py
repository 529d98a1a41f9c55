"""The hidden folder in which a worker writes, until it publishes what has passed."""

import contextlib
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A temporary folder on the same disk as `folder`, which need not exist yet.

    It is the whole hidden folder, with its lock, as a worker removes it if the command dies.
    """
    from torchbook.recipes.environment.scratch_beside import scratch_beside

    with scratch_beside(folder / "any file") as work:
        assert not folder.resolve().is_relative_to(work.parent), "the worker may remove only ours"
        yield work.parent
