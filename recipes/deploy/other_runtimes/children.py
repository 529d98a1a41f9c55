"""Run native tools where a crash or a hang cannot take the caller with it."""

import contextlib
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
_COMPLAINT = re.compile(r"(?i)error|fail|support|unknown|not exist|ignore|no conversion")


class ConversionError(RuntimeError):
    """A converter or a runtime refused, crashed or hung.

    The message says which, and `log` is all that it printed.
    """

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log


def complaints(log: str) -> str:
    """The last few lines that say what went wrong, on one line."""
    lines = [" ".join(line.split()) for line in log.splitlines() if not line.startswith("  ")]
    telling = [line for line in lines if _COMPLAINT.search(line)] or list(filter(None, lines))
    return " / ".join(line[:200] for line in list(dict.fromkeys(telling))[-3:])


def _kill_tree(root: psutil.Process) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        root.wait()


def run_tool(what: str, command: Sequence[str | Path], folder: Path, timeout: float) -> str:
    """Return the log. Tools get bare file names, since some cannot open a path beyond ASCII."""
    # A pipe would stay open for as long as anything that the tool started is alive.
    with tempfile.TemporaryFile() as output:
        tool = psutil.Popen(
            command,
            cwd=folder,
            env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"},  # pnnx has ONNX Runtime built in
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
        try:
            status = int(tool.wait(timeout))
        except psutil.TimeoutExpired:
            status = None
        finally:
            _kill_tree(tool)
        output.seek(0)
        log = _COLOUR_CODE.sub("", output.read().decode(errors="replace"))
    if status is None:
        raise ConversionError(f"{what} was stopped after {timeout:g} s.", log)
    if status:
        how = f"crashed ({signal.strsignal(-status)})" if status < 0 else "failed"
        raise ConversionError(f"{what} {how}: {complaints(log) or 'it printed nothing'}", log)
    return log


def run_worker(what: str, job: dict[str, Any], folder: Path, timeout: float) -> str:
    worker = Path(__file__).resolve().with_name("worker.py")
    return run_tool(what, [sys.executable, "-P", worker, json.dumps(job)], folder, timeout)


def run_pnnx(feeds: Sequence[Sequence[NDArray[Any]]], folder: Path, timeout: float) -> str:
    """pnnx reads the shapes of up to two feeds, and takes an axis that differs to be free."""
    package = importlib.util.find_spec("pnnx")  # importing it would import torch
    if package is None or package.origin is None:
        raise ModuleNotFoundError("pnnx is missing: pip install pnnx")
    first, *others = {tuple(array.shape for array in feed): feed for feed in feeds}.values()
    options = []
    for option, feed in zip(("input", "input2"), [first, *others[-1:]], strict=False):
        names = [f"{option}_{index}.npy" for index in range(len(feed))]
        for name, array in zip(names, feed, strict=True):
            np.save(folder / name, np.array(array, order="C"))
        options.append(f"{option}={','.join(names)}")
    program = Path(package.origin).with_name("pnnx.exe" if os.name == "nt" else "pnnx")
    return run_tool("pnnx", [program, "model.onnx", "fp16=0", *options], folder, timeout)
