"""A notebook as the book stores it, without what merely reading it in Jupyter adds."""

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


def _ends_with_paste(source: str) -> bool:
    return source.removeprefix(_OPENING).partition("'''")[2] == ")"


def _emptied(cell: dict[str, Any]) -> dict[str, Any]:
    source = "".join(cell["source"]).strip()
    if cell.get("id") == PASTE_CELL and source.startswith(_OPENING) and _ends_with_paste(source):
        return cell | {"source": PASTE_SOURCE, "outputs": [], "execution_count": None}
    return cell


def as_stored(notebook: dict[str, Any]) -> dict[str, Any]:
    """Without one machine's kernel, or a log that was pasted into the index."""
    if not is_the_books(notebook):
        return notebook
    cells = [_emptied(cell) for cell in notebook["cells"]]
    return notebook | {"metadata": notebook["metadata"] | KERNEL_METADATA, "cells": cells}
