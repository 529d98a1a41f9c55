"""Errors that are shown as a line or two, with no traceback."""

import difflib
import dis
from collections.abc import Iterable


class TorchbookError(Exception):
    """The work failed."""

    exit_status = 1

    def _render_traceback_(self) -> list[str]:
        """IPython shows these lines in place of a traceback."""
        return [f"{type(self).__name__}: {self}"]


class UsageError(TorchbookError):
    """Bad usage or unreadable input."""

    exit_status = 2


def nearest(name: str, known: Iterable[str]) -> list[str]:
    """Up to three known names that resemble `name`, best first."""
    names = sorted(known)
    wanted = name.lower().replace("-", "_")
    containing = [n for n in names if len(wanted) > 2 and (wanted in n or n in wanted)]
    similar = difflib.get_close_matches(wanted, names, n=3, cutoff=0.5)
    return list(dict.fromkeys(containing + similar))[:3]


def unknown_name(kind: str, name: str, known: Iterable[str]) -> UsageError:
    names = sorted(known)
    closest = nearest(name, names) or difflib.get_close_matches(name, names, n=3, cutoff=0)
    return UsageError(
        f"no {kind} is named {name!r}. Nearest: {', '.join(closest)}. "
        "`torchbook list` shows them all."
    )


def is_deliberate(error: BaseException) -> bool:
    """Whether the book or a recipe raised it on purpose, and no library by accident."""
    if type(error).__module__.startswith("torchbook."):
        return True
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if not last or not last.tb_frame.f_globals.get("__name__", "").startswith("torchbook.recipes."):
        return False
    # A library's C++ has no frame, so its errors end in the recipe too, but not on a `raise`.
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
