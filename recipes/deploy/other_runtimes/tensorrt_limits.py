"""What TensorRT's ONNX parser documents that it rejects, checked without TensorRT or a GPU.

The limits are those of docs/operators.md in onnx/onnx-tensorrt, for TensorRT 10.15, less two that
its source does not have: cubic Resize and 1-D pooling. Later releases lift some, and earlier ones
have more. A file with no findings can still fail to build.
"""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import onnx

from ..onnx_inspect import (
    dtype_name,
    operator_of,
    printable,
    read_structure,
    subgraphs,
    text,
    value_of,
    walk_nodes,
)

_OPSETS = range(9, 25)
_UNSUPPORTED = """
    AffineGrid Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad
    Col2Im Compress ConcatFromSequence ConvInteger DFT Det DynamicQuantizeLinear ImageDecoder
    MatMulInteger MaxRoiPool MaxUnpool MelWeightMatrix Multinomial NegativeLogLikelihoodLoss
    Optional OptionalGetElement OptionalHasElement QLinearConv QLinearMatMul RegexFullMatch
    SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength
    SequenceMap SoftmaxCrossEntropyLoss SplitToSequence StringConcat StringNormalizer
    StringSplit Swish TfIdfVectorizer Unique
"""
_BEYOND_ONNX = {"ImageScaler", "ParametricSoftplus", "ScaledTanh"}
_TYPES = {"float64", "float32", "float16", "bfloat16", "int64", "int32", "int8", "int4", "uint8"}
_TYPES |= {"bool", "float8e4m3fn", "float4e2m1"}
_ATTRIBUTE_VALUES: dict[str, dict[str, set[Any]]] = {
    "Resize": {
        "mode": {"nearest", "linear", "cubic"},
        "antialias": {0},
        "keep_aspect_ratio_policy": {"stretch"},
        "coordinate_transformation_mode": {
            *("half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
            *("asymmetric", "align_corners"),
        },
    },
    "Attention": {"softcap": {0}, "qk_matmul_output_mode": {0}},
    "TensorScatter": {"axis": {-2, 2}},
    "ScatterND": {"reduction": {"none"}},
    "TopK": {"sorted": {1}},
    "LSTM": {"input_forget": {0}, "layout": {0}},
    "Constant": {"sparse_value": set(), "value_string": set(), "value_strings": set()},
}
_STORED_INPUTS = {"Dropout": [2], "STFT": [1, 2]}
_AXES_KNOWN_AT_BUILD = {"CumSum", "Squeeze", "Unsqueeze"}
_ONE_OUTPUT = {"MaxPool", "LayerNormalization", "Attention"}
_FOUR_AXES = {"GridSample", "Attention", "TensorScatter"}
_MAX_TOP_K = 3839


@dataclass(frozen=True)
class Finding:
    """A part of a file that breaks one of TensorRT's documented limits."""

    where: str
    """A node's name or first output, an input, an output, or "the model"."""
    operator: str
    problem: str

    def __str__(self) -> str:
        return printable(f"{self.operator} {self.where}: {self.problem}".strip())


class _Facts:
    """What is known of each value before the model runs."""

    def __init__(self, model: onnx.ModelProto) -> None:
        with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            model = onnx.shape_inference.infer_shapes(model)
        nodes = [node for _, node in walk_nodes(model)]
        graphs = [model.graph, *(graph for node in nodes for _, graph in subgraphs(node))]
        infos = [info for g in graphs for info in (*g.input, *g.value_info, *g.output)]
        self.shapes = {info.name: value_of(info).shape for info in infos}
        self.constants: dict[str, Any] = {t.name: t for g in graphs for t in g.initializer}
        for node in nodes:
            if node.op_type == "Constant" and node.output and node.attribute:
                self.constants[node.output[0]] = onnx.helper.get_attribute_value(node.attribute[0])
        self.arguments = {name for function in model.functions for name in function.input}
        self.fed = {value.name for value in model.graph.input} - set(self.constants)
        for node in nodes:
            if node.op_type not in ("Shape", "Size") and self.fed.intersection(node.input):
                self.fed.update(filter(None, node.output))

    def numbers(self, name: str) -> list[Any]:
        """Empty unless the value is a constant that is small enough to have been read."""
        value = self.constants.get(name, [])
        if not isinstance(value, onnx.TensorProto):
            return value if isinstance(value, list) else [value]
        if value.data_location == onnx.TensorProto.EXTERNAL:
            return []
        return list(onnx.numpy_helper.to_array(value).ravel().tolist())


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    """Those with a value of their own: in a function, one may only refer to the caller's."""
    values = {
        a.name: onnx.helper.get_attribute_value(a) for a in node.attribute if not a.ref_attr_name
    }
    return {name: text(v) if isinstance(v, bytes) else v for name, v in values.items()}


def _attribute_problems(node: onnx.NodeProto) -> Iterator[str]:
    kind, attributes = node.op_type, _attributes(node)
    for name, allowed in _ATTRIBUTE_VALUES.get(kind, {}).items():
        if name in attributes and not allowed:
            yield f"{name} is not supported"
        elif name in attributes and attributes[name] not in allowed:
            yield f"{name}={attributes[name]} is not supported"
    if kind in ("AveragePool", "MaxPool", "LpPool") and set(attributes.get("dilations", ())) - {1}:
        yield "dilations must all be 1"
    if kind in ("AveragePool", "MaxPool") and len(attributes.get("kernel_shape", ())) > 3:
        yield "pooling is supported up to 3-D"
    if kind in ("RNN", "GRU", "LSTM") and attributes.get("direction") == "bidirectional":
        yield from _unequal_halves(
            attributes.get("activations", []), "activations in both directions"
        )
    if kind == "DeformConv":
        yield from _unequal_halves(attributes.get("pads", []), "pads at both ends")


def _unequal_halves(items: list[Any], what: str) -> Iterator[str]:
    if items[: len(items) // 2] != items[len(items) // 2 :]:
        yield f"it needs the same {what}"


def _operand_problems(node: onnx.NodeProto, facts: _Facts) -> Iterator[str]:
    kind, operands = node.op_type, dict(enumerate(node.input))
    for position in [1] if kind.startswith("Reduce") else _STORED_INPUTS.get(kind, []):
        name = operands.get(position)
        if name and name not in facts.constants and name not in facts.arguments:
            yield f"its input {name!r} must be a constant"
    if kind in _AXES_KNOWN_AT_BUILD and operands.get(1) in facts.fed:
        yield f"its input {operands[1]!r} must be a constant"
    if kind == "Attention" and any(node.input[4:]):
        yield "past_key, past_value and nonpad_kv_seqlen are not supported"
    if kind in _ONE_OUTPUT and any(node.output[1:]):
        yield "only its first output is supported"
    if kind == "TopK":
        (k, *_) = facts.numbers(operands.get(1, "")) or [_attributes(node).get("k", 0)]
        if k > _MAX_TOP_K:
            yield f"K is {k}, and at most {_MAX_TOP_K} is supported"
    if kind in ("QuantizeLinear", "DequantizeLinear") and any(facts.numbers(operands.get(2, ""))):
        yield "the zero point must be 0"
    shape = facts.shapes.get(operands.get(0, ""))
    if kind in _FOUR_AXES and shape and len(shape) != 4:
        yield "only 4-D input is supported"
    if kind == "EyeLike" and any(isinstance(size, str) for size in shape or ()):
        yield "its input must have a fixed shape"


def _node_problems(node: onnx.NodeProto, facts: _Facts, unsupported: set[str]) -> Iterator[str]:
    kind = operator_of(node)
    listed = kind in _BEYOND_ONNX or ("::" not in kind and onnx.defs.has(kind, _OPSETS[-1]))
    if kind in unsupported or not listed:
        yield "the operator is not supported, unless by a plugin"
    else:
        yield from _attribute_problems(node)
        yield from _operand_problems(node, facts)


def tensorrt_findings(file: str | os.PathLike[str]) -> list[Finding]:
    """Everything in the file, its subgraphs and its functions that breaks a documented limit.

    It only reads the file, so it needs neither TensorRT nor a GPU, and an empty list is no promise
    that an engine builds. Raises OnnxFileError if the file cannot be read.
    """
    model, findings = read_structure(file), []
    for entry in model.opset_import:
        if entry.domain in ("", "ai.onnx") and entry.version not in _OPSETS:
            limits = f"opset {entry.version} is outside {_OPSETS[0]} to {_OPSETS[-1]}"
            findings.append(Finding("the model", "", limits))
    types = {v.name: v.dtype for v in map(value_of, [*model.graph.input, *model.graph.output])}
    types |= {text(t.name): dtype_name(t.data_type) for t in model.graph.initializer}
    for name, dtype in types.items():
        if dtype not in _TYPES:
            findings.append(Finding(name, "", f"the type {dtype} is not supported"))
    facts, unsupported = _Facts(model), set(_UNSUPPORTED.split())
    functions = {(function.domain, function.name) for function in model.functions}
    for scope, node in walk_nodes(model):
        if (node.domain, node.op_type) not in functions:
            where = " / ".join([*scope, text(node.name or next(iter(node.output), ""))])
            problems = _node_problems(node, facts, unsupported)
            findings += [Finding(where, operator_of(node), problem) for problem in problems]
    return findings
