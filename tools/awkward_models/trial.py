"""Run once what a page does for any model, and then the rest of it in a fork for each model."""

import ast
import contextlib
import multiprocessing
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from traitlets.config import Config

from torchbook.content.catalogue import Page, source_of
from torchbook.errors import UsageError
from torchbook.page.lineage import Lineage, Names

MOST_CHARACTERS, MOST_SECONDS = 1200, 300
_FAULTS = (AssertionError, NameError, type(None))  # None: the cell was refused before it ran
_SCRIPT = """\
import torch
from tools.awkward_models.models import {name}

def build():
    torch.manual_seed(0)
    return {name}()

def data():
    return [{name}()[1] for _ in range(400)]

def batch():
    model, example = build()
    if isinstance(example, dict):
        return model, example
    inputs = example if isinstance(example, tuple) else (example,)
    return model, (*inputs, torch.zeros(len(inputs[0]), dtype=torch.long))

def batches():
    return *batch(), batch()[1]
"""
# The pages that need more than a model and an example.
_FUNCTIONS = {
    "compare_models": {"model": "build", "other": "build"},
    "quantize": {"model": "build", "examples": "data"},
    "stuck_loss": {"model": "batch"},
    "validation_gap": {"model": "batches"},
}


@dataclass(frozen=True)
class Outcome:
    kind: Literal["report", "refusal", "error", "fault"]
    """A refusal is the page's own message. An error is a library's or a recipe's, cut short.
    A fault is a failed claim of the page, a long message or a crash."""
    text: str


class _Shell(InteractiveShell):
    message = ""

    def _showtraceback(self, etype: Any, evalue: Any, stb: list[str]) -> None:
        self.message = "\n".join(stb)


def _split(parameters: Iterable[str], cells: list[str]) -> tuple[list[str], list[str]]:
    """The cells that prepare for the reader's model, and those that depend on it."""
    lineage, using = Lineage(), []
    for number, cell in enumerate(cells):
        names = Names.of(ast.parse(cell).body)
        if lineage.origins(names) & set(parameters):
            using.append(cell)
        lineage.note(str(number), names)
    return [cell for cell in cells[: cells.index(using[-1])] if cell not in using], using


def _run(shell: Any, cells: Iterable[str]) -> Outcome:
    with capture_output() as shown:
        results = (shell.run_cell(cell, store_history=True) for cell in cells)
        failed = next((result for result in results if not result.success), None)
    if failed is None:
        rich = (output.data.get("text/plain", "") for output in shown.outputs)
        return Outcome("report", "\n".join([shown.stdout + shown.stderr, *rich]))
    error = failed.error_in_exec
    if len(shell.message) > MOST_CHARACTERS or type(error) in _FAULTS:
        return Outcome("fault", shell.message)
    return Outcome("refusal" if isinstance(error, UsageError) else "error", shell.message)


def _in_a_fork(shell: _Shell, cells: list[str]) -> Outcome:
    def work(pipe: Connection) -> None:
        pipe.send(_run(shell, cells))

    reader, writer = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=work, args=[writer])
    process.start()
    writer.close()
    try:
        return reader.recv() if reader.poll(MOST_SECONDS) else Outcome("fault", "It hangs.")
    except EOFError:
        return Outcome("fault", "The process died.")
    finally:
        process.kill()
        process.join()


def try_models(page: Page, models: Iterable[str]) -> Iterator[tuple[str, Outcome]]:
    """This takes over the process, as a kernel would. torch must have one thread."""
    shell = _Shell.instance(config=Config(HistoryManager={"enabled": False}))
    cells = list(map(source_of, page.cells("code")))
    functions = _FUNCTIONS.get(page.topic, {"model": "build"})
    preparing, using = _split(functions, cells[2:])
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        if (own := _run(shell, [*cells[:2], *preparing])).kind != "report":
            raise RuntimeError(f"{page.topic} fails on its own example:\n{own.text}")
        for name in models:
            Path(f"{name}.py").write_text(_SCRIPT.format(name=name))
            values = page.defaults | {key: f"{name}.py:{f}" for key, f in functions.items()}
            parameters = "\n".join(f"{key} = {value!r}" for key, value in values.items())
            yield name, _in_a_fork(shell, [parameters, *using])
