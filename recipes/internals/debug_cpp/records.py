"""What a run under gdb gives back."""

from dataclasses import dataclass


class DebugError(RuntimeError):
    """gdb is missing or may not trace, or the code failed, hung or never reached the function."""


@dataclass(frozen=True)
class Frame:
    """One call on the native stack: a function, and the library or program that holds it."""

    function: str
    """Empty where the library was stripped of this name."""
    library: str
    file: str | None
    """This, `line` and `variables` need debug information."""
    line: int | None
    variables: dict[str, str]
    """The arguments and locals, of the innermost frame only."""


@dataclass(frozen=True)
class Stop:
    """Where gdb stopped the code, at a breakpoint or at a fatal signal."""

    signal: str | None
    """Such as SIGSEGV, SIGILL or SIGABRT; None at a breakpoint."""
    instruction: str
    """The one at the program counter. After a fault, it is the one that faulted."""
    frames: tuple[Frame, ...]
    """Of the thread that stopped, innermost first, 200 at most."""
    output: str
    """The end of what the code printed on both streams."""
