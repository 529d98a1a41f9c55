"""What a reference has answered, kept so that nothing is computed twice."""

import hashlib
import os
import tempfile
import weakref
from collections.abc import Callable, Hashable
from functools import cached_property, partial
from typing import IO, Any, TypeVar

import torch

from .trees import tensors_in

MEMORY_BYTES, DISK_BYTES = 50_000_000, 2_000_000_000
Entry = TypeVar("Entry")


def bytes_in(tree: Any) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors_in(tree))


def digest_of(tree: Any) -> bytes:
    """A digest of the shapes, types and bits of all the nested tensors."""
    digest = hashlib.sha1()
    for tensor in tensors_in(tree):
        plain = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
        flat = plain.resolve_conj().cpu().flatten().clone(memory_format=torch.contiguous_format)
        digest.update(f"{tensor.shape}{tensor.dtype}".encode())
        digest.update(flat.view(torch.uint8).numpy().data)
    return digest.digest()


class Recording:
    """Entries of tensors, which are added and never changed.

    The first 50 MB stay in memory, and the next 2 GB go to a temporary file that ends with this
    object. What comes later is made anew each time.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, Callable[[], Any]] = {}
        self._in_memory = self._on_disk = 0

    @cached_property
    def _file(self) -> IO[bytes]:
        """It has no name, so that even a killed run leaves nothing behind."""
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def entry(self, key: Hashable, make: Callable[[], Entry]) -> Entry:
        """What `make` returned when `key` was first asked for."""
        if key in self._entries:
            known: Entry = self._entries[key]()
            return known
        size = bytes_in(value := make())
        if self._in_memory + size <= MEMORY_BYTES:
            self._entries[key], self._in_memory = lambda: value, self._in_memory + size
        elif self._on_disk + size <= DISK_BYTES:
            try:
                start = self._file.seek(0, os.SEEK_END)
                torch.save(value, self._file, _use_new_zipfile_serialization=False)
                self._entries[key] = partial(_read, self._file, start)
                self._on_disk += size
            except (OSError, RuntimeError):  # a full disk only costs time
                self._on_disk = DISK_BYTES
        return value


def _read(file: IO[bytes], start: int) -> Any:
    file.seek(start)
    return torch.load(file, weights_only=False)  # only this process wrote to it
