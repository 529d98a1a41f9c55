"""The NVIDIA driver and its cards, asked through libcuda and without torch."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable

from .channel import step, tell

_CAPABILITY = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR


def _ask(function: Callable[..., int], *arguments: int) -> int:
    answer = ctypes.c_int()
    function(ctypes.byref(answer), *arguments)
    return answer.value


def _card(cuda: ctypes.CDLL, index: int) -> dict[str, object]:
    device, name = _ask(cuda.cuDeviceGet, index), ctypes.create_string_buffer(200)
    cuda.cuDeviceGetName(name, len(name), device)
    major, minor = (_ask(cuda.cuDeviceGetAttribute, key, device) for key in _CAPABILITY)
    return {"name": name.value.decode(errors="replace"), "arch": 10 * major + minor}


def examine() -> None:
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        tell(installed=False)
        return
    tell(installed=True)
    with step("devices"):
        version = _ask(cuda.cuDriverGetVersion)
        tell(cuda=f"{version // 1000}.{version % 1000 // 10}")
        status = cuda.cuInit(0)
        tell(status=status)
        count = 0 if status else _ask(cuda.cuDeviceGetCount)
        tell(gpus=[_card(cuda, index) for index in range(count)])
