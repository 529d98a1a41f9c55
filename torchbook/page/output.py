"""Text that a page shows: source code, tables and labelled notes."""

import html
import inspect
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from torchbook.content.records import KEY


def emit(data: dict[str, Any], metadata: dict[str, Any] | None = None, **record: Any) -> None:
    from IPython.display import display

    display(data, raw=True, metadata={**(metadata or {}), **({KEY: record} if record else {})})


def fenced(text: str, language: str = "text") -> str:
    """`text` as a Markdown code block that nothing inside it can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _section(path: Path, start: str) -> str:
    lines = path.read_text(encoding="utf-8").splitlines()
    if not start:
        return "\n".join(lines)
    first = next((i for i, line in enumerate(lines) if start in line), None)
    if first is None:
        raise ValueError(f"{path.name} has no line that holds {start!r}")
    last = next((i for i in range(first, len(lines)) if lines[i].startswith("}")), len(lines))
    while first and lines[first - 1].startswith(("//", "template")):
        first -= 1
    return "\n".join(lines[first : last + 1])


def show_source(*items: Any, start: str = "") -> None:
    """Show the installed source of functions, classes or files.

    For a C++ or CUDA file, `start` picks the top-level block whose first line holds that text.
    """
    paths = [item for item in items if isinstance(item, Path)]
    parts = [_section(i, start) if isinstance(i, Path) else inspect.getsource(i) for i in items]
    source = "\n\n\n".join(part.rstrip() for part in parts)
    language = {".py": "python", ".toml": "toml"}.get(paths[0].suffix if paths else ".py", "c++")
    emit({"text/markdown": fenced(source, language), "text/plain": source})


def _html_row(tag: str, cells: Sequence[str]) -> str:
    def escaped(text: str) -> str:
        # Jupyter typesets whatever lies between dollar signs or \( and \), except in <code>.
        safe = html.escape(text)
        return f"<code>{safe}</code>" if re.search(r"[$\\]", text) else safe

    inner = "".join(f'<{tag} style="text-align:left">{escaped(c)}</{tag}>' for c in cells)
    return f"<tr>{inner}</tr>"


def show_table(header: Sequence[object], rows: Iterable[Sequence[object]], limit: int = 40) -> None:
    """Show up to `limit` rows. Every value is shown as text, whatever it holds."""
    head = [str(name) for name in header]
    body = [["" if value is None else str(value) for value in row] for row in rows]
    if any(len(row) != len(head) for row in body):
        raise ValueError(f"every row needs {len(head)} values, as the header has")
    if len(body) > limit:
        body[limit:] = [[f"and {len(body) - limit:,} more", *[""] * (len(head) - 1)]]
    widths = [max(map(len, column)) for column in zip(head, *body, strict=True)]
    plain = "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in [head, *body])
    markup = "\n".join(_html_row("td", row) for row in body)
    table = f"<table><thead>{_html_row('th', head)}</thead><tbody>\n{markup}\n</tbody></table>"
    emit({"text/html": table, "text/plain": plain})
