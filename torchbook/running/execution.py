"""Run a notebook through papermill, in a kernel of this Python."""

import logging
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from nbformat import NotebookNode

from torchbook.content.records import records_of


class _ThisPython(AsyncKernelManager):
    """Ignores installed kernel specs: a user's `python3` may belong to another environment."""

    def __init__(self, **options: Any) -> None:
        super().__init__(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), **options)


@dataclass(frozen=True)
class Failure:
    cell: int
    """The number that the output notebook shows beside the cell, as In [cell]."""
    section: str
    kind: str
    message: str

    def __str__(self) -> str:
        return f'cell {self.cell}, under "{self.section}": {self.kind}: {self.message}'


def execute(
    notebook: Path,
    parameters: Mapping[str, Any],
    progress: Callable[[int, int, str], None] = lambda cell, total, section: None,
) -> tuple[NotebookNode, Failure | None]:
    """Return the notebook as far as it ran, and what stopped it.

    `progress` is told each code cell's number, the count of code cells and the heading above it.
    """
    total = sum(c.cell_type == "code" for c in nbformat.read(notebook, 4).cells) + bool(parameters)
    number, section = 0, ""

    def on_cell_start(cell: NotebookNode, cell_index: int) -> None:
        nonlocal number, section
        if cell.cell_type == "code":
            number += 1
            progress(number, total, section)
        else:
            headings = [line for line in cell.source.splitlines() if line.startswith(("# ", "## "))]
            section = headings[-1].lstrip("# ") if headings else section

    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory() as scratch:
        # papermill reads braces in a path as a template, so it is given none of the user's.
        result, cause = Path(scratch, "result.ipynb"), None
        try:
            papermill.execute_notebook(
                str(notebook).replace("{", "{{").replace("}", "}}"),
                result,
                dict(parameters),
                kernel_name="python3",
                progress_bar=False,
                kernel_manager_class=_ThisPython,
                extra_arguments=["--IPKernelApp.log_level=CRITICAL"],
                on_cell_start=on_cell_start,
            )
        except papermill.PapermillExecutionError as error:
            cause = error.ename, error.evalue
        except DeadKernelError:
            cause = "DeadKernelError", "the kernel died: a native crash, a signal, or out of memory"
        except KeyboardInterrupt:
            cause = "KeyboardInterrupt", "the run was stopped"
        executed = nbformat.read(result if result.exists() else notebook, 4)

    if cause is None and number < total:
        cause = "SystemExit", "the code called exit, so the later cells did not run"
    if cause:
        for brief in records_of(executed, "failure"):  # on the reader's input, the page's own words
            cause = cause[0], brief["message"].removeprefix(f"{cause[0]}: ")
        # papermill leaves the book's stored outputs in cells that it never reached.
        for cell in [c for c in executed.cells if c.cell_type == "code"][number:]:
            cell.outputs, cell.execution_count = [], None
    for key in ("input_path", "output_path"):
        executed.metadata.get("papermill", {}).pop(key, None)
    return executed, Failure(number, section, *cause) if cause else None
