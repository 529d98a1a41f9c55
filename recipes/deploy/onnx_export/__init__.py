"""Export to ONNX, and hand over the file only if it matches the eager model.

    export(model, x, "model.onnx", dynamic={"x": {0: "batch"}}, more_examples=[larger_x])

The result is one file unless the weights exceed 2 GB, has the opset that was asked for, holds no
source paths, and appears atomically.
"""

from .building import Nodes, as_branch, share_weights_of_branches, tidy
from .checked import export
from .exporters import Exporter, quietly, to_onnx
from .publishing import (
    NO_ROOM,
    destination_of,
    is_read_by_another,
    publish,
    staging_folder,
    superseded_weights,
)
from .saving import save, save_anew, strip_source_paths

__all__ = [
    "NO_ROOM",
    "Exporter",
    "Nodes",
    "as_branch",
    "destination_of",
    "export",
    "is_read_by_another",
    "publish",
    "quietly",
    "save",
    "save_anew",
    "share_weights_of_branches",
    "staging_folder",
    "strip_source_paths",
    "superseded_weights",
    "tidy",
    "to_onnx",
]
