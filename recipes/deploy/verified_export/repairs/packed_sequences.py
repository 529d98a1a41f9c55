"""`pad_packed_sequence` stops at the longest sequence; its legacy export keeps every step."""

import sys
import traceback
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class TrimmedSequences(TorchFunctionMode):
    """Cuts an unpacked sequence to its longest member, unless `total_length` was given."""

    replaced = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") != "_pad_packed_sequence":
            return result
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        caller = next((f for f in frames if f.f_code.co_name == "pad_packed_sequence"), None)
        if caller is None or caller.f_locals.get("total_length") is not None:
            return result
        self.replaced += 1
        padded, lengths = result
        steps = torch.arange(lengths.max())
        return padded.index_select(int(caller.f_locals["batch_first"]), steps), lengths
