"""Why is torch.compile not faster? One report of graph breaks, recompiles, speed and correctness.

print(compile_report(model, [x, another_x]))
"""

# Needs from the system: a C++ compiler

from .causes import Cause, Problem
from .report import Report, compile_report

__all__ = ["Cause", "Problem", "Report", "compile_report"]
