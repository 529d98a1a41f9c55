"""Which parameters and cells each of a page's variables was computed from."""

import ast
import dis
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType


def _instructions(code: CodeType) -> Iterator[tuple[str, str]]:
    """Each global name that is read or written, in order. A function reads where it is defined."""
    for one in dis.get_instructions(code):
        if isinstance(one.argval, CodeType):
            yield from (use for use in _instructions(one.argval) if use[0] == "LOAD_GLOBAL")
        elif one.opname in ("LOAD_NAME", "LOAD_GLOBAL", "STORE_NAME", "STORE_GLOBAL"):
            yield one.opname, one.argval


@dataclass(frozen=True)
class Names:
    reads: set[str]
    """Those that the code takes from earlier cells."""
    writes: set[str]
    """Without imports, which never grow old."""

    @classmethod
    def of(cls, statements: list[ast.stmt]) -> "Names":
        tree = ast.Module(statements, [])
        reads, writes = set[str](), set[str]()
        code = compile(tree, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        for use, name in _instructions(code):
            if use.startswith("STORE"):
                writes.add(name)
            elif name not in writes:
                reads.add(name)
        aliases = [node for node in ast.walk(tree) if isinstance(node, ast.alias)]
        return cls(reads, writes - {one.asname or one.name.split(".")[0] for one in aliases})


class Lineage:
    """An origin is a parameter's name, or whatever stands for a cell."""

    def __init__(self) -> None:
        self._origins: dict[str, set[str]] = {}

    def origins(self, names: Names) -> set[str]:
        return set().union(*(self._origins.get(name, {name}) for name in names.reads))

    def note(self, cell: str, names: Names) -> None:
        self._origins |= dict.fromkeys(names.writes, self.origins(names) | {cell})

    def disown(self, names: set[str]) -> None:
        for name in names:
            self._origins.pop(name, None)

    def made_from(self, origin: str) -> set[str]:
        return {name for name, origins in self._origins.items() if origin in origins}
