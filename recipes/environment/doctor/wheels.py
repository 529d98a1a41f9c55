"""Which GPUs a build runs on, and which wheel to install for a machine's cards."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from .tables import TABLES, version_of


def covers(archs: Sequence[str], gpu: int) -> str | None:
    """How a build for `archs`, such as ["sm_80", "compute_90"], runs on architecture `gpu` (86).

    "SASS" is ready machine code, "PTX" is compiled by the driver, and None does not run.
    """
    ways = set()
    for kind, digits, suffix in re.findall(r"(sm|compute)_(\d+)([af]?)", " ".join(archs)):
        built = int(digits)
        any_later = kind == "compute" and not suffix
        fits = built <= gpu and (any_later or built // 10 == gpu // 10)
        if built == gpu or (fits and suffix != "a"):
            ways.add("SASS" if kind == "sm" else "PTX")
    return max(ways, default=None)


def wheel_for(facts: Mapping[str, Any]) -> str:
    """The newest wheel that covers every card, if possible one that the driver runs as it is."""
    table, gpus = TABLES["wheels"], facts["driver"].get("gpus", [])
    machine = facts["system"].get("machine", "").replace("AMD64", "x86_64")
    fitting = [
        cuda
        for cuda, built in table["rows"].items()
        if all(covers([f"sm_{n}" for n in built.get(machine, [])], gpu["arch"]) for gpu in gpus)
    ]
    if not fitting:
        return (
            f"Which wheel covers this is unknown: none of torch {table['torch']} does. See "
            "https://pytorch.org/get-started/locally/, or build with TORCH_CUDA_ARCH_LIST set."
        )
    driver = version_of(facts["driver"].get("cuda"))
    ready = [cuda for cuda in fitting if version_of(cuda) <= driver]
    cuda = ready[-1] if ready else fitting[0]
    command = (
        f'pip install --force-reinstall "torch=={table["torch"]}.*" torchvision '
        f"--index-url https://download.pytorch.org/whl/cu{cuda.replace('.', '')}"
    )
    if version_of(cuda)[:1] <= driver[:1]:
        return command
    oldest = TABLES["driver"]["rows"][cuda.partition(".")[0]]
    return f"Update the NVIDIA driver to {oldest} or later, then: {command}"
