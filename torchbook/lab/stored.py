"""A notebook as the book stores it, without what merely reading it in Jupyter adds."""

import ast
from typing import Any

from torchbook.content.records import KEY

KERNEL = {"display_name": "Python 3", "language": "python", "name": "python3"}
KERNEL_METADATA = {
    "kernelspec": KERNEL,
    "language_info": {"name": "python", "pygments_lexer": "ipython3"},
}
PASTE_CELL = "paste"
# Three single quotes, because the traceback of a worker process holds three double ones.
_OPENING, _CLOSING = "from torchbook.lab.paste import look_up\n\nlook_up(r'''\n", "\n''')"
PASTE_SOURCE = f"{_OPENING}RuntimeError: CUDA out of memory. Tried to allocate 20.00 MiB{_CLOSING}"


def is_the_books(notebook: dict[str, Any]) -> bool:
    """Whether it is a page or the index, and the reader has not chosen another kernel for it."""
    metadata = notebook.get("metadata", {})
    return KEY in metadata and metadata.get("kernelspec", {}).get("name") == KERNEL["name"]


def _is_code(source: str) -> bool:
    """Python also reads `KeyError: 'x'`, `Killed` and `loss is nan`, though they do nothing."""
    try:
        statements = ast.parse(source).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return any(
        isinstance(one.value, ast.Call)
        if isinstance(one, ast.Expr)
        else not isinstance(one, ast.AnnAssign)
        for one in statements
    )


def pasted_text(source: str) -> str | None:
    """What was pasted into the index's cell or over it. None if it holds the reader's own code."""
    source = source.strip()
    inner = source.removeprefix(_OPENING.strip()).removesuffix(_CLOSING.strip())
    is_between_quotes = source == f"{_OPENING.strip()}{inner}{_CLOSING.strip()}"
    return inner if (is_between_quotes and "'''" not in inner) or not _is_code(source) else None


def _emptied(cell: dict[str, Any]) -> dict[str, Any]:
    if cell.get("id") == PASTE_CELL and pasted_text("".join(cell["source"])) is not None:
        return cell | {"source": PASTE_SOURCE, "outputs": [], "execution_count": None}
    return cell


def as_stored(notebook: dict[str, Any]) -> dict[str, Any]:
    """Without one machine's kernel, or a log that was pasted into the index."""
    if not is_the_books(notebook):
        return notebook
    cells = [_emptied(cell) for cell in notebook["cells"]]
    return notebook | {"metadata": notebook["metadata"] | KERNEL_METADATA, "cells": cells}
