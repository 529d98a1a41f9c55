"""Ask each address that the site links to whether it still answers."""

import io
import json
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from tools.site.builder import sphinx_for, whole_book
from tools.site.document import Document


def failing_links(documents: Iterable[Document]) -> list[str]:
    """One line for each address that is broken or too slow, with a document that links to it."""
    site = {document.name: document for document in documents}
    with (
        tempfile.TemporaryDirectory() as scratch,
        sphinx_for(site, Path(scratch).resolve(), "linkcheck", io.StringIO()) as app,
    ):
        app.build()
        checked = map(json.loads, (app.outdir / "output.json").read_text("utf-8").splitlines())
    return sorted(
        f"{link['filename']}: {link['uri']}: {link['info']}"
        for link in checked
        if link["status"] in ("broken", "timeout")
    )


def main() -> None:
    if failing := failing_links(whole_book()):
        sys.exit("\n".join(["These links fail:", *failing]))
    print("Every link to another host works.")


if __name__ == "__main__":
    main()
