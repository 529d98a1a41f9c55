"""Run torch code with other rounding: in float64, or disturbed in its last digits."""

import contextlib
import math
import re
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._ops import HigherOrderOperator
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from .trees import tensors_in

TRIALS = 24
"""The most disturbed runs that are made for one input."""
_WIDER = dict.fromkeys([torch.float16, torch.bfloat16, torch.float32], torch.float64)
_WIDER[torch.complex64] = torch.complex128
_EXACT = re.compile(
    r"_?(to_copy|unsafe_(view|index|split)|nested.*|(new_)?(zeros|ones|full|empty).*|copy|clone"
    r"|cat|stack|index(_select|_put|_copy|_fill)?|gather|take|embedding|where|masked_(fill|s.*)"
    r"|scatter|.*_pad.*|flip|roll|repeat.*|tri[lu]|sort|topk|a?(max|min)(imum)?|.*max_pool.*|relu"
    r"|clamp.*|hardtanh|threshold|abs|neg|floor|ceil|round|trunc|sg?i?gn|fill|zero|im2col"
    r"|.*shuffle|upsample_nearest.*|nan_to_num|unique.*|median|kthvalue|cum(max|min)|scalar_tensor)"
)
_JUMPS = re.compile(r"floor.*|ceil|round|trunc|frac|sg?i?gn|remainder|fmod|atan2|threshold|grid_.*")
_SUMS = {"sum", "mean", "var", "std", "var_mean", "linalg_vector_norm"}
_DRIFTS = re.compile(r"linalg_vector_norm|.*avg_pool.d|_(log_)?softmax|b?mm")
"""Here torch adds one by one, and is itself up to 2% off on a flat 1080p image."""
_NORMALISES = re.compile(r"_?native_(batch|group|layer)_norm.*")
_SHORT_SUM, _LONG_SUM = 256, 16_384
"""Up to the first, a running sum drifts no further than the noise. Beyond the second, a file has
to add with more care than that, as the export's repairs do."""
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_DECIDES = {"argmax", "argmin", "searchsorted", "bucketize", "nonzero", "isin", "any", "all"}
_DECIDES |= {"equal", "histc", "count_nonzero", "_local_scalar_dense", "arange"}
_GATES = {"sigmoid", "tanh", "erf", "elu", "celu"}
_GATED = {"silu", "gelu", "mish", "softplus", "glu"}
_ARITHMETIC = {
    "_to_copy",
    "add",
    "sub",
    "rsub",
    "neg",
    "mul",
    "div",
    "log",
    "reciprocal",
    "arange",
    "clamp",
}
_RECURRENT = re.compile("rnn|lstm|gru")
_UNITS = 8
"""The noise, in units in the last place. The least, 4, exceeds the 2.3 of ONNX Runtime's tanh."""
_GATE_ERROR = 0.25
"""Times the noise this is 2.4e-7. Measured in ONNX Runtime: sigmoid 1.7e-7, and tanh 2.7e-7."""
_NOISE_PERIOD, _WIDENED_AT_ONCE = 100_003, 1_000_000


class Watcher(TorchDispatchMode):
    """Sees every ATen operator that runs, in scripted modules too."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, HigherOrderOperator):
            if func.name() != "cond":
                return func(*args, **(kwargs or {}))
            with self:  # the branch that is taken is watched like any other code
                return (args[1] if args[0] else args[2])(*args[3])
        return self.run(func, name_of(func), list(args), kwargs or {})

    def run(self, func: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


@cache
def name_of(func: Any) -> str:
    return str(func.overloadpacket.__name__).removesuffix("_")


@contextlib.contextmanager
def without_tf32(device: torch.device) -> Iterator[None]:
    """On CUDA, convolutions keep three digits by default, and a reference needs all seven.

    Torch has old switches and new ones, and reading an old one raises while the two disagree. A
    model reads them through `cudnn.flags`, so both sets are turned off.
    """
    backends: Any = torch.backends
    kernels = [backends.cudnn, backends.cudnn.conv, backends.cudnn.rnn]
    kernels += [backends.cuda.matmul, backends.mkldnn.matmul]

    def turn_off(undo: contextlib.ExitStack | None = None) -> None:
        for one in reversed(kernels):  # the first is inherited by others, which would hide theirs
            if undo:
                undo.callback(setattr, one, "fp32_precision", one.fp32_precision)
            one.fp32_precision = "ieee"

    with contextlib.ExitStack() as undo:
        if device.type == "cuda":
            turn_off(undo)
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            try:
                allowed = backends.cudnn.allow_tf32
            except RuntimeError:  # it disagrees with "ieee"
                allowed = True
            undo.callback(setattr, backends.cudnn, "allow_tf32", allowed)
            torch.set_float32_matmul_precision("highest")
            backends.cudnn.allow_tf32 = False
            turn_off()
        yield


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to(_WIDER.get(value.dtype, value.dtype))
    return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value


def _is_large(matrix: Any) -> bool:
    return (
        _is_float(matrix) and matrix.layout == torch.strided and matrix.numel() > _WIDENED_AT_ONCE
    )


class InFloat64(Watcher):
    """Widens each operator's operands as it runs, so that the weights need no second copy."""

    def run(self, func: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if func.is_view:
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            return func(args[0], *tree_map(_widened, args[1:]), **kwargs)
        if name in ("mm", "addmm") and not kwargs and _is_large(args[-1]):
            # A vocabulary's matrix in float64 would outweigh the whole model.
            *bias, x, weight = args
            width = max(_WIDENED_AT_ONCE // len(weight), 1)
            parts = [_widened(x) @ _widened(part) for part in weight.split(width, 1)]
            return torch.cat(parts, 1) + sum(map(_widened, bias))
        if name != "embedding":
            args, kwargs = tree_map(_widened, (args, kwargs))
        return tree_map(_widened, func(*args, **kwargs))


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _is_plain_float32(value: Any) -> bool:
    is_float32 = isinstance(value, Tensor) and value.dtype == torch.float32
    return is_float32 and value.layout == torch.strided and not value.is_nested


def _can_move(value: Any) -> bool:
    """Whether it holds anything but small whole numbers, as a mask of floats does."""
    if not _is_float(value) or value.layout != torch.strided or value.is_nested:
        return _is_float(value)
    return bool(((value.frac() != 0) | (value.abs() > 1e5)).any())


@lru_cache(maxsize=6)
def _noise_table(periods: int) -> Tensor:
    """Numbers between 0.5 and 1 in size. Drawing new ones would cost more than the model does."""
    noise = torch.rand(_NOISE_PERIOD, generator=torch.Generator().manual_seed(0)) - 0.5
    return (noise + noise.sign() / 2).repeat(periods)


def _running_error(rows: Tensor) -> Tensor:
    """How far the mean of each row is off, if its terms are added one by one."""
    total = torch.from_numpy(np.cumsum(rows.numpy(force=True), 1)[:, -1]).to(rows.device)
    return (total - rows.sum(1)).abs() / rows.shape[1]


def _drift(func: Any, name: str, args: list[Any], kwargs: dict[str, Any], results: Any) -> Any:
    """How far these very terms move a sum: added one by one, or by torch against float64."""
    x, result = args[0], results[0]
    if _DRIFTS.fullmatch(name):
        terms = x.numel() // max(result.numel(), 1)
        terms = x.shape[args[1]] if "softmax" in name and x.dim() else terms
        # A matrix product adds in blocks, which makes it as exact as a sum 64 times shorter.
        if (x.shape[-1] // 64 if name.endswith("mm") else terms) > _SHORT_SUM:
            wide, named = tree_map(_widened, (args, kwargs))
            return (func(*wide, **named) - result).abs().float()
    elif name in ("sum", "mean"):
        if _SHORT_SUM < (terms := x.numel() // max(result.numel(), 1)) <= _LONG_SUM:
            axes = args[1] if args[1:] and args[1] else list(range(x.dim()))
            rows = x.movedim(sorted(a % x.dim() for a in axes), list(range(-len(axes), 0)))
            error = _running_error(rows.reshape(-1, terms)).view(result.shape)
            return error * (terms if name == "sum" else 1)
    elif _NORMALISES.fullmatch(name) and (count := results[2].numel()):
        is_by_rows = "batch" not in name or len(x) == 1  # as instance norm calls it
        if is_by_rows and _SHORT_SUM < x.numel() // count <= _LONG_SUM:
            error = _running_error(x.reshape(count, -1)) * results[2].flatten()
            return error.repeat_interleave(x.numel() // count).view(x.shape)
    return 0


def _own_error(name: str, args: list[Any], result: Tensor) -> Any:
    """The size of the numbers that cancel inside one of torch's own operators."""
    if name == "_log_softmax":  # log(1 + tiny)
        return _GATE_ERROR
    if name == "gelu":  # x * (1 + erf), until erf is -1 to the last digit
        return _GATE_ERROR * args[0].abs().nan_to_num(0, 0, 0) * (args[0] > -6)
    if _RECURRENT.search(name) and result.numel() and result.dim():
        return _GATE_ERROR * result.abs().nan_to_num(0, 0, 0).amax(-1, keepdim=True)
    if "upsample" in name and args[0].numel():
        # A coordinate is rounded at the size of the axis, and a pixel may differ by the peak.
        peak = args[0].abs().amax(tuple(range(2, args[0].dim())), keepdim=True)
        return peak * max(args[0].shape[2:]) / _UNITS
    return 0


def _gate_error(name: str, args: list[Any]) -> Any:
    if name not in _GATED:
        return _GATE_ERROR
    gated = args[0].chunk(2, args[1] if args[1:] else -1)[0] if name == "glu" else args[0]
    return _GATE_ERROR * gated.abs().nan_to_num(0, 0, 0)


class Disturbed(Watcher):
    """Moves what each operator computes by a few units in the last place, and breaks ties anew.

    The first trials come in pairs with opposite noise, so that a near tie goes each way once. If it
    `approximates`, each gate is also off by a fixed amount, as in a runtime.
    """

    may_jump = met_a_gate = False

    def __init__(self, trial: int, approximates: bool = False) -> None:
        super().__init__()
        self._approximates = approximates
        self._sign = -1 if trial % 2 else 1
        self._generator = torch.Generator().manual_seed(trial // 2 if trial < 8 else trial)
        self._of_integers = WeakIdKeyDictionary()

    def _is_of_integers(self, args: list[Any]) -> bool:
        """Plain arithmetic on integers, such as a table of relative positions, is not disturbed:
        a file that rounds it another way is wrong on every input, and not by chance."""
        floats = [one for one in args if isinstance(one, Tensor) and one.dtype not in _INTEGERS]
        return all(one in self._of_integers for one in floats)

    def _noise(self, value: Any, gain: float = 1, absolute: Any = 0) -> Tensor | None:
        if isinstance(value, Tensor) and value.is_complex() and not value.is_conj():
            noise = self._noise(torch.view_as_real(value), gain, value.abs()[..., None])
            return None if noise is None else torch.view_as_complex(noise)
        if not _is_float(value) or value.layout != torch.strided or value.is_nested:
            return None
        step = torch.finfo(value.dtype).eps * (_UNITS if value.element_size() > 2 else 1)
        size: Tensor = value.abs()
        # Small whole numbers and the fillers of masks are the same in any runtime.
        if value.numel() and size.max() < 1 / step:
            size *= size.frac().sign_()
        else:
            size.masked_fill_(((value == value.round()) & (size < 1 / step)) | ~(size < 1e30), 0)
        size = size.float() if value.element_size() == 2 else size
        if gain != 1 or isinstance(absolute, Tensor) or absolute:
            size = size * gain + absolute
        start = int(torch.randint(_NOISE_PERIOD, (), generator=self._generator))
        periods = 2 ** (value.numel() // _NOISE_PERIOD + 1).bit_length()
        noise = _noise_table(periods)[start : start + value.numel()].view(value.shape)
        return size.mul_(noise.to(value.device)).mul_(step * self._sign).to(value.dtype)

    def _moved(self, value: Any) -> Any:
        weight = getattr(value, "_base", None)
        if isinstance(value if weight is None else weight, nn.Parameter) and value.dim() > 1:
            return value
        noise = self._noise(value)
        return value if noise is None else value + noise

    def _order(self, count: int, device: torch.device) -> Tensor:
        order = torch.randperm(count, generator=self._generator).to(device)
        return order.flip(0) if self._sign < 0 else order

    def _shuffled(self, func: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """torch promises neither an order among equal keys, nor which of two writes stays."""
        named = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | kwargs
        if name in ("sort", "topk") and not named.get("stable") and args[0].dim():
            dim = named.get("dim", -1)
            order = self._order(args[0].shape[dim], args[0].device)
            keys = args[0].index_select(dim, order)
            found = torch.sort(keys, dim=dim, stable=True, descending=bool(
                named.get("largest", True) if name == "topk" else named.get("descending")
            ))  # fmt: skip
            count = named.get("k", len(order))
            if not named.get("sorted", True) and self._sign < 0:
                found = [part.narrow(dim, 0, count).flip(dim) for part in found]  # type: ignore[assignment]
            values, indices = (part.narrow(dim, 0, count).contiguous() for part in found)
            return values, order[indices]
        if name == "nms":
            order = self._order(len(args[1]), args[1].device)
            return order[func(self._moved(args[0][order]), args[1][order], *args[2:], **kwargs)]
        if name in ("scatter", "index_copy") and len(args) == 4 and not kwargs and self._sign < 0:
            target, dim, index, source = args
            if name == "index_copy":
                return func(target, dim, index.flip(0), source.flip(dim))
            if isinstance(source, Tensor):
                source = source[tuple(map(slice, index.shape))]
                return func(target, dim, index.flip(dim), source.flip(dim))
        if name == "index_put" and not named.get("accumulate") and self._sign < 0:
            places = torch.arange(args[0].numel(), device=args[0].device).view(args[0].shape)
            places = torch.ops.aten.index(places, args[1])
            values = args[2].expand(places.shape).flatten().flip(0)
            result = args[0].flatten().index_put([places.flatten().flip(0)], values)
            result = result.view(args[0].shape)
            return args[0].copy_(result) if func._schema.is_mutable else result
        return None

    def run(self, func: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if (name in _ARITHMETIC or func.is_view) and self._is_of_integers(args):
            result = func(*args, **kwargs)
            self._of_integers.update(dict.fromkeys(tensors_in(result), True))
            return result
        if func.is_view:
            return func(*args, **kwargs)
        if func._schema.is_mutable and args and isinstance(args[0], Tensor):
            self._of_integers.pop(args[0], None)
        if (result := self._shuffled(func, name, args, kwargs)) is not None:
            self.may_jump = True
            return result
        x, exact = args[0] if args else None, bool(_EXACT.fullmatch(name))
        is_recurrent = bool(_RECURRENT.search(name))
        is_gate = is_recurrent or name in _GATES or name in _GATED
        self.met_a_gate |= is_gate
        gate_error = _gate_error(name, args) if is_gate and self._approximates else 0
        mixes = not (exact or func._schema.is_mutable or torch.Tag.pointwise in func.tags)
        computes = mixes and func._schema.returns and name not in _DECIDES
        moved = tree_map(self._moved, args) if computes else args
        result = func(*moved, **kwargs)
        outputs = tree_leaves(result)
        if _is_float(x) and "pool" not in name and "attention" not in name:
            discrete = not all(_is_float(one) for one in outputs if one is not None)
            jumps = discrete or _JUMPS.fullmatch(name) or kwargs.get("rounding_mode")
            self.may_jump = self.may_jump or bool(jumps and any(map(_can_move, args)))
        if name == "_to_copy" and _is_float(x) and result.dtype in _INTEGERS:
            limits = torch.iinfo(result.dtype)  # beyond them, C leaves a cast undefined
            result += ~((args[0].trunc() >= float(limits.min)) & (args[0] < float(limits.max + 1)))
        rounds_down = name == "_to_copy" and _is_float(x) and result.itemsize < args[0].itemsize
        for output in outputs[: 3 if is_recurrent else 1] if not exact or rounds_down else ():
            if not isinstance(output, Tensor) or not (_is_float(output) or output.is_complex()):
                continue
            terms = args[0].numel() / max(output.numel(), 1) if name in _SUMS else 1
            terms = args[0].shape[args[1]] if name == "cumsum" and output.dim() else terms
            # The roundings of a running sum add up as a random walk, of at most a unit a step.
            gain = max(1, math.sqrt(min(terms, _LONG_SUM)) / _UNITS)
            absolute = gate_error + (_own_error(name, args, output) if _is_float(x) else 0)
            if _is_plain_float32(x) and _is_plain_float32(output):
                drift = _drift(func, name, moved, kwargs, outputs)
                if isinstance(drift, Tensor):
                    step = _UNITS * torch.finfo(output.dtype).eps
                    absolute = absolute + drift.nan_to_num(0, 0, 0) / step
            noise = self._noise(output, gain, absolute)
            if noise is not None:
                output += torch.maximum(noise, -output / 2) if name == "sigmoid" else noise
        return result
