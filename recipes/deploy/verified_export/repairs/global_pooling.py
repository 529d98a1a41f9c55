"""`F.avg_pool2d(x, x.shape[2:])` asks for a kernel that follows the input, and ONNX has none."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

_POOLS: dict[object, tuple[Any, int]] = {
    getattr(F, f"{kind}_pool{rank}d"): (reduce, rank)
    for kind, reduce in (("avg", torch.mean), ("max", torch.amax))
    for rank in (1, 2, 3)
}


class GlobalPooling(TorchFunctionMode):
    """Turns a pool whose kernel is its input's dynamic size into a reduction over those axes."""

    replaced = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _POOLS:
            reduce, rank = _POOLS[func]
            named = dict(zip(("input", "kernel_size", "stride", "padding"), args, strict=False))
            named |= kwargs
            x, kernel = named["input"], named["kernel_size"]
            kernel = list(kernel) if isinstance(kernel, Sequence) else [kernel] * rank
            plain = named.get("padding", 0) == 0 and not named.get("divisor_override")
            dynamic = not all(type(size) is int for size in kernel)
            if plain and dynamic and kernel == list(x.shape[-rank:]):
                self.replaced += 1
                return reduce(x, tuple(range(x.dim() - rank, x.dim())), keepdim=True)
        return func(*args, **kwargs)
