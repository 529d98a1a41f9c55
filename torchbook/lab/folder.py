"""Lay the pages in a reader's folder, and renew those that the reader has not edited."""

import hashlib
import json
from pathlib import Path

from torchbook.content.catalogue import pages
from torchbook.errors import UsageError
from torchbook.files import NOTEBOOKS, write_atomically
from torchbook.lab.stored import as_stored

MANIFEST = ".torchbook-pages.json"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _laid_earlier(folder: Path) -> dict[str, str]:
    try:
        return dict(json.loads((folder / MANIFEST).read_bytes())["sha256"])
    except (OSError, ValueError, KeyError, TypeError):
        return {}  # without a record, every page that differs counts as edited and is kept


def _before_opening(content: bytes) -> bytes:
    """Another Jupyter saves its own kernel's metadata into a page that was only opened."""
    import nbformat

    try:
        notebook = json.loads(content)
        if (stored := as_stored(notebook)) == notebook:
            return content
        return f"{nbformat.v4.writes(nbformat.v4.to_notebook(stored))}\n".encode()
    except (ValueError, LookupError, TypeError, AttributeError):  # it is no notebook any more
        return content


def lay_pages(folder: Path) -> list[str]:
    """Put the current pages in `folder`, and return the edited ones that were left as they are."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file; DIR must be a folder.")
    laid = _laid_earlier(folder)
    kept = []
    for original in [NOTEBOOKS / "index.ipynb", *(page.path for page in pages())]:
        name = original.relative_to(NOTEBOOKS).as_posix()
        target, content = folder / name, original.read_bytes()
        present = target.read_bytes() if target.exists() else None
        if present is not None and present != content:
            unedited = {laid.get(name), _digest(content)}
            if unedited.isdisjoint(map(_digest, (present, _before_opening(present)))):
                kept.append(name)
                continue
        if present != content:
            write_atomically(target, content)
        laid[name] = _digest(content)
    write_atomically(folder / MANIFEST, json.dumps({"format": 1, "sha256": laid}, indent=1))
    return kept
