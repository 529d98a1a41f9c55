"""Every Python that the tests start imports this first, as conftest.py puts it on PYTHONPATH.

There are hundreds of them, so it takes out work that each would repeat, and that no test is about.
"""

import atexit
import gc
import os
import sys

_SIGNATURES = os.path.join(  # noqa: PTH118
    os.path.dirname(__file__),  # noqa: PTH120
    "../../recipes/deploy/onnx_export/signatures.py",
)
_is_skipping = False


def _is_importing():
    frame = sys._getframe()
    while frame and frame.f_code.co_name != "_find_and_load":
        frame = frame.f_back
    return bool(frame)


def _skip_during_imports(phase, info):
    """Importing torch makes very many objects that live for good. They go straight to the oldest
    generation, where a full collection still finds any garbage among them."""
    global _is_skipping
    if phase == "stop":
        if _is_skipping:
            gc.unfreeze()
        _is_skipping = False
    elif info["generation"] < 2 and _is_importing() and not gc.get_freeze_count():
        _is_skipping = True
        gc.freeze()


class _OnImport:
    """Finds no module itself."""

    signatures = None

    def find_spec(self, name, path=None, target=None):
        if name == "rfc3987_syntax":  # jsonschema's optional check of IRIs takes a second to load
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        if name == "onnxscript.function_libs.torch_lib.ops" and not self.signatures:
            # A plain torch.onnx.export is then spared what the recipe's exports are.
            recipe = {"__name__": "signatures"}
            with open(_SIGNATURES, "rb") as file:  # noqa: PTH123
                exec(compile(file.read(), _SIGNATURES, "exec"), recipe)
            self.signatures = recipe["known_signatures"]()
            self.signatures.__enter__()


gc.set_threshold(50_000)
gc.callbacks.append(_skip_during_imports)
atexit.register(gc.freeze)  # or the exit would search them all once more
sys.meta_path.insert(0, _OnImport())
