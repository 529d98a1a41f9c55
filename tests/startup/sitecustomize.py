"""Every Python that the tests start imports this first, as conftest.py puts it on PYTHONPATH.

Importing torch makes very many objects that live for good. By default the garbage collector
searches them again and again, and once more at the exit, which is a third of such a start.
"""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
