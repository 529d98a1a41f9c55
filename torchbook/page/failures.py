"""Show why a cell failed in a few lines, where the reader is looking."""

import html
import os
import re
import textwrap
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchbook.inputs.own_code import last_own_line
from torchbook.page.output import emit

_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
_MOST_CHARACTERS, _WIDTH = 400, 90
# Run All scrolls to the last cell when it ends, so this waits until no cell is marked as busy.
# `element` is the output that holds the script.
_SCROLL_BACK = """\
const notebook = element.closest(".jp-Notebook") ?? document;
const timer = setInterval(() => {
  const prompts = [...notebook.querySelectorAll(".jp-InputPrompt")];
  if (prompts.some(prompt => prompt.textContent.includes("*"))) return;
  clearInterval(timer);
  const outputs = element.closest(".jp-OutputArea") ?? element;
  setTimeout(() => outputs.scrollIntoView({block: "center"}), 400);
}, 100);"""


def _is_in_jupyter() -> bool:
    return "JPY_SESSION_NAME" in os.environ  # set by a Jupyter server, and not by papermill


def without_colours(text: str) -> str:
    return _COLOUR_CODE.sub("", text)


def in_brief(error: BaseException) -> str:
    text = " ".join(f"{type(error).__name__}: {without_colours(str(error))}".split())
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]} [...]"


def _first_cause(error: BaseException) -> BaseException:
    return _first_cause(error.__cause__) if error.__cause__ else error


def on_readers_input(error: BaseException, given: Mapping[str, str]) -> list[str]:
    """Only what was seen: the input, the error, and the reader's line if it passed through one."""
    inputs = " and ".join(f"{name} = {value!r}" for name, value in given.items())
    lines = [f"This cell failed with {inputs}.", in_brief(error)]
    cause = _first_cause(error)
    if cause is not error and str(cause) not in str(error)[:_MOST_CHARACTERS]:
        lines.append(f"It came from {in_brief(cause)}")
    if frame := last_own_line(error):
        place = f"{Path(frame.filename).name}, line {frame.lineno}"
        lines += [f"The last of your own lines in the traceback is {place}:", f"    {frame.line}"]
    return lines


def wrapped(lines: list[str]) -> list[str]:
    """JupyterLab would break a long line in the middle of a word. A log keeps its lines whole."""
    if not _is_in_jupyter():
        return lines
    wrapper = textwrap.TextWrapper(_WIDTH, break_long_words=False, break_on_hyphens=False)
    return [wrapper.fill(line) for line in "\n".join(lines).splitlines()]


def show_in_place_of_traceback(shell: Any, error: BaseException, lines: list[str]) -> None:
    """The error keeps its type and its text, for papermill and for `%tb`."""
    vars(error)["_render_traceback_"] = lambda: wrapped(lines)
    try:
        shell.showtraceback()
    finally:
        del vars(error)["_render_traceback_"]


def fold_traceback(error: BaseException, **record: Any) -> None:
    text = html.escape(without_colours("".join(traceback.format_exception(error))))
    markup = f"<details><summary>The whole traceback</summary><pre>{text}</pre></details>"
    emit({"text/html": markup, "text/plain": ""}, **record)


def bring_into_view() -> None:
    if _is_in_jupyter():
        emit({"application/javascript": _SCROLL_BACK, "text/plain": ""})
