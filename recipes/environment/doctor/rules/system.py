"""Too little shared memory, and a CPU that lacks common instructions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from .findings import finding


def check(facts: Mapping[str, Any]) -> Iterator[dict[str, str]]:
    system = facts["system"]
    free, flags = system.get("shm_free_mib"), system.get("cpu_flags")
    if free is not None and free < 512:
        message = f"/dev/shm has {free} MiB free, and DataLoader workers pass batches through it."
        fix = "Start Docker with --shm-size=8g or --ipc=host, or set num_workers=0."
        yield finding("worker-died", "warning", "dataloader", message, fix)
    if flags and system.get("machine") == "x86_64" and "avx2" not in flags:
        message = "This CPU has no AVX2, which some compiled packages take for granted."
        fix = "In a virtual machine, pass the host's CPU through. Else build what crashes here."
        yield finding("illegal-instruction", "info", "illegal_instruction", message, fix)
