"""Run code where a native crash can do no harm, and narrow a crash down to its imports."""

import bisect
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

# A search crashes many times, and each core dump can take gigabytes.
_LAUNCHER = """import resource, sys; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
exec(compile(sys.argv.pop(), "<code>", "exec"), {"__name__": "__main__"})"""


@dataclass(frozen=True)
class Outcome:
    """How a process of `run_isolated` ended, and what it printed."""

    status: int
    """The exit status; negative for a signal."""
    log: str
    """Both streams. After a crash it ends with the Python stack of each thread."""

    @property
    def signal(self) -> str | None:
        """Such as SIGABRT or SIGSEGV; None if the process exited."""
        return signal.Signals(-self.status).name if self.status < 0 else None


def run_isolated(code: str, *, cwd: str | Path | None = None, timeout: float = 120) -> Outcome:
    """Run `code` in a new Python with faulthandler on. It can import the modules in `cwd`.

    A crash or an exception in it raises nothing here, and shows in the outcome. Raises TimeoutError
    after `timeout` seconds, and OSError on Windows.
    """
    if os.name != "posix":
        raise OSError("crashes are told by their signal, which needs Linux or macOS")
    command = [sys.executable, "-u", "-X", "faulthandler", "-c", _LAUNCHER, code]
    env = {**os.environ, "LIBC_FATAL_STDERR_": "1"}  # an older glibc writes to the terminal
    with tempfile.TemporaryFile() as log:
        child = subprocess.Popen(
            command,
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            child.wait(timeout)
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"this code was stopped after {timeout:g} s:\n{code}") from None
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        log.seek(0)
        return Outcome(child.returncode, log.read().decode(errors="replace"))


def crashing_imports(
    imports: Sequence[str], *, then: str = "", cwd: str | Path | None = None, timeout: float = 120
) -> list[str] | None:
    """The few import statements that still crash in that order, or None if the whole list runs.

    `then` is code to run after them in each trial; if it crashes alone, the list is empty. It takes
    about log2(len(imports)) trials per culprit, and the crash must come every time. Each trial is a
    `run_isolated`. Raises TypeError if `imports` is one string, and ValueError if the code fails
    with a Python exception.
    """
    if isinstance(imports, str):
        raise TypeError("imports must be a list of statements, such as ['import torch']")
    lines = tuple(imports)

    @cache
    def trial(chosen: tuple[str, ...]) -> Outcome:
        return run_isolated("\n".join([*chosen, then]), cwd=cwd, timeout=timeout)

    whole = trial(lines)
    if whole.status > 0:
        raise ValueError(f"the code fails in Python, with no native crash:\n{whole.log[-2000:]}")
    if whole.status == 0:
        return None

    # The shortest start of the list that crashes ends in a culprit. Keep it, and search before it.
    needed: tuple[str, ...] = ()
    end = len(lines)

    def crashes_with_first(count: int) -> bool:
        return trial(lines[:count] + needed).status == whole.status

    while not crashes_with_first(0):
        end = bisect.bisect_left(range(end), True, lo=1, key=crashes_with_first) - 1
        needed = (lines[end], *needed)
    return list(needed)
