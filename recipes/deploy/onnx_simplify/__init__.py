"""Simplify an ONNX file with onnxslim, and keep the result only if it computes the same.

    result = simplify("model.onnx", "model.slim.onnx")
    print(result)

The target always does what the source does: if the simplified graph fails a check, the original
graph is written there instead, and `result.rolled_back` says why.
"""

# Needs from pip: onnxslim
from .checked import Simplified, simplify
from .original import Original, Unverifiable

__all__ = ["Original", "Simplified", "Unverifiable", "simplify"]
