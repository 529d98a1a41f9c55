"""Show an error, labelled for what it is, and fail if it is not the one that the page claims."""

import re
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from torchbook.errors import is_deliberate
from torchbook.page.failures import without_colours
from torchbook.page.local_paths import without_local_paths
from torchbook.page.output import emit, fenced

_WIDTH = 72  # what JupyterLab fits in a quoted block on a laptop, before it wraps again
_LABELS = {
    "reproduced": "**Reproduced:** this error came from real library code, in this run.",
    "stand-in": "**Stand-in:** a stub gave the same failure, in this run.",
    "quoted": "**Quoted**, not produced here.",
}


_BY_A_RECIPE = "**Reproduced** in this run, and reported by the recipe."


def _show(message: str, excerpt: str, id: str | None, evidence: str, label: str = "") -> None:
    excerpt = without_local_paths(excerpt)
    wrapped = [textwrap.fill(line, _WIDTH, break_long_words=False) for line in excerpt.splitlines()]
    label = label or _LABELS[evidence]
    markdown = textwrap.indent(label + "\n" + fenced("\n".join(wrapped)), "> ", lambda line: True)
    record = {"id": id, "evidence": evidence, "message": without_local_paths(message)[:4000]}
    emit({"text/markdown": markdown, "text/plain": f"[{evidence}] {excerpt}"}, error=record)


def _excerpt(message: str, match: str, lines: int) -> str | None:
    found = re.search(match, message)
    if found is None:
        return None
    start = message.rfind("\n", 0, found.start()) + 1
    return "\n".join(message[start:].splitlines()[:lines]).strip()


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


@contextmanager
def raises(
    kind: type[BaseException],
    match: str,
    *,
    id: str | None = None,
    evidence: Literal["reproduced", "stand-in"] = "reproduced",
    lines: int = 1,
) -> Iterator[None]:
    """The block must raise `kind`, itself or as a cause, with a message that `match` is found in.

    `lines` lines of the message are shown, from the one that matched. `id` names the cause.
    """
    try:
        yield
    except Exception as raised:
        for error in _chain(raised):
            name, message = type(error).__name__, without_colours(str(error))
            if isinstance(error, kind) and (excerpt := _excerpt(message, match, lines)):
                ours = evidence == "reproduced" and is_deliberate(error)
                label = _BY_A_RECIPE if ours else ""
                _show(f"{name}: {message}", f"{name}: {excerpt}", id, evidence, label)
                return
        raise AssertionError(
            f"expected {kind.__name__} matching {match!r}, got {type(raised).__name__}: {raised}"
        ) from raised
    raise AssertionError(f"expected {kind.__name__} matching {match!r}, but nothing was raised")


def shows_error(
    log: str,
    match: str,
    *,
    id: str | None = None,
    evidence: Literal["reproduced", "stand-in"] = "reproduced",
    lines: int = 1,
) -> None:
    """As `raises`, for the output of a child process or the text of a warning."""
    log = without_colours(log)
    excerpt = _excerpt(log, match, lines)
    if not excerpt:
        raise AssertionError(f"expected {match!r} in the output, which ended:\n{log[-2000:]}")
    _show(excerpt, excerpt, id, evidence)


def quoted(message: str, *, source: str, id: str | None = None) -> None:
    """An error that cannot be produced here, with the address that it is quoted from."""
    _show(message, message, id, "quoted", f"{_LABELS['quoted']} [Source]({source})")
