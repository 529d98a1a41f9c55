"""An ONNX Runtime session that gets the provider it asked for, or names what is missing.

    session = Session("model.onnx", "cuda")
    (logits,) = session.run(images)

Inputs are checked against the file before they run. torch is needed only for `Session.bind`.
"""

# Needs from pip: onnxruntime
from .binding import Binding
from .feeds import FeedError, named_inputs
from .providers import ProviderError
from .session import Session

__all__ = ["Binding", "FeedError", "ProviderError", "Session", "named_inputs"]
