"""Sigmoids whose small values matter. ONNX Runtime's is right to 2e-7 and not to a share of its
value: it is 0.2% off at -10, zero below -18, and can exceed 1. That does no harm in a gate."""

import math
from collections.abc import Iterator
from enum import IntEnum

import onnx_ir as ir

from .graph_nodes import Replacement, is_weight, numbers_in

_EPSILON = 1e-2
"""Beside a constant of this size, an error of 2e-7 is the 2e-5 that counts as rounding."""

_MOVES = {"Identity", "Cast", "CastLike", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose"}
_MOVES |= {"Expand", "Tile", "Slice", "Split", "Gather", "GatherElements", "GatherND", "Pad"}
_MOVES |= {"SplitToSequence", "SequenceAt", "Compress", "Trilu", "Resize", "GridSample", "Dropout"}
_MOVES |= {"Neg", "Abs", "Relu", "CumSum", "Div", "Pow", "DepthToSpace", "SpaceToDepth"}
_MOVES |= {f"Reduce{kind}" for kind in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2")}
_MOVES |= {f"{scope}{kind}Pool" for scope in ("", "Global") for kind in ("Max", "Average")}
_CHOOSES = {"Concat", "Where", "Min", "ScatterND", "ScatterElements"}
_OFFSETS = {"Add", "Sub", "Sum", "Max", "Clip"}
_MIXES = {"MatMul", "Gemm", "Conv", "Einsum"}
_COMPARES = {"Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"}
_MAGNIFIES = {
    "Sqrt",
    "Reciprocal",
    "LayerNormalization",
    "InstanceNormalization",
    "LpNormalization",
}
_MAGNIFIES |= {"ArgMax", "ArgMin", "TopK", "NonMaxSuppression", "Sign", "Floor", "Ceil"}


class _Share(IntEnum):
    """How much of a value is the sigmoid's."""

    TERM = 0
    """It was added to other numbers, which may well be small if a logarithm follows."""
    FACTOR = 1
    """It gates a signal."""
    WHOLE = 2
    """It is still a probability."""


def _is_tiny(value: ir.Value | None) -> bool | None:
    """None unless it is a constant."""
    if (numbers := numbers_in(value)) is None:
        return False if is_weight(value) else None
    return bool((abs(numbers) < _EPSILON).any())


def _is_one(value: ir.Value | None) -> bool:
    numbers = numbers_in(value)
    return numbers is not None and bool((abs(numbers - 1) < _EPSILON).any())


def _magnifies(node: ir.Node, position: int, share: _Share) -> bool:
    kind = node.op_type
    if kind == "Log" or share is _Share.TERM:
        return kind == "Log"
    if kind in ("Mul", "Div") and (numbers := numbers_in(node.inputs[1 - position])) is not None:
        scales_up = abs(numbers) > 1 / _EPSILON if kind == "Mul" else abs(numbers) < _EPSILON
        return bool(scales_up.any()) or (kind == "Div" and position == 1)
    if kind == "Pow" and not position:
        exponent = numbers_in(node.inputs[1])
        return exponent is None or bool((exponent < 1).any())
    if kind in _COMPARES:
        other = node.inputs[1 - position]
        return _is_tiny(other) is not False or _is_one(other)
    if kind == "Cast":
        return not ir.DataType(node.attributes.get_int("to", 1)).is_floating_point()
    return kind in _MAGNIFIES or (kind == "Div" and position == 1)


def _passed_on(node: ir.Node, position: int, shares: dict[ir.Value, _Share]) -> _Share | None:
    """The share in the result of `node`, if that can be as small as the sigmoid."""
    kind, source = node.op_type, node.inputs[position]
    share = shares[source] if source else _Share.TERM
    others = [one for at, one in enumerate(node.inputs) if one and at != position]
    if kind in _MOVES or kind in _CHOOSES:
        return share if kind in _CHOOSES or not position else None
    if kind == "Mul":
        gates = any(_is_tiny(one) is None and shares.get(one) != _Share.WHOLE for one in others)
        return min(share, _Share.FACTOR) if gates else share
    if kind in _OFFSETS:
        others = others[:1] if kind == "Clip" else others
        if kind == "Sub" and _is_one(others[0]):  # 1 - p has a tail of its own
            return share
        if any(_is_tiny(one) is False for one in others):
            return None
        return min([share, *(shares.get(one, _Share.TERM) for one in others if not _is_tiny(one))])
    if kind not in _MIXES or any(_is_tiny(bias) is False for bias in others[1:]):
        return None
    return _Share.TERM if any(map(is_weight, others)) else min(share, _Share.FACTOR)


def _is_biased_shut(sigmoid: ir.Node) -> bool:
    """Its usual values then lie in the tail, and so do those of the signal that it gates."""
    node = sigmoid.inputs[0].producer() if sigmoid.inputs[0] else None
    if node is None or node.op_type not in ("Add", "Sub", "Gemm", "Conv"):
        return False
    biases = node.inputs[{"Add": 0, "Sub": 1}.get(node.op_type, 2) :]
    sign = -1 if node.op_type == "Sub" else 1
    known = (one for one in map(numbers_in, biases) if one is not None)
    return any((sign * one < math.log(_EPSILON)).all() for one in known)


def _exposed(graph: ir.Graph) -> Iterator[ir.Node]:
    shares: dict[ir.Value, _Share] = {}
    sources: dict[ir.Value, dict[ir.Node, _Share]] = {}
    for node in graph.all_nodes():
        found = {node: _Share.WHOLE} if node.op_type == "Sigmoid" else {}
        if found and _is_biased_shut(node):
            yield node
        for position, value in enumerate(node.inputs):
            if value is None or value not in shares:
                continue
            magnified = {share for share in _Share if _magnifies(node, position, share)}
            yield from (one for one, share in sources[value].items() if share in magnified)
            if (passed := _passed_on(node, position, shares)) is not None:
                for one, share in sources[value].items():
                    found[one] = max(min(share, passed), found.get(one, _Share.TERM))
        for value in node.outputs if found else ():
            sources[value], shares[value] = found, max(found.values())
            # Whoever reads a probability may rank it or take its logarithm.
            if value.is_graph_output():
                yield from (one for one, share in found.items() if share is _Share.WHOLE)


def keep_tails(model: ir.Model) -> bool:
    """Writes torch's own formula for each sigmoid of `model` whose error a later step would
    magnify, and tells whether there was one."""
    exposed = dict.fromkeys(_exposed(model.graph))
    for node in exposed:
        new, x = Replacement(node), node.inputs[0]
        is_narrow = x is not None and x.dtype is not None and x.dtype.itemsize < 4
        wide = new.op("Cast", x, to=ir.DataType.FLOAT) if is_narrow else x
        one = new.op("CastLike", new.number(1), wide)
        result = new.op("Div", one, new.op("Add", one, new.op("Exp", new.op("Neg", wide))))
        new.finish(new.op("CastLike", result, x) if is_narrow else result)
    return bool(exposed)
