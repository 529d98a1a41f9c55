"""Torchbook: a PyTorch and ONNX knowledge base that proves what it says."""

import os

# ONNX Runtime's official builds send telemetry unless this is set before they start. Pages, tests
# and benchmarks all import this package first.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = ["__version__"]

__version__ = "0.1.0"


def load_ipython_extension(shell: object) -> None:
    from torchbook.why.notebook_hint import load

    load(shell)


def unload_ipython_extension(shell: object) -> None:
    from torchbook.why.notebook_hint import unload

    unload(shell)
