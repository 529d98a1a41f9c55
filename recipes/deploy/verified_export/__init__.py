"""An ONNX export that checks itself, repairs what it can, and names the line when it cannot.

    report = verified_export(model, x, "model.onnx", dynamic={"x": {0: "batch", 3: "width"}})
    print(report)

Each decision that the model's Python makes is in the file, or is tested by it. The arithmetic is
tested, and not proved: the file has matched the eager model on the probes in the report.
"""

from ..compare_models import Finding
from .pipeline import kept_state, verified_export
from .report import ProbeResult, Report

__all__ = ["Finding", "ProbeResult", "Report", "kept_state", "verified_export"]
