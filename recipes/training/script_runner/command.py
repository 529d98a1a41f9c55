"""What the commands that run a script have in common."""

import argparse
import contextlib
import json
import os
import signal
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any


def parser_for(name: str, purpose: str, *, steps: str) -> argparse.ArgumentParser:
    """The parser that audit and profile share. `purpose` and `steps` are texts for its help."""
    parser = argparse.ArgumentParser(
        name,
        "%(prog)s [--steps N] [--report FILE] (SCRIPT | -m MODULE) [ARGS...]",
        purpose,
        "Exit status: 1 with findings, 0 without, and the script's own if that failed.",
        allow_abbrev=False,
    )
    parser.add_argument("--steps", metavar="N", type=int, help=steps)
    parser.add_argument("--report", metavar="FILE", type=Path, help="also write the report as JSON")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    parser.add_argument(
        "words", metavar="SCRIPT ARGS", nargs=argparse.REMAINDER, help="as you give them to python"
    )
    return parser


def check_destination(file: Path, keys: Collection[str], *, kind: str) -> None:
    """Raises ValueError unless `file` can be made, or is an earlier report of this `kind`.

    Such a report is known by its `keys`.
    """
    if not file.exists():
        if not os.access(folder := next(p for p in file.parents if p.exists()), os.W_OK | os.X_OK):
            raise ValueError(f"the report cannot be written in {folder}.")
        return
    with contextlib.suppress(OSError, ValueError, AttributeError):
        if file.is_file() and (not (text := file.read_bytes()) or json.loads(text).keys() == keys):
            return
    raise ValueError(f"{file} exists and is no {kind}'s report, so it is not replaced.")


def write_report(report: dict[str, Any], file: Path) -> None:
    """Write the report as JSON, whole or not at all."""
    from ...environment.scratch_beside import replacing

    with replacing(file) as draft:
        draft.write_text(json.dumps(report, indent=2) + "\n", "ascii")


def end_as_interrupted() -> None:
    """Die of SIGINT as Python does after Ctrl-C, so that a shell's loop ends too."""
    if os.name == "posix":
        sys.stdout.flush()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
