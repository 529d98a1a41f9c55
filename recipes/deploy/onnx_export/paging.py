"""Make room beside a model that fills much of the memory."""

import mmap
import tempfile

import psutil
import torch
from torch import nn

LARGEST_SHARE = 1 / 3


def page_out(model: nn.Module) -> None:
    """If this process holds a third of the machine's memory, move the weights of `model` to disk.

    They keep their values and are mapped from a temporary file, so the system can drop them while
    a runtime works, and read them again when the model runs. A weight that is a part of a larger
    tensor stays where it is.
    """
    used = psutil.Process().memory_info()
    if used.rss - getattr(used, "shared", 0) < LARGEST_SHARE * psutil.virtual_memory().total:
        return
    plain = (w for w in model.parameters() if w.is_cpu and w.layout == torch.strided and w.numel())
    whole = (w for w in plain if w.is_contiguous() and w.nbytes == w.untyped_storage().nbytes())
    weights = [weight for weight in whole if type(weight) is nn.Parameter]
    starts: dict[int, int] = {}
    with tempfile.TemporaryFile() as file:
        for weight in weights:
            if weight.data_ptr() not in starts:
                starts[weight.data_ptr()] = file.tell()
                file.write(weight.detach().flatten().view(torch.uint8).numpy().data)
                file.write(bytes(-file.tell() % mmap.PAGESIZE))
        file.flush()
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) if weights else b""
    for weight, start in [(weight, starts[weight.data_ptr()]) for weight in weights]:
        mapped = torch.frombuffer(data, dtype=weight.dtype, count=weight.numel(), offset=start)
        weight.data = mapped.view(weight.shape)
