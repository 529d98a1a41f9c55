"""Import torch, and run one kernel each on the CPU, the GPU, cuDNN and torchvision."""

from __future__ import annotations

from types import ModuleType

from .channel import installed, step, tell


def _try_kernels(torch: ModuleType) -> None:
    gpu = False
    with step("CPU kernels"):
        (torch.ones(64, 64) @ torch.ones(64, 64)).sigmoid()
    with step("CUDA"):
        flags = getattr(torch._C, "_cuda_getArchFlags", str)()  # the public list needs a GPU
        tell(archs=(flags or "").split())
        gpu = torch.cuda.is_available()
        tell(available=gpu)
    if gpu:
        with step("GPU kernel"):
            x = torch.ones(1, 1, 4, 4, device="cuda")
            tell(kernel_ran=(x + x).sum().item() == 32)
    if torch.version.cuda:
        with step("cuDNN"):
            tell(cudnn=torch.backends.cudnn.version())
            if gpu:
                torch.nn.functional.conv2d(x, x).item()
    if installed("torchvision"):
        with step("torchvision"):
            import torchvision

            torchvision.ops.nms(torch.ones(1, 4), torch.ones(1), 0.5)
            tell(torchvision=str(torchvision.__version__))


def examine() -> None:
    present, ready = installed("torch"), False
    tell(installed=present)
    if present:
        with step("import torch"):
            import torch

            tell(version=str(torch.__version__), cuda=torch.version.cuda)
            tell(hip=getattr(torch.version, "hip", None))
            ready = True
    if ready:
        _try_kernels(torch)
