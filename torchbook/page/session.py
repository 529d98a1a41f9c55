"""Keep a page honest in a kernel that outlives a run.

A second run starts among the variables of the first, and an error does not always end it: a kernel
drops only the cells that are already waiting. So no cell of the page runs until its parameters
are checked, and whatever came from an earlier value or a failed cell is deleted.
The reader's own cells always run, and their variables are never touched.
"""

import ast
import contextlib
import traceback
from collections.abc import Callable, Collection, Iterable
from functools import cache
from typing import Any

from IPython.core.error import InputRejected

from torchbook.errors import TorchbookError, UsageError
from torchbook.page import failures
from torchbook.page.cells import Cell, KnownPage
from torchbook.page.lineage import Lineage, Names

_UNSET = object()


class NotRun(TorchbookError, InputRejected):
    def _render_traceback_(self) -> list[str]:
        return failures.wrapped(super()._render_traceback_())


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and repr(one) == repr(other))


class Session:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._page, self._lineage = KnownPage(), Lineage()
        self._check: Callable[[str], None] = lambda source: None
        self._files: Collection[str] = ()
        self._parameters_source = ""
        self._parameters_error: BaseException | None = None
        self._values: dict[str, Any] = {}
        self._is_checked = False
        self._deleted: dict[str, str] = {}
        """Why each name is gone."""
        self._cell: Cell | None = None
        self._before: dict[str, int] = {}
        self._is_gated = self._has_scrolled = False

    def adopt(
        self, parameters: Collection[str], files: Collection[str], check: Callable[[str], None]
    ) -> None:
        """Called by the running cell. `check` takes the source of the cell that set the values."""
        earlier, running = ["", *self._shell.history_manager.input_hist_raw][-2:]
        sent = self._request().get("content", {})  # nbval keeps no history
        self._cell = self._cell or self._described(sent.get("code", running))
        self._page = KnownPage.checked_by(self._cell.source, parameters)
        self._files, self._check = files, check
        by_papermill = earlier.startswith("# Parameters\n")
        if by_papermill or (not self._values and self._page.is_parameters(Cell(earlier))):
            self._parameters_source = earlier
        self._check_again()

    def before_cell(self, info: Any) -> None:
        self._cell = cell = self._described(info.raw_cell)
        self._before = {name: id(value) for name, value in self._shell.user_ns.items()}
        self._is_gated = self._page.owns(cell)
        if self._page.is_parameters(cell):
            self._is_gated = self._is_checked = self._has_scrolled = False
            self._parameters_source = cell.source
            for name in self._page.parameters:  # or a misspelt one would keep its old value
                self._shell.user_ns.pop(name, None)

    def visit(self, tree: ast.Module) -> ast.Module:
        """IPython's one hook that can refuse a cell."""
        is_gated, self._is_gated = self._is_gated, False
        if is_gated and self._parameters_error:
            raise NotRun(
                f"the parameters cell failed with {failures.in_brief(self._parameters_error)}\n"
                "Correct it, and run it again. Text, such as the name of a file, goes in quotes."
            )
        if is_gated and not self._is_the_check() and (self._changed() or not self._is_checked):
            try:
                self._check_again()
            except UsageError as error:
                raise NotRun(str(error)) from None
        return tree

    def show_error(self, shell: Any, kind: Any, error: Exception, *_: Any, **__: Any) -> None:
        if isinstance(error, SyntaxError) and self._cell and not self._statements(self._cell):
            shell.showsyntaxerror()
        elif reason := self._why_deleted(error):
            advice = "Run the cells that lead to this one, or choose Run > Run All Cells."
            lines = [f"NotRun: this cell needs a result that is gone, because {reason}", advice]
            failures.show_in_place_of_traceback(shell, error, lines)
        elif isinstance(error, TorchbookError):
            failures.show_in_place_of_traceback(shell, error, error._render_traceback_())
            if error.__cause__:
                failures.fold_traceback(error.__cause__)
        elif given := self._readers_files():
            lines = failures.on_readers_input(error, given)
            failures.show_in_place_of_traceback(shell, error, lines)
            failures.fold_traceback(error, failure={"message": "\n".join(lines[1:])})
        else:
            shell.showtraceback(running_compiled_code=True)

    def after_cell(self, result: Any) -> None:
        cell, self._cell = self._cell, None
        if cell is None or result is None:
            return
        error = result.error_before_exec or result.error_in_exec
        if self._page.is_parameters(cell):
            self._parameters_error = error
            self._delete_outdated()
            if not error and self._page.parameters:
                # So that the reader's own cells find the files too. The page's next cell refuses.
                with contextlib.suppress(UsageError):
                    self._check_again()
        elif not self._page.owns(cell):
            self._lineage.disown(self._rebound() | Names.of(self._statements(cell)).writes)
            return
        elif not isinstance(error, NotRun):
            self._note(cell, error)
        is_news = (
            error and not isinstance(error, KeyboardInterrupt) and not self._why_deleted(error)
        )
        if is_news and not self._has_scrolled:
            failures.bring_into_view()
        self._has_scrolled = bool(error)

    def _request(self) -> dict[str, Any]:
        return getattr(self._shell, "parent_header", {})

    def _described(self, source: str) -> Cell:
        sent = self._request().get("metadata", {})
        return Cell(source, sent.get("cellId") or "", sent.get("tags") or ())

    def _statements(self, cell: Cell) -> list[ast.stmt]:
        try:
            statements = ast.parse(str(self._shell.transform_cell(cell.source))).body
            Names.of(statements)
        except SyntaxError:
            return []
        return statements

    def _is_the_check(self) -> bool:
        return self._cell is not None and "page.check_parameters(" in self._cell.source

    def _current(self) -> dict[str, Any]:
        return {name: self._shell.user_ns.get(name, _UNSET) for name in self._page.parameters}

    def _changed(self) -> list[str]:
        current = self._current()
        return [name for name, old in self._values.items() if not _is_same(current.get(name), old)]

    def _check_again(self) -> None:
        self._is_checked = False
        self._delete_outdated()
        self._check(self._parameters_source)
        self._values, self._is_checked = self._current(), True

    def _rebound(self) -> set[str]:
        names = self._shell.user_ns.items()
        return {name for name, value in names if self._before.get(name) != id(value)}

    def _readers_files(self) -> dict[str, str]:
        """The parameters that name a file, and that the running cell of the page depends on."""
        if not self._cell or not self._page.owns(self._cell):
            return {}
        origins = self._lineage.origins(Names.of(self._statements(self._cell)))
        return {n: self._values[n] for n in self._files if n in origins and self._values.get(n)}

    def _note(self, cell: Cell, error: BaseException | None) -> None:
        statements, key = self._statements(cell), f"cell {cell.id or cell.source}"
        if error and self._is_checked:
            names, rebound = Names.of(statements), self._rebound()
            old = (self._lineage.made_from(key) | names.writes) - names.reads - rebound
            reason = self._why_deleted(error)
            self._delete(old, reason or f"an earlier cell failed with {failures.in_brief(error)}")
            self._lineage.note(key, Names(names.reads, names.writes & rebound))
        elif not error:
            # The cell of imports sets up unrelated things. Any other may change one in place.
            is_the_check = "page.check_parameters(" in cell.source
            for part in [[one] for one in statements] if is_the_check else [statements]:
                self._lineage.note(key, Names.of(part))
            self._values = self._current()

    def _delete_outdated(self) -> None:
        self._lineage.disown(set(self._page.parameters))
        for name in self._changed():
            self._delete(self._lineage.made_from(name), f"{name} has been set again.")

    def _delete(self, names: Iterable[str], why: str) -> None:
        outdated = set(names) - set(self._page.parameters)
        self._lineage.disown(outdated)
        for name in outdated:
            self._shell.user_ns.pop(name, None)
            self._deleted[name] = why

    def _why_deleted(self, error: BaseException) -> str | None:
        if not isinstance(error, NameError) or not error.__traceback__:
            return None
        frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
        is_the_pages = frame.f_globals is self._shell.user_ns  # and no name in the reader's file
        return self._deleted.get(error.name or "") if is_the_pages else None


@cache
def session_of(shell: Any) -> Session:
    session = Session(shell)
    shell.events.register("pre_run_cell", session.before_cell)
    shell.events.register("post_run_cell", session.after_cell)
    shell.ast_transformers.append(session)
    shell.set_custom_exc((Exception,), session.show_error)
    return session
