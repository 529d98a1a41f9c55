"""Let a large model and its file take turns in memory."""

import ctypes
import mmap
import tempfile
import weakref

import psutil
import torch
from torch import nn

PAGED_BYTES = 900_000_000
_mapped = weakref.WeakSet[mmap.mmap]()


def make_room() -> None:
    """Hand back to the system what has been freed, and the weights that `page_out` has on disk."""
    if psutil.LINUX:
        for data in _mapped:
            data.madvise(mmap.MADV_DONTNEED)
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # only glibc has it, and needs it


def page_out(model: nn.Module) -> None:
    """Move the weights of `model` to disk, if they hold about a gigabyte of memory or more.

    They keep their values and are mapped from a temporary file, so they can leave the memory while
    a runtime works, and come back when the model runs. A weight that is a part of a larger tensor
    stays where it is.
    """
    plain = (w for w in model.parameters() if w.is_cpu and w.layout == torch.strided and w.numel())
    whole = (w for w in plain if w.is_contiguous() and w.nbytes == w.untyped_storage().nbytes())
    weights = [weight for weight in whole if type(weight) is nn.Parameter]
    size, used = sum(weight.nbytes for weight in weights), psutil.Process().memory_info()
    if size < PAGED_BYTES or used.rss - getattr(used, "shared", 0) < size:  # mapped already
        return
    starts: dict[int, int] = {}
    with tempfile.TemporaryFile() as file:
        for weight in weights:
            if weight.data_ptr() not in starts:
                starts[weight.data_ptr()] = file.tell()
                file.write(weight.detach().flatten().view(torch.uint8).numpy().data)
                file.write(bytes(-file.tell() % mmap.PAGESIZE))
        file.flush()
        _mapped.add(data := mmap.mmap(file.fileno(), 0))
    for weight, start in [(weight, starts[weight.data_ptr()]) for weight in weights]:
        mapped = torch.frombuffer(data, dtype=weight.dtype, count=weight.numel(), offset=start)
        weight.data = mapped.view(weight.shape)
    make_room()
