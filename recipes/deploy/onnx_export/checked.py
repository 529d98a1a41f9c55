"""Export, check, run, compare."""

import contextlib
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import onnx
from torch import nn

from ..compare_models import DynamicAxes, Signature, sizes_of
from ..onnx_compare import Example, compare
from .exporters import OPSET, Exporter, to_onnx
from .publishing import publish, staging_folder
from .saving import save


def export(
    model: nn.Module,
    example: Example,
    path: str | os.PathLike[str],
    *,
    dynamic: DynamicAxes | None = None,
    more_examples: Sequence[Example] = (),
    exporter: Exporter = "dynamo",
    opset: int = OPSET,
    rewrite: AbstractContextManager[object] | None = None,
    tolerance: float | None = None,
    **options: Any,
) -> list[Path]:
    """Write `path` and return every file to ship. On any failure, an older file is left alone.

    Each dynamic axis needs another size in one of `more_examples`. `rewrite` is active while the
    model is traced, and not while it serves as the reference. `options` go to `torch.onnx.export`.

    `example` is a tensor, a tuple of arguments or a dict of them, and `dynamic` is {argument:
    {axis: name}}. `exporter` is "dynamo" or "legacy". The file is compared with the model, with
    `tolerance` as for `compare`, and raises Mismatch if it differs. Raises ValueError in training
    mode, or for an axis that is never varied.
    """
    if model.training:
        raise ValueError("the model is in training mode; call model.eval() before exporting")
    signature = Signature(model, example, dynamic)
    others = [signature.flatten(other) for other in more_examples]
    for name, size in signature.sizes.items():
        if all(sizes_of(tensors, signature.axes)[name] == size for tensors in others):
            raise ValueError(f"{name} would be tested at {size} only; vary it in more_examples")

    path = Path(path)
    with staging_folder(path) as folder:
        context = rewrite or contextlib.nullcontext()
        options |= {"opset": opset, "during_trace": lambda inputs: context}
        traced = to_onnx(model, signature, signature.inputs, exporter, **options)
        files = save(traced, folder / path.name)
        onnx.checker.check_model(files[0], full_check=True)
        examples = [example, *(signature.example_with(one.values()) for one in others)]
        compare(model, files[0], *examples, tolerance=tolerance)
        return publish(files, path)
