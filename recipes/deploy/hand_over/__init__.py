"""Write a check that travels with an ONNX file, for a machine that has no PyTorch.

    print(write_check(model, example, "model.onnx", "check"))

There, `python check/check.py model.onnx` tells whether the file still computes what the model did.
"""

from .decoders import write_decoder_check
from .folder import Check, Mismatch, publish_check, require_free
from .modules import write_check
from .quantized import write_quantized_check

__all__ = [
    "Check",
    "Mismatch",
    "publish_check",
    "require_free",
    "write_check",
    "write_decoder_check",
    "write_quantized_check",
]
