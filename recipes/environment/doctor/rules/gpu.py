"""Why torch does not use the GPU, or has no code for it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ..tables import TABLES, version_of
from ..wheels import covers, wheel_for
from .findings import finding

_OTHER_LIBCUDA = (
    "Take any cuda/compat folder off LD_LIBRARY_PATH and out of /etc/ld.so.conf.d, or update the "
    "host's driver to the container's CUDA. If the driver was just updated, reboot."
)
_CUINIT_FIXES = {  # the statuses are described in cuda.h
    802: "A service of the driver is not running. On a machine with NVSwitches, start "
    "nvidia-fabricmanager, in the driver's own version.",
    803: f"libcuda and the kernel's driver differ in version. {_OTHER_LIBCUDA}",
    804: f"This card cannot use a libcuda that is newer than the kernel's driver. {_OTHER_LIBCUDA}",
}


def check(facts: Mapping[str, Any]) -> Iterator[dict[str, str]]:
    system, driver, torch = facts["system"], facts["driver"], facts["torch"]
    if torch.get("installed") is False:
        fix = "Activate the environment that has it, or: pip install torch"
        yield finding("torch-missing", "warning", "doctor", "This Python has no torch.", fix)
    if "available" not in torch or torch.get("hip") or driver.get("failures"):
        return

    def unavailable(severity: str, message: str, fix: str) -> dict[str, str]:
        return finding("cuda-not-available", severity, "doctor", message, fix)

    gpus, cuda, status = driver.get("gpus", []), torch.get("cuda"), driver.get("status")
    visible = system.get("variables", {}).get("CUDA_VISIBLE_DEVICES")
    if torch["available"]:
        for index, gpu in enumerate(gpus if torch.get("archs") else []):
            ran = index == 0 and torch.get("kernel_ran")
            if not ran and not covers(torch["archs"], gpu["arch"]):
                message = f"{gpu['name']} is sm_{gpu['arch']}, and torch {torch['version']} "
                message += f"has code for {' '.join(torch['archs'])} only."
                yield finding("cuda-arch", "error", "cuda_versions", message, wheel_for(facts))
    elif gpus and not cuda:
        message = f"There is a {gpus[0]['name']}, but this torch is built without CUDA."
        yield unavailable("warning", message, wheel_for(facts))
    elif gpus and version_of(driver["cuda"])[:1] < version_of(cuda)[:1]:
        oldest = TABLES["driver"]["rows"].get(str(version_of(cuda)[0]))
        newer = f"{oldest} or later" if oldest else f"one for CUDA {cuda}"
        message = f"torch is built for CUDA {cuda}, and the driver goes up to {driver['cuda']}."
        fix = f"Update the driver to {newer}. Or change the wheel: {wheel_for(facts)}"
        yield unavailable("error", message, fix)
    elif gpus:
        message = f"The driver sees a {gpus[0]['name']}, and torch does not."
        yield unavailable("error", message, wheel_for(facts))
    elif visible is not None and status in (100, 101):  # no device, invalid device
        message = f"CUDA_VISIBLE_DEVICES={visible!r} leaves no GPU."
        yield unavailable("info", message, "Unset it to use a GPU.")
    elif status not in (None, 0, 34, 100):  # 34 is the toolkit's stub of the driver
        message = f"The NVIDIA driver does not start: cuInit returns {status}."
        fix = "Reboot, as is needed after a driver update. If nvidia-smi still fails, reinstall it."
        fix = _CUINIT_FIXES.get(status, fix)
        yield unavailable("error" if system.get("nvidia_cards") else "warning", message, fix)
    elif system.get("nvidia_cards"):
        fix = "Install the NVIDIA driver. In Docker, start the container with --gpus all."
        yield unavailable("warning", "There is an NVIDIA card, and no driver reaches it.", fix)
    else:
        fix = "Nothing to fix. Load checkpoints from a GPU with map_location='cpu'."
        yield unavailable("info", "There is no NVIDIA GPU, so torch does not use CUDA.", fix)
