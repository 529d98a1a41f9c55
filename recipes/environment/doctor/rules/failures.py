"""Explain each step of a probe that raised, crashed or hung."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ..child import MISSING_LIBRARY
from ..probes import PROBES
from ..tables import TABLES, version_of
from ..wheels import wheel_for
from .findings import brief, finding


def _explain(facts: Mapping[str, Any], probe: str, step: str) -> dict[str, str]:
    """The finding for one failed step."""
    system, failure = facts["system"], facts[probe]["failures"][step]
    how, text = failure["how"], failure["text"]
    said = f"{step} {'ran out of time' if how == 'slow' else how}: {brief(failure)}"
    package = "torchvision" if step == "torchvision" else probe
    if package == "onnxruntime" and "onnxruntime-gpu" in system.get("packages", {}):
        package = "onnxruntime-gpu"
    reinstall = f"pip install --force-reinstall {package}"
    if how == "slow":
        fix = "The rest of this probe is unknown. Run again, or add: --time-limit 60"
        return finding("probe-incomplete", "warning", "doctor", said, fix)
    if probe in ("system", "toolkit"):
        fix = "Run `nvcc --version` by hand." if probe == "toolkit" else "Check it by hand."
        return finding("probe-incomplete", "warning", "doctor", said, fix)
    if probe == "driver":
        fix = "Run nvidia-smi. If it fails too, reboot, and then reinstall the NVIDIA driver."
        return finding("cuda-not-available", "error", "doctor", said, fix)
    if text.startswith("SIGILL"):
        forced = system.get("variables", {}).get("ATEN_CPU_CAPABILITY", "default")
        fix = "Find the library with the illegal_instruction recipe, and build it on this CPU."
        if forced != "default" and probe == "torch":
            fix = f"Unset ATEN_CPU_CAPABILITY, which forces {forced}. If that fails: {fix}"
        return finding("illegal-instruction", "error", "illegal_instruction", said, fix)
    if needed := re.search(r"((?:GLIBCXX|CXXABI)_[\d.]+)' not found", text):
        fix = (
            f"The libstdc++ that is found first lacks {needed[1]}. Take its folder off "
            "LD_LIBRARY_PATH, or update it: conda install -c conda-forge libstdcxx-ng, or your "
            "system's libstdc++ package."
        )
        return finding("libstdcxx-version", "error", "shared_libraries", said, fix)
    if library := re.search(MISSING_LIBRARY, text):
        cuda = re.match(r"lib(cu(?!rl|ps)|nv|nccl|npp|\w+_cuda)", library[1])
        fix = (
            f"{reinstall} brings the libraries that its wheel declares. If {library[1]} is on "
            "this machine, add its folder to LD_LIBRARY_PATH before Python starts."
        )
        id = "missing-cuda-library" if cuda else "missing-library"
        return finding(id, "error", "shared_libraries", said, fix)
    if how == "hung":
        watch = f"import faulthandler; faulthandler.dump_traceback_later(20); import {probe}"
        fix = f'See where it waits: python -c "{watch}". On a slow disk, raise --time-limit.'
        return finding("probe-hung", "error", "doctor", said, fix)
    if "out of memory" in text:
        fix = "Find what holds the GPU's memory with nvidia-smi, and run again."
        return finding("cuda-oom", "warning", "gpu_memory", said, fix)
    if step == "torchvision":
        version = facts["torch"].get("version", "")
        pair = TABLES["torchvision"]["rows"].get(".".join(map(str, version_of(version))))
        wanted = f'"torch=={version.partition("+")[0]}" "torchvision=={pair}.*"'
        fix = "Install both from one index, in one command: pip install --force-reinstall "
        fix += wanted if pair else "torch torchvision"
        have = system.get("packages", {}).get("torchvision", "")
        said = f"torchvision {have} does not work with torch {version}. {said}"
        return finding("torchvision-mismatch", "error", "doctor", said, fix)
    if step == "cuDNN":
        fix = f"Take any other cuDNN off LD_LIBRARY_PATH: the wheel has its own. Else: {reinstall}"
        return finding("cudnn-broken", "error", "cuda_versions", said, fix)
    if "no kernel image" in text:
        return finding("cuda-arch", "error", "cuda_versions", said, wheel_for(facts))
    if step in ("CUDA", "GPU kernel"):
        fix = f"Check that nvidia-smi works, and reboot if it does not. Else: {wheel_for(facts)}"
        return finding("cuda-not-available", "error", "doctor", said, fix)
    fix = f"{reinstall}, best in a new virtual environment."
    return finding("package-broken", "error", "doctor", said, fix)


def check(facts: Mapping[str, Any]) -> Iterator[dict[str, str]]:
    for probe in PROBES:
        failures = facts[probe].get("failures", {})
        for step, failure in failures.items():
            of_cuda = "CUDAExecutionProvider" in facts[probe].get("listed", [])
            follows = step == "cuDNN" and "GPU kernel" in failures
            if failure["how"] != "raised" or not (of_cuda or follows):  # those are judged elsewhere
                yield _explain(facts, probe, step)
