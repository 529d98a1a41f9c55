"""Every repair, under the words that the report gives it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
from torch import nn

from ...adaptive_pool import ExactAdaptivePooling
from . import (
    attention,
    counting,
    distances,
    division,
    elementwise,
    fourier,
    large_integers,
    linear_algebra,
    nearest,
    not_a_number,
    ordering,
    rolling,
    scans,
    scattering,
    searching,
    short_time_fourier,
)
from .calls import Rewrites, Used
from .complex_numbers import ComplexAsParts
from .global_pooling import GlobalPooling
from .long_sums import sum_exactly
from .packed_sequences import TrimmedSequences
from .padded_layers import leave_padding_to_the_runtime
from .sigmoid_tails import keep_tails
from .torchscript import replace_script_modules, replaying_script_functions
from .transformer_layers import follow_fast_paths, skip_causal_test


@dataclass(frozen=True)
class Repair:
    """One family's repair. It acts in one or more of five ways."""

    words: str
    calls: Rewrites = field(default_factory=dict)
    """Rewrites of single calls, by operator name."""
    mode: Callable[[], Any] | None = None
    """Makes a torch function mode that counts its rewrites in `replaced`."""
    prepare: Callable[[nn.Module, Used], nn.Module] | None = None
    """Edits the model's modules before the trace."""
    patch: Callable[[Used], AbstractContextManager[object]] | None = None
    """Is in force during the trace."""
    graph: Callable[[ir.Model], bool] | None = None
    """Edits the exported graph, and tells whether it changed anything."""
    only_for: str | None = None
    """The one exporter that needs it."""
    only_with_nan: bool = False


STAGES: tuple[tuple[Repair, ...], ...] = (
    (
        Repair("replayed a scripted module in Python", prepare=replace_script_modules),
        Repair(
            "replayed a scripted function in Python",
            patch=replaying_script_functions,
            only_for="dynamo",
        ),
        Repair(
            "left SAME padding to the runtime",
            prepare=leave_padding_to_the_runtime,
            only_for="dynamo",
        ),
        Repair("zeroed padded positions as nn.TransformerEncoder does", prepare=follow_fast_paths),
        Repair("skipped a transformer's test for a causal mask", prepare=skip_causal_test),
        Repair("zeroed attention rows that are fully masked", attention.MASKED_ROWS),
        Repair("rewrote matrix inverse or factorisation as elimination", linear_algebra.REWRITES),
        Repair("rewrote a scatter so that repeated indices combine", scattering.REWRITES),
        Repair("rewrote searchsorted or bucketize as a bisection", searching.REWRITES),
        Repair("rewrote a running maximum, product or log-sum as a scan", scans.REWRITES),
        Repair("rewrote a stable sort or an order statistic with TopK", ordering.REWRITES),
        Repair("rewrote counting or repeating with plain indexing", counting.REWRITES),
        Repair("rewrote pairwise distances with plain arithmetic", distances.REWRITES),
        Repair("rewrote rounding division and remainders exactly", division.REWRITES),
        Repair("rewrote int64 extremes and powers to hold beyond 32 bits", large_integers.REWRITES),
        Repair("rewrote an elementwise function in a stable form", elementwise.REWRITES),
        Repair("rewrote the STFT or its inverse as a convolution", short_time_fourier.REWRITES),
        Repair("rewrote a Fourier transform as a DFT for each axis", fourier.REWRITES),
        Repair("rewrote a roll by a dynamic amount as indexing", rolling.REWRITES),
        Repair("rewrote nearest resizing to pick the pixels that torch picks", nearest.REWRITES),
    ),
    (
        Repair(
            "rewrote adaptive pooling with windows that follow the size", mode=ExactAdaptivePooling
        ),
        Repair("rewrote a pool over the whole input as a reduction", mode=GlobalPooling),
        Repair(
            "trimmed unpacked sequences to the longest one",
            mode=TrimmedSequences,
            only_for="legacy",
        ),
        Repair("computed complex numbers as real and imaginary parts", mode=ComplexAsParts),
    ),
    (
        Repair(
            "gave attention the four axes that it needs", attention.OTHER_RANKS, only_for="dynamo"
        ),
        Repair("kept NaN and infinity as torch does", not_a_number.REWRITES, only_with_nan=True),
        Repair("rewrote a sigmoid so that its small values keep their digits", graph=keep_tails),
        Repair(
            "rewrote a long sum or mean so that its rounding does not add up", graph=sum_exactly
        ),
    ),
)
"""A call passes through the stages in turn, so a stage also repairs what earlier ones wrote.
Within a stage, an operator has one rewrite."""
