"""Operators on torch's own test samples: the default exporter alone, and with the repairs.

Set OPERATORS to a comma-separated list of words to run only those whose names hold one of them.
"""

import contextlib
import io
import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import onnxruntime
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.measure import Target
from torchbook.recipes.deploy.verified_export.repairs import Repairs

SAMPLES = 6
"""For each operator, spread evenly over those with no empty tensor."""
ON_FLOATS = """
linalg.inv linalg.inv_ex linalg.solve linalg.det linalg.slogdet logdet linalg.cholesky
linalg.solve_triangular linalg.matrix_power linalg.cross linalg.vector_norm linalg.svd linalg.eigh
linalg.qr linalg.pinv scatter_reduce.sum scatter_reduce.prod scatter_reduce.mean
scatter_reduce.amax scatter_reduce.amin scatter_add scatter index_add index_reduce.mean
index_reduce.amax index_reduce.prod index_put index_copy index_fill masked_scatter take
take_along_dim searchsorted bucketize histc sort argsort msort median nanmedian kthvalue quantile
mode unique unique_consecutive isin cummax cummin cumprod logcumsumexp logsumexp nansum
count_nonzero aminmax cdist nn.functional.pdist diag diag_embed diagonal trace kron rot90
repeat_interleave roll unfold nn.functional.unfold nn.functional.max_unpool2d
nn.functional.embedding_bag nn.functional.scaled_dot_product_attention logaddexp hypot atan2 expm1
log1p sinc erfinv erfc lgamma digamma xlogy copysign nan_to_num fmax remainder fmod floor_divide
div.floor_rounding stft fft.fft fft.ifft fft.rfft fft.irfft fft.rfft2 fft.irfft2 fft.fftshift
"""
ON_INTEGERS = """
div.floor_rounding div.trunc_rounding floor_divide remainder fmod clamp bincount cumprod
nn.functional.one_hot bitwise_left_shift bitwise_right_shift
"""
LACKING = {
    "linalg.svd",
    "linalg.eigh",
    "linalg.qr",
    "linalg.pinv",
    "mode",
    "erfinv",
    "lgamma",
    "digamma",
}
"""These may fail to export. Every other operator must be right."""


class Row(NamedTuple):
    """Each outcome is "right" on every sample, "wrong" on one, or "fails" to export or to run."""

    name: str
    stock: str
    repaired: str


class Calls(nn.Module):
    """One operator on several samples, with every tensor among them as an input of the graph."""

    def __init__(self, operator: Any, samples: Sequence[Any], repairs: Repairs | None) -> None:
        super().__init__()
        arguments = [((one.input, *one.args), one.kwargs) for one in samples]
        self.tensors = [t for t in tree_leaves(arguments) if isinstance(t, Tensor)]
        self.filled: Any = lambda given: tree_map_only(Tensor, lambda _: next(given), arguments)
        self.operator = operator
        self.tracing = repairs.tracing if repairs else contextlib.nullcontext

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        with self.tracing():
            results = [self.operator(*args, **named) for args, named in self.filled(iter(tensors))]
            parts = [(t.real, t.imag) if t.is_complex() else t for t in tree_leaves(results)]
        return tree_leaves(parts)


def samples_of(info: Any, dtype: torch.dtype) -> list[Any]:
    def is_ordinary(sample: Any) -> bool:
        leaves = tree_leaves((sample.input, sample.args, sample.kwargs))
        tensors = [t for t in leaves if isinstance(t, Tensor)]
        plain = all(t.numel() and not t.is_complex() for t in tensors)
        return plain and tensors[0].dim() > 0 and not sample.kwargs.get("dropout_p")

    torch.manual_seed(0)
    samples = list(filter(is_ordinary, info.sample_inputs("cpu", dtype)))
    assert samples, f"{info.full_name} has no ordinary sample"
    count = min(SAMPLES, len(samples))
    return [samples[(2 * i + 1) * len(samples) // (2 * count)] for i in range(count)]


def outcome(operator: Any, samples: Sequence[Any], repairs: Repairs | None) -> str:
    model = Calls(operator, samples, repairs).eval()
    tensors = tuple(t.clone(memory_format=torch.contiguous_format) for t in model.tensors)
    expected = Calls(operator, samples, None)(*(t.clone() for t in tensors))
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            program = torch.onnx.export(model, tensors, verbose=False, optimize=False)
        assert program is not None
        if repairs:
            repairs.mend(program.model)
        program.optimize()
        file = program.model_proto.SerializeToString()
        session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
        feed = {i.name: t.numpy() for i, t in zip(session.get_inputs(), tensors, strict=True)}
        actual = [torch.from_numpy(array) for array in session.run(None, feed)]
    except Exception:
        return "fails"
    try:
        for ours, theirs in zip(actual, expected, strict=True):
            tolerance = 1e-4 if theirs.is_floating_point() else 0
            torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)
    except AssertionError:
        return "wrong"
    return "right"


def survey(names: str, dtype: torch.dtype) -> Iterator[Row]:
    from torch.testing._internal.common_methods_invocations import op_db

    infos = {info.full_name: info for info in op_db}
    words = os.environ.get("OPERATORS", "").split(",")
    for name in (name for name in names.split() if any(word in name for word in words)):
        operator, samples = infos[name].op, samples_of(infos[name], dtype)
        is_finite = all(t.isfinite().all() for t in Calls(operator, samples, None).tensors)
        repairs = Repairs("dynamo", keep_nan=not is_finite)
        repaired = outcome(operator, samples, repairs)
        stock = outcome(operator, samples, None) if repairs.applied else repaired
        yield Row(name if dtype.is_floating_point else f"{name} (int64)", stock, repaired)


def _counted(what: str, names: Sequence[str], at_most: int | None = None) -> Target:
    return Target(f"{what}: {', '.join(names) or 'none'}", len(names), "operators", at_most=at_most)


def run() -> Iterator[Target]:
    onnxruntime.set_default_logger_severity(4)
    logging.getLogger("torch").setLevel(logging.CRITICAL)
    with warnings.catch_warnings(action="ignore"):
        rows = [*survey(ON_FLOATS, torch.float32), *survey(ON_INTEGERS, torch.int64)]
    yield Target("Surveyed", len(rows), "operators", at_least=1)
    yield Target("Stock, right", sum(row.stock == "right" for row in rows), "operators")
    yield _counted("Stock, fails", [row.name for row in rows if row.stock == "fails"])
    yield _counted("Stock, wrong", [row.name for row in rows if row.stock == "wrong"])
    failing = [row.name for row in rows if row.repaired == "fails"]
    yield Target("Repaired, right", sum(row.repaired == "right" for row in rows), "operators")
    yield _counted("Repaired, still lacking", [name for name in failing if name in LACKING])
    yield _counted("Repaired, fails", [name for name in failing if name not in LACKING], 0)
    yield _counted("Repaired, wrong", [row.name for row in rows if row.repaired == "wrong"], 0)
