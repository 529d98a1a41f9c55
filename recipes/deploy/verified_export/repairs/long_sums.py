"""Sums of many terms. ONNX Runtime adds them one by one in float32, where torch adds them in
pairs or in float64. On a flat image each addition rounds the same way, and a 1080p mean is 2% off.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from .graph_nodes import Replacement, is_weight, numbers_in

_LONGEST_RUN = 1024
"""A running sum of n equal terms is off by at most n / 2**25 of itself, which is 3e-5 here."""
_LONGEST_ROW = 16_384
"""Along the last axis the runtime keeps several running sums. Measured: 1e-5 off at this length."""
_LONGEST_INSTANCE = 4096
"""Measured: an instance norm is 2e-5 off at 56 x 56, and 1e-4 at 128 x 128."""
_LONGEST_PRODUCT = 256 * _LONGEST_RUN
"""A matrix product adds blocks of terms, and then the blocks one by one."""
_LARGEST_INPUT = 4096 * 4096
"""The pixels or samples that an input with free axes is taken to have."""

_PLAIN = {"ReduceSum", "ReduceMean", "GlobalAveragePool"}
_NORMS = {"ReduceL1", "ReduceL2"}
_NORMALISES = {"InstanceNormalization", "LayerNormalization"}
_PRODUCTS = {"MatMul", "Gemm"}
_SUMS = _PLAIN | _NORMS | _NORMALISES | _PRODUCTS | {"ReduceSumSquare", "ReduceLogSumExp", "CumSum"}
_UPSAMPLES = {"Resize", "ConvTranspose", "DepthToSpace", "MaxUnpool", "GridSample", "Col2Im"}
_MAY_GROW = _UPSAMPLES | {"Expand", "Tile", "Gather", "GatherND", "GatherElements"}


@dataclass(frozen=True)
class _Extent:
    """What the path from the inputs says about the length of a value's free axes."""

    stride: int = 1
    """How many of the input's positions make one of the value's."""
    of_tokens: bool = False


def _extents(graph: ir.Graph) -> dict[ir.Value, _Extent]:
    found = dict.fromkeys(graph.inputs, _Extent())
    for node in graph.all_nodes():
        read = node.inputs[:1] if node.op_type == "CastLike" else node.inputs
        known = [found[value] for value in read if value in found]
        if not known or node.op_type in ("Shape", "Size"):
            continue
        strides = math.prod(node.attributes.get_ints("strides", ()))
        stride = 1 if node.op_type in _MAY_GROW else min(one.stride for one in known) * strides
        embeds = node.op_type == "Gather" and is_weight(node.inputs[0])
        of_tokens = any(one.of_tokens for one in known) and node.op_type not in _UPSAMPLES
        found.update(dict.fromkeys(node.outputs, _Extent(stride, embeds or of_tokens)))
    return found


def _summed_axes(node: ir.Node, rank: int | None) -> list[int] | None:
    """Counted from the end, if they are known."""
    axes: Sequence[float] | None = range(rank) if rank is not None else None
    if node.op_type in ("GlobalAveragePool", "InstanceNormalization"):
        axes = axes and axes[2:]
    elif node.op_type == "LayerNormalization":
        first = node.attributes.get_int("axis", -1)
        axes = range(first, 0) if first < 0 else axes and axes[first:]
    elif node.inputs[1:] and node.inputs[1]:
        given = numbers_in(node.inputs[1])
        axes = None if given is None else list(given) or axes
    if axes is None or (rank is None and max(axes) >= 0):
        return None
    return sorted(int(axis) - (rank or 0) * bool(axis >= 0) for axis in axes)


def _lengths(node: ir.Node, axes: list[int] | None) -> list[int | None]:
    """Of the summed axes. It is None for a free one."""
    source = node.inputs[node.op_type == "LayerNormalization"]
    if axes is None or source is None or source.shape is None:
        return [None] * len(axes or [0, 0])
    return [size if isinstance(size := source.shape[axis], int) else None for axis in axes]


def _is_long(kind: str, axes: list[int] | None, lengths: list[int | None], extent: _Extent) -> bool:
    is_row = axes is None or -1 in axes
    if kind in _NORMS and not is_row:  # there torch's norm adds one by one too
        return False
    terms = math.prod(length for length in lengths if length is not None)
    longest = _LONGEST_INSTANCE if kind == "InstanceNormalization" else _LONGEST_ROW
    if None not in lengths:
        return terms > (longest if is_row and kind != "CumSum" else _LONGEST_RUN)
    if kind == "CumSum":
        return True
    if extent.of_tokens and len(lengths) == 1 and kind != "InstanceNormalization":
        return False  # a text has thousands of positions, and not millions
    return terms * _LARGEST_INPUT > longest * extent.stride


def _is_long_product(node: ir.Node, extent: _Extent) -> bool:
    """A Gram matrix sums over all pixels. Attention, whose result grows too, is never that long."""
    shapes = [list(value.shape) for value in node.inputs[:2] if value and value.shape is not None]
    if len(shapes) < 2 or min(map(len, shapes)) < 2 or extent.of_tokens:
        return False
    (rows, inner), (other, columns) = (
        shape[-2:][:: -1 if node.attributes.get_int(flag, 0) else 1]
        for shape, flag in zip(shapes, ("transA", "transB"), strict=True)
    )
    terms = next((n for n in (inner, other) if isinstance(n, int)), _LARGEST_INPUT // extent.stride)
    return terms > _LONGEST_PRODUCT and isinstance(rows, int) and isinstance(columns, int)


def _in_float64(new: Replacement, kind: str, *inputs: ir.Value | None, **named: object) -> ir.Value:
    wide = new.op("Cast", inputs[0], to=ir.DataType.DOUBLE)
    return new.op("Cast", new.op(kind, wide, *inputs[1:], **named), to=ir.DataType.FLOAT)


def _standardised(new: Replacement, node: ir.Node, x: ir.Value | None, axes: ir.Value) -> ir.Value:
    centred = new.op("Sub", x, _in_float64(new, "ReduceMean", x, axes))
    variance = _in_float64(new, "ReduceMean", new.op("Mul", centred, centred), axes)
    epsilon = new.number(node.attributes.get_float("epsilon", 1e-5))
    return new.op("Div", centred, new.op("Sqrt", new.op("Add", variance, epsilon)))


def _widened(new: Replacement, node: ir.Node, axes: list[int] | None) -> ir.Value:
    x, *others = node.inputs
    if node.op_type == "LayerNormalization":
        y = _standardised(new, node, x, new.integers(*axes or [-1]))
        for kind, weight in zip(("Mul", "Add"), filter(None, others), strict=False):
            y = new.op(kind, y, weight)
        return y
    if node.op_type == "InstanceNormalization":
        last = new.integers(-1)
        y = _standardised(new, node, new.op("Reshape", x, new.integers(0, 0, -1)), last)
        scale, bias = (new.op("Unsqueeze", weight, last) for weight in others)
        return new.op("Reshape", new.op("Add", new.op("Mul", y, scale), bias), new.op("Shape", x))
    if node.op_type in _PRODUCTS:
        others = [new.op("Cast", one, to=ir.DataType.DOUBLE) for one in others if one]
    if node.op_type == "GlobalAveragePool":
        rank = new.op("Size", new.op("Shape", x))
        start, step = (new.op("Constant", value_int=n) for n in (2, 1))
        return _in_float64(new, "ReduceMean", x, new.op("Range", start, rank, step))
    return _in_float64(new, node.op_type, x, *others, **node.attributes)


def _rows_first(new: Replacement, node: ir.Node) -> ir.Value:
    """Two short sums stay in float32, and cost no more than the long one."""
    kind = "ReduceSum" if node.op_type == "ReduceSum" else "ReduceMean"
    rows = new.op(kind, node.inputs[0], new.integers(-1))
    return new.op(kind, rows, new.integers(-2, -1), **node.attributes)


def _with_shapes(model: ir.Model, sums: list[ir.Node]) -> list[ir.Node]:
    """The same nodes, in a copy if their shapes must be inferred. The file needs none of those."""
    if all(node.inputs[0] and node.inputs[0].shape is not None for node in sums):
        return sums
    copy = model.clone()
    ShapeInferencePass(check_type=False, strict_mode=False)(copy)
    return [node for node in copy.graph.all_nodes() if node.op_type in _SUMS]


def sum_exactly(model: ir.Model) -> bool:
    """Rewrites each sum of `model` that is long or may be, and tells whether there was one."""
    sums = [node for node in model.graph.all_nodes() if node.op_type in _SUMS]
    extents, plans = _extents(model.graph), list[tuple[ir.Node, list[int] | None, bool]]()
    for node, shaped in zip(sums, _with_shapes(model, sums), strict=True):
        x, source = shaped.inputs[0], node.inputs[0]
        if not (x and source) or x.dtype != ir.DataType.FLOAT:
            continue
        extent = extents.get(source, _Extent())
        if node.op_type in _PRODUCTS:
            if not any(map(is_weight, node.inputs[:2])) and _is_long_product(shaped, extent):
                plans.append((node, None, False))
            continue
        axes = _summed_axes(shaped, None if x.shape is None else len(x.shape))
        lengths = _lengths(shaped, axes)
        is_alone = not any(value.uses() or value.is_graph_output() for value in node.outputs[1:])
        if is_alone and _is_long(node.op_type, axes, lengths, extent):
            are_short = all(n <= _LONGEST_ROW if n else extent.stride > 1 for n in lengths)
            plans.append((node, axes, node.op_type in _PLAIN and axes == [-2, -1] and are_short))
    for node, axes, by_rows in plans:
        new = Replacement(node)
        new.finish(_rows_first(new, node) if by_rows else _widened(new, node, axes))
    return bool(plans)
