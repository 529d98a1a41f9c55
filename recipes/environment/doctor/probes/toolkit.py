"""The CUDA toolkit that torch would build extensions with, found the way torch finds it."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from pathlib import Path

from .channel import step, tell

_HEADERS = ["include/cuda_runtime.h", "targets/*/include/cuda_runtime.h"]


def _ask(program: str, flag: str, pattern: str) -> list[str]:
    done = subprocess.run([program, flag], capture_output=True)
    return re.findall(pattern, done.stdout.decode(errors="replace"))


def examine() -> None:
    with step("nvcc"):
        on_path = shutil.which("nvcc")
        chosen = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
        home = chosen or (str(Path(on_path).parent.parent) if on_path else "/usr/local/cuda")
        nvcc = shutil.which("nvcc", path=str(Path(home, "bin")))
        if chosen or nvcc:
            headers = any(any(Path(home).glob(place)) for place in _HEADERS)
            tell(home=home, has_nvcc=bool(nvcc), has_headers=headers)
        for key, program in [("cuda", nvcc), ("cuda_on_path", on_path)]:
            if program:
                tell(**{key: "".join(_ask(program, "--version", r"release (\d+\.\d+)")[:1])})
        if nvcc:
            tell(archs=sorted(map(int, _ask(nvcc, "--list-gpu-arch", r"compute_(\d+)"))))
