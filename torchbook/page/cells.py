"""Tell a page's cells from the reader's own, and its parameters cell from the rest."""

import difflib
import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field

from torchbook.content.catalogue import pages, source_of

# `make record` gives the first kind of id, and JupyterLab the second to a cell that is added.
_RECORDED, _ADDED = re.compile(r"[0-9a-f]{8}"), re.compile(r"[0-9a-f]{8}(-[0-9a-f]+){4}")


@dataclass(frozen=True)
class Cell:
    source: str
    id: str = ""
    tags: Collection[str] = ()


@dataclass(frozen=True)
class KnownPage:
    """Other clients than Jupyter's send neither ids nor tags, so there the sources must tell."""

    parameters: Collection[str] = ()
    sources: list[str] = field(default_factory=list)

    @classmethod
    def checked_by(cls, source: str, parameters: Collection[str]) -> "KnownPage":
        """The book's page whose second code cell is `source`, if there is one."""
        longest = json.dumps(max(source.split("\n"), key=len), ensure_ascii=False)[1:-1].encode()
        for page in pages():
            if longest in page.path.read_bytes():  # which is far quicker than parsing each
                sources = list(map(source_of, page.cells("code")))
                if sources[1:2] == [source]:
                    return cls(parameters, sources)
        return cls(parameters)

    def owns(self, cell: Cell) -> bool:
        if _ADDED.fullmatch(cell.id):
            return False
        return bool(_RECORDED.fullmatch(cell.id)) or cell.source in self.sources

    def is_parameters(self, cell: Cell) -> bool:
        """Without the tag, it is a short cell that assigns them all, however badly spelt."""
        if "parameters" in cell.tags:
            return True
        if _ADDED.fullmatch(cell.id) or cell.source in self.sources[1:] or not self.parameters:
            return False
        assigned = re.findall(r"^(\w+) *=", cell.source, re.MULTILINE)
        does_little_else = cell.source.strip().count("\n") <= 2 * len(assigned)
        is_named = (difflib.get_close_matches(name, assigned) for name in self.parameters)
        return does_little_else and len(assigned) <= 2 * len(self.parameters) and all(is_named)
