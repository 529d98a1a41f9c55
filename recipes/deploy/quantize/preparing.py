"""Fuse a float file before anything is rounded, with standard operators alone."""

# Needs from pip: onnxruntime
from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnxscript import version_converter

from ..onnx_export import quietly, share_weights_of_branches
from ..onnx_inspect import Summary
from ..replay import import_runtime, start_session

_PER_CHANNEL_OPSET = 13


def require_opset(model: ir.Model, opset: int, ir_version: int) -> None:
    if model.opset_imports[""] < opset:
        with quietly():
            version_converter.convert_version(model, opset, fallback=True)
        if model.opset_imports[""] < opset:
            raise ValueError(f"it cannot be converted to opset {opset}; export it with that opset")
    model.ir_version = max(model.ir_version, ir_version)


def _name_uniquely(model: ir.Model) -> None:
    """Two branches of an If may use one name, and a node may have none."""
    graphs = list(model.graphs())
    values = [*model.graph.inputs, *model.graph.outputs]
    values += [v for g in graphs for v in (*g.inputs, *g.initializers.values())]
    values += [v for node in model.graph.all_nodes() for v in node.outputs if v.name]
    kinds: list[list[Any]] = [list(dict.fromkeys(values)), list(model.graph.all_nodes())]
    for named in kinds:
        seen = {"", None}
        for number, one in enumerate(named):
            if one.name in seen:
                one.name = f"{one.name or getattr(one, 'op_type', '')}_{number}_"
            seen.add(one.name)


def prepare(summary: Summary, target: Path) -> None:
    """Fold constants and BatchNorm into the weights, and join the steps of LayerNorm and GELU.

    The weights go to a file beside `target`, which every later graph reads in place.
    """
    start_session(
        summary.path,
        config={
            # Its Gemm comes with two Reshapes, which would part a layer from its neighbours.
            "optimization.disable_specified_optimizers": "MatMulAddFusion",
            "session.optimized_model_external_initializers_file_name": f"{target.name}.weights",
            "session.disable_prepacking": 1,
        },
        graph_optimization_level=import_runtime().GraphOptimizationLevel.ORT_ENABLE_BASIC,
        optimized_model_filepath=str(target),
    )
    model = ir.load(target, "protobuf")
    for value in [one for one in model.graph.inputs if one.is_initializer()]:
        model.graph.inputs.remove(value)  # old files list their weights as inputs too
    _name_uniquely(model)
    if len(list(model.graphs())) > 1:
        with quietly():
            share_weights_of_branches(model)
    used = {node.domain for node in model.graph.all_nodes()} | {""}
    for domain in () if model.functions else model.opset_imports.keys() - used:
        del model.opset_imports[domain]
    require_opset(model, _PER_CHANNEL_OPSET, 7)
    for node in model.graph.all_nodes():
        for value in (one for one in node.outputs if not one.is_graph_output()):
            value.shape = None  # they invite the runtime's SkipLayerNormalization, which is slower
    ir.save(model, target, "protobuf")
