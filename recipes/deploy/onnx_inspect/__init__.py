"""See what an ONNX file holds without loading its weights, or learn why it cannot be used.

    print(summarize("model.onnx"))
    check_file("model.onnx")          # raises OnnxFileError, which names the cause

Only `load_model` and `load_graph` read weights. Nothing here imports torch.
"""

from ..replay import import_runtime
from .axes import fix_axes, parse_sizes
from .examples import example_inputs
from .files import OnnxFileError, check_file, load_graph, load_model, read_structure, refusal
from .graphs import dataflow, operator_of, subgraphs, walk_nodes
from .summary import Summary, summarize
from .values import Value, dtype_name, printable, text, value_of
from .weights import Weight
from .wire import field_head

__all__ = [
    "OnnxFileError",
    "Summary",
    "Value",
    "Weight",
    "check_file",
    "dataflow",
    "dtype_name",
    "example_inputs",
    "field_head",
    "fix_axes",
    "import_runtime",
    "load_graph",
    "load_model",
    "operator_of",
    "parse_sizes",
    "printable",
    "read_structure",
    "refusal",
    "subgraphs",
    "summarize",
    "text",
    "value_of",
    "walk_nodes",
]
