"""A smaller or faster ONNX file, with its accuracy measured on data that the search never saw.

    report = quantize("model.onnx", loader, "model.int8.onnx")
    print(report)

Each layer is smoothed, rounded with its errors made up for, and corrected in its bias. If the file
still misses the budget, the layers that do the most damage for their gain step back towards float.
"""

from .accuracy import Accuracy, Agreement
from .budgets import Cosine, Metric
from .holding import Held, hold_to_budget
from .parts import deliver
from .perplexity import Perplexity
from .pipeline import quantize
from .report import KeptLayer, Report, Trial
from .source_lines import source_lines

__all__ = [
    "Accuracy",
    "Agreement",
    "Cosine",
    "Held",
    "KeptLayer",
    "Metric",
    "Perplexity",
    "Report",
    "Trial",
    "deliver",
    "hold_to_budget",
    "quantize",
    "source_lines",
]
