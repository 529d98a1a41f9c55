"""`%load_ext torchbook`: a hint under each exception that the book knows."""

import contextlib
import html
from typing import Any

from torchbook.why.layout import hint_for

_EVENT = "post_run_cell"


def _add_hint(result: Any) -> None:
    """Runs after IPython has shown the exception, so it can neither hide nor alter it."""
    error = getattr(result, "error_in_exec", None)
    if error is None:
        return
    with contextlib.suppress(Exception):  # a failure here would bury the reader's own
        from IPython.display import display

        if text := hint_for(error):
            markup = f"<blockquote><pre>{html.escape(text)}</pre></blockquote>"
            display({"text/plain": text, "text/html": markup}, raw=True)


def load(shell: Any) -> None:
    shell.events.register(_EVENT, _add_hint)


def unload(shell: Any) -> None:
    shell.events.unregister(_EVENT, _add_hint)
