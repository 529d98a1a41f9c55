"""Tell rounding from error, element by element.

An element may differ by a small share of its own size, plus a few times what rounding does to that
very element. Witnesses show what rounding does: reruns of the reference, in float64 or disturbed.
A runtime's approximate sigmoid is not the reference's rounding, and excuses only what stays small.
"""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np
import torch
from torch import Tensor

from .signature import Tensors

OWN_SHARE = {torch.float64: 1e-9, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
"""The share of its own size by which any element may differ. The half types get two units in the
last place. float32 was given the error of a running sum of 1,000 equal terms, and float64 lies
well below what one step in float32 would lose."""
UNWITNESSED = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
"""The share of an output's size that is allowed where no model can show its own rounding."""
OTHER_RUNTIMES_SLACK = 8
"""They approximate exp, erf and their kin more coarsely than ONNX Runtime does on a CPU."""
NEAR_ZERO = 1e-6
"""Chosen as ten units in the last place of 1: what is left where ordinary numbers cancel."""
Tolerance = float | Mapping[torch.dtype, float] | None
_FLOAT64_MARGIN = 16
"""Two errors drawn from one normal distribution are within this ratio 96 times in 100. The other
elements go on to the next witness."""
_DISTURBED_MARGIN = 4
"""The largest of 12 draws is rarely under one deviation, and the worst of a million errors is five.
The draws are several times as wide as real rounding, which makes up the difference."""
_SMOOTH = 1e-4
"""The share of an output's size beyond which a move may be a jump. It is 5 x float32's share."""
_VISIBLE = 1e-2
"""The share of an output's size from which an excused difference is noted. It decides no fault."""
_MANY_SHAPES = 4
"""Two ties give at most three lengths, and the witnesses are likely to meet each combination."""
_HOPELESS, _ENOUGH_TO_GIVE_UP = 100, 5
"""Five draws all fall 100 times short in under 1 case in 100,000, so the rest are not run."""


class Fault(StrEnum):
    """How a candidate is wrong: it does not run, or its outputs' number, shape, dtype or values."""

    RUNTIME = "runtime"
    STRUCTURE = "structure"
    SHAPE = "shape"
    DTYPE = "dtype"
    VALUES = "values"


@dataclass(frozen=True)
class Witness:
    """The reference's outputs with other rounding, which show how far rounding can move them."""

    outputs: Tensors
    in_float64: bool = False
    may_jump: bool = True
    """The model sorts or thresholds floats, so the next witness may differ far more."""
    approximates: bool = False
    """Its sigmoids and their like were off by a fixed amount, however small, as a runtime's are."""
    usual: Mapping[str, float] | None = None
    """Each output's size on the examples. A probe that shuts every gate gives far less."""


@dataclass(frozen=True)
class Measurement:
    """How one output differs from the reference's."""

    name: str
    max_abs: float
    max_rel: float
    """The largest error as a share of the output's scale."""
    cosine: float
    error: float
    bound: float
    """`error` and `bound` are of the element that came nearest to its bound, or went furthest."""

    def __str__(self) -> str:
        if not self.max_abs:
            return f"{self.name}: no difference"
        if not math.isfinite(self.max_abs):
            return f"{self.name}: NaN or infinite on one side only"
        by = f"by up to {self.max_abs:.2g} ({_in_words(self.max_rel)} of its size)"
        if self.error > self.bound:
            return f"{self.name}: off {by}, which rounding does not explain"
        why = "rounding explains" if self.max_rel < _VISIBLE else "ties or rounding explain"
        return f"{self.name}: differs {by}, which {why}"


def _in_words(share: float) -> str:
    if share >= 1e-3:
        return f"{float(f'{100 * share:.2g}'):,g}%"
    return f"{float(f'{1e6 * share:.2g}'):g} millionths"


@dataclass(frozen=True)
class Judgement:
    """A judge's measurements, and the fault if there is one."""

    measurements: tuple[Measurement, ...] = ()
    fault: Fault | None = None
    note: str = ""
    open_share: float = 0.0
    """The share of the values that differ visibly, but that torch itself leaves open."""
    unproven: tuple[str, ...] = ()
    """The outputs for which zeros would have passed as well."""


Judge = Callable[[Tensors, Tensors, Iterable[Witness]], Judgement]
"""judge(expected, actual, witnesses). Outputs are matched in order."""


def scale_of(reference: Tensor) -> float:
    """The largest finite magnitude, leaving out fillers such as the -1e9 of a masked logit.

    The smallest filler in common use is -1e4, and it counts as one if it stands 100 times apart.
    """
    if not reference.numel():
        return 0.0
    magnitudes = reference.detach().abs().nan_to_num(0, 0, 0)
    if (largest := float(magnitudes.max())) < 5000:
        return largest
    huge = magnitudes >= 5000
    ordinary = float(magnitudes.masked_fill(huge, 0).max())
    return ordinary if float(magnitudes[huge].min()) > 100 * ordinary > 0 else largest


def is_weak(outputs: Tensors) -> bool:
    """Whether the outputs are so near zero, or so empty, that agreeing with them proves nothing."""
    real = map(_real, outputs.values())
    return not any(scale_of(t) >= NEAR_ZERO if t.is_floating_point() else t.numel() for t in real)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _wide(tensor: Tensor) -> Tensor:
    tensor = _real(tensor.detach().cpu())
    if tensor.is_floating_point():
        return tensor if tensor.dtype == torch.float64 else tensor.float()
    return tensor.long()


def _distance(first: Tensor, second: Tensor) -> Tensor:
    """Zero where both are the same NaN or infinity, and infinite where only one is."""
    distance = (first - second).abs()
    if not distance.is_floating_point():
        return distance.double().abs()
    if not distance.sum().isfinite():
        same = (first == second) | (first.isnan() & second.isnan())
        distance = distance.nan_to_num(math.inf, math.inf).masked_fill(same, 0)
    return distance


def _pooled(spread: Tensor, most: float) -> Tensor:
    """Among thousands of elements, some barely move in one witness by chance. Each gets at least
    what is typical of both its row and its column, so a small row or column stays strict, and at
    `most` that much, so the ties of its neighbours excuse nothing."""
    if spread.numel() < 1024 or spread.shape[-1] < 32:
        return spread
    table = spread.reshape(-1, spread.shape[-1])
    rows = table[:, :: table.shape[1] // 257 + 1].median(1, keepdim=True).values
    moved = table[rows[:, 0] > 0]  # the others, such as a cache's past, are only copied
    if not len(moved):
        return spread
    if len(moved) >= 8:
        columns = moved[:: len(moved) // 33 + 1].median(0).values
    else:
        columns = _FLOAT64_MARGIN * moved.amax(0)  # so few draws may all be small
    typical = torch.minimum(rows, columns).nan_to_num(0, 0).clamp(max=most)
    return torch.maximum(table, typical).view(spread.shape)


def _underflow(dtype: torch.dtype) -> float:
    """A runtime may flush a subnormal number to zero, and later steps may scale what it lost.

    1e7 was chosen to cover a division by a usual epsilon. float16 has no room for that scaling:
    its subnormal numbers begin at 6e-05.
    """
    return torch.finfo(dtype).tiny * (1 if dtype == torch.float16 else 1e7)


class _Output:
    """One output's errors, and their bounds, which each witness may widen."""

    def __init__(self, name: str, expected: Tensor, actual: Tensor, tolerance: Tolerance) -> None:
        self.name, self.expected, self.actual = name, _wide(expected), _wide(actual)
        self.errors = _distance(self.expected, self.actual)
        self.scale = scale_of(self.expected) or NEAR_ZERO
        self.share = OWN_SHARE.get(_real(expected).dtype, 0.0)
        self.own = self.expected.abs().nan_to_num(0, 0, 0).to(self.errors.dtype)
        self.floor = self.own * self.share
        if self.share:
            self.floor += _underflow(_real(expected).dtype)
            if isinstance(tolerance, Mapping):
                tolerance = tolerance[_real(expected).dtype]
            if tolerance is not None:
                self.floor = self.own.clamp(min=self.scale) * tolerance
        self.bounds = torch.full_like(self.floor, math.inf) if tolerance == math.inf else self.floor

    def excess(self) -> Tensor:
        return (self.errors / self.bounds).nan_to_num(0, math.inf)

    def is_wrong(self) -> bool:
        return bool((self.errors > self.bounds).any())

    def is_unproven(self) -> bool:
        return not (self.own > self.bounds).any()

    def widen(self, seen: Tensor, witness: Witness, slack: float) -> None:
        if _real(seen).shape != self.expected.shape:
            return
        spread = _distance(self.expected, _wide(seen)).to(self.floor.dtype)
        if self.share:  # a witness that is NaN does not say how far a number may move
            spread = spread.masked_fill(spread.isinf() & self.errors.isfinite(), 0)
        if witness.in_float64:
            # A model may take another path in float64. More than rounding needs a second witness.
            spread = spread.masked_fill(spread > _SMOOTH * self.scale, 0) * _FLOAT64_MARGIN
        elif self.share:
            spread = _pooled(spread, 5 * self.share * self.scale) * _DISTURBED_MARGIN
        else:
            spread = spread.masked_fill(spread > 0, math.inf)
        if witness.approximates:
            # The file may be as far off as its largest values are anyway, and no further.
            size = max(scale_of(self.expected), (witness.usual or {}).get(self.name, 0))
            spread = spread.clamp(max=self.share * size)
        if self.share and slack > 1:
            # Whole numbers cancel exactly here, and not in a runtime that divides before it adds.
            # A thousandth of the share is a sixth of a unit in the last place of the largest.
            spread = spread + (self.expected == 0) * (self.scale * self.share / 1000)
        self.bounds = torch.maximum(self.bounds, self.floor + spread * slack)

    def is_hopeless(self) -> bool:
        """One element is far beyond its bound, or a fifth of them are well beyond theirs."""
        excess = self.excess()
        return bool(excess.max() > _HOPELESS or (excess > 4).sum() > 1 + excess.numel() / 5)

    def visibly_different(self) -> int:
        visible = (
            max(_VISIBLE, 8 * self.share) * self.own.clamp(min=self.scale) if self.share else 0
        )
        return int((self.errors > visible).sum())

    def measurement(self) -> Measurement:
        if not self.errors.numel():
            return Measurement(self.name, 0.0, 0.0, 1.0, 0.0, 0.0)
        judged = self.errors.masked_fill(self.bounds.isinf() & (self.floor < math.inf), 0)
        worst, largest = int(self.excess().argmax()), float(judged.max())
        a, b = (t.flatten().nan_to_num(0, 0, 0).double() for t in (self.expected, self.actual))
        norms = float(a.norm() * b.norm())
        cosine = float(a @ b) / norms if 0 < norms < math.inf else float(largest == 0)
        relative = float((judged / self.own.clamp(min=self.scale)).max())
        error, bound = (float(t.flatten()[worst]) for t in (judged, self.bounds))
        return Measurement(self.name, largest, relative, min(cosine, 1.0), error, bound)

    def describe(self) -> str:
        excess = self.excess()
        place = tuple(int(i) for i in np.unravel_index(int(excess.argmax()), excess.shape))
        got, wanted = (t[place].item() for t in (self.actual, self.expected))
        values = f"{got:.5g}, not {wanted:.5g}" if self.share else f"{got}, not {wanted}"
        text = f"differs in {int((excess > 1).sum()):,} of {excess.numel():,} values; "
        text += f"at {place} it is {values}"
        if self.share and self.errors[place].isfinite():
            text += f" (an error of {self.errors[place]:.2g}; {self.bounds[place]:.2g} is allowed)"
        return text


def bounds_of(expected: Tensors, seen: Iterable[Witness]) -> Tensors:
    """How far each element may differ, given what rounding did to it in all the witnesses.

    The bound is infinite where ties decide a whole number. An output whose shape they decide is
    left out.
    """
    outputs = {name: _Output(name, one, one, None) for name, one in expected.items()}
    for witness in (one for one in seen if len(one.outputs) == len(expected)):
        for name, other in zip(expected, witness.outputs.values(), strict=True):
            if other.shape != expected[name].shape and not witness.in_float64:
                outputs.pop(name, None)
            elif name in outputs:
                outputs[name].widen(other, witness, 1.0)
    return {name: output.bounds for name, output in outputs.items()}


def layout_fault(expected: Tensors, actual: Tensors) -> Judgement | None:
    """What differs in the number, the shapes or the types of the outputs."""
    if len(actual) != len(expected):
        counts = f"{len(actual)} outputs, and the reference has {len(expected)}"
        return Judgement((), Fault.STRUCTURE, counts)
    for index, (wanted, got) in enumerate(zip(expected.values(), actual.values(), strict=True)):
        wanted, got = _real(wanted), _real(got)
        if got.shape != wanted.shape:
            shapes = f"{tuple(got.shape)}, and the reference has {tuple(wanted.shape)}"
            return Judgement((), Fault.SHAPE, f"output {index} has shape {shapes}")
        if got.dtype != wanted.dtype:
            types = f"{got.dtype}, and the reference is {wanted.dtype}"
            return Judgement((), Fault.DTYPE, f"output {index} is {types}")
    return None


def _shapes(outputs: Tensors) -> list[torch.Size]:
    return [_real(tensor).shape for tensor in outputs.values()]


def _pieced_together(actual: Tensors, runs: list[Tensors]) -> Tensors | None:
    """Where there are so many ties that hardly two `runs` have one shape, no run will repeat the
    candidate's choices. If their shapes stray as far as its own, each of its values gets the
    nearest that any of them holds. The first run is the reference's."""
    if len({tuple(_shapes(run)) for run in runs}) < _MANY_SHAPES:
        return None
    pieced = {}
    for name, got, *seen in zip(runs[0], actual.values(), *(r.values() for r in runs), strict=True):
        pieced[name] = wanted = seen[0]
        if got.shape == wanted.shape:
            continue
        if got.is_complex() or any(one.dim() != got.dim() for one in seen):
            return None
        strays = (
            torch.tensor([one.shape for one in (got, *seen)]) - torch.tensor(wanted.shape)
        ).abs()
        pool = torch.cat([one.flatten() for one in seen]).double().sort().values
        if (strays[0] > strays[1:].amax(0)).any() or not len(pool):
            return None
        nearest = torch.bucketize(got.double().contiguous(), (pool[1:] + pool[:-1]) / 2)
        pieced[name] = pool[nearest].to(wanted.dtype)
    return pieced


@dataclass(frozen=True)
class Close:
    """The judge that allows rounding and nothing else.

    `slack` multiplies what the witnesses show, for a runtime that approximates more than torch.
    A `tolerance` replaces the witnesses with a share of each output's largest value, by dtype.

    Outputs are paired in order, not by name.
    """

    tolerance: Tolerance = None
    slack: float = 1.0

    def __call__(self, expected: Tensors, actual: Tensors, seen: Iterable[Witness]) -> Judgement:
        seen = seen if self.tolerance is None else ()
        if not (fault := layout_fault(expected, actual)):
            pairs = zip(expected.items(), actual.values(), strict=True)
            return self._values([_Output(*one, got, self.tolerance) for one, got in pairs], seen)
        if fault.fault is not Fault.SHAPE:
            return fault
        (search, kept), runs = itertools.tee(seen), [expected]
        for witness in (one for one in search if not (one.in_float64 or one.approximates)):
            runs += [witness.outputs] * (len(witness.outputs) == len(expected))
            if _shapes(witness.outputs) == _shapes(actual):
                fault = self._reshaped(expected, actual, witness.outputs, copy.copy(kept))
            if not (fault.fault and witness.may_jump):
                break
        if fault.fault and (pieced := _pieced_together(actual, runs)):
            judgement = self._reshaped(expected, actual, pieced, kept)
            return fault if judgement.fault else replace(judgement, open_share=1.0)
        return fault

    def _reshaped(
        self, expected: Tensors, actual: Tensors, like: Tensors, seen: Iterable[Witness]
    ) -> Judgement:
        """A tie went another way in `like`, and gave the actual shapes. It stands in for the
        reference in the outputs that changed their shape."""
        outputs, wanted = [], dict(expected)
        for name, stand_in, got in zip(wanted, like.values(), actual.values(), strict=True):
            if _real(wanted[name]).shape != _real(got).shape:
                wanted[name] = stand_in
        if fault := layout_fault(wanted, actual):
            return fault
        for (name, one), got in zip(wanted.items(), actual.values(), strict=True):
            # It is disturbed itself, and there may be no second run of its shape to say how much.
            outputs.append(_Output(name, one, got, None if one is expected[name] else UNWITNESSED))
        judgement = self._values(outputs, seen)
        note = judgement.note if judgement.fault else "ties or rounding decide the shapes"
        return replace(judgement, note=note)

    def _values(self, outputs: list[_Output], seen: Iterable[Witness]) -> Judgement:
        wrong, draws = [output for output in outputs if output.is_wrong()], 0
        for witness in seen if wrong else ():
            if len(witness.outputs) != len(outputs):
                continue
            for output, other in zip(outputs, witness.outputs.values(), strict=True):
                if output in wrong:
                    output.widen(other, witness, self.slack)
            wrong = [output for output in wrong if output.is_wrong()]
            draws += not witness.approximates
            settled = draws >= _ENOUGH_TO_GIVE_UP and not witness.may_jump
            if not wrong or (settled and any(output.is_hopeless() for output in wrong)):
                break
        measurements = tuple(output.measurement() for output in outputs)
        if wrong:
            note = f"output {outputs.index(wrong[0])} {wrong[0].describe()}"
            return Judgement(measurements, Fault.VALUES, note)
        excused = sum(o.visibly_different() for o in outputs if self.tolerance is None)
        total = sum(output.errors.numel() for output in outputs)
        note = f"ties or rounding decide {excused:,} of {total:,} values" if excused else ""
        unproven = tuple(output.name for output in outputs if output.is_unproven())
        return Judgement(measurements, None, note, excused / max(total, 1), unproven)
