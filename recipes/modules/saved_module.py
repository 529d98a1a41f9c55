"""A module whose file holds its constructor's arguments beside its weights.

class Net(SavedModule):
    def __init__(self, *, classes=("cat", "dog")):
        super().__init__(classes=classes)

Net(classes=("hen", "owl")).save("net.pt")
model = Net.load("net.pt")

A plain state dict would load into a `Net()` as well, and call every hen a cat.
"""

import os
import pickle
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from ..environment.scratch_beside import replacing

__all__ = ["SavedModule"]

_FORMAT = 1


class SavedModule(nn.Module):
    """`options` are the subclass's keyword arguments: numbers, strings, None and tuples of them."""

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.options = options

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """The file appears whole or not at all. One that exists raises FileExistsError."""
        if Path(path).exists() and not overwrite:
            raise FileExistsError(f"{path} exists; pass overwrite=True to replace it")
        stored = {"format": _FORMAT, "options": self.options, "weights": self.state_dict()}
        with replacing(path) as draft:
            torch.save(stored, draft)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """The model that `save` wrote, on the CPU and in eval mode.

        A plain state dict is taken to be of the default options. Any other file raises ValueError.
        """
        try:
            stored = torch.load(path, "cpu", weights_only=True)
            if "format" not in stored:
                stored = {"format": _FORMAT, "options": {}, "weights": stored}
            if stored["format"] != _FORMAT:
                raise TypeError(f"its format is {stored['format']}, and this code reads {_FORMAT}")
            model = cls(**stored["options"])
            model.load_state_dict(stored["weights"])
        except (pickle.UnpicklingError, EOFError, LookupError, RuntimeError, TypeError) as error:
            reason = " ".join(str(error).split())[:200]
            raise ValueError(f"{path} holds no {cls.__name__}: {reason}") from None
        return model.eval()
