"""The README and the manual, at the addresses that they have in the repository."""

from collections.abc import Iterator
from pathlib import Path

from tools.site.document import MANUAL, Document, blocks, contents


def manual_documents(root: Path) -> Iterator[Document]:
    """The side bar lists the manual in the order in which the README last links to its pages."""
    readme = (root / "README.md").read_text("utf-8")
    found = [*sorted((root / "docs").rglob("*.md")), *root.glob("CHANGELOG.md")]
    files = {file.relative_to(root).as_posix(): file for file in found}
    order = sorted(files, key=lambda name: readme.rfind(f"]({name})") % len(readme))
    yield Document(MANUAL.name, blocks(readme, contents(order)), kind="manual")
    for name, file in files.items():
        yield Document(
            name.removesuffix(".md"), file.read_text("utf-8"), kind="manual", part=MANUAL
        )
    credits = (root / "data" / "README.md").read_text("utf-8")
    yield Document("data/README", credits, kind="manual", part=MANUAL, in_side_bar=False)
