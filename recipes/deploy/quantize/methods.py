"""The ways to make a candidate. Each leaves the layers that it is told to keep in float."""

# Needs from pip: onnxruntime
import collections
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx.helper import make_node
from onnx.numpy_helper import from_array, to_array

from ..onnx_export import quietly
from ..onnx_inspect import load_model
from ..replay import import_runtime, start_session

Feeds = Callable[[], Iterator[dict[str, Any]]]
"""Gives the calibration data anew."""
_SMALLEST_TABLE, _BLOCK = 4096, 32


@dataclass(frozen=True)
class Layer:
    """A node of the main graph with weights of its own."""

    name: str
    operator: str
    weight: str
    size: int


@dataclass(frozen=True)
class Method:
    name: str
    convert: Callable[[Path, Path, Collection[str], Feeds], None]
    """convert(source, target, the nodes to keep in float, calibration data)"""
    operators: tuple[str, ...]
    """The kinds of layer that it changes."""
    spreads: bool = False
    """It also rounds the operators between layers, so a kept layer's neighbours are kept too."""
    rounds_inputs: bool = False
    """It turns what a layer reads into integers, and with `rounds_outputs` what it writes."""
    rounds_outputs: bool = False
    overflows_at: float = math.inf

    def __call__(self, source: Path, target: Path, keep: Collection[str], feeds: Feeds) -> None:
        with quietly():
            self.convert(source, target, keep, feeds)


def instructions() -> tuple[str, list[str]]:
    """The CPU's name, and those of its instructions that int8 speed and accuracy depend on."""
    found = torch.cpu.get_capabilities()
    wanted = ("avx2", "avx512_f", "avx_vnni", "avx512_vnni", "amx_int8", "neon", "dot", "i8mm")
    return str(found.get("cpu_name", "unknown CPU")), [name for name in wanted if found.get(name)]


def saturates(found: Collection[str]) -> bool:
    """Without VNNI, x86 adds two products of 8 bits in 16 bits, which overflows."""
    return "avx2" in found and not any("vnni" in name for name in found)


def prepare(source: Path, target: Path) -> list[Layer]:
    """Fold constants and BatchNorm into the weights, and give every node a name of its own."""
    start_session(
        # Given a path, the runtime would leave the weights of a .data file there, and only name it.
        load_model(source).SerializeToString(),
        # Its Gemm would hide a layer from the weight-only quantiser.
        config={"optimization.disable_specified_optimizers": "MatMulAddFusion"},
        graph_optimization_level=import_runtime().GraphOptimizationLevel.ORT_ENABLE_BASIC,
        optimized_model_filepath=str(target),
    )
    model = onnx.load(target)
    weights = {one.name: one for one in model.graph.initializer if one.data_type == one.FLOAT}
    layers, seen = [], set[str]()
    for number, node in enumerate(model.graph.node):
        node.name = node.name if node.name not in {"", *seen} else f"{node.op_type}_{number}_"
        seen.add(node.name)
        if node.op_type in ("Conv", "MatMul", "Gemm", "Gather"):
            weight = weights.get(node.input[node.op_type != "Gather"])
            size = math.prod(weight.dims) if weight and len(weight.dims) > 1 else 0
            if weight and size > (_SMALLEST_TABLE if node.op_type == "Gather" else 0):
                layers.append(Layer(node.name, node.op_type, weight.name, size))
    used = {node.domain for node in model.graph.node} | {""}
    imports = [one for one in model.opset_import if one.domain in used or model.functions]
    model.ClearField("opset_import")
    model.opset_import.extend(imports)
    onnx.save(model, target)
    return layers


def _excluded(keep: Collection[str]) -> list[str]:
    return [*keep, *(f"{name}_MatMul" for name in keep)]  # the quantiser splits a Gemm in two


def _dynamic(
    operators: Sequence[str],
    reduce: bool,
    source: Any,
    target: Path,
    keep: Collection[str],
    _: Feeds,
) -> None:
    from onnxruntime import quantization

    quantization.quantize_dynamic(
        source,
        target,
        op_types_to_quantize=list(operators),
        per_channel=True,
        reduce_range=reduce,
        nodes_to_exclude=_excluded(keep),
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )


def _static(
    operators: Sequence[str] | None,
    averages: bool,
    reduce: bool,
    source: Path,
    target: Path,
    keep: Collection[str],
    feeds: Feeds,
) -> None:
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        def __init__(self) -> None:
            self._feeds = feeds()

        def get_next(self) -> dict[str, Any] | None:
            return next(self._feeds, None)

    quantization.quantize_static(
        source,
        target,
        Reader(),
        op_types_to_quantize=operators and list(operators),
        per_channel=True,
        reduce_range=reduce,
        activation_type=quantization.QuantType.QUInt8,
        nodes_to_exclude=list(keep),
        extra_options={
            "MatMulConstBOnly": True,
            "CalibMovingAverage": averages,
        },
    )


def _weights_only(
    bits: int, source: Path, target: Path, keep: Collection[str], feeds: Feeds
) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
    from onnxruntime.quantization.onnx_model import ONNXModel

    model = ONNXModel(onnx.load(source))
    model.replace_gemm_with_matmul()
    options = {"block_size": _BLOCK, "is_symmetric": bits == 8, "accuracy_level": 4}
    quantizer = MatMulNBitsQuantizer(model.model, bits, nodes_to_exclude=_excluded(keep), **options)
    quantizer.process()
    _dynamic(["Gather"], False, quantizer.model.model, target, keep, feeds)


def _convolution_weights(source: Path, target: Path, keep: Collection[str], feeds: Feeds) -> None:
    """ONNX Runtime has no quantiser for the weights of a convolution alone."""
    _weights_only(8, source, target, keep, feeds)
    model = onnx.load(target)
    weights, nodes = {one.name: one for one in model.graph.initializer}, []
    readers = [node for node in model.graph.node if node.op_type == "Conv"]
    kept = {node.input[1] for node in readers if node.name in keep}
    for name in sorted(({node.input[1] for node in readers} - kept) & weights.keys()):
        weight = to_array(weights[name])
        row = weight[0].size  # no block spans two output channels
        blocks = weight.reshape(-1, next((n for n in range(_BLOCK, row) if row % n == 0), row))
        scale = (abs(blocks).max(1, keepdims=True) / 127).clip(1e-30)
        whole = (blocks / scale).round().astype("int8")
        weights[name].CopyFrom(from_array(whole, f"{name}.int8"))
        model.graph.initializer.append(from_array(scale, f"{name}.scale"))
        model.graph.initializer.append(from_array(np.array(weight.shape), f"{name}.shape"))
        # The runtime folds these when it loads the file, so it runs as fast as in float.
        nodes += [
            make_node("Cast", [f"{name}.int8"], [f"{name}.whole"], to=onnx.TensorProto.FLOAT),
            make_node("Mul", [f"{name}.whole", f"{name}.scale"], [f"{name}.blocks"]),
            make_node("Reshape", [f"{name}.blocks", f"{name}.shape"], [name]),
        ]
    nodes += model.graph.node
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    onnx.save(model, target)


def _float16(source: Path, target: Path, keep: Collection[str], _: Feeds) -> None:
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    half = convert_float_to_float16(onnx.load(source), keep_io_types=True, node_block_list=[*keep])
    # Or a value between two kept layers would still pass through float16.
    (editor := OnnxModel(half)).remove_cascaded_cast_nodes()
    editor.topological_sort()
    onnx.save(half, target)


def methods_for(layers: Sequence[Layer], is_decoder: bool, reduce: bool) -> list[Method]:
    """Those that fit the graph, the most promising for speed first."""
    sizes = collections.Counter[str]()
    for layer in layers:
        sizes[layer.operator] += layer.size
    dense, every = ("MatMul", "Gemm", "Gather"), ("Conv", "MatMul", "Gemm", "Gather")
    is_convolutional = sizes["Conv"] > (sizes["MatMul"] + sizes["Gemm"]) / 20
    suffix = ", reduced range" * reduce
    found = []
    for averages in () if is_decoder else (False, True)[: 1 + is_convolutional]:
        convert = partial(_static, None if is_convolutional else every, averages, reduce)
        name = f"static int8 from {'mean ' * averages}extremes{suffix}"
        found.append(
            Method(name, convert, every, is_convolutional, rounds_inputs=True, rounds_outputs=True)
        )
    if sizes.keys() & {*dense}:
        dynamic = Method(
            f"dynamic int8{suffix}", partial(_dynamic, dense, reduce), dense, rounds_inputs=True
        )
        found.insert(len(found) * is_convolutional, dynamic)
    if sizes["Conv"]:
        found.append(Method("weight-only int8", _convolution_weights, every))
    else:
        found.append(Method("weight-only int8", partial(_weights_only, 8), dense))
    if sizes["MatMul"] + sizes["Gemm"] > sizes["Conv"]:
        found.append(Method("weight-only int4", partial(_weights_only, 4), dense))
    return [*found, Method("float16", _float16, every, spreads=True, overflows_at=65504)]


def with_neighbours(
    graph: onnx.GraphProto, keep: Collection[str], layers: Sequence[Layer]
) -> set[str]:
    """`keep`, and the operators without weights that lie within two steps of them."""
    weighted, found = {layer.name for layer in layers}, set(keep)
    constants = {one.name for one in graph.initializer}
    for _ in range(2):
        values = {
            v for node in graph.node if node.name in found for v in (*node.input, *node.output)
        }
        values -= constants
        found |= {n.name for n in graph.node if values & {*n.input, *n.output}} - weighted
    return found
