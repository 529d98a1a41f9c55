"""Every Python that the tests start imports this first, as conftest.py puts it on PYTHONPATH.

There are hundreds of them, so it takes out work that each would repeat, and that no test is about.
"""

import atexit
import gc
import sys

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

    def find_spec(self, name, path=None, target=None):
        if name == "rfc3987_syntax":  # jsonschema's optional check of IRIs takes a second to load
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


gc.set_threshold(50_000)
gc.callbacks.append(_skip_during_imports)
atexit.register(gc.freeze)  # or the exit would search them all once more
sys.meta_path.insert(0, _OnImport())
