"""Load the kernels for a kind of device: those that pip built, or else those in the cache."""

import ctypes
import os
import shutil
import threading
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch

from .cache import cached_library, library_name
from .sources import FOLDER, NAMESPACE
from .toolchain import BuildError

__all__ = ["Kernels", "load_kernels", "prebuild"]

_PREBUILT = FOLDER / "prebuilt"
# Kept on the operators' namespace, which equal copies of this package share.
_shared = vars(getattr(torch.ops, NAMESPACE))
_loaded: dict[str, "Kernels"] = _shared.setdefault("_loaded", {})
_loading: threading.Lock = _shared.setdefault("_loading", threading.Lock())


@dataclass(frozen=True)
class Kernels:
    """The compiled kernels that are in use on one kind of device, and their `library` file."""

    namespace: str
    """The operators are `torch.ops.<namespace>.interpolate` and its two gradients."""
    library: Path
    instruction_set: str
    """avx2, baseline or cuda."""


def load_kernels(device: str | torch.device = "cpu") -> Kernels:
    """Build and load the kernels now, as the first call would, and say which are in use.

    Raises ValueError unless `device` is a CPU or a CUDA device, and BuildError if they cannot be
    built or loaded.
    """
    device_type = torch.device(device).type
    if device_type not in ("cpu", "cuda"):
        raise ValueError(f"there are kernels for cpu and cuda, not {device_type}")
    with _loading:
        if device_type not in _loaded:
            _loaded[device_type] = _load(_prebuilt(device_type) or cached_library(device_type))
        return _loaded[device_type]


def _prebuilt(device_type: str) -> Path | None:
    if (library := _PREBUILT / library_name(device_type)).exists():
        return library
    if any(_PREBUILT.glob(f"*-{device_type}-*.so")):
        warnings.warn(
            f"The kernels in {_PREBUILT} were built for another torch, platform or source. "
            f"Using a build for torch {torch.__version__} from the cache instead.",
            stacklevel=3,
        )
    return None


def _load(library: Path) -> Kernels:
    try:
        describe = ctypes.CDLL(str(library)).trilinear_instruction_set  # loading registers them
    except OSError as error:
        raise BuildError(f"{error}. Delete {library}, and it will be built again.") from error
    describe.restype = ctypes.c_char_p
    return Kernels(NAMESPACE, library, describe().decode())


def prebuild() -> None:
    """For setup.py: put the libraries inside the package, where they need no compiler."""
    shutil.rmtree(_PREBUILT, ignore_errors=True)
    _PREBUILT.mkdir()
    shutil.copy(cached_library("cpu"), _PREBUILT)
    named_gpus = bool(os.environ.get("TORCH_CUDA_ARCH_LIST"))
    if torch.version.cuda and (named_gpus or torch.cuda.is_available()):
        try:
            shutil.copy(cached_library("cuda"), _PREBUILT)
        except BuildError as error:
            if named_gpus:
                raise
            warnings.warn(f"The CUDA kernels are left to first use. {error}", stacklevel=2)
