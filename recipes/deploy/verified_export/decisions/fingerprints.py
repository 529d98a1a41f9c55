"""A digest of what a run computes, which is equal for two runs only if their traces would be."""

import hashlib
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ...compare_models import digest_of
from .origins import Origins, operands_in
from .untraced import untraced


class Fingerprint:
    def __init__(self, origins: Origins) -> None:
        self._origins, self._digest, self._count = origins, hashlib.sha256(), 0
        self._names: Any = WeakIdKeyDictionary()

    def _name(self, tensor: Tensor) -> object:
        if tensor in self._names or self._origins.of(tensor):
            self._count += tensor not in self._names
            return self._names.setdefault(tensor, self._count)
        with untraced():
            if isinstance(tensor, nn.Parameter):  # copies of the model share their weights
                return "weight", tensor.data_ptr(), tuple(tensor.shape)
            return digest_of(tensor)

    def _described(self, value: Any) -> object:
        if isinstance(value, Tensor):
            return self._name(value)
        if isinstance(value, dict):
            return self._described(list(value.items()))
        if isinstance(value, slice):
            return self._described([value.start, value.stop, value.step])
        return list(map(self._described, value)) if isinstance(value, tuple | list) else value

    def add(self, step: object, arguments: Any, result: Any = None) -> None:
        described = step, self._described(arguments), list(map(self._name, operands_in(result)))
        self._digest.update(repr(described).encode())

    def __str__(self) -> str:
        return self._digest.hexdigest()
