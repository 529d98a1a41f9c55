"""Compile one C++ file against the libtorch inside the installed wheel, and keep the binary."""

import contextlib
import hashlib
import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from ...environment.scratch_beside import replacing

SOURCE = Path(__file__).with_name("walk_graph.cpp")


class LibtorchError(RuntimeError):
    """The compiler or the program failed, crashed or hung. The message has what it printed."""


def run_command(command: Sequence[str | Path], timeout: float) -> str:
    """The standard output of a command that succeeds. Nothing that it starts outlives it."""
    name, pipe = Path(command[0]).name, subprocess.PIPE
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, start_new_session=True
    ) as child:
        try:
            output, errors = child.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            raise LibtorchError(f"{name} was stopped after {timeout:g} s") from None
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
    if status := child.returncode:
        how = f"crashed ({signal.strsignal(-status)})" if status < 0 else "failed"
        raise LibtorchError(f"{name} {how}: {errors.decode(errors='replace').strip()[:6000]}")
    return output.decode(errors="replace")


def torch_flags() -> list[str]:
    """The compiler's flags for building against the installed torch. They follow the source file.

    Raises LibtorchError if that torch has no C++ headers.
    """
    root = Path(torch.__file__).parent
    bases = (root, Path(sys.prefix), Path(sys.base_prefix))  # conda moves the headers
    base = next((one for one in bases if (one / "include/torch/script.h").exists()), None)
    if base is None:
        raise LibtorchError(f"{root} has no C++ headers; install torch from a wheel")
    return [
        "-std=c++20",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        f"-I{base / 'include'}",
        f"-I{base / 'include/torch/csrc/api/include'}",
        f"-L{root / 'lib'}",
        f"-Wl,-rpath,{root / 'lib'}",
        "-ltorch_cpu",
        "-lc10",
    ]


def _compiler() -> list[str]:
    if os.name != "posix":
        raise LibtorchError("this build needs Linux or macOS; on Windows use WSL")
    chosen = os.environ.get("CXX", "").strip() or "g++"
    name, *rest = [chosen] if shutil.which(chosen) else shlex.split(chosen)
    if not (program := shutil.which(name)):
        raise LibtorchError(f"{name} is not a program here: apt install g++, or set CXX")
    return [program, *rest]


def build(source: str | Path = SOURCE, *, flags: Sequence[str] = (), timeout: float = 600) -> Path:
    """The executable for `source`, compiled unless the cache has it. `flags` come last.

    The cache goes by the source, flags, compiler and torch, not by headers of your own. It lies in
    TORCH_EXTENSIONS_DIR, or else in ~/.cache/torch_extensions. Raises LibtorchError if there is no
    compiler, or if it fails or takes over `timeout` seconds.
    """
    source, compiler = Path(source).expanduser().resolve(), _compiler()
    text = source.read_bytes()
    options = ["-O0", *torch_flags(), *flags]  # the arithmetic is in libtorch, already optimised
    versions = torch.__version__, torch.version.git_version, platform.machine()
    key = repr([text, compiler, options, versions, run_command([*compiler, "--version"], timeout)])
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or f"{caches}/torch_extensions")
    folder = root.expanduser().absolute() / "libtorch_graph"
    binary = folder / hashlib.sha256(key.encode()).hexdigest()[:20] / source.stem
    if binary.exists():
        return binary

    import fcntl  # Windows has none, and _compiler has a better message for it

    try:
        binary.parent.mkdir(parents=True, exist_ok=True)
        with (binary.parent / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # whoever waits here finds the binary made
            if not binary.exists():
                with replacing(binary) as made:
                    run_command([*compiler, source, *options, "-o", made], timeout)
                    if source.read_bytes() != text:
                        raise LibtorchError(f"{source} changed while it was compiled; build again")
    except OSError as error:
        raise LibtorchError(
            f"cannot build in {folder}: {error}. Set TORCH_EXTENSIONS_DIR to a writable folder"
        ) from error
    return binary
