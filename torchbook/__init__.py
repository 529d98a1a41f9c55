"""Torchbook: a PyTorch and ONNX knowledge base that proves what it says."""

import importlib
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# ONNX Runtime's official builds send telemetry unless this is set before they start. Pages, tests
# and benchmarks all import this package first.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = ["__version__"]

__version__ = "0.1.0"

_MOVED = {
    f"torchbook.{module}": f"torchbook.{folder}.{module}"
    for folder, modules in {
        "content": ["catalogue", "recipe_bundle", "records", "search", "stamps"],
        "inputs": ["model_spec"],
        "running": ["execution", "html_export", "run_parameters"],
    }.items()
    for module in modules
}


class _OldPaths:
    """Answers an import of a module's path in 0.1.0 with the module where it lies now."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        # importlib.abc.Loader is not inherited, as importing it would slow every command.
        return ModuleSpec(name, self) if name in _MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_MOVED[module.__name__])


sys.meta_path.append(_OldPaths())


def load_ipython_extension(shell: object) -> None:
    from torchbook.why.notebook_hint import load

    load(shell)


def unload_ipython_extension(shell: object) -> None:
    from torchbook.why.notebook_hint import unload

    unload(shell)
