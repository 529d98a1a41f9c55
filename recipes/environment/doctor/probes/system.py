"""The CPU, the cards on the bus, shared memory, the installed packages and libstdc++."""

from __future__ import annotations

import ctypes
import os
import platform
import re
import sys
from importlib import metadata
from pathlib import Path

from .channel import step, tell

_VARIABLES = ["CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH", "ATEN_CPU_CAPABILITY"]
_CPU_FLAGS = r"sse4_\d|avx.*|fma|f16c|amx.*|asimd.*|sve.*"
_PACKAGES = r"torch(vision|audio)?|numpy|onnxruntime(-[a-z]+)?|nvidia-.*"
_DISPLAY_CLASS, _NVIDIA = "0x03", "0x10de"


def _read(path: str | Path) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def _platform() -> None:
    tell(python=platform.python_version(), os=sys.platform, machine=platform.machine())
    tell(variables={name: os.environ[name] for name in _VARIABLES if name in os.environ})
    flags = re.search(r"^(?:flags|Features)\s*:(.*)", _read("/proc/cpuinfo"), re.M)
    tell(cpu_flags=flags and [flag for flag in flags[1].split() if re.fullmatch(_CPU_FLAGS, flag)])
    devices = Path("/sys/bus/pci/devices").glob("*")
    cards = [device for device in devices if _read(device / "class").startswith(_DISPLAY_CLASS)]
    tell(nvidia_cards=sum(_read(card / "vendor").strip() == _NVIDIA for card in cards))
    if Path("/dev/shm").is_dir():
        shm = os.statvfs("/dev/shm")
        tell(shm_free_mib=shm.f_bavail * shm.f_frsize // 2**20 if shm.f_blocks else None)


def _packages() -> None:
    packages: dict[str, str] = {}
    for one in metadata.distributions():
        name = "".join((one.metadata.get_all("Name") or [])[:1]).lower().replace("_", "-")
        if re.fullmatch(_PACKAGES, name):
            packages.setdefault(name, one.version)
    tell(packages=dict(sorted(packages.items())))


def _libstdcxx() -> None:
    ctypes.CDLL("libstdc++.so.6")
    path = re.findall(r"/.*libstdc\+\+\.so.*", _read("/proc/self/maps"))[0]
    versions = set(re.findall(r"(GLIBCXX|CXXABI)_(\d[\d.]*\d)", _read(path)))
    newest = dict(sorted(versions, key=lambda version: [int(n) for n in version[1].split(".")]))
    tell(libstdcxx={"path": path, **newest})


def examine() -> None:
    with step("platform"):
        _platform()
    with step("packages"):
        _packages()
    if sys.platform == "linux":
        with step("libstdc++"):
            _libstdcxx()
