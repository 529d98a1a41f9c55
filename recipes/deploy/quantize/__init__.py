"""A smaller or faster ONNX file, with its accuracy measured on data that the search never saw.

    report = quantize("model.onnx", examples, "model.int8.onnx", budget=Agreement(0.98))
    print(report)

ONNX Runtime's quantisers make the candidates. If one misses the budget, its layers are ranked by
the damage that they do, and the fewest are kept in float.
"""

from .budgets import Agreement, Cosine, Metric
from .pipeline import quantize
from .report import KeptLayer, Report, Trial
from .source_lines import source_lines

__all__ = [
    "Agreement",
    "Cosine",
    "KeptLayer",
    "Metric",
    "Report",
    "Trial",
    "quantize",
    "source_lines",
]
