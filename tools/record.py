"""Run pages and store their outputs, without volatile metadata or local paths.

python -m tools.record [TOPIC | drafts/CHAPTER/TOPIC.py]...     record these, or every page
python -m tools.record --draft TOPIC                            write drafts/CHAPTER/TOPIC.py
"""

import argparse
import contextlib
import hashlib
import json
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import jupytext
import nbformat
from nbformat import NotebookNode

from tools.index import write_index
from tools.page_lint import FIGURE, lint
from torchbook.content.catalogue import Page, find_page, pages
from torchbook.content.records import KEY
from torchbook.errors import TorchbookError
from torchbook.files import NOTEBOOKS, write_atomically
from torchbook.lab.stored import KERNEL, KERNEL_METADATA
from torchbook.page.local_paths import without_local_paths
from torchbook.running.execution import execute


def _scrubbed(value: Any) -> Any:
    if isinstance(value, dict):
        return {k: v if k == "image/png" else _scrubbed(v) for k, v in value.items()}
    return without_local_paths(value) if isinstance(value, str) else value


def _joined_streams(outputs: list[NotebookNode]) -> list[NotebookNode]:
    joined: list[NotebookNode] = []
    for output in outputs:
        if joined and "name" in output and joined[-1].get("name") == output.name:
            joined[-1].text += output.text
        else:
            joined.append(output)
    return joined


def _clean(notebook: NotebookNode) -> NotebookNode:
    notebook.metadata = KERNEL_METADATA | {KEY: notebook.metadata.get(KEY, {})}
    notebook.nbformat_minor = 5
    seen: Counter[str] = Counter()
    for cell in notebook.cells:
        tags = set(cell.metadata.get("tags", []))
        if cell.cell_type == "code":
            cell.outputs = [nbformat.from_dict(_scrubbed(o)) for o in _joined_streams(cell.outputs)]
        cell.metadata = {"tags": sorted(tags)} if tags else {}
        if cell.cell_type == "code" and cell.source.startswith(FIGURE):
            cell.metadata["jupyter"] = {"source_hidden": True}
        seen[cell.source] += 1
        cell.id = hashlib.sha256(f"{cell.source}{seen[cell.source]}".encode()).hexdigest()[:8]
    return notebook


def record(source: NotebookNode, target: Path) -> None:
    """Execute `source` in an empty folder, and store it as `target` if every cell passes."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        source.metadata["kernelspec"] = KERNEL
        nbformat.write(source, "page.ipynb")
        executed, failure = execute(Path(scratch, "page.ipynb"), {})
    if failure:
        code = [cell for cell in executed.cells if cell.cell_type == "code"][failure.cell - 1]
        raise TorchbookError(f"{target.stem} stopped in {failure}\n\n{code.source}")
    write_atomically(target, nbformat.writes(_clean(executed)) + "\n")


def _write_draft(page: Page) -> Path:
    draft = NOTEBOOKS.parent / "drafts" / page.chapter / f"{page.topic}.py"
    if draft.exists():
        raise TorchbookError(f"{draft} exists; record it or delete it first.")
    notebook = nbformat.reads(json.dumps(page.notebook), 4)
    notebook.metadata["jupytext"] = {"notebook_metadata_filter": f"{KEY},-jupytext,-kernelspec"}
    write_atomically(draft, jupytext.writes(notebook, "py:percent"))
    return draft


def _record_one(name: str) -> list[str]:
    if name.endswith(".py"):
        draft = Path(name).resolve()
        source = jupytext.read(draft, fmt="py:percent")
        target = NOTEBOOKS / draft.parent.name / f"{draft.stem}.ipynb"
    else:
        target = find_page(name).path
        source = nbformat.read(target, 4)
    start = time.monotonic()
    record(source, target)
    print(f"{target.stem}: {time.monotonic() - start:.1f} s, {target.stat().st_size // 1000} KB")
    return [f"{target.stem}: {problem}" for problem in lint(Page(target))]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*")
    parser.add_argument("--draft", metavar="TOPIC")
    arguments = parser.parse_args()
    try:
        if arguments.draft:
            print(_write_draft(find_page(arguments.draft)))
            return 0
        names = arguments.names or [page.topic for page in pages()]
        problems = [problem for name in names for problem in _record_one(name)]
    except TorchbookError as error:
        problems = [str(error)]
    write_index()
    print(*problems, sep="\n", end="\n" * bool(problems), file=sys.stderr)
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
