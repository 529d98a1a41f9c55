"""Run Python code or a command under gdb, and get the native stack at a function or a crash."""

# Needs from the system: Linux, and gdb with its Python support

from .records import DebugError, Frame, Stop
from .stops import crash_site, stack_at

__all__ = ["DebugError", "Frame", "Stop", "crash_site", "stack_at"]
