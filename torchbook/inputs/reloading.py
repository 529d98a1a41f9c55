"""A kernel outlives edits to the reader's code, and Python never imports a module twice."""

import contextlib
import importlib.util
import linecache
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from torchbook.inputs.own_code import is_users


def _state(file: Path) -> tuple[int, int] | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


class UserModules:
    """The modules that were imported since the first load, and belong to no installed library."""

    def __init__(self) -> None:
        self._earlier: set[str] | None = None
        self._states: dict[Path, tuple[int, int] | None] = {}
        self._last_load = time.time_ns()

    def _files(self) -> dict[str, Path]:
        if self._earlier is None:
            self._earlier = set(sys.modules)
        files = {}
        for name in sys.modules.keys() - self._earlier:
            # Through __dict__, as a lazy module imports whatever it is asked for.
            file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
            if isinstance(file, str) and not name.startswith("torchbook.") and is_users(Path(file)):
                files[name] = Path(file)
        return files

    def _is_edited(self, file: Path) -> bool:
        state = _state(file)
        if file in self._states:
            return state != self._states[file]
        return state is None or state[0] > self._last_load  # imported later, as inside `forward`

    def _forget_if_stale(self, folder: Path) -> None:
        files = self._files()
        edited = [name for name, file in files.items() if self._is_edited(file)]
        for name in edited:  # bytecode is judged by whole seconds, and would pass for current
            with contextlib.suppress(OSError):
                Path(importlib.util.cache_from_source(str(files[name]))).unlink()
        hidden = any(
            rival.is_file() and not rival.samefile(file)
            for name, file in files.items()
            if name not in edited
            for stem in [folder.joinpath(*name.split("."))]
            for rival in (stem.with_name(f"{stem.name}.py"), stem / "__init__.py")
        )
        if edited or hidden:  # all of them, as the others hold the old one's classes
            for name in files:
                del sys.modules[name]
            linecache.checkcache()
        importlib.invalidate_caches()

    @contextlib.contextmanager
    def current(self, folder: Path) -> Iterator[None]:
        """Inside, imports give the reader's code as it now is, and prefer that in `folder`."""
        self._forget_if_stale(folder)
        sys.path[:] = [str(folder), *(other for other in sys.path if other != str(folder))]
        self._last_load = time.time_ns()
        try:
            yield
        finally:
            self._states = {file: _state(file) for file in self._files().values()}
