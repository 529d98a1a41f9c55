"""Hold a page at the cell that refused the reader's input.

A kernel drops only the cells that are already waiting when one fails. A refusal is so quick that
the rest of Run All arrives after it, and would run on the bad value or on an earlier run's results.
"""

import ast
import os
from collections.abc import Iterable
from functools import cache
from typing import Any

from IPython.core.error import InputRejected

from torchbook.errors import TorchbookError, UsageError
from torchbook.page.output import emit

# Run All ends by scrolling to the last cell. `element` is the output that holds this script.
_SCROLL_BACK = 'setTimeout(() => element.scrollIntoView({block: "center"}), 500)'


class NotRun(TorchbookError, InputRejected):
    pass


class _Halt:
    def __init__(self) -> None:
        self.parameters: set[str] = set()
        self._refusal: Any = None
        """The result of the cell that refused."""
        self._holding = False

    def before_cell(self, cell: Any) -> None:
        if self._refusal is not None:
            failed = self._refusal.info
            same = cell.raw_cell == failed.raw_cell or (
                cell.cell_id and cell.cell_id == failed.cell_id
            )
            if same or "check_parameters(" in cell.raw_cell:
                self._refusal = None
        self._holding = self._refusal is not None

    def _may_mend(self, cell: ast.Module) -> bool:
        """The parameters cell may, whatever the reader has added to it. So may a cell that only
        sets some parameters, imports, or runs a magic or a shell command such as `!ls`."""
        assigned, harmless = set(), True
        for statement in cell.body:
            if isinstance(statement, ast.Assign):
                assigned |= {ast.unparse(target) for target in statement.targets}
            elif not isinstance(statement, ast.Import | ast.ImportFrom):
                harmless &= ast.unparse(statement).startswith("get_ipython().")
        return assigned >= self.parameters or (harmless and assigned <= self.parameters)

    def visit(self, cell: ast.Module) -> ast.Module:
        holding, self._holding = self._holding, False
        if holding and not self._may_mend(cell):
            raise NotRun(
                f"the page stopped at an earlier cell: {self._refusal.error_in_exec}\n"
                "Correct that, and then run the page again from its parameters."
            )
        return cell

    def after_cell(self, result: Any) -> None:
        if isinstance(getattr(result, "error_in_exec", None), UsageError):
            self._refusal = result
            if "JPY_SESSION_NAME" in os.environ:  # set by a Jupyter server, and not by papermill
                emit({"application/javascript": _SCROLL_BACK, "text/plain": ""})


@cache
def _halt_of(shell: Any) -> _Halt:
    halt = _Halt()
    shell.events.register("pre_run_cell", halt.before_cell)
    shell.events.register("post_run_cell", halt.after_cell)
    shell.ast_transformers.append(halt)
    return halt


def halt_on_bad_input(shell: Any, parameters: Iterable[str]) -> None:
    _halt_of(shell).parameters = set(parameters)
