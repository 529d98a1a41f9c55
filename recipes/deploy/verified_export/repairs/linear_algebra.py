"""Inverses and linear systems, which ONNX lacks, as a loop that eliminates column by column.

The loops run in float64, so the file is at least as accurate as eager's float32.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from .calls import on_real_numbers
from .onnx_functions import OnnxFunction


def _eliminated_in_torch(augmented: Tensor) -> Tensor:
    size = int(augmented.shape[-2])
    factors, swaps, _ = torch.linalg.lu_factor_ex(augmented[..., :size])
    signs = torch.where(swaps == torch.arange(1, size + 1), 1, -1)
    pivots = factors.diagonal(dim1=-2, dim2=-1) * signs
    return torch.cat([torch.linalg.lu_solve(factors, swaps, augmented), pivots[..., None]], -1)


# Gauss-Jordan with partial pivoting: [A | B] becomes [I | solution | pivots].
# The pivot of a row that was swapped is negated, so that their product is the determinant.
_eliminate = OnnxFunction(
    """Eliminate (augmented) => (result) {
    zero = Constant<value_int = 0>()
    one = Constant<value_int = 1>()
    first = Constant<value_ints = [0]>()
    last = Constant<value_ints = [-1]>()
    down = Constant<value_ints = [-2]>()
    nothing = Constant<value = double {0}>()
    lowest = Constant<value = double {-1}>()
    always = Constant<value = bool {1}>()
    shape = Shape<start = -2, end = -1>(augmented)
    size = Squeeze(shape, first)
    places = Range(zero, size, one)
    rows = Unsqueeze(places, last)
    unset = ReduceSum(augmented, last)
    reduced, pivots = Loop(size, always, augmented, unset) <body = step (
        int64 k, bool going, double[] matrix, double[] found
    ) => (bool still_going, double[] next_matrix, double[] next_found) {
        still_going = Identity(going)
        at = Unsqueeze(k, first)
        column = Gather<axis = -1>(matrix, at)
        magnitude = Abs(column)
        done = Less(rows, k)
        score = Where(done, lowest, magnitude)
        best = ArgMax<axis = -2>(score)
        is_best = Equal(rows, best)
        is_current = Equal(rows, k)
        only_best = Where(is_best, matrix, nothing)
        best_row = ReduceSum(only_best, down)
        current_row = Gather<axis = -2>(matrix, at)
        swapped = Where(is_best, current_row, matrix)
        pivot = Gather<axis = -1>(best_row, at)
        unit_row = Div(best_row, pivot)
        factors = Gather<axis = -1>(swapped, at)
        multiples = Mul(factors, unit_row)
        cleared = Sub(swapped, multiples)
        next_matrix = Where(is_current, unit_row, cleared)
        negated = Neg(pivot)
        signed = Where(is_best, pivot, negated)
        next_found = Where(is_current, signed, found)
    }>
    result = Concat<axis = -1>(reduced, pivots)
}""",
    _eliminated_in_torch,
)

_factorise = OnnxFunction(
    """Cholesky (symmetric) => (factor) {
    zero = Constant<value_int = 0>()
    one = Constant<value_int = 1>()
    first = Constant<value_ints = [0]>()
    last = Constant<value_ints = [-1]>()
    nothing = Constant<value = double {0}>()
    always = Constant<value = bool {1}>()
    shape = Shape<start = -1>(symmetric)
    size = Squeeze(shape, first)
    columns = Range(zero, size, one)
    rows = Unsqueeze(columns, last)
    factor = Loop(size, always, symmetric) <body = step (
        int64 k, bool going, double[] matrix
    ) => (bool still_going, double[] next_matrix) {
        still_going = Identity(going)
        at = Unsqueeze(k, first)
        column = Gather<axis = -1>(matrix, at)
        row = Gather<axis = -2>(matrix, at)
        corner = Gather<axis = -1>(row, at)
        root = Sqrt(corner)
        scaled_column = Div(column, root)
        scaled_row = Div(row, root)
        above = Less(rows, k)
        finished = Where(above, nothing, scaled_column)
        outer = Mul(finished, scaled_row)
        rest = Sub(matrix, outer)
        is_later = Greater(columns, k)
        is_current = Equal(columns, k)
        updated = Where(is_later, rest, matrix)
        next_matrix = Where(is_current, finished, updated)
    }>
}""",
    lambda symmetric: torch.linalg.cholesky_ex(symmetric).L,
)


def _identity_like(matrix: Tensor) -> Tensor:
    places = torch.arange(matrix.shape[-1])
    return (places[:, None] == places).to(matrix.dtype).expand_as(matrix)


def _solution_and_pivots(matrix: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    # Adding zeros broadcasts the batch axes without asking how large they are.
    batch = torch.zeros_like(matrix[..., :1], dtype=torch.float64) + torch.zeros_like(
        right[..., :1]
    )
    augmented = torch.cat([matrix.double() + batch, right.double() + batch], -1)
    shape = [*augmented.shape[:-1], augmented.shape[-1] + 1]
    result = _eliminate(augmented, dtype=torch.float64, shape=shape)
    columns = torch.arange(right.shape[-1]) + matrix.shape[-1]
    return result.index_select(result.dim() - 1, columns).to(matrix.dtype), result[..., -1]


def _inverse(input: Tensor) -> Tensor:
    return _solution_and_pivots(input, _identity_like(input))[0]


def _inverse_and_info(input: Tensor, *, check_errors: bool = False) -> Any:
    inverse, pivots = _solution_and_pivots(input, _identity_like(input))
    is_zero = (pivots == 0).int()
    info = (is_zero.argmax(-1).int() + 1) * is_zero.amax(-1)
    return torch.return_types.linalg_inv_ex((inverse, info))  # type: ignore[attr-defined]


def _solve_matrices(A: Tensor, B: Tensor, left: bool) -> Tensor:
    if left:
        return _solution_and_pivots(A, B)[0]
    return _solution_and_pivots(A.transpose(-1, -2), B.transpose(-1, -2))[0].transpose(-1, -2)


def _solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    if B.dim() == 1 or (B.dim() == A.dim() - 1 and B.shape == A.shape[:-1]):
        return _solve_matrices(A, B[..., None], left)[..., 0]
    return _solve_matrices(A, B, left)


def _solve_triangular(
    input: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    triangle = input.triu(int(unitriangular)) if upper else input.tril(-int(unitriangular))
    return _solve_matrices(triangle + _identity_like(input) if unitriangular else triangle, B, left)


def _cholesky(input: Tensor, upper: bool = False) -> Tensor:
    lower = (input.transpose(-1, -2) if upper else input).double()
    symmetric = lower.tril() + lower.tril(-1).transpose(-1, -2)
    factor = _factorise(symmetric, dtype=torch.float64, shape=input.shape).to(input.dtype)
    return factor.transpose(-1, -2) if upper else factor


def _cholesky_solve(input: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    lower = (input2.transpose(-1, -2) if upper else input2).double().tril()
    return _solution_and_pivots(lower @ lower.transpose(-1, -2), input)[0].to(input.dtype)


def _slogdet(input: Tensor) -> Any:
    pivots = _solution_and_pivots(input, input[..., :1])[1]
    singular = (pivots == 0).any(-1)
    sign = (1 - 2 * ((pivots < 0).sum(-1) % 2)).to(input.dtype).masked_fill(singular, 0)
    logarithm = pivots.abs().log().sum(-1).to(input.dtype).masked_fill(singular, -torch.inf)
    return torch.return_types.linalg_slogdet((sign, logarithm))  # type: ignore[attr-defined]


def _det(input: Tensor) -> Tensor | None:
    """ONNX Runtime's Det takes no float64."""
    if input.dtype != torch.float64:
        return None
    pivots = _solution_and_pivots(input, input[..., :1])[1]
    return pivots.prod(-1).masked_fill((pivots == 0).any(-1), 0)


def _logdet(input: Tensor) -> Tensor:
    """The exporters take the logarithm of a determinant that has already overflowed."""
    sign, logarithm = _slogdet(input)
    return torch.where(sign < 0, torch.full_like(logarithm, torch.nan), logarithm)


def _matrix_power(input: Tensor, n: int) -> Tensor | None:
    return functools.reduce(torch.matmul, [_inverse(input)] * -n) if n < 0 else None


REWRITES = on_real_numbers(
    {
        "inverse": _inverse,
        "linalg_inv": _inverse,
        "linalg_inv_ex": _inverse_and_info,
        "linalg_solve": _solve,
        "linalg_solve_triangular": _solve_triangular,
        "cholesky": _cholesky,
        "linalg_cholesky": _cholesky,
        "cholesky_solve": _cholesky_solve,
        "det": _det,
        "linalg_det": _det,
        "slogdet": _slogdet,
        "linalg_slogdet": _slogdet,
        "logdet": _logdet,
        "matrix_power": _matrix_power,
        "linalg_matrix_power": _matrix_power,
    }
)
