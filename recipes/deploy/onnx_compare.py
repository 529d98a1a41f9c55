"""Check an exported model against the eager module that it came from, on your own examples.

    error = compare(model, "model.onnx", example, another_example)

Structure, shapes, dtypes and values are each fatal. Only the original module is a safe reference:
a traced or exported program has the same frozen assumptions as the file.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn

from .compare_models import (
    OTHER_RUNTIMES_SLACK,
    UNWITNESSED,
    Close,
    Eager,
    Example,
    Fault,
    Judgement,
    OnnxFile,
    Probe,
    RunError,
    Signature,
    Subject,
    Tensors,
    is_weak,
    not_finite,
    outputs_of,
    require_values,
    verify,
)

__all__ = [
    "Example",
    "Mismatch",
    "Runner",
    "WeakReference",
    "compare",
    "compare_outputs",
    "onnx_runner",
]

Runner = Callable[[list[NDArray[Any]]], Sequence[Any]]
"""Any runtime: takes the example's tensors as a flat list of arrays, and returns the outputs."""


class Mismatch(AssertionError):
    """The export does not do what the reference does. The message says where, and by how much.

    `kind` is "runtime", "structure", "shape", "dtype" or "values".
    """

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = str(kind)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.kind, str(self))


class WeakReference(ValueError):
    """The reference is so near zero, or so empty, that agreeing with it proves nothing."""


def _largest_error(judgement: Judgement, weak: bool, why: str | None, where: str = "") -> float:
    if judgement.fault and not (weak and judgement.fault is Fault.VALUES):
        raise Mismatch(judgement.fault, where + judgement.note)
    if weak and why:
        raise WeakReference(f"in the reference, {why}, so a match would prove nothing")
    if weak:
        raise WeakReference(
            "no output of the reference reaches 1e-06, or ties decide them all, so a match "
            "would prove nothing; use trained weights and a real input"
        )
    return max((measurement.max_rel for measurement in judgement.measurements), default=0.0)


def compare_outputs(expected: Any, actual: Any, *, tolerance: float | None = None) -> float:
    """Return the largest error as a share of its output's scale, or raise `Mismatch`.

    Both sides may be nested and hold tensors or NumPy arrays; they are matched in order. Integers,
    booleans, NaN and infinities must agree exactly. With no model to show its own rounding, each
    output gets one `tolerance`: 1e-4 of its scale for float32, and 1e-2 for float16. Raises
    WeakReference if `expected` is so near zero that any small `actual` would pass.
    """
    wanted, got = outputs_of(expected), outputs_of(actual)
    judge = Close(UNWITNESSED if tolerance is None else tolerance)
    return _largest_error(judge(wanted, got, ()), is_weak(wanted), not_finite(wanted, {}, {}))


class _FileRunner:
    def __init__(self, file: str | os.PathLike[str] | bytes) -> None:
        self._file = OnnxFile(file)
        try:
            _ = self._file.session
        except RunError as error:
            raise Mismatch(error.fault, str(error)) from error

    def in_order(self, inputs: Mapping[Any, Any]) -> Tensors:
        return self._file({f"#{i}": value for i, value in enumerate(inputs.values())})

    def __call__(self, arrays: list[NDArray[Any]]) -> Sequence[Any]:
        try:
            return [tensor.numpy() for tensor in self.in_order(dict(enumerate(arrays))).values()]
        except RunError as error:
            raise Mismatch(error.fault, str(error)) from error


def onnx_runner(file: str | os.PathLike[str] | bytes) -> Runner:
    """A `Runner` for `file`, a path or a serialised model, in ONNX Runtime on the CPU.

    It takes a list of arrays in the inputs' order, and returns the outputs. Raises Mismatch if the
    file does not load or run.
    """
    return _FileRunner(file)


def _subject_of(runner: Runner) -> Subject:
    def run(inputs: Tensors) -> Tensors:
        try:
            return outputs_of(runner([t.numpy(force=True).copy() for t in inputs.values()]))
        except Mismatch as mismatch:
            raise RunError(str(mismatch), Fault(mismatch.kind)) from mismatch
        except Exception as error:
            raise RunError(f"the runtime failed: {error}") from error

    return run


def compare(
    model: nn.Module,
    export: str | os.PathLike[str] | bytes | Runner,
    *examples: Example,
    tolerance: float | None = None,
) -> float:
    """Return the largest error over the examples, as a share of its output's scale.

    `export` is an ONNX file or a `Runner`. Each element may differ by its own rounding, unless
    `tolerance` gives one share of each output's scale instead. Raises `Mismatch`.

    The model must be the original nn.Module, and not a trace. Raises ValueError in training mode or
    without an example, and WeakReference if the model's outputs are near zero.
    """
    derived = isinstance(model, torch.jit.ScriptModule) or hasattr(model, "range_constraints")
    if derived or not isinstance(model, nn.Module):
        raise TypeError(
            f"the reference must be the original nn.Module, not a {type(model).__name__}: "
            "what was traced from it shares the file's mistakes"
        )
    if model.training:
        raise ValueError("the model is in training mode; call model.eval() before exporting")
    if not examples:
        raise ValueError("compare needs at least one example")
    require_values(model, examples)
    runner, errors = export if callable(export) else onnx_runner(export), []
    if isinstance(runner, _FileRunner):
        candidate: Subject = runner.in_order
        judge = Close(tolerance)
    else:
        candidate, judge = _subject_of(runner), Close(tolerance, OTHER_RUNTIMES_SLACK)
    for example in examples:
        signature = Signature(model, example)
        probes = [Probe.given(signature.inputs)]
        (result,) = verify(eager := Eager(model, signature), candidate, probes, judge).results
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in signature.inputs.values())
        why = not_finite(eager(signature.inputs), signature.inputs, model.state_dict())
        errors.append(
            _largest_error(result.judgement, result.is_weak, why, f"for input {shapes}, ")
        )
    return max(errors)
