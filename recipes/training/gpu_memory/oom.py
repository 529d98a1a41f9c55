"""Read the numbers in "CUDA out of memory", as PyTorch has worded it since 1.0."""

import re
from dataclasses import dataclass

_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
_SIZE = rf"(\d{{1,12}}(?:\.\d+)?) ?({'|'.join(_UNITS)})"
_CONTEXT = 2**30
"""About the most that a process's own CUDA context and libraries take."""
_ADVICE = {
    "one huge tensor": "One tensor is larger than the GPU. Look at its shape: a broadcast, or "
    "attention over a long input.",
    "memory was free": "The request would have fitted. Look for a process that peaked at that "
    "moment, a memory cap, or a build of PyTorch that is older than the GPU.",
    "other processes": "Others hold enough to matter. Find them with nvidia-smi, or pick another "
    "GPU with CUDA_VISIBLE_DEVICES.",
    "fragmentation": "The cache has room, but in pieces. Start Python with "
    "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
    "too much in use": "Your tensors fill the GPU. Accumulate smaller batches, checkpoint, or "
    "use autocast; if memory grows with each step, look for a stored loss.",
}


@dataclass(frozen=True)
class OomReading:
    """Sizes are in bytes. `tensors`, `cached`, `outside` and `free` add up to about `capacity`."""

    requested: int
    capacity: int
    tensors: int
    cached: int
    """Held by PyTorch and not in use."""
    free: int

    @property
    def outside(self) -> int:
        """Other processes, and this one's CUDA context."""
        return max(self.capacity - self.tensors - self.cached - self.free, 0)

    @property
    def cause(self) -> str:
        """The likeliest reason, in a few words such as "fragmentation" or "other processes"."""
        shortfall = self.requested - self.free
        if self.requested > self.capacity:
            return "one huge tensor"
        if shortfall < -20 * 2**20:  # the allocator rounds a request up, to 20 MiB at most
            return "memory was free"
        # A small cache or neighbour can cover this one request, and the next one would fail.
        enough = max(shortfall, self.capacity / 10)
        if self.outside - _CONTEXT >= enough:
            return "other processes"
        return "fragmentation" if self.cached >= enough else "too much in use"

    @property
    def advice(self) -> str:
        """What to do about that cause."""
        return _ADVICE[self.cause]


def read_oom(message: str) -> OomReading:
    """The first out-of-memory report in `message`, which may be wrapped or part of a log.

    Raises ValueError unless it has the requested, total, allocated, reserved and free sizes.
    """
    _, _, text = " ".join(message.split()).partition("Tried to allocate")
    text = text.partition("Tried to allocate")[0]

    def size(*wordings: str) -> int | None:
        matches = (re.search(wording.format(_SIZE), text) for wording in wordings)
        return next((round(float(m[1]) * _UNITS[m[2]]) for m in matches if m), None)

    requested = size("^ ?{}")
    capacity = size("total capaci?ty of {}", "{} total capacity")
    tensors = size("{} is allocated by PyTorch", "{} already allocated")
    free = size("{} (?:is )?free")
    cached = size("{} is reserved by PyTorch but unallocated", "{} cached")
    if (reserved := size("{} reserved in total")) is not None and tensors is not None:
        cached = max(reserved - tensors, 0)
    if requested is None or capacity is None or tensors is None or cached is None or free is None:
        raise ValueError(
            'this is not a whole "CUDA out of memory. Tried to allocate ..." message, with its '
            "total, allocated, reserved and free sizes"
        )
    return OomReading(requested, capacity, tensors, cached, free)
