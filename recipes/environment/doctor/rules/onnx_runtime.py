"""Rival ONNX Runtime packages, and a CUDA provider that is listed but not used."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ..tables import TABLES, version_of
from .findings import brief, finding


def check(facts: Mapping[str, Any]) -> Iterator[dict[str, str]]:
    ort, gpus = facts["onnxruntime"], facts["driver"].get("gpus")
    builds = r"onnxruntime(-(gpu|directml|openvino|rocm|training))?"
    rivals = [name for name in facts["system"].get("packages", {}) if re.fullmatch(builds, name)]
    if len(rivals) > 1:
        message = f"{' and '.join(rivals)} are installed, and overwrite each other's files."
        keep = "onnxruntime-gpu" if gpus else "onnxruntime"
        fix = f"pip uninstall -y {' '.join(rivals)}, then: pip install {keep}"
        yield finding("ort-both-packages", "error", "ort_session", message, fix)
    cuda, failures = "CUDAExecutionProvider", ort.get("failures", {})
    if cuda not in ort.get("listed", []) or ort.get("provider") == cuda:
        return
    if any(failure["how"] != "raised" for failure in failures.values()):
        return
    missing = ort.get("missing", {})
    first = missing.get("session")
    really = missing.get("preloaded session") if "preloaded_provider" in ort else first
    message = f"ONNX Runtime lists {cuda}, but a session gets {ort.get('provider', 'an error')}."
    message += f" The library that is really missing is {really}." if really else ""
    message += "".join(f" {brief(failure)}" for failure in list(failures.values())[-1:])
    if not gpus:
        severity, fix = "info", "Nothing to fix without a GPU. Ask for CPUExecutionProvider."
    elif ort.get("preloaded_provider") == cuda:
        severity, fix = "warning", "Call onnxruntime.preload_dlls() before making a session."
        message += f" {first or 'CUDA'} is installed, but not where the loader looks."
    else:
        severity, version = "error", version_of(ort["version"])
        rows = [r for r in TABLES["onnxruntime"]["rows"] if version_of(r[0]) <= version]
        needs = f"CUDA {ort['cuda']} and its cuDNN" if ort.get("cuda") else ""
        if not needs and rows and version <= version_of(rows[-1][1]):
            needs = f"CUDA {rows[-1][2]} and cuDNN {rows[-1][3]}"
        fix = f"This build needs {needs}." if needs else "Which CUDA this build needs is unknown."
        fix += " Install a torch for that CUDA and import it first, or from 1.21 on: "
        fix += 'pip install "onnxruntime-gpu[cuda,cudnn]", and call onnxruntime.preload_dlls().'
    yield finding("ort-cuda-provider", severity, "ort_session", message, fix)
