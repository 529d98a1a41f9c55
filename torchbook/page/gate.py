"""The one way for a cell to depend on a GPU, a program, a package or a download."""

import importlib.util
import os
import shutil
import sys
import warnings
from pathlib import Path

from torchbook.page.output import emit

# The hub's client imports tqdm, which asks for notebook widgets that no page uses.
warnings.filterwarnings("ignore", "IProgress not found")


def _gpu_lack(count: int) -> str | None:
    import torch

    if not torch.cuda.is_available():
        return "needs a GPU"
    return f"needs a GPU for each of {count} ranks" if torch.cuda.device_count() < count else None


def _cuda_provider_lack() -> str | None:
    if missing := _gpu_lack(1) or _package_lack("onnxruntime"):
        return missing
    listed = importlib.import_module("onnxruntime").get_available_providers()
    return None if "CUDAExecutionProvider" in listed else "needs a GPU build of ONNX Runtime"


def _cuda_build_lack() -> str | None:
    import torch

    return None if torch.version.cuda else "needs a build of torch with CUDA"


def _package_lack(name: str) -> str | None:
    if importlib.util.find_spec(name):
        return None
    if name == "onnxruntime":
        return "needs ONNX Runtime: pip install onnxruntime, or onnxruntime-gpu for CUDA"
    return f"needs the Python package {name}"


def _download_lack(address: str) -> str | None:
    if missing := _package_lack("huggingface_hub"):
        return missing
    hub = importlib.import_module("huggingface_hub")
    owner, name, file = address.split("/", 2)
    if isinstance(hub.try_to_load_from_cache(f"{owner}/{name}", file), str):
        return None
    try:
        hub.hf_hub_download(f"{owner}/{name}", file)
    except Exception as error:  # the hub's errors come from several libraries
        return f"needs {owner}/{name} from Hugging Face, and got {type(error).__name__}"
    return None


def _program_lack(name: str) -> str | None:
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    return None if shutil.which(name, path=path) else f"needs the program {name}"


def lack(need: str) -> str | None:
    """Why a need of `can_run` is not met, or None if it is."""
    match need.partition(":"):
        case "gpu", _, "onnxruntime":
            return _cuda_provider_lack()
        case "gpu", _, count:
            return _gpu_lack(int(count or 1))
        case "cuda-build", _, _:
            return _cuda_build_lack()
        case "python", ":", name:
            return _package_lack(name)
        case "hub", ":", address:
            return _download_lack(address)
        case _:
            return _program_lack(need)


def can_run(what: str, *needs: str) -> bool:
    """Whether every need is met. If one is not, say so, and record it for the test summary.

    A need is "gpu", "gpu:COUNT", "gpu:onnxruntime", "cuda-build" (of torch),
    "python:PACKAGE", "hub:OWNER/MODEL/FILE" or a program's name.
    """
    for need in needs:
        if why := lack(need):
            emit(
                {
                    "text/markdown": f"> **Not run:** {what} ({why}).",
                    "text/plain": f"Not run: {what} ({why}).",
                },
                not_run={"what": what, "need": need, "why": why},
            )
            return False
    return True
