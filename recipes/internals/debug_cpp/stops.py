"""The two questions: how a function is reached, and where a crash happens."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from .records import DebugError, Stop
from .session import debug


def stack_at(
    function: str,
    code: str,
    *,
    setup: str = "import torch",
    library: str = "libtorch_cpu",
    env: Mapping[str, str] | None = None,
    timeout: float = 300,
) -> Stop:
    """Run `setup`, then `code` up to its first call of `function`, or to a crash before that.

    `setup` must load the shared library that holds `function`; `library` is part of its file name.
    `env` adds to the environment. Raises DebugError if gdb cannot run, or if the code fails, takes
    over `timeout` seconds or never calls the function.
    """
    if not function.strip() or not library:
        raise ValueError("function and library must not be empty")
    job = {"function": function, "library": library, "setup": setup, "code": code}
    if stop := debug(job, [], env, timeout):
        return stop
    raise DebugError(f"the code ended without calling {function}")


def crash_site(
    code: str | Sequence[str | Path], *, env: Mapping[str, str] | None = None, timeout: float = 300
) -> Stop | None:
    """Where `code` gets a fatal signal, or None if it ends well. `env` adds to the environment.

    `code` is Python source, or else a command: a list of an executable and its arguments. Raises
    ValueError if there is no such executable. Raises DebugError if gdb cannot run, or if the code
    fails without a signal or takes over `timeout` seconds.
    """
    if isinstance(code, str):
        return debug({"function": "", "setup": "", "code": code}, [], env, timeout)
    words = [os.fspath(word) for word in code]
    if not words or not (program := shutil.which(words[0], path=(env or {}).get("PATH"))):
        raise ValueError(f"a command must start with an executable, and {words[:1]} is none")
    return debug({"function": ""}, [str(Path(program).absolute()), *words[1:]], env, timeout)
