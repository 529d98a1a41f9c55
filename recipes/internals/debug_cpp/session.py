"""Start gdb on a job, end everything that it started, and read its result."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .records import DebugError, Frame, Stop

_HERE = Path(__file__).resolve().parent
_SETTINGS = (
    "auto-load off",
    "auto-solib-add off",
    "startup-with-shell on",
    "disable-randomization off",  # containers often forbid turning it off
    "print thread-events off",
    "confirm off",
    "width 0",
)


def debug(
    job: dict[str, str], target: list[str], env: Mapping[str, str] | None, timeout: float
) -> Stop | None:
    if sys.platform != "linux":
        raise DebugError("this recipe drives gdb on Linux; on macOS use lldb, on Windows WSL")
    path = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
    if not (gdb := shutil.which("gdb", path=path)):
        raise DebugError("gdb is not on the PATH: apt install gdb")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "job.json").write_text(json.dumps(job))
        command = [gdb, "-nx", "-batch", *(f"-iex=set {setting}" for setting in _SETTINGS)]
        command += ["-x", str(_HERE / "inside_gdb.py"), "--args"]
        command += target or [sys.executable, "-u", str(_HERE / "program.py"), f"{folder}/job.json"]
        ours = {"DEBUGINFOD_URLS": "", "SHELL": "/bin/sh", "DEBUG_CPP_FOLDER": scratch}
        log = _run(command, {**os.environ, **(env or {}), **ours}, folder, timeout)
        file = folder / "result.json"
        return _interpret(json.loads(file.read_text()) if file.exists() else {}, log)


def _run(command: list[str], env: dict[str, str], folder: Path, timeout: float) -> str:
    with (folder / "log").open("wb") as log:
        gdb = subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        gdb.wait(timeout)
    except subprocess.TimeoutExpired:
        raise DebugError(f"the code was stopped after {timeout:g} s") from None
    finally:
        # gdb gives the program a process group of its own, so the whole session has to go.
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.getsid(int(process.name)) == gdb.pid:
                    os.killpg(os.getpgid(int(process.name)), signal.SIGKILL)
        gdb.wait()
    return (folder / "log").read_bytes()[-8000:].decode(errors="replace")


def _interpret(result: dict[str, Any], log: str) -> Stop | None:
    if "frames" in result:
        frames = tuple(Frame(**frame) for frame in result["frames"])
        return Stop(result["signal"], result["instruction"], frames, log)
    if "error" in result:
        raise DebugError(result["error"])
    if "exit" in result:
        if result["exit"] == 0:
            return None
        how = "was killed" if result["exit"] is None else f"exited with status {result['exit']}"
        raise DebugError(f"the code {how}, with no native crash:\n{log[-2000:]}")
    if "ptrace" in log:
        raise DebugError(
            "this machine forbids ptrace, which gdb needs. In Docker, add --cap-add=SYS_PTRACE; "
            "elsewhere, kernel.yama.ptrace_scope must be 0 or 1, and no other debugger attached"
        )
    why = result.get("not_started", "does it have Python support?")
    raise DebugError(f"gdb could not run the code ({why}):\n{log[-2000:]}")
