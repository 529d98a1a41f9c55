"""Facts that page helpers attach to their outputs, for the tests and commands that read them."""

from collections.abc import Iterable, Mapping
from typing import Any

KEY = "torchbook"


def records_in(outputs: Iterable[Mapping[str, Any]], kind: str) -> list[dict[str, Any]]:
    """The records of one kind ("not_run", "error", "failure" or "figure") in a cell's outputs."""
    attached = (output.get("metadata", {}).get(KEY, {}) for output in outputs)
    return [dict(one[kind]) for one in attached if kind in one]


def records_of(notebook: Mapping[str, Any], kind: str) -> list[dict[str, Any]]:
    return [r for cell in notebook["cells"] for r in records_in(cell.get("outputs", []), kind)]
