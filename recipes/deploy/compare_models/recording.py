"""What a reference has answered, kept so that nothing is computed twice."""

import hashlib
import tempfile
from collections.abc import Callable, Hashable
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch

from .trees import tensors_in

MEMORY_BYTES, DISK_BYTES = 50_000_000, 2_000_000_000
Entry = TypeVar("Entry")


def bytes_in(tree: Any) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors_in(tree))


def digest_of(tree: Any) -> bytes:
    """Equal for the tensors in one `tree` and another only if their shapes, types and bits are."""
    digest = hashlib.sha1()
    for tensor in tensors_in(tree):
        plain = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
        flat = plain.resolve_conj().cpu().flatten().clone(memory_format=torch.contiguous_format)
        digest.update(f"{tensor.shape}{tensor.dtype}".encode())
        digest.update(flat.view(torch.uint8).numpy().data)
    return digest.digest()


class Recording:
    """Entries of tensors, which are added and never changed.

    The first 50 MB stay in memory, and the next 2 GB go to a temporary folder that ends with this
    object. What comes later is made anew each time.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, Callable[[], Any]] = {}
        self._in_memory = self._on_disk = 0

    @cached_property
    def _folder(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(ignore_cleanup_errors=True)

    def entry(self, key: Hashable, make: Callable[[], Entry]) -> Entry:
        """What `make` returned when `key` was first asked for."""
        if key in self._entries:
            known: Entry = self._entries[key]()
            return known
        size = bytes_in(value := make())
        if self._in_memory + size <= MEMORY_BYTES:
            self._entries[key], self._in_memory = lambda: value, self._in_memory + size
        elif self._on_disk + size <= DISK_BYTES:
            file = Path(self._folder.name, str(len(self._entries)))
            try:
                torch.save(value, file)
            except (OSError, RuntimeError):  # a full disk only costs time
                file.unlink(missing_ok=True)
                self._on_disk = DISK_BYTES
                return value
            self._entries[key] = lambda: torch.load(file, weights_only=False)
            self._on_disk += size
        return value
