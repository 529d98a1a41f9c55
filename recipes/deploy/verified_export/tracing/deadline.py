"""A limit on CPU time, for Python code that has no way of being stopped.

Other programs cannot use it up. The clock on the wall counts only while the code does nothing.
"""

import contextlib
import ctypes
import sys
import threading
import time
import traceback
from collections.abc import Iterator

_WATCH_SECONDS, _POLL_SECONDS, _CHOOSY_SECONDS, _UNWIND_SECONDS = 0.2, 0.005, 1, 5
_IDLE_SHARE = 0.02
_DELICATE = {"__enter__", "__exit__", "__del__", "_find_and_load"}


class _Expired(BaseException):
    """No Exception, so that the handlers inside the exporters let it pass."""


def _is_safe_to_stop(thread: int, choosy: bool) -> bool:
    """An exception in the middle of entering or leaving a mode would leave torch in it for good.

    Exporters stall in SymPy, which changes none of torch's state, so that is the best place.
    """
    frames = [frame for frame, _ in traceback.walk_stack(sys._current_frames()[thread])]
    if any(frame.f_code.co_name in _DELICATE for frame in frames[:3]):
        return False
    return not choosy or str(frames[0].f_globals.get("__name__")).startswith("sympy")


def _wait_for_limit(seconds: float, finished: threading.Event) -> None:
    start = busy_cpu = time.process_time()
    busy_wall = time.monotonic()
    while not finished.wait(_WATCH_SECONDS) and (cpu := time.process_time()) - start < seconds:
        if cpu - busy_cpu > _IDLE_SHARE * seconds:
            busy_cpu, busy_wall = cpu, time.monotonic()
        elif time.monotonic() - busy_wall > seconds:
            return


@contextlib.contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Raise TimeoutError out of the block after `seconds`. A call into C is not interrupted."""
    thread, lock = threading.get_ident(), threading.Lock()
    finished, expired = threading.Event(), threading.Event()

    def watch() -> None:
        _wait_for_limit(seconds, finished)
        pause, patient_until = 0.0, time.monotonic() + _CHOOSY_SECONDS
        while not finished.wait(pause):
            pause = _POLL_SECONDS
            with lock:
                choosy = time.monotonic() < patient_until
                if not finished.is_set() and _is_safe_to_stop(thread, choosy):
                    expired.set()
                    target = ctypes.c_ulong(thread)
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(target, ctypes.py_object(_Expired))
                    pause = _UNWIND_SECONDS  # then again, in case something swallowed it
                    patient_until = time.monotonic() + pause + _CHOOSY_SECONDS

    threading.Thread(target=watch, daemon=True).start()
    try:
        try:
            yield
        finally:
            with lock:
                finished.set()
    except (_Expired, Exception) as error:
        finished.set()
        if not expired.is_set():
            raise
        raise TimeoutError(f"stopped after {seconds:g} s") from error
