"""Give verified steps the names and the form that optimum and Transformers.js read."""

import re
from typing import Any

import numpy as np
import onnx_ir as ir

from ..onnx_export import Nodes, as_branch, share_weights_of_branches, tidy
from .steps import BATCH, NEW, PAST, SOURCE

_CACHE_NAME = re.compile(r"(past_key_values|present)_(\d+_\w+)")


def _named(model: ir.Model) -> ir.Model:
    pasts: dict[str, ir.Value] = {}
    for value in [*model.graph.inputs, *model.graph.outputs]:
        if found := _CACHE_NAME.fullmatch(value.name or ""):
            value.name = f"{found[1]}.{found[2].replace('_', '.')}"
            if (past := pasts.setdefault(found[2], value).shape) and found[1] == "present":
                length = SOURCE if "encoder" in found[2] else f"{PAST} + {NEW}"
                value.shape = ir.Shape([BATCH, past[1], length, past[3]])
    tidy(model)
    return model


def with_one_mask(model: ir.Model) -> ir.Model:
    """Replace the decoder's two masks by `attention_mask`, which covers the past and the new."""
    graph = model.graph
    tokens, past_mask, new_mask, *rest = graph.inputs
    if tokens.dtype and tokens.dtype.is_floating_point():
        tokens.name = "inputs_embeds"
    mask = ir.val("attention_mask", past_mask.dtype, ir.Shape([BATCH, f"{PAST} + {NEW}"]))
    add = Nodes(graph).add
    zero, one, end = (add("Constant", n, dtype=np.int64) for n in (0, 1, 2**62))
    cut = add("Neg", add("Shape", tokens, start=1, end=2))
    past_mask.replace_all_uses_with(add("Slice", mask, zero, cut, one))
    new_mask.replace_all_uses_with(add("Slice", mask, cut, end, one))
    graph.inputs.clear()
    graph.inputs.extend([tokens, mask, *rest])
    return _named(model)


def merged(first: ir.Model, later: ir.Model) -> ir.Model:
    """One decoder that `use_cache_branch` switches between both, with each weight stored once."""
    inputs = {v.name: ir.val(v.name, v.dtype, v.shape) for v in later.graph.inputs}
    outputs = [ir.val(v.name, v.dtype, v.shape) for v in first.graph.outputs]
    returned = {value.name: value for value in later.graph.outputs}
    later.graph.outputs.clear()
    for value in outputs:
        if value.name not in returned:
            # Clients keep the encoder's keys from the first step, and expect none back.
            past: Any = inputs[str(value.name).replace("present", "past_key_values")]
            nothing = np.zeros((0, past.shape[1], 1, past.shape[3]), past.dtype.numpy())
            node = ir.node("Constant", [], {"value": ir.tensor(nothing)}, graph=later.graph)
            node.outputs[0].type, returned[value.name] = value.type, node.outputs[0]
        later.graph.outputs.append(returned[value.name])
    switch = ir.val("use_cache_branch", ir.DataType.BOOL, ir.Shape([1]))
    graph = ir.Graph([*inputs.values(), switch], outputs, nodes=[], name="decoder")
    model = ir.Model(graph, ir_version=first.ir_version)
    sides = {"then_branch": as_branch(later, model, "later.")}
    sides["else_branch"] = as_branch(first, model, "first.")
    ir.node("If", [switch], sides, outputs=outputs, graph=graph)
    share_weights_of_branches(model)
    return _named(model)
