"""Ask for an execution provider, and find out why it did not come."""

import contextlib
import ctypes
import importlib.metadata
import io
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ..replay import import_runtime, start_session

CUDA, TENSORRT = "CUDAExecutionProvider", "TensorrtExecutionProvider"
_LIBRARIES = {CUDA: "cuda", TENSORRT: "tensorrt"}
# cuDNN may be opened only when a convolution runs.
_PROBE = """<ir_version: 8, opset_import: ["": 13]>
    g (float[1, 1, 2, 2] x) => (float[1, 1, 1, 1] y) { y = Conv(x, x) }"""


class ProviderError(RuntimeError):
    """The session would not have run where it was asked to."""


@dataclass(frozen=True)
class Provider:
    name: str
    options: Mapping[str, Any]

    @property
    def device(self) -> str:
        """Where it keeps tensors, as PyTorch would say it."""
        return f"cuda:{self.options.get('device_id', 0)}" if self.name in _LIBRARIES else "cpu"

    def chain(self) -> list[tuple[str, dict[str, Any]]]:
        """What TensorRT cannot run should go to CUDA, not to the CPU."""
        device = {"device_id": self.options.get("device_id", 0)}
        return [(self.name, dict(self.options)), *[(CUDA, device)] * (self.name == TENSORRT)]


def _lack_in_build(name: str) -> str:
    runtime, installed = import_runtime(), []
    for package in ("onnxruntime", "onnxruntime-gpu"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            installed.append(importlib.metadata.distribution(package))
    lack = f"this build of ONNX Runtime has only {', '.join(runtime.get_available_providers())}."
    if name not in _LIBRARIES:
        return lack
    if len(installed) == 2:
        lack += " onnxruntime and onnxruntime-gpu are both installed, and overwrite each other."
    return f"{lack} Run: pip uninstall onnxruntime onnxruntime-gpu; pip install onnxruntime-gpu"


def find_provider(spec: str, options: Mapping[str, Any] | None) -> Provider:
    """`spec` is a provider's name in any case, with or without its suffix, then perhaps `:GPU`."""
    runtime = import_runtime()
    found = re.fullmatch(r"(\w+?)(?:executionprovider)?(?::(\d+))?", spec.lower())
    known = {
        name.removesuffix("ExecutionProvider").lower(): name
        for name in [*runtime.get_all_providers(), *runtime.get_available_providers()]
    }
    if not found or found[1] not in known:
        raise ValueError(f"{spec!r} names no provider. Try 'cpu', 'cuda', 'cuda:1' or 'tensorrt'.")
    name = known[found[1]]
    if name not in runtime.get_available_providers():
        raise ProviderError(f"{name} is unavailable: {_lack_in_build(name)}")
    if name in _LIBRARIES:
        # Finds the CUDA libraries that pip installed. It prints guesses; `failure_of` is exact.
        with contextlib.redirect_stdout(io.StringIO()):
            runtime.preload_dlls()
    device = {"device_id": int(found[2])} if found[2] else {}
    return Provider(name, {**(options or {}), **device})


def _advice(loader_error: str) -> str:
    if "libcuda.so" in loader_error:
        return "That is the NVIDIA driver: install it, or start the container with --gpus all."
    if re.search("libnv(infer|onnxparser)", loader_error):
        return "That is TensorRT: install this major version, and put it on LD_LIBRARY_PATH."
    version = getattr(import_runtime(), "cuda_version", "")
    return f"This build is for CUDA {version}: pip install 'onnxruntime-gpu[cuda,cudnn]'"


def _loader_error(name: str) -> str | None:
    """ONNX Runtime only logs why a provider's library did not load, so ask the loader again."""
    if sys.platform != "linux" or name not in _LIBRARIES:
        return None
    folder = Path(import_runtime().__file__).with_name("capi")
    try:
        for part in ("shared", _LIBRARIES[name]):
            mode = ctypes.RTLD_GLOBAL if part == "shared" else ctypes.RTLD_LOCAL
            ctypes.CDLL(str(folder / f"libonnxruntime_providers_{part}.so"), mode)
    except OSError as error:
        return f"{error}. {_advice(str(error))}"
    return None


def failure_of(provider: Provider) -> ProviderError | None:
    """Try the provider on a model that cannot be at fault."""
    model = onnx.parser.parse_model(_PROBE).SerializeToString()
    try:
        probe = start_session(model, provider.chain(), log_severity_level=2)
        if provider.name in probe.get_providers():
            probe.run(None, {"x": np.ones((1, 1, 2, 2), np.float32)})
            return None
        cause = "ONNX Runtime fell back to the CPU, and its log on standard error says why."
    except Exception as error:  # its exceptions share no base class
        cause = " ".join(str(error).split())
    return ProviderError(f"{provider.name} did not load: {_loader_error(provider.name) or cause}")
