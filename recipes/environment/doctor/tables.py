"""Which versions fit together. Each table names its source and the day it was checked."""

from __future__ import annotations

import re
from typing import Any

TABLES: dict[str, dict[str, Any]] = {
    "driver": {  # CUDA's major version: the oldest driver that runs it
        "source": "https://docs.nvidia.com/deploy/cuda-compatibility/minor-version-compatibility.html",
        "checked": "2026-12-25",
        "rows": {"11": 450, "12": 525, "13": 580},
    },
    "wheels": {  # the CUDA of a Linux wheel: the architectures that it has machine code for
        "source": "PYTORCH_RELEASES_CODE_CC in torch/cuda/__init__.py of torch 2.14.1",
        "checked": "2026-12-25",
        "torch": "2.14",
        "rows": {
            "12.6": {"x86_64": [50, 60, 70, 75, 80, 86, 90], "aarch64": [80, 90]},
            "13.0": {"x86_64": [75, 80, 86, 90, 100, 120], "aarch64": [80, 90, 100, 110, 120]},
            "13.2": {"x86_64": [75, 80, 86, 90, 100, 120], "aarch64": [80, 90, 100, 110, 120]},
        },
    },
    "torchvision": {  # torch: its torchvision
        "source": "the README and requirements in the wheel of torchvision 0.29.1",
        "checked": "2026-12-25",
        "rows": {
            **{f"1.{minor}": f"0.{minor + 1}" for minor in range(4, 14)},
            **{f"2.{minor}": f"0.{minor + 15}" for minor in range(15)},
        },
    },
    "onnxruntime": {  # the first and last onnxruntime-gpu on PyPI, their CUDA and their cuDNN
        "source": "https://onnxruntime.ai/docs/execution-providers/CUDA-ExecutionProvider.html; "
        "from 1.21 on, the requirements of the wheels of 1.21, 1.26, 1.27, 1.31 and 1.32",
        "checked": "2026-12-25",
        "rows": [
            ["1.0", "1.1", "10.0", "7"],
            ["1.2", "1.4", "10.1", "7"],
            ["1.5", "1.6", "10.2", "8"],
            ["1.7", "1.8", "11.0", "8"],
            ["1.9", "1.12", "11.4", "8"],
            ["1.13", "1.14", "11.6", "8"],
            ["1.15", "1.18", "11.8", "8"],
            ["1.19", "1.26", "12.x", "9"],
            ["1.27", "1.32", "13.0", "9"],
        ],
    },
}


def version_of(text: str | None) -> tuple[int, ...]:
    """The major and minor number, for comparing: "2.6.0+cu124" gives (2, 6)."""
    return tuple(int(number) for number in re.findall(r"\d+", text or "")[:2])
