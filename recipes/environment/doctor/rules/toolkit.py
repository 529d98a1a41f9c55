"""Whether the CUDA toolkit can build extensions for this torch and these cards."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ..tables import version_of
from .findings import finding


def check(facts: Mapping[str, Any]) -> Iterator[dict[str, str]]:
    toolkit, cuda = facts["toolkit"], facts["torch"].get("cuda")
    if not cuda or "home" not in toolkit:
        return
    gpus, nvcc = facts["driver"].get("gpus", []), toolkit.get("cuda")
    severity, only = "warning" if gpus else "info", "This matters only for building extensions."
    fix = f"Set CUDA_HOME to the root of a CUDA {cuda} toolkit, and put its bin first on the PATH."
    if not (toolkit["has_nvcc"] and toolkit["has_headers"]):
        lack = "include/cuda_runtime.h" if toolkit["has_nvcc"] else "bin/nvcc"
        message = f"The folder that torch takes for the CUDA toolkit has no {lack}. {only}"
        yield finding("cuda-home", severity, "cuda_versions", message, fix)
    elif nvcc and toolkit.get("cuda_on_path", nvcc) != nvcc:
        message = f"nvcc is {nvcc} in CUDA_HOME, and {toolkit['cuda_on_path']} on the PATH. {only}"
        yield finding("cuda-home", "info", "cuda_versions", message, fix)
    if nvcc and version_of(nvcc)[0] != version_of(cuda)[0]:
        message = f"nvcc is CUDA {nvcc}, and torch is built for {cuda}. {only}"
        yield finding("extension-cuda-mismatch", severity, "cuda_extension", message, fix)
    known = toolkit.get("archs")
    for arch in sorted({gpu["arch"] for gpu in gpus} - set(known)) if known else []:
        message = f"nvcc {nvcc} cannot compile for sm_{arch}. {only}"
        fix = "Install an older toolkit, and a torch for the same CUDA."
        if older := [one for one in known if one < arch]:
            ptx = f"{max(older) / 10:.1f}+PTX"
            fix = f"Install a newer toolkit, or build with TORCH_CUDA_ARCH_LIST={ptx}."
        yield finding("cuda-arch", "warning", "cuda_versions", message, fix)
