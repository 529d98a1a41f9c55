"""What a kernel of `torchbook lab` loads before its first cell, which may be the one that fails."""

import json
import os
from pathlib import Path
from typing import Any

from torchbook.lab.stored import PASTE_CELL, is_the_books, pasted_text


def _look_up_pastes(shell: Any) -> None:
    def as_a_look_up(lines: list[str]) -> list[str]:
        is_the_box = shell.parent_header.get("metadata", {}).get("cellId") == PASTE_CELL
        if is_the_box and (text := pasted_text("".join(lines))) is not None:
            return ["from torchbook.lab.paste import look_up\n", f"look_up({text!r})\n"]
        return lines

    # First, as IPython's own steps would run a line of the log that starts with ! or %.
    shell.input_transformers_cleanup.insert(0, as_a_look_up)


def load_ipython_extension(shell: Any) -> None:
    file = Path(os.environ.get("JPY_SESSION_NAME", ""))
    try:
        if not is_the_books(json.loads(file.read_bytes())):
            return
    except (OSError, ValueError):  # a console
        return
    if file.name == "index.ipynb":
        _look_up_pastes(shell)
    else:
        from torchbook.page.session import session_of

        session_of(shell)
