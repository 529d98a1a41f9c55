"""The README and the manual, at the addresses that they have in the repository."""

from collections.abc import Iterator
from pathlib import Path

from tools.site.document import Document, blocks, contents


def manual_documents(root: Path) -> Iterator[Document]:
    """The side bar lists the manual in the order in which the README last links to its pages."""
    readme = (root / "README.md").read_text("utf-8")
    files = {f.relative_to(root).as_posix(): f for f in sorted((root / "docs").rglob("*.md"))}
    order = sorted(files, key=lambda name: readme.rfind(f"]({name})") % len(readme))
    yield Document("README", blocks(readme, contents(order)), kind="manual")
    for name, file in files.items():
        yield Document(name.removesuffix(".md"), file.read_text("utf-8"), kind="manual")
    credits = (root / "data" / "README.md").read_text("utf-8")
    yield Document("data/README", credits, kind="manual", in_side_bar=False)
